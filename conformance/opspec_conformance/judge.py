"""The verdict on what a backend computed for one problem."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec.dtypes import Array, name_of
from opspec.expected import Expected, expect
from opspec_conformance.problem import Problem


@dataclass(frozen=True)
class Finding:
    """How one output or gradient compares, told by its worst element."""

    tensor: str
    share: float  # of the bound; above 1 is a fault
    kind: str = "value"  # or "nan", "shape", "dtype", "missing" or "extra"
    note: str = ""
    position: tuple[int, ...] = ()
    expected: float = 0.0
    actual: float = 0.0
    bound: float = 0.0
    wrong: int = 0
    size: int = 0
    informative: bool = True

    @property
    def ok(self) -> bool:
        return self.share <= 1

    def describe(self) -> str:
        if self.note:
            return f"{self.tensor}: {self.note}"
        place = f"{self.tensor}{list(self.position)}" if self.position else self.tensor
        digits = 9 if abs(self.actual - self.expected) > 1e-8 * abs(self.expected) else 17
        bound = f"bound {self.bound:.2g}" if self.bound else "must be exact"
        text = (
            f"{place}: expected {self.expected:.{digits}g}, got {self.actual:.{digits}g}, {bound}"
        )
        return text if self.ok else f"{text} ({self.wrong} of {self.size} wrong)"


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...]

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if not finding.ok)

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def vacuous(self) -> bool:
        """It passed, but so would nearly any answer."""
        return self.ok and not any(finding.informative for finding in self.findings)

    @property
    def worst_share(self) -> float:
        return max((finding.share for finding in self.findings), default=0.0)


def expected_for(
    problem: Problem, names: Any = None, accuracy: Sequence[str] = ()
) -> dict[str, Expected]:
    """The problem's expected tensors. Gradients are skipped if `names` has none."""
    wanted = names is None or any(name.startswith("grad_") for name in names)
    grad = problem.grad if wanted else None
    return expect(problem.op, problem.inputs, problem.attrs, grad, accuracy)


def judge(problem: Problem, actual: Mapping[str, Any], accuracy: Sequence[str] = ()) -> Verdict:
    """Judge each tensor that `actual` names."""
    return compare(expected_for(problem, actual, accuracy), actual)


def compare(expected: Mapping[str, Expected], actual: Mapping[str, Any]) -> Verdict:
    return Verdict(
        tuple(
            _finding(name, expected.get(name), array)
            for name, array in actual.items()
            if name in expected or array is not None
        )
    )


def _finding(name: str, expected: Expected | None, actual: Array | None) -> Finding:
    if expected is None:
        return Finding(name, np.inf, "extra", "expected None, as no such input came in")
    if actual is None:
        return Finding(name, np.inf, "missing", "expected a tensor, got None")
    actual = np.asarray(actual)
    if actual.shape != expected.value.shape:
        note = f"expected shape {list(expected.value.shape)}, got {list(actual.shape)}"
        return Finding(name, np.inf, "shape", note)
    if name_of(actual.dtype) != expected.dtype:
        note = f"expected dtype {expected.dtype}, got {actual.dtype.name}"
        return Finding(name, np.inf, "dtype", note)
    if actual.size == 0:
        return Finding(name, 0.0)
    shares = expected.share_of_bound(actual)
    worst = np.unravel_index(shares.argmax(), shares.shape)
    share, value, got = float(shares[worst]), float(expected.value[worst]), float(actual[worst])
    return Finding(
        name,
        share,
        "nan" if share > 1 and np.isnan(value) != np.isnan(got) else "value",
        position=tuple(map(int, worst)),
        expected=value,
        actual=got,
        bound=float(expected.bound[worst]),
        wrong=int((shares > 1).sum()) if share > 1 else 0,
        size=actual.size,
        informative=expected.proves_something,
    )
