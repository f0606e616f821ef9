"""The conformance cases as pytest tests. It loads with every pytest run, so it imports lazily.

@pytest.mark.opspec("mine.py:Mine", ops=["hswish"])
def test_conformance(opspec_case):
    opspec_case.check()
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest


@dataclass(frozen=True)
class Case:
    """One case on one backend."""

    id: str
    _backend: Any
    _sketch: Any
    _excuses: Any
    _accept: Sequence[str] = ()
    _bystanders: Collection[str] = ()  # ops whose faults are no finding against another op's chain
    _require: bool = False
    _has_gradients: bool = False

    def check(self) -> None:
        """Pass, fail with the cause, skip if unsupported, or xfail if it is known or accepted."""
        from opspec_conformance.check.chains import blamed_on
        from opspec_conformance.check.require import required
        from opspec_conformance.engine.assess import Assessor
        from opspec_conformance.engine.outcome import Status
        from opspec_conformance.reporting.text import plain

        call = self._sketch.build(self._backend.graph_modes)
        outcome = Assessor(call, accept=self._accept).attempt(self._backend)
        if outcome.culprit and outcome.culprit in {*self._bystanders} - {self._sketch.op}:
            outcome = blamed_on(outcome.culprit)
        if self._require:
            outcome = required(outcome, self._has_gradients and call.grad is not None)
        if outcome.status is Status.UNSUPPORTED:
            pytest.skip(f"unsupported: {outcome.message}")
        if outcome.status is Status.VACUOUS:
            pytest.skip("the bound of this case proves nothing")
        if outcome.status is Status.ACCEPTED:
            pytest.xfail(f"accepted: {outcome.message}")
        if (excused := self._excuses.apply(self.id, outcome, self._again)).status is Status.KNOWN:
            pytest.xfail(excused.message)
        if outcome.is_bad:
            pytest.fail(plain(f"{outcome.title}\n{call}\n{outcome.message}"), pytrace=False)

    def _again(self, seed: int | None) -> Any:
        from opspec_conformance.cases.plan import Selection, plan
        from opspec_conformance.engine.assess import Assessor

        seed = self._sketch.seed if seed is None else seed
        (sketch,) = plan(Selection(cases=[self.id], seed=seed), [self._sketch.dtype])
        call = sketch.build(self._backend.graph_modes)
        return Assessor(call, accept=self._accept).attempt(self._backend)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--opspec-seed", type=int, default=0, help="seed of the conformance cases")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "opspec(backend, ops=(), dtypes=(), strata=(), known=None, accept=(), require=False): "
        "give the opspec_case argument each conformance case of the backend",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opspec_case" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("opspec")
    if marker is None:
        raise pytest.UsageError("a test that takes opspec_case needs @pytest.mark.opspec(BACKEND)")
    seed, folder = metafunc.config.getoption("opspec_seed"), metafunc.definition.path.parent
    cases = _cases(seed, folder, *marker.args, **marker.kwargs)
    if not cases:
        raise pytest.UsageError("@pytest.mark.opspec selects no case that the backend implements")
    metafunc.parametrize("opspec_case", cases, ids=[case.id for case in cases])


def _located(file: str | Path, folder: Path) -> Path:
    """Beside the test, or else from the working folder."""
    return folder / file if (folder / file).exists() else Path(file)


def _cases(
    seed: int,
    folder: Path,
    backend: Any,
    ops: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    strata: Sequence[str] = (),
    known: str | Path | None = None,
    accept: Sequence[str] = (),
    require: bool = False,
) -> list[Case]:
    import opspec
    from opspec_conformance.cases.plan import Selection, plan
    from opspec_conformance.causes.catalogue import acceptable
    from opspec_conformance.check.excuse import Excuses
    from opspec_conformance.check.known import read_known
    from opspec_conformance.workers.target import Profile

    if isinstance(backend, str):
        file, _, name = backend.rpartition(":")
        backend = f"{_located(file, folder)}:{name}" if file.endswith(".py") else backend
    known = None if known is None else _located(known, folder)
    loaded = opspec.load(backend).backend
    profile, entries = Profile.of(loaded), read_known(known)
    ops, dtypes, strata = ([one] if isinstance(one, str) else one for one in (ops, dtypes, strata))
    selection = Selection(ops or profile.ops, dtypes, strata, seed=seed)
    excuses, accept = Excuses(entries, profile.name, seed), acceptable(accept)
    sketches = plan(selection, profile.dtypes, bool(profile.graph_modes))
    sketches = [sketch for sketch in sketches if sketch.wanted is None or profile.has_vjp]
    if require and (lacking := [dtype for dtype in dtypes if dtype not in profile.dtypes]):
        raise pytest.UsageError(f"{profile.name} does not declare {' or '.join(lacking)}")
    if not require and not any(sketch.op in profile.ops for sketch in sketches):
        return []
    bystanders = {
        op
        for op in profile.ops
        if op not in selection.ops or any(entry.may_match(profile.name, op) for entry in entries)
    }
    settings = excuses, accept, bystanders, require, profile.has_gradients
    return [Case(sketch.id, loaded, sketch, *settings) for sketch in sketches]
