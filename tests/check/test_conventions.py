"""A backend with a convention, and then a second fault, through every command that judges it."""

import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.commands import backend_file, run
from support.inprocess import invoke

ACCEPT = "--accept", "nan-dropped"
VALUES = "--op", "relu", "--dtype", "float32", "--stratum", "values"


def relu(folder, wrong="0"):
    """A backend that drops NaN, and adds `wrong`."""
    folder.mkdir(exist_ok=True)
    body = f"    def relu(self, x): return np.asarray(np.fmax(x, 0) + np.float32({wrong}))"
    return backend_file(folder, body)


def exported(folder, *filters):
    """A function that writes each case's `y`."""
    assert invoke("export", folder, *filters).code == 0
    (folder / "outputs").mkdir()

    def answer(function):
        for file in (folder / "cases").iterdir():
            y = np.asarray(function(load_file(file)["x"]), np.float32)
            save_file({"y": y}, folder / "outputs" / file.name)

    return answer


def test_verify_groups_accepts_and_lists_a_cause(tmp_path):
    folder, known, report = tmp_path / "export", tmp_path / "known.txt", tmp_path / "report.json"
    answer = exported(folder, *VALUES, "--case", "*/plain-*")
    answer(lambda x: np.fmax(x, 0))
    ran = invoke("verify", folder, "--write-known", known, report=report)
    assert [group["cause_id"] for group in ran.report["groups"]] == ["nan-dropped"]
    assert "cause=nan-dropped" in known.read_text()
    assert invoke("verify", folder, *ACCEPT, "--require").code == 0
    assert invoke("verify", folder, "--known", known).code == 0

    answer(lambda x: np.fmax(x, 0) + np.isnan(x))
    assert invoke("verify", folder, *ACCEPT).code == 1
    assert invoke("verify", folder, "--known", known).code == 1


def test_a_listed_cause_holds_at_another_seed_and_hides_no_second_fault(tmp_path):
    known, options = tmp_path / "known.txt", (*VALUES, "--case", "*/plain-*", "--jobs", 1)
    assert invoke("check", relu(tmp_path), *options, "--write-known", known).code == 1
    entries = [line for line in known.read_text().splitlines() if "relu" in line]
    assert entries and all("cause=nan-dropped" in line for line in entries)
    options += "--known", known, "--seed", 1
    assert invoke("check", relu(tmp_path), *options).code == 0
    only_where_listed = relu(tmp_path / "other", "1e-3 * np.isnan(x).any()")
    assert invoke("check", only_where_listed, *options).code == 1


def test_a_saved_case_replays_and_is_accepted(tmp_path):
    backend = relu(tmp_path)
    assert invoke("check", backend, *VALUES, "--jobs", 1, "--save", tmp_path / "saved").code == 1
    (case,) = (tmp_path / "saved").glob("*.safetensors")
    assert invoke("replay", case, backend).code == 1
    assert invoke("replay", case, backend, *ACCEPT).code == 0
    assert invoke("replay", case, relu(tmp_path / "other", 1), *ACCEPT).code == 1
    forward_only = backend_file(tmp_path, "    def relu(self, x): return np.maximum(x, 0)")
    ran = invoke("replay", case, forward_only)
    assert (ran.code, "no gradients" in ran.text) == (0, True)
    assert "no gradients" not in invoke("replay", case, "numpy").text


def test_a_saved_script_leaves_out_what_was_accepted(tmp_path):
    def backend(gradient):
        body = "    def relu(self, x): return np.asarray(np.fmax(x, 0))\n"
        return backend_file(tmp_path, f"{body}    def relu_grad(self, g, x): return ({gradient},)")

    wrong = backend("np.where(x > 0, g + np.isnan(x).any(), 0 * g)")
    arguments = "--case", "relu/float32/values/plain-x-nan-body", "--save", tmp_path / "saved"
    assert invoke("check", wrong, *ACCEPT, *arguments).code == 1
    (script,) = (tmp_path / "saved").glob("*.py")
    assert run(script, program=[sys.executable]).stderr.startswith("grad_x")
    backend("np.where(x > 0, g, 0 * g)")
    assert run(script, program=[sys.executable]).returncode == 0


def test_require_keeps_what_was_accepted_and_saves_no_script_that_passes(tmp_path):
    body = (
        "    def relu(self, x): return np.asarray(np.fmax(x, 0))\n    hswish = hswish_grad = relu"
    )
    arguments = "--case", "relu/*/plain-x-nan-body", "--require", "--save", tmp_path / "saved"
    ran = invoke("check", backend_file(tmp_path, body), *ACCEPT, *arguments)
    assert (ran.code, "no result needed it" in ran.text) == (1, False)
    assert not list(tmp_path.glob("saved/*"))


@pytest.fixture
def one_op(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([np.nan, -1, 2]))
    return lambda *more: invoke("compare", "--op", "relu", tmp_path / "x.npy", *more)


