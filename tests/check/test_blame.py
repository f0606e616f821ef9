"""A failure that depends on earlier cases or on chance is reported, and its replay shows it."""

import shlex

import pytest

from opspec_conformance.check import worker
from support.inprocess import check, hswish, invoke

pytestmark = pytest.mark.slow

POISONED = "if self.__dict__.get('bad'): raise RuntimeError('CUDA error: illegal access')"
COUNTS = "self.calls = self.__dict__.get('calls', 0) + 1"


def counting_loads(tmp_path, body):
    return f"    open({str(tmp_path / 'loads')!r}, 'a').write('x')\n{body}"


def loads(tmp_path):
    return len((tmp_path / "loads").read_text())


def at_calls(tmp_path, numbers, action):
    """Counts calls in a file, so that no fresh process repeats the failure."""
    path = repr(str(tmp_path / "calls"))
    return hswish(
        f"open({path}, 'a').write('x')", f"if os.path.getsize({path}) in {numbers}: {action}"
    )


def replayed(ran):
    (group,) = ran.report["groups"]
    return invoke(*shlex.split(group["replay"])[1:])


@pytest.mark.parametrize("rank", [0, 2], ids=["later", "first"])
@pytest.mark.parametrize("silent", [False, True], ids=["at once", "in the next call"])
def test_only_the_case_that_ruins_the_process_fails(tmp_path, rank, silent):
    poisons = f"self.bad = self.__dict__.get('bad') or x.ndim == {rank}"
    ran = check(tmp_path, hswish(*((POISONED, poisons) if silent else (poisons, POISONED))))
    assert (ran.code, ran.cases("error")) == (1, ["rank=0" if rank == 0 else "default"])
    assert replayed(ran).code == 1
    assert invoke("check", "--failed", tmp_path / "run0" / "report.json").code == 1


@pytest.mark.parametrize("condition", ["True", "x.ndim == 4"])
def test_a_backend_that_plainly_raises_is_seldom_loaded_again(tmp_path, condition):
    body = counting_loads(tmp_path, hswish(f"if {condition}: raise KeyError(x.size)"))
    ran = check(tmp_path, body, strata=("attrs", "memory"))
    assert len(ran.cases("error")) > 20 and loads(tmp_path) <= 4


@pytest.mark.parametrize("action", ["os.abort()", "raise KeyError", "return x"])
def test_the_replay_runs_the_earlier_cases_too(tmp_path, action):
    ran = check(tmp_path, hswish(COUNTS, f"if self.calls == 5: {action}"))
    assert "+earlier-cases" in ran.report["groups"][0]["replay"]
    assert replayed(ran).code == 1
    assert invoke("check", "--failed", tmp_path / "run0" / "report.json").code == 1


@pytest.mark.parametrize("action", ["os.abort()", "raise KeyError", "return x"])
def test_what_happens_only_once_is_still_a_failure(tmp_path, action):
    ran = check(tmp_path, at_calls(tmp_path, [3], action))
    assert ran.code == 1 and "process-damaged" not in ran.text


@pytest.mark.parametrize(("calls", "code"), [([3], 0), ([3, 25], 1)])
def test_a_hang_that_does_not_repeat_is_noted_and_two_fail(tmp_path, calls, code):
    ran = check(tmp_path, at_calls(tmp_path, calls, "time.sleep(600)"), "--timeout", 2)
    assert (ran.code, len(ran.cases("timeout"))) == (code, 2 * code)
    assert ("a worker was lost" in ran.text) == (code == 0)


def test_hangs_in_two_shards_fail_their_merge(tmp_path):
    for shard in ("1/2", "2/2"):
        (tmp_path / "calls").write_text("")
        body = at_calls(tmp_path, [2], "time.sleep(600)")
        assert check(tmp_path, body, "--timeout", 2, "--shard", shard).code == 0
    assert invoke("merge", *tmp_path.glob("run*/report.json")).code == 1


@pytest.mark.parametrize(
    ("device", "when", "retired"),
    [("cuda", "== 1", False), ("cuda", "== 3", False), ("cpu", "== 3", True)],
)
def test_loading_a_library_retires_no_worker(tmp_path, monkeypatch, device, when, retired):
    monkeypatch.setattr(worker, "_RETIRE_BYTES", 0)
    monkeypatch.setattr(worker, "_LIBRARY_BYTES", 40 << 20)
    grows = hswish(
        "assert os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] == 'false'",
        COUNTS,
        f"if self.calls {when}: self.library = np.ones(10 << 20)",
    )
    assert check(tmp_path, counting_loads(tmp_path, f"    device = {device!r}\n{grows}")).code == 0
    assert (loads(tmp_path) > 1) == retired
