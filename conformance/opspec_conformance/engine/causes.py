"""Hold the theories of an op's faults against one call's results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from itertools import combinations

import numpy as np

from opspec.errors import SpecError
from opspec.expected import Expected, is_gradient
from opspec.spec.call import Call
from opspec.spec.chain import Chain
from opspec.spec.dtypes import FORMATS, Array, round_to, widen
from opspec.spec.rounding import FAST_MATH
from opspec_conformance.causes.catalogue import theories_of
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import (
    Expect,
    Prediction,
    Stage,
    Tensors,
    Theory,
    evaluate,
    moved,
)
from opspec_conformance.engine.controls import stages_alone
from opspec_conformance.engine.judge import Results, expected_for, judge
from opspec_conformance.engine.outcome import Finding, Kind

# A fit counts as proof when the odds against luck are two to this power.
PROOF_BITS = 10.0
# What a model raises when it does not apply: an absent input, a shape that does not fit.
_DOES_NOT_APPLY = (ValueError, LookupError, TypeError, ZeroDivisionError)
_MOST_AT_ONCE = 4  # accepted causes in one call
_WEIGHED_ELEMENTS = 4096


class Relation(Enum):
    FITS = auto()  # it predicts every wrong tensor
    REFUTED = auto()  # it predicts a wrong result, and the backend's is another
    SILENT = auto()


@dataclass(frozen=True)
class Weight:
    relation: Relation
    bits: float = 0.0  # how unlikely a fit is by luck


def predict(
    theories: Sequence[Theory], call: Call, actual: Tensors, expect: Expect
) -> Prediction | None:
    """The results under all these theories at once. None if one of them does not apply."""
    applied: set[Theory] = set()

    def under(theory: Theory, inner: Expect, one: Call) -> Prediction:
        found = theory.model(one, actual, inner)
        if found is None:
            return inner(one)
        applied.add(theory)
        return found

    for theory in sorted(theories, key=lambda theory: theory.stage):
        expect = partial(under, theory, expect)
    try:
        with np.errstate(all="ignore"):
            found = expect(call)
    except _DOES_NOT_APPLY:
        return None
    return found if len(applied) == len(theories) else None


class Trial:
    """One call's results, for theories to explain.

    A wrong forward pass explains wrong gradients, so only the first wrong pass is looked at.
    """

    def __init__(
        self,
        call: Call,
        results: Results,
        faults: Sequence[Finding],
        accuracy: Sequence[str],
        expected: Mapping[str, Expected] | None = None,
        both_passes: bool = False,
    ) -> None:
        forward = [fault for fault in faults if not is_gradient(fault.tensor)]
        self.faults = faults if both_passes else forward or faults
        passes = {is_gradient(fault.tensor) for fault in self.faults}
        self.call, self._accuracy = call if True in passes else replace(call, grad=None), accuracy
        self.actual = {
            name: np.asarray(array)
            for name, array in results.items()
            if array is not None and (both_passes or is_gradient(name) in passes)
        }
        expected = expected or expected_for(self.call, None, accuracy)
        self.right = {k: v for k, v in expected.items() if True in passes or not is_gradient(k)}

    @cached_property
    def is_open(self) -> bool:
        """Whether any theory could apply: none is about a missing tensor or its type."""
        return all(
            fault.kind not in (Kind.MISSING, Kind.EXTRA, Kind.DTYPE)
            and self.right[fault.tensor].dtype in FORMATS
            for fault in self.faults
        )

    def _expect(self, call: Call) -> Prediction:
        return self.right if call is self.call else expected_for(call, None, self._accuracy)

    def _expect_roughly(self, call: Call) -> Prediction:
        """Bounds cost most of the reference's time, so these are the spec's own, or none."""
        if call is self.call:
            return self.right
        found = {}
        for name, value in evaluate(call).items():
            like = self.right[name]
            bound = like.bound if like.bound.shape == value.shape else np.zeros(value.shape)
            found[name] = Expected(value, bound, like.dtype)
        return found

    def may_fit(self, theory: Theory) -> bool:
        """A quick test: whether the theory comes closer than the spec on the worst element."""
        if not self.is_open:
            return False
        fault = self.faults[0]
        found = predict([theory], self.call, self.actual, self._expect_roughly) or {}
        other, got = found.get(fault.tensor), self.actual[fault.tensor]
        if other is None or other.value.shape != got.shape:
            return False
        if not fault.position or theory.proven:
            return True
        value, stored = (
            other.value[fault.position],
            round_to(other.value[fault.position], other.dtype),
        )
        if not np.isfinite([fault.actual, fault.expected, value]).all():
            return bool(np.isfinite(float(stored)) == np.isfinite(fault.actual))
        return bool(abs(value - fault.actual) < abs(fault.expected - fault.actual))

    def is_beyond(self, theory: Theory) -> bool:
        """Whether the cause turns this into a call that the spec refuses: any result may come."""
        try:
            with np.errstate(all="ignore"):
                theory.model(self.call, self.actual, lambda call: self.right)
        except _DOES_NOT_APPLY as error:
            return theory.stage is Stage.INPUTS and isinstance(error, SpecError)
        return False

    def weigh(self, theory: Theory) -> Weight:
        found = predict([theory], self.call, self.actual, self._expect) if self.is_open else None
        if found is None:
            return Weight(Relation.SILENT)
        found, wrong = self.right | found, {fault.tensor for fault in self.faults}
        # Each gradient may have a kernel of its own, so a right one says nothing of the others.
        names = [k for k in self.actual if k in wrong or (k in found and not is_gradient(k))]
        # A fit by a loose bound is no refutation, and earns no bits.
        misfits = [f.tensor for f in judge(found, {k: self.actual[k] for k in names}) if not f.ok]
        if any(differ(self.right[name], found[name]) for name in misfits):
            return Weight(Relation.REFUTED)
        if wrong.intersection(misfits):
            return Weight(Relation.SILENT)
        bits = sum(_bits(self.right[name], found[name], self.actual[name]) for name in wrong)
        tells = theory.tells(self.call)
        return Weight(Relation.FITS, PROOF_BITS if theory.proven else bits * tells)

    def _fits(self, name: str, other: Expected) -> Finding | None:
        """The tensor's finding under `other` if it passes, and not for want of a bound."""
        got, right = self.actual[name], self.right[name]
        (finding,) = judge({name: other}, {name: got})
        if finding.ok and right.value.shape == got.shape:
            unbounded = np.isinf(other.bound) & (right.share_of_bound(got) > 1)
            vacuous = not other.proves_something and other.bound.min() > right.bound.max()
            if unbounded.any() or vacuous:
                return None
        return finding if finding.ok else None

    @cached_property
    def is_within_fast_math(self) -> bool:
        """Whether declaring it would mend the pass. That is a hint: size proves no cause."""
        if not self.is_open or FAST_MATH in self._accuracy or self.call.dtype == "float64":
            return False
        wider = expected_for(self.call, None, (*self._accuracy, FAST_MATH))
        return all(finding.ok for finding in judge(wider, self.actual))

    def candidates(self) -> list[Theory]:
        return [theory for theory in theories_of(self.call.op) if self.may_fit(theory)]

    def causes(self) -> list[Cause]:
        """The cause that the results prove, or those that they cannot tell apart."""
        weights = {theory: self.weigh(theory) for theory in self.candidates()}
        fitting = [theory for theory in weights if weights[theory].relation is Relation.FITS]
        if all(fault.is_of_the_whole for fault in self.faults):
            # With no wrong element to account for, any wider bound would fit.
            fitting = [theory for theory in fitting if theory.proven]
        proved = [theory for theory in fitting if weights[theory].bits >= PROOF_BITS]
        if any(not theory.describes for theory in proved):
            proved = [theory for theory in fitting if not theory.describes]
        return list(dict.fromkeys(theory.cause for theory in proved))

    def accepted(self, ids: Sequence[str]) -> tuple[list[Cause], dict[str, Finding]]:
        """The causes among `ids` that explain wrong tensors whole, and those tensors' findings."""
        op = self.call.op
        known = list(_of_chain(self.call, op) if isinstance(op, Chain) else theories_of(op))
        known = [theory for theory in known if theory.cause.id in ids and theory.sharp]
        causes: dict[Cause, None] = {}
        findings: dict[str, Finding] = {}
        pending = [
            fault.tensor
            for fault in self.faults
            if fault.kind not in (Kind.MISSING, Kind.EXTRA, Kind.DTYPE)
        ]
        for count in range(1, _MOST_AT_ONCE + 1):
            for chosen in combinations(known, count):
                if not pending:
                    return list(causes), findings
                if len({theory.cause for theory in chosen}) < count:
                    continue
                found = predict(chosen, self.call, self.actual, self._expect) or {}
                for name in [name for name in pending if name in found]:
                    if finding := self._fits(name, found[name]):
                        pending.remove(name)
                        findings[name] = replace(finding, accepted=True)
                        causes |= dict.fromkeys(theory.cause for theory in chosen)
        return list(causes), findings


