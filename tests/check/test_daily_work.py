"""`--failed`, `--debug`, `--require`, and what a backend has to say for itself."""

import json
import os
import sys
from xml.etree import ElementTree

import pytest

from opspec import Backend
from opspec_conformance.workers.lookalikes import lookalikes
from support.commands import backend_file, run
from support.inprocess import check, hswish, invoke

pytestmark = pytest.mark.slow

GRADIENT = (
    "\n    def hswish_grad(self, g, x):\n        if x.ndim == 5: raise opspec.Unsupported('no')"
    "\n        return (g * np.where(x <= -3, 0, np.where(x >= 3, 1, x / 3 + .5)),)"
)


def test_failed_runs_the_failures_with_their_seed_and_options(tmp_path):
    body = hswish("if x.ndim == 5: raise opspec.Unsupported('no')", "if x.ndim == 3: return x")
    first = check(tmp_path, body, "--seed", 7, "--require", "--tf32")
    path = tmp_path / "run0" / "report.json"
    again = invoke("check", "--failed", path, report=tmp_path / "again.json")
    failures = [result for result in first.report["results"] if result["status"] == "fail"]
    assert (again.code, again.report["results"], len(failures)) == (1, failures, 2)
    assert again.report["backends"][0]["accuracy"] == ["tf32"]

    mended = backend_file(tmp_path, hswish())
    assert invoke("check", mended, "--failed", path, report=tmp_path / "again.json").code == 0
    nothing = invoke("check", "--failed", tmp_path / "again.json")
    assert (nothing.code, "Nothing failed" in nothing.text) == (0, True)

    path.write_text(path.read_text().replace("rank=3", "gone"))
    assert invoke("check", mended, "--failed", path).code == 2


def test_debug_runs_each_case_once_in_this_process(tmp_path):
    body = hswish("print('pid', os.getpid())", "if x.ndim == 5: {}['key']")
    ran = check(tmp_path, body, "--debug")
    assert (ran.code, ran.cases("error")) == (1, ["rank=5"])
    assert ran.text.count(f"pid {os.getpid()}") == len(ran.report["results"])
    assert "in hswish" in ran.text


def test_a_breakpoint_reads_the_terminal_and_can_end_the_run(tmp_path):
    (tmp_path / "typed").write_text("p x.ndim + 4200\nquit\n")
    backend = backend_file(tmp_path, hswish("breakpoint()"))
    redirected = (
        "import sys; sys.stdin = open('typed'); import opspec_conformance.cli as c; c.main()"
    )
    arguments = "check", backend, "--debug", "--case", "hswish/float32/attrs/rank=5"
    result = run("-c", redirected, *arguments, cwd=tmp_path, program=[sys.executable])
    assert (result.returncode, "4205" in result.stdout) == (2, True)


@pytest.mark.parametrize(
    ("body", "arguments", "code"),
    [
        (hswish(), (), 0),
        (hswish("if x.ndim == 5: raise opspec.Unsupported('no')"), (), 1),
        (hswish() + GRADIENT, (), 1),
        (hswish() + "\n    def relu(self, x): ...\n    relu_grad = relu", (), 1),
        (hswish(), ("--op", "relu"), 1),
        (hswish(), ("--dtype", "float32", "--dtype", "float16"), 1),
    ],
    ids=["forward only", "a case", "a gradient", "one op's gradients", "an op", "a dtype"],
)
def test_require(tmp_path, body, arguments, code):
    assert check(tmp_path, body, *arguments).code == 0
    ran = check(tmp_path, body, *arguments, "--require")
    assert ran.code == code
    assert {group["cause_id"] for group in ran.report["groups"]} <= {"unsupported"}