def test_one_op_accepts(tmp_path, one_op):
    assert one_op("--on", relu(tmp_path)).code == 1
    assert one_op("--on", relu(tmp_path), *ACCEPT).code == 0
    assert one_op("--on", relu(tmp_path / "other", 1), *ACCEPT).code == 1


def test_one_op_is_undecided_on_what_was_asked_and_not_judged(tmp_path, one_op):
    lacks_it = backend_file(tmp_path, "    def hswish(self, x): return right(x)")
    ran = one_op("--on", "numpy", "--on", lacks_it)
    assert (ran.code, "Undecided" in ran.text) == (2, True)
    np.save(tmp_path / "g.npy", np.float32([1, 2, 3]))
    grad = f"grad={tmp_path / 'g.npy'}"
    ran = one_op(grad, "--on", relu(tmp_path / "other"), *ACCEPT)
    assert (ran.code, "no gradients" in ran.text) == (2, True)
    assert one_op(grad, "--on", "numpy").code == 0


ON_TORCH = """
import opspec_torch, torch

class Mine(opspec_torch.Backend):
    name, dtypes = "mine", ("float32",)

    def relu(self, x):
        return torch.relu(x) + (x - x.detach()) * (x > 1)
"""


def test_one_op_on_a_frameworks_base_class(tmp_path):
    (tmp_path / "on_torch.py").write_text(ON_TORCH)
    np.savez(tmp_path / "in.npz", x=np.float32([-1, 0.5, 2]), grad=np.float32([1, 2, 3]))
    arguments = "--op", "relu", tmp_path / "in.npz", "--on", f"{tmp_path / 'on_torch.py'}:Mine"
    ran = invoke("compare", *arguments, report=tmp_path / "report.json")
    statuses = {line["tensor"]: line["status"] for line in ran.report["results"]}
    assert (ran.code, statuses) == (1, {"y": "pass", "grad_x": "fail"})


MARKED = """
import pytest
from support.power import FAULTS
from support.sequential import Fusing
import numpy as np

class Leaky(Fusing):
    def relu(self, x):
        return super().relu(x) + np.float32(1)

TESTS = dict(
    accepted=dict(backend={mine!r}, strata=["values"], accept=["nan-dropped"]),
    second=dict(backend={other!r}, strata=["values"], accept=["nan-dropped"]),
    lacking=dict(backend={mine!r}, ops=["relu", "elu"], strata=["attrs"]),
    required=dict(backend={mine!r}, ops=["relu", "elu"], strata=["attrs"], require=True),
    bystander=dict(backend=Leaky, ops="add", strata="chains"),
    listed=dict(backend=Leaky, ops=["add", "relu"], strata=["chains"], known="known.txt"),
    unlisted=dict(backend=Leaky, ops=["add", "relu"], strata=["chains"]),
)
for name in ("relu-before-residual", "second-operand-alone", "weight-cached-by-identity"):
    fault, stratum = FAULTS[name], FAULTS[name].stratum
    TESTS[stratum] = dict(backend=fault.backend, ops=[fault.op], strata=[stratum])
    TESTS[f"sound{{stratum}}"] = TESTS[stratum] | dict(backend=Fusing, require=True)
for name, arguments in TESTS.items():
    mark = pytest.mark.opspec(dtypes=["float32"], **arguments)

    def one(opspec_case):
        opspec_case.check()

    globals()[f"test_{{name}}"] = mark(one)
"""


def marked(tmp_path, text):
    (tmp_path / "test_mine.py").write_text(text)
    options = "-q", "-p", "no:cacheprovider", "--tb=line", "-rA"
    return run("-m", "pytest", tmp_path, *options, cwd=tmp_path.parent, program=[sys.executable])


def test_the_marker_gives_the_verdicts_of_check(tmp_path):
    (tmp_path / "known.txt").write_text("relu/*  # off by one")
    text = MARKED.format(mine=relu(tmp_path), other=relu(tmp_path / "other", "np.isnan(x)"))
    lines = marked(tmp_path, text).stdout.splitlines()

    def tests(status):
        found = (line for line in lines if line.startswith(status))
        return {line.partition("::test_")[2].partition("[")[0] for line in found}

    assert tests("FAILED") == {"second", "required", "unlisted", "chains", "subsets", "updates"}
    assert tests("XFAIL") >= {"accepted"}
    assert tests("PASSED") >= {"bystander", "listed", "soundchains", "soundsubsets", "soundupdates"}


def test_the_marker_does_not_pass_on_nothing(tmp_path):
    mark = f"@pytest.mark.opspec({relu(tmp_path)!r}, ops=['elu'], strata=['attrs'])"
    result = marked(
        tmp_path, f"import pytest\n{mark}\ndef test_it(opspec_case): opspec_case.check()"
    )
    assert result.returncode and "selects no case" in result.stdout
