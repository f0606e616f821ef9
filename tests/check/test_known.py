"""A known failure covers what was listed, at any seed, and nothing else."""

import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from opspec.files import InputError
from opspec_conformance.check.known import Failure, read_known
from opspec_conformance.engine.outcome import Status
from support.commands import backend_file, run
from support.inprocess import check, hswish, invoke

pytestmark = pytest.mark.slow

OFF = "if x.ndim == 5: return right(x) + np.float32(1e-4)"
# Which cases meet such a value depends on the seed.
RARE = "if ((x > 2) & (x < 2.1)).any(): return right(x) + np.float32(1e-3)"
MOVING = {"strata": ("attrs", "memory", "random")}


def written(tmp_path, *lines, **options):
    path = tmp_path / "known.txt"
    assert check(tmp_path, hswish(*lines), "--write-known", path, **options).code == 1
    return path


def test_a_listed_case_must_fail_as_it_did(tmp_path):
    known = written(tmp_path, OFF)
    same = check(tmp_path, hswish(OFF), "--known", known)
    assert (same.code, same.cases("known")) == (0, ["rank=5"])
    for other in ("raise KeyError", "os.abort()", "return x + 1", "return right(x)[0]"):
        ran = check(tmp_path, hswish(f"if x.ndim == 5: {other}"), "--known", known)
        assert (ran.code, "fail in another way" in ran.text) == (1, True), other


def test_a_listed_result_covers_no_exception_in_the_backward_pass(tmp_path):
    def backend(line):
        slope = "np.where(x <= -3, 0, np.where(x >= 3, 1, x / 3 + .5))"
        lines = (
            "    def hswish_grad(self, g, x):",
            f"if x.ndim == 5: {line}",
            f"return (g * {slope},)",
        )
        return hswish(OFF) + "\n" + "\n        ".join(lines)

    known, raises = written(tmp_path, OFF), backend("raise KeyError")
    assert check(tmp_path, backend("pass"), "--known", known).code == 0
    ran = check(tmp_path, raises, "--known", known, "--write-known", tmp_path / "both.txt")
    assert (ran.code, "then raised KeyError" in ran.text) == (1, True)
    assert check(tmp_path, raises, "--known", tmp_path / "both.txt").code == 0


def test_a_listed_exception_covers_no_other(tmp_path):
    known = written(tmp_path, "if x.ndim == 5: raise ValueError(f'no kernel for {x.shape}')")
    for error, code in (("'no kernel for 7'", 0), ("'out of memory'", 1)):
        body = hswish(f"if x.ndim == 5: raise ValueError({error})")
        assert check(tmp_path, body, "--known", known).code == code


def test_a_file_holds_at_other_seeds_and_still_shows_a_new_fault(tmp_path):
    known = written(tmp_path, RARE, **MOVING)
    for seed in (1, 2):
        ran = check(tmp_path, hswish(RARE), "--known", known, "--seed", seed, **MOVING)
        assert (ran.code, "on other values" in ran.text, "now passes" in ran.text) == (0, 1, 0)
    new = hswish("if x.ndim == 3: return right(x) + np.float32(1e-3)", RARE)
    for seed in (0, 1):
        ran = check(tmp_path, new, "--known", known, "--seed", seed)
        assert (ran.code, ran.cases("fail")) == (1, ["rank=3"])


def test_the_marker_matches_in_the_same_way(tmp_path):
    known = written(tmp_path, RARE, **MOVING)
    backend = backend_file(tmp_path, hswish("if x.ndim == 1 and x.size > 1: raise KeyError", RARE))
    (tmp_path / "test_mine.py").write_text(
        f"import pytest\n@pytest.mark.opspec({backend!r}, strata=['attrs', 'memory'], "
        f"known={str(known)!r})\ndef test_it(opspec_case):\n    opspec_case.check()\n"
    )
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", "--opspec-seed", 1, "--tb=no"
    printed = run(*arguments, cwd=tmp_path, program=[sys.executable]).stdout
    (failed,) = (line for line in printed.splitlines() if line.startswith("FAILED"))
    assert "attrs/rank=1" in failed and "xfailed" in printed


def test_an_entry_may_name_a_cause(tmp_path):
    (known := tmp_path / "known.txt").write_text("format 2\nhswish/* cause=all-zeros # stub")
    for wrong, code in (("x * 0", 0), ("x + 1", 1)):
        body = hswish(f"if x.size > 60000: return {wrong}")  # too large for a run to diagnose
        ran = check(tmp_path, body, "--known", known, "--case", "*/plain-n=65539", strata=())
        assert (ran.code, len(ran.report["results"])) == (code, 1)


def test_format_1_covers_any_failure_and_says_so(tmp_path):
    raises, known = hswish("if x.ndim == 5: raise KeyError"), tmp_path / "known.txt"
    known.write_text("hswish/*  # why")
    ran = check(tmp_path, raises, "--known", known)
    assert (ran.code, "format 1 covers any failure" in ran.text) == (0, True)
    declines = hswish("if x.ndim == 5: raise opspec.Unsupported('no')")
    assert check(tmp_path, declines, "--known", known, "--require").code == 1
    known.write_text("format 2\nhswish/*  # why")
    assert check(tmp_path, raises, "--known", known).code == 1


def test_only_what_a_run_tried_in_full_is_stale(tmp_path):
    patterns = ["hswish/*", "pad/*", "*/float16/*", "*/values/*", "other:hswish/*/attrs/*"]
    patterns += ["hswish/*/random/99", "hswish/*/attrs/*", "hswish/*/attrs/typo", "mish/*"]
    (known := tmp_path / "known.txt").write_text("".join(f"{p} # why\n" for p in patterns))

    def stale(*arguments):
        notes = check(tmp_path, hswish(), "--known", known, *arguments).report["notes"]
        return [note.removeprefix("known failure ").partition(" (")[0] for note in notes]

    gone = ["hswish/*/attrs/typo matches nothing", "mish/* matches nothing"]
    assert stale() == ["hswish/*/attrs/* now passes", *gone]
    assert stale("--shard", "1/2") == stale("--case", "*rank=1") == gone


