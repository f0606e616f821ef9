"""`opspec check` as a backend's author uses it."""

import json
import shlex
import sys
from collections import Counter
from importlib import metadata
from xml.etree import ElementTree

import pytest

from support.commands import ROOT, backend_file, run

pytestmark = pytest.mark.slow

RIGHT = "    def hswish(self, x): return right(x)"
OVERFLOWS = "    def hswish(self, x): return x * np.clip(x + 3, 0, 6) / 6"
TAIL = "    def hswish(self, x): return right(x) * (x.size <= 40)"


def check(tmp_path, body, *arguments):
    path = tmp_path / "report.json"
    result = run(
        "check", backend_file(tmp_path, body), "--op", "hswish", "--json", path, *arguments
    )
    return result, json.loads(path.read_text()) if path.exists() else None


def statuses(report):
    return Counter(result["status"] for result in report["results"])


def test_the_ten_line_backend_conforms_and_missing_ops_are_unsupported(tmp_path):
    result = run("check", f"{ROOT}/examples/tiny_backend.py:Tiny", "--json", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert result.returncode == 0, result.stdout
    assert report["format"] == 2
    assert {(r["op"] == "hswish", r["status"]) for r in report["results"]} == {
        (True, "pass"),
        (False, "unsupported"),
    }


def test_forward_only_is_said(tmp_path):
    result, _ = check(tmp_path, RIGHT)
    assert result.returncode == 0
    assert "only forward results were checked" in result.stdout


def test_a_failure_is_named_shrunk_and_replayed(tmp_path):
    result, report = check(tmp_path, OVERFLOWS, "--save", tmp_path / "saved", "--seed", 5)
    assert result.returncode == 1
    (group,) = report["groups"]
    assert "overflows" in group["cause"]
    assert group["call"] == "hswish(x=float32[1, 1])"
    assert all(word in result.stdout for word in ("y[0, 0]: expected", "got inf", "bound"))
    replayed = run(*shlex.split(group["replay"])[1:])
    assert (replayed.returncode, "overflows" in replayed.stdout) == (1, True)

    (script,), (case,) = (
        list((tmp_path / "saved").glob(f"*.{end}")) for end in ("py", "safetensors")
    )
    assert "got inf" in run(script, program=[sys.executable]).stderr
    assert run("replay", case, tmp_path / "mine.py:Mine").returncode == 1
    backend_file(tmp_path, RIGHT)
    assert run(script, program=[sys.executable]).stdout == "conforms\n"
    assert run("replay", case, tmp_path / "mine.py:Mine").returncode == 0


def test_the_script_keeps_a_views_strides(tmp_path):
    body = (
        RIGHT + "\n    def hswish_grad(self, g, x):"
        "\n        slope = np.where(x <= -3, 0, np.where(x >= 3, 1, x / 3 + .5))"
        "\n        return (g * slope * g.flags.forc,)"
    )
    check(tmp_path, body, "--stratum", "memory", "--save", tmp_path / "saved")
    results = [
        run(script, program=[sys.executable]) for script in (tmp_path / "saved").glob("*.py")
    ]
    assert results and all(result.stderr.startswith("grad_x[") for result in results)


def test_with_no_known_cause_it_says_what_the_failures_share(tmp_path):
    _, report = check(
        tmp_path, "    def hswish(self, x): return right(x) + np.float32(x.ndim == 5)"
    )
    assert "rank = 5" in report["groups"][0]["shared"]


def test_what_the_shrunk_call_lacks_is_not_said_to_be_shared(tmp_path):
    path = tmp_path / "report.json"
    # Each failing case among these has a batch, which the fault does not need.
    narrow = ("--op", "conv2d", "--dtype", "float32", "--stratum", "attrs", "--stratum", "crossed")
    run("check", "paddle-raw", *narrow, "--json", path)
    (group,) = json.loads(path.read_text())["groups"]
    assert "x=float32[1, " in group["call"]
    assert "padding = same" in group["shared"] and "n >= 2" not in group["shared"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["troch"], "did you mean torch"),
        (["numpy", "--op", "conv"], "did you mean conv2d"),
        (["numpy", "--dtype", "float"], "unknown dtype"),
        (["nowhere.py:Mine"], "no such backend file"),
        (["support.plain:Pain"], "did you mean Plain"),
        (["support.plain:taps"], "not a subclass"),
        (["numpy", "--json", "."], "is a folder"),
        (["numpy", "--known", "absent.txt"], "no such file"),
        (["numpy", "--device", "cuda"], "runs on cpu"),
    ],
)
def test_wrong_usage_is_one_line(arguments, words):
    result = run("check", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr


def test_nothing_checked_is_not_a_pass(tmp_path):
    result, report = check(tmp_path, "    def hswish(self, x): raise opspec.Unsupported('no')")
    assert (result.returncode, set(statuses(report))) == (2, {"unsupported"})
    assert check(tmp_path, RIGHT, "--dtype", "float64")[0].returncode == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_known_failures(tmp_path, encoding):
    lines = [
        "format 1",
        "",
        "  mine:hswish/*huge  # overflows ",
        "*/attrs/*\t# mended",
        "# remark",
        "pad/* # not run",
        "hswish/*/attrs/gone # gone",
    ]
    (tmp_path / "known.txt").write_text("\r\n".join(lines), encoding)
    result, report = check(
        tmp_path,
        OVERFLOWS,
        "--known",
        tmp_path / "known.txt",
        "--stratum",
        "attrs",
        "--stratum",
        "values",
    )
    assert (result.returncode, set(statuses(report))) == (0, {"pass", "known"})
    assert "*/attrs/* now passes" in result.stdout
    assert "attrs/gone matches nothing" in result.stdout and "pad/*" not in result.stdout


@pytest.mark.parametrize(
    ("line", "words"), [("hswish/*", "line 1: write one pattern"), ("format 3", "upgrade")]
)
def test_a_bad_known_failures_file_is_refused(tmp_path, line, words):
    (tmp_path / "known.txt").write_text(line)
    result, report = check(tmp_path, RIGHT, "--known", tmp_path / "known.txt")
    assert (result.returncode, report, words in result.stderr) == (2, None, True)


def test_shards_merge_into_the_whole_run(tmp_path):
    _, whole = check(tmp_path, TAIL)
    parts = [tmp_path / f"{index}.json" for index in (1, 2)]
    for index, part in enumerate(parts, 1):
        part.write_text(json.dumps(check(tmp_path, TAIL, "--shard", f"{index}/2")[1]))
    merged = run("merge", *parts, "--json", tmp_path / "all.json", "--junit", tmp_path / "all.xml")
    assert merged.returncode == 1
    results = json.loads((tmp_path / "all.json").read_text())["results"]
    assert sorted(results, key=lambda result: result["case"]) == whole["results"]
    suite = ElementTree.parse(tmp_path / "all.xml").find("testsuite")
    assert int(suite.get("failures")) == len(suite.findall("*/failure")) == statuses(whole)["fail"]
    assert "shard 2/2 of mine" in run("merge", parts[0]).stderr
    parts[0].write_text(json.dumps(whole | {"format": 3}))
    assert "upgrade" in run("merge", parts[0]).stderr


def test_shapes_are_sampled_only_on_request_and_the_report_says_so(tmp_path):
    body = f"    compiles_shapes = True\n{RIGHT}"
    result, sample = check(tmp_path, body)
    _, whole = check(tmp_path, body, "--every-shape")
    assert whole["results"] == check(tmp_path, RIGHT)[1]["results"]
    left_out = len(whole["results"]) - len(sample["results"])
    assert left_out == sample["backends"][0]["left_out"] > 0
    assert f"{left_out} cases were left out" in result.stdout


def test_a_budget_draws_cases_that_replay(tmp_path):
    _, report = check(tmp_path, RIGHT, "--stratum", "random", "--budget", "4s")
    last = max(
        (result["case"] for result in report["results"]), key=lambda case: int(case.split("/")[-1])
    )
    assert int(last.split("/")[-1]) > 6
    assert [result["case"] for result in check(tmp_path, RIGHT, "--case", last)[1]["results"]] == [
        last
    ]


def test_the_pytest_plugin_spreads_cases_over_processes(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import pytest\n"
        f"@pytest.mark.opspec({backend_file(tmp_path, OVERFLOWS)!r}, strata=['values'])\n"
        "def test_it(opspec_case):\n    opspec_case.check()\n"
    )
    result = run(
        "-m",
        "pytest",
        "-q",
        "-n",
        "2",
        "-p",
        "no:cacheprovider",
        cwd=tmp_path,
        program=[sys.executable],
    )
    assert result.returncode == 1
    assert all(
        words in result.stdout
        for words in ("hswish/float32/values/plain-x-huge", "overflows", " passed")
    )


def test_a_misspelt_method_and_an_undeclared_dtype_are_pointed_out(tmp_path):
    body = f"{RIGHT}\n    hswish_backward = maxpool2d = helper = hswish"
    result, _ = check(tmp_path, body, "--dtype", "float64")
    assert [line for line in result.stdout.splitlines() if line.startswith("mine:")] == [
        "mine: the method hswish_backward is never called; did you mean hswish_grad?",
        "mine: the method maxpool2d is never called; did you mean max_pool2d?",
        "mine: its dtypes do not include float64",
    ]


def test_errors_that_differ_only_in_sizes_are_one_group_at_the_authors_line(tmp_path):
    body = "    def hswish(self, x): return opspec.max_pool2d(x.ravel(), 2)"
    _, report = check(tmp_path, body, "--stratum", "large")
    (group,) = report["groups"]
    assert group["symptom"].startswith("SpecError: max_pool2d: x has rank")
    assert group["message"].endswith("mine.py:11")


def test_a_fault_of_long_axes_is_not_put_down_to_their_values(tmp_path):
    body = "    def hswish(self, x): return right(x) * (max(x.shape, default=0) < 4000)"
    _, report = check(tmp_path, body)
    assert {tuple(group["shared"]) for group in report["groups"]} == {("an axis is long",)}


def test_the_version_is_shown():
    assert run("--version").stdout == f"opspec {metadata.version('opspec')}\n"