def _of_chain(call: Call, chain: Chain) -> Iterator[Theory]:
    """Its stages' theories, as far as they change only what a stage stores."""
    for stage, alone in zip(chain.stages, stages_alone(call, chain), strict=True):
        names = dict(zip(stage.op.inputs, stage.inputs, strict=True))
        stored = {own: name for own in stage.op.state if (name := names[own]) is not None}
        for theory in theories_of(stage.op) if stored else ():
            model = partial(_stored_otherwise, theory, replace(alone, grad=None), stored)
            yield replace(theory, model=model)


def _stored_otherwise(
    theory: Theory, alone: Call, stored: dict[str, str], call: Call, actual: Tensors, expect: Expect
) -> Prediction | None:
    right, other = expected_for(alone), predict([theory], alone, {}, expected_for)
    if other is None:
        return None
    found = dict(expect(call))
    for own, name in stored.items():
        value = found[name].value + (other[own].value - right[own].value)
        found[name] = moved(found[name], value, other[own].bound)
    return found


def differ(right: Expected, other: Expected) -> bool:
    """Whether no result can meet both."""
    if right.value.shape != other.value.shape:
        return True
    with np.errstate(all="ignore"):
        both = replace(right, bound=right.bound + other.bound)
        return bool((both.share_of_bound(round_to(other.value, right.dtype)) > 1).any())