def test_verify_has_the_same_options(tmp_path):
    folder, known, report = tmp_path / "export", tmp_path / "known.txt", tmp_path / "report.json"
    invoke("export", folder, "--op", "relu", "--stratum", "attrs", "--dtype", "float32")
    (folder / "outputs").mkdir()
    files = sorted((folder / "cases").iterdir())

    def answer(file, error):
        y = np.maximum(load_file(file)["x"], 0) + np.float32(error)
        save_file({"y": np.asarray(y)}, folder / "outputs" / file.name)

    for file in files[1:]:
        answer(file, file == files[1])
    assert invoke("verify", folder, "--write-known", known, report=report).code == 1
    assert invoke("verify", folder, "--known", known).code == 0
    assert invoke("verify", folder, "--known", known, "--require").code == 1
    answer(files[0], 0)
    assert invoke("verify", folder, "--known", known, "--require").code == 0
    answer(files[2], 1)
    assert invoke("verify", folder, "--known", known).code == 1
    assert "Does not conform: 1 fail." in invoke("verify", folder, "--failed", report).text
    answer(files[1], 0)
    assert invoke("verify", folder, "--failed", report).code == 0
    (folder / "outputs" / files[1].name).unlink()
    assert invoke("verify", folder, "--failed", report).code == 2


def read(tmp_path, line):
    (tmp_path / "known.txt").write_text(f"Format 2\r\nseed 3\r\n{line}\r\n", "utf-8")
    return read_known(tmp_path / "known.txt")


def test_a_line_as_people_type_it(tmp_path):
    (entry,) = read(tmp_path, "\tpad/*\u00a0ERROR  Says=\u201cKeyError: no\u201d#why  not")
    assert (entry.pattern, entry.reason, entry.seed) == ("pad/*", "why not", 3)
    assert entry.failure == Failure(Status.ERROR, says="KeyError: no")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("eror", "did you mean error"),
        ("fail tensor=y", "did you mean tensors"),
        ("fail tensors=y, grad_x", "KEY=VALUE"),
        ("fail within=1,000", "a number such as"),
        ("fail cause=a cause=b", "given twice"),
        ('error says="no', "quotation"),
    ],
)
def test_a_bad_line_is_named(tmp_path, text, words):
    with pytest.raises(InputError, match=f"line 3: .*{words}"):
        read(tmp_path, f"pad/* {text} # why")


def test_a_rerun_of_some_cases_lists_no_other(tmp_path):
    some = "if x.ndim in (3, 5): return right(x) + np.float32(1e-4)"
    check(tmp_path, hswish(some))
    known = tmp_path / "known.txt"
    invoke("check", "--failed", tmp_path / "run0" / "report.json", "--write-known", known)
    ran = check(tmp_path, hswish(some.replace("3, 5", "3, 4, 5")), "--known", known)
    assert (ran.cases("known"), ran.cases("fail")) == (["rank=3", "rank=5"], ["rank=4"])


def test_a_backends_name_may_hold_a_slash(tmp_path):
    body = "    name = 'acme/npu v2'\n" + hswish(OFF)
    assert check(tmp_path, body, "--write-known", tmp_path / "known.txt").code == 1
    assert check(tmp_path, body, "--known", tmp_path / "known.txt").code == 0


def test_a_listed_exception_does_not_cover_one_that_comes_by_chance(tmp_path):
    listed = "if x.ndim == 5: raise KeyError('no')"
    known, once = written(tmp_path, listed), str(tmp_path / "once")
    first = f"not os.path.exists({once!r}) and not os.mkdir({once!r})"
    chance = f"if x.ndim == 3 and {first}: raise KeyError('no')"
    ran = check(tmp_path, hswish(listed, chance), "--known", known)
    assert ran.cases("known") == ["rank=5"] and ran.code == 1


def test_a_slip_that_verify_listed_covers_no_garbage_at_another_seed(tmp_path):
    def verify(seed, error, *options):
        folder = tmp_path / f"{seed}-{error}"
        filters = "--op", "relu", "--stratum", "attrs", "--dtype", "float32", "--seed", seed
        invoke("export", folder, *filters)
        (folder / "outputs").mkdir()
        for file in (folder / "cases").iterdir():
            x = load_file(file)["x"]
            y = np.maximum(x, 0) + np.float32(error * (x.ndim > 3))
            save_file({"y": np.asarray(y)}, folder / "outputs" / file.name)
        return invoke("verify", folder, *options, tmp_path / "known.txt").code

    assert verify(0, 1e-5, "--write-known") == 1
    assert (verify(1, 1e-5, "--known"), verify(1, 1, "--known")) == (0, 1)


def test_a_new_fault_shows_where_another_seed_samples_other_shapes(tmp_path):
    sampled = "    compiles_shapes = True\n"
    slip = "if x.size > 20: return right(x) + np.float32(1e-5)"
    known, strata = tmp_path / "known.txt", {"strata": ["sizes"]}
    assert check(tmp_path, sampled + hswish(slip), "--write-known", known, **strata).code == 1
    options = "--known", known, "--seed", 1
    ran = check(tmp_path, sampled + hswish(slip), *options, **strata)
    assert ran.code == 0 and ran.cases("known")
    gross = sampled + hswish(slip.replace("1e-5", "9"))
    assert not check(tmp_path, gross, *options, **strata).cases("known")
