"""Whether an opaque function computes what a recorded one does, but for rounding."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opspec.adapter_kit.arguments import Function
from opspec.adapter_kit.findings import ZEROS_PASS, Findings, Sides, with_spelled_gradients
from opspec.adapter_kit.runs import Runs, Trial, gradient_of
from opspec.graph.carry import gap
from opspec.graph.judging import Judged
from opspec.graph.recomputing import ordinary
from opspec.graph.symbols import Symbol
from opspec.spec.distances import distance
from opspec.spec.dtypes import FORMATS, HALVES, widen
from opspec.spec.rounding import ROUNDS_ONCE
from opspec.trace import Trace
from opspec.trace.bounded import Bounded
from opspec.trace.calls import CONSTANT, INPUT, OUTPUT
from opspec.trace.program import Program
from opspec.trace.upcasts import drop_upcasts, upcast_type

# How many roundings of its norm a kernel may lose by not following the reference's upcasts.
# Sums are held in float32, so there a long one loses far more than in a half type.
_HALF_ROUNDINGS, _FLOAT32_ROUNDINGS = 4, 256
# A gradient with fewer elements, each a sum, may have a small norm by chance.
_FEWEST = 16
# A tensor with so many elements that is so many times further off than the reference is suspect.
_MANY, _FURTHER = 256, 3
# Another formula may err by so many roundings of a tensor's ordinary elements, in any element.
_OTHER_FORMULA = 8


class _Held(NamedTuple):
    """A kernel's tensors, and the reference's own, against one bound."""

    fused: dict[str, Judged]
    plain: dict[str, Judged]
    blind: dict[str, str]


class Reference(Runs):
    """A function on one set of inputs. `recorded` stands in if it cannot be recorded as it is."""

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Any],
        titles: tuple[str, str] = ("the kernel", "the reference"),
        recorded: Function | None = None,
    ) -> None:
        super().__init__(function, inputs, titles)
        self._recorded = recorded or function
        # How many tensors need a gradient and are no input. Known after `findings`.
        self.trained_elsewhere = 0

    def findings(
        self, trials: Sequence[Trial], accuracy: Sequence[str] = (), same_draws: bool = False
    ) -> list[Findings[str]]:
        """`same_draws` says that the kernels draw the same random numbers as the reference."""
        if all(trial.misfits for trial in trials):
            return [Findings(faults=trial.misfits) for trial in trials]

        def attempt(spells_gradients: bool) -> list[Findings[str]]:
            trace = self.record(self._recorded, spells_gradients)
            self.trained_elsewhere = sum(x.op == CONSTANT and x.followed for x in trace._nodes)
            return self._by_trace(trace, trials, (*accuracy, *trace._summary.accuracy), same_draws)

        return with_spelled_gradients(attempt)

    def _by_trace(
        self, trace: Trace, trials: Sequence[Trial], accuracy: Sequence[str], same_draws: bool
    ) -> list[Findings[str]]:
        """Many references widen their inputs to be right, and do not mean that a kernel must."""

        def held(dtype: str | None) -> list[_Held]:
            return self._held(Program.of(trace), dtype, trials, accuracy, same_draws)

        dtype = None if ROUNDS_ONCE in accuracy else upcast_type(Program.of(trace))
        first = held(dtype)
        unsettled = [self._unsettled(one, dtype) if dtype else [] for one in first]
        strict = held(None) if any(unsettled) else first
        found = []
        for trial, one, other, names in zip(trials, first, strict, unsettled, strict=True):
            fused = one.fused | {name: other.fused[name] for name in names}
            plain = one.plain | {name: other.plain[name] for name in names}
            found.append(self._concluded(trial, _Held(fused, plain, one.blind)))
            for name in found[-1].faults.keys() & names:
                if name in one.fused and not one.fused[name].is_wrong:
                    found[-1].faults[name].append(
                        f"rounding to {dtype} where {self.titles[1]} casts to a wider type would "
                        "explain it; to allow that, leave those casts out"
                    )
        return found

    def _unsettled(self, held: _Held, dtype: str) -> list[str]:
        """The tensors that must be judged with the reference's upcasts in place."""
        most = FORMATS[dtype].u * (_HALF_ROUNDINGS if dtype in HALVES else _FLOAT32_ROUNDINGS)
        found = []
        for name, x in held.fused.items():
            is_output = name in self.outputs
            if is_output and x.actual.dtype.name != dtype:
                found.append(name)
            elif not x.is_wrong and not x.is_nought:
                is_far = x.distance > most and (is_output or x.actual.size >= _FEWEST)
                found += [name] * (is_far or x.has_free_elements or x.passes_zeros)
        return found

    def _held(
        self,
        program: Program,
        narrowed_to: str | None,
        trials: Sequence[Trial],
        accuracy: Sequence[str],
        same_draws: bool,
    ) -> list[_Held]:
        wanted = {name for trial in trials for name in trial.arrays}

        def symbols(kind: str, names: Iterable[str]) -> dict[str, Symbol]:
            found = {node.name: x for node, x in program.of_kind(kind).items()}
            pairs = ((name, found.get(str(number))) for number, name in enumerate(names))
            return {name: x for name, x in pairs if x and name in wanted}

        if narrowed_to:
            drop_upcasts(program, narrowed_to)
        gradients = symbols(INPUT, map(gradient_of, self.named))
        bounded = Bounded(program, symbols(OUTPUT, self.outputs), gradients, same_draws=same_draws)
        sides = [*(trial.arrays for trial in trials), self.arrays]
        *fused, plain = bounded.judge(sides, self.grads if gradients else {}, accuracy)
        return [_Held(one, plain, bounded.blind) for one in fused]

    def _concluded(self, trial: Trial, held: _Held) -> Findings[str]:
        (fused, plain, blind), (tested, reference) = held, self.titles
        found: Findings[str] = Findings(faults=dict(trial.misfits))
        for name, array in trial.arrays.items():
            sides = Sides(array, self.arrays[name], fused.get(name), plain.get(name))
            is_gradient = name not in self.outputs
            found.add(name, sides, lambda: self.in_float64, blind.get(name), is_gradient)
            is_bounded = name in fused and fused[name].is_wrong and name not in blind
            if name in found.faults and is_bounded:
                found.faults[name].append(self._nearer(fused[name], plain[name]))
                if _is_as_near(fused[name], plain[name]):
                    found.faults[name].append(
                        f"each is off by under {_OTHER_FORMULA} roundings of the tensor's larger "
                        f"elements, so {tested} may only take steps that lose a small one's "
                        f"digits; to allow that, give {reference} those steps"
                    )
        self._confirm(trial, found)
        for name in [x for x in found.shares if x in fused and x not in blind]:
            if _is_doubtful(fused[name], plain[name]):
                del found.shares[name]
                found.undecided[name] = (
                    "a fault is likely, though rounding could just explain it; "
                    f"{self._nearer(fused[name], plain[name])}; try a wider dtype"
                )
        for name in found.faults.keys() - self.outputs if trial.unfollowed else ():
            found.faults[name].append(
                f"no gradient flows back from {' or '.join(trial.unfollowed)} of {tested}; if that "
                f"is meant, detach it in {reference}, or pass inputs that need no gradient"
            )
        for name in trial.other_numbers:
            found.undecided[name] = "it differs, and a Python number has no bound; return a tensor"
        outputs = [fused[name] for name in self.outputs if name in fused]
        if not found.faults and outputs and all(x.passes_zeros for x in outputs):
            found.shares.pop(self.outputs[0], None)
            found.undecided.setdefault(self.outputs[0], ZEROS_PASS)
        return found

    def _confirm(self, trial: Trial, found: Findings[str]) -> None:
        """Rounding shrinks with the type, so a difference that stays in float64 is none."""
        wide = self.widened(trial.kernel) if found.suspected else {}
        for name in [x for x in found.suspected if x in wide]:
            apart = distance(trial.arrays[name], self.arrays[name])
            is_wider = wide[name].dtype != trial.arrays[name].dtype
            has_more_digits = is_wider and (wide[name].astype("float32") != wide[name]).any()
            if has_more_digits and 2 * distance(wide[name], self.in_float64[name]) > apart:
                del found.undecided[name]
                text = found.suspected.pop(name)
                found.faults[name] = [f"no bound covers it, but {text}, and as far in float64"]

    def _nearer(self, fused: Judged, plain: Judged) -> str:
        sides = zip(self.titles, (fused.distance, plain.distance), strict=True)
        (near, small), (far, large) = sorted(sides, key=lambda side: side[1])
        text = f"{near} is nearer to float64: off by {small:.2g} of the norm, {far} by {large:.2g}"
        if small == large:
            text = f"both are as near to float64: off by {small:.2g} of the norm"
        return text + f"; {self.titles[1]} is outside the bound too" * plain.is_wrong


def _is_as_near(fused: Judged, plain: Judged) -> bool:
    """A wrong tensor that is about as accurate as the reference on the whole, as from an FFT."""
    number, value = FORMATS.get(fused.expected.dtype), fused.expected.value
    if not number or plain.is_wrong:
        return False
    if not 0 < fused.distance <= _FURTHER * max(plain.distance, number.u):
        return False
    with np.errstate(all="ignore"):
        errors = gap(widen(fused.actual), value)[fused.shares > 1]
    return bool(errors.size and errors.max() <= _OTHER_FORMULA * number.u * ordinary(value))


def _is_doubtful(fused: Judged, plain: Judged) -> bool:
    """A half tensor within its bound, yet further off than correct kernels are found to be."""
    dtype = fused.expected.dtype
    if dtype not in HALVES or not fused.averages or fused.actual.size < _MANY:
        return False
    is_far = fused.distance > _HALF_ROUNDINGS * FORMATS[dtype].u
    if not is_far or fused.is_nought or fused.distance < _FURTHER * plain.distance:
        return False
    return fused.averages.is_noisier(fused.actual, fused.expected.bound)