@pytest.mark.parametrize("end", ["return x", "raise KeyError", "os.abort()"])
def test_output_stands_beside_its_failure(tmp_path, end):
    says = (
        "print('out', end=' '); os.write(2, b'err '); __import__('ctypes').CDLL(None).printf(b'C')"
    )
    ran = check(tmp_path, hswish("print('fine' * (x.ndim < 5))", f"if x.ndim == 5: {says}; {end}"))
    assert "out err C" in ran.report["groups"][0]["message"]
    assert "out err C" in ran.text and "fine" not in ran.text


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("    def __init__(self): raise SystemExit('no licence')", "no licence"),
        ("    raise SystemExit(0)", "sys.exit(0)"),
        ("    def environment(self): raise OSError('no driver')", "no driver (in environment"),
        ("    print('bad firmware', end=''); os.abort()", "SIGABRT\nbad firmware"),
        ("    print('waiting'); time.sleep(600)", "no answer in 0.5 s\nwaiting"),
        ("    while True: pass", "no answer in 0.5 s"),
    ],
)
def test_the_reason_for_not_loading_is_shown(tmp_path, body, reason):
    ran = check(tmp_path, body, "--timeout", 0.5)
    assert ran.text.startswith("BackendError") and reason in ran.text


def test_loading_may_outlast_the_timeout_while_it_imports(tmp_path):
    for number in range(8):
        (tmp_path / f"part{number}.py").write_text("import time; time.sleep(0.3)")
    body = "    for n in range(8): __import__(f'part{n}')\n" + hswish()
    case = "hswish/float32/attrs/default"
    assert invoke("check", backend_file(tmp_path, body), "--case", case, "--timeout", 2).code == 0


@pytest.mark.parametrize(("line", "code"), [("pass", 0), ("time.sleep(600)", 1)])
def test_the_reference_does_not_use_up_the_timeout(tmp_path, line, code):
    slow = (
        "    import opspec_conformance.engine.assess as a\n"
        "    a.judge = lambda *given, judge=a.judge: time.sleep(1.5) or judge(*given)\n"
    )
    case = "--case", "*/plain-n=65539", "--timeout", 1
    assert check(tmp_path, slow + hswish(line), *case, strata=["large"]).code == code


def test_results_outlive_a_backend_that_stops_loading(tmp_path):
    body = f"    os.mkdir({str(tmp_path / 'lock')!r})\n" + hswish("if x.ndim == 5: os.abort()")
    ran = check(tmp_path, body)
    assert (ran.code, ran.cases("crash")) == (1, ["rank=5"])
    assert ran.cases("pass") and "FileExistsError" in json.dumps(ran.report["notes"])


def test_methods_that_look_like_ops_are_found():
    alike = ["selu", "relu6", "instance_norm", "conv3d", "selu_grad", "sigmoid_grad", "relu_bwd"]
    others = ["helper", "session", "run", "to_device", "_gelu", "relu", "relu_grad", "conv2d"]
    methods = dict.fromkeys(
        [*alike, *others, "maxpool2d", "conv2d_backward", "hswsh"], lambda self: None
    )
    backend = type("Mine", (Backend,), methods | {"norm": property(lambda self: 1 / 0)})()
    meant = {"maxpool2d": "max_pool2d", "conv2d_backward": "conv2d_grad", "hswsh": "hswish"}
    assert lookalikes(backend) == dict.fromkeys(alike) | meant


def test_a_failure_is_not_mended_by_leaving_it_unjudged(tmp_path):
    def backend(forward, backward):
        return hswish(f"if x.ndim == 3: {forward}") + GRADIENT.replace(
            "raise opspec.Unsupported('no')", backward
        )

    first = check(tmp_path, backend("return x", "return (g,)"))
    assert first.cases("fail") == ["rank=3", "rank=5"]
    declines = "raise opspec.Unsupported('no')"
    failed = "--failed", tmp_path / "run0" / "report.json"
    for lines, code in ((("pass", "pass"), 0), ((declines, "pass"), 2), (("pass", declines), 2)):
        assert check(tmp_path, backend(*lines), *failed).code == code, lines


def test_a_run_of_chosen_cases_does_not_say_that_none_passes(tmp_path):
    body = hswish("if x.ndim == 4: return x + 9")
    ran = check(tmp_path, body, strata=["memory"])
    assert ran.cases("pass") and len(ran.cases("fail")) > 5
    again = invoke("check", "--failed", tmp_path / "run0" / "report.json")
    assert again.code == 1 and "no case of this op passes" not in again.text


def test_junit_is_not_green_on_an_undecided_run(tmp_path):
    xml = tmp_path / "report.xml"
    ran = check(tmp_path, hswish("raise opspec.Unsupported('no')"), "--junit", xml)
    (error,) = ElementTree.parse(xml).iter("error")
    assert ran.code == 2 and "Nothing was checked" in error.get("message")