def spoils(theory: Theory, call: Call, names: Sequence[str], accuracy: Sequence[str]) -> bool:
    """Whether a backend with this cause would have to get one of these tensors wrong."""
    right = expected_for(call, names, accuracy)
    call = call if any(map(is_gradient, right)) else replace(call, grad=None)
    actual = {name: round_to(item.value, item.dtype) for name, item in right.items()}
    found = predict(
        [theory], call, actual, lambda c: right if c is call else expected_for(c, None, accuracy)
    )
    return found is not None and any(differ(right[k], found[k]) for k in names if k in found)


def _bits(right: Expected, other: Expected, actual: Array) -> float:
    """How unlikely it is that errors of this size land within `other`'s bound by luck."""
    got, same_shape = widen(actual), right.value.shape == actual.shape
    with np.errstate(all="ignore"):
        wrong = right.share_of_bound(actual) > 1 if same_shape else np.ones(actual.shape, bool)
        wrong &= np.isfinite(other.bound)
        error = np.abs(got - right.value if same_shape else got)[wrong][:_WEIGHED_ELEMENTS]
        got, bound = got[wrong][:_WEIGHED_ELEMENTS], other.bound[wrong][:_WEIGHED_ELEMENTS]
        width = np.maximum(bound, FORMATS[other.dtype].u * np.abs(got))
        bits = np.clip(np.nan_to_num(np.log2(error / width) - 1, nan=PROOF_BITS), 0, PROOF_BITS)
    # Any fault can give zeros and small integers, and one value says no more for being repeated.
    plain = (got == 0) | ~np.isfinite(got)
    bits = np.where((np.abs(got) < 1024) & (np.rint(got) == got), np.minimum(bits, 4), bits)
    _, distinct = np.unique(got[~plain], return_index=True)
    # Infinities and NaN are evidence only by where they lie, among right values.
    pattern = (plain & ((got == 0) | ~wrong.all())).sum()
    return float(bits[~plain][distinct].sum() + pattern + 4 * (not same_shape))
