"""Whether an opaque function computes what a recorded one does, but for rounding."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from opspec.adapter_kit.findings import MORE_TELLING, Findings, apart, beyond_noise, why_vague
from opspec.graph.judging import Judged
from opspec.graph.wording import fault_lines
from opspec.runtime.frameworks import framework_of, owner_of
from opspec.runtime.functions import Flat, Functions, Run
from opspec.spec.distances import same_bits
from opspec.spec.dtypes import Array, round_to
from opspec.spec.op import describe
from opspec.trace.bounded import Bounded
from opspec.trace.calls import INPUT, OUTPUT
from opspec.trace.containers import leaves_of
from opspec.trace.program import Program
from opspec.trace.tensors import to_array


class Matching:
    """One set of inputs, for a `kernel` and a `reference`. `titles` are what messages call them.

    `recorded` stands in for a reference that cannot be recorded as it is.
    """

    def __init__(
        self,
        kernel: Callable[..., Any],
        reference: Callable[..., Any],
        inputs: Sequence[Any],
        titles: tuple[str, str] = ("the kernel", "the reference"),
        recorded: Callable[..., Any] | None = None,
    ) -> None:
        self._inputs, self._titles = tuple(inputs), titles
        self._functions, self._named = _tensors_of(self._inputs, reference)
        self._tensors = list(self._named.values())
        self._grads: dict[str, Array] = {}
        self._written: list[str] = []
        self._names: list[str] = []
        self._reference = self._flat(reference, decides=True)
        self._recorded = self._flat(recorded or reference)
        self._plain = self._functions.run(self._reference, self._tensors, self._seed)
        self._outputs = self._names
        if not self._outputs:
            raise TypeError(f"{titles[1]} returns no tensor, and changes none of its inputs")
        self._fused = self._functions.run(self._flat(kernel), self._tensors, self._seed_again)
        self._misfits = self._find_misfits()
        both = self._plain.gradients is not None and self._fused.gradients is not None
        self._wanted = list(self._plain.gradients or ()) if both and self._grads else []

    @property
    def arrays(self) -> dict[str, Array]:
        """The kernel's results and gradients."""
        return self._arrays(self._fused)

    @property
    def is_bit_for_bit(self) -> bool:
        if self._misfits:
            return False
        plain = self._arrays(self._plain)
        return all(same_bits(x, plain[name]) for name, x in self.arrays.items())

    def in_float64(self) -> dict[str, Array]:
        """The reference's results and gradients, from the same values."""
        with self._functions.widened(self._tensors) as tensors:
            return self._arrays(self._functions.run(self._reference, tensors, self._seed_again))

    def findings(self, accuracy: Sequence[str] = (), same_draws: bool = False) -> Findings[str]:
        if self._misfits:
            return Findings(faults=self._misfits)
        trace = self._functions.record(self._recorded, self._tensors)
        program = Program.of(trace)
        outputs = {node.name: x for node, x in program.of_kind(OUTPUT).items()}
        inputs = {node.name: x for node, x in program.of_kind(INPUT).items()}
        names = list(self._named)
        bounded = Bounded(
            program,
            {name: outputs[str(n)] for n, name in enumerate(self._outputs) if str(n) in outputs},
            {_gradient(names[n]): inputs[str(n)] for n in self._wanted if str(n) in inputs},
            same_draws=same_draws,
        )
        accuracy = (*accuracy, *trace._summary.accuracy)
        grads = self._grads if self._wanted else {}
        sides = [self.arrays, self._arrays(self._plain)]
        fused, plain = bounded.judge(sides, grads, accuracy)
        found: Findings[str] = Findings()
        for name, array in sides[0].items():
            own, blind, is_gradient = (
                sides[1][name],
                bounded.blind.get(name),
                name not in self._outputs,
            )
            if name in fused and self._is_bounded(name, fused[name], plain[name], blind):
                if fused[name].is_wrong:
                    found.faults[name] = [
                        *fault_lines(fused[name]),
                        self._nearer(name, fused, plain),
                    ]
                elif reason := why_vague(fused[name], is_gradient):
                    found.undecided[name] = reason
                else:
                    found.shares[name] = fused[name].share
            elif same_bits(array, own):
                found.shares[name] = 0.0
            elif not blind and (text := apart(fused.get(name), self._wide.get(name))):
                found.faults[name] = [text]
            elif text := beyond_noise(array, own, self._wide.get(name), is_gradient):
                found.faults[name] = [text]
            else:
                found.undecided[name] = self._unfollowed(blind)
        return self._with_hints(found, fused)

    def _flat(self, function: Callable[..., Any], decides: bool = False) -> Flat:
        """The first call of the function that `decides` tells which inputs are results too."""

        def flat(*tensors: Any) -> list[Any]:
            twins = {id(x): twin for x, twin in zip(self._tensors, tensors, strict=True)}
            given = [twins.get(id(leaf), leaf) for leaf in self._functions.leaves(self._inputs)]
            result = function(*self._functions.with_leaves(self._inputs, given))
            named = dict(zip(self._named, tensors, strict=True))
            if decides and not self._names:
                self._written = [k for k, x in named.items() if _differ(x, self._named[k])]
            outputs = {
                f"output {leaf.name}" if leaf.name else "the output": leaf.value
                for leaf in leaves_of(result, by_key=True)
                if _is_tensor(leaf.value)
            }
            outputs |= {f"the updated {name}": named[name] for name in self._written}
            self._names = list(outputs)
            return list(outputs.values())

        return flat

    def _seed(self, number: int, y: Array) -> Array:
        draws = np.random.default_rng(number).standard_normal(y.shape, np.float32)
        # Never near 0, which would hide that element's share of the gradient.
        grad = round_to(draws + np.copysign(np.float32(0.25), draws), y.dtype.name)
        return self._grads.setdefault(self._names[number], grad)

    def _seed_again(self, number: int, y: Array) -> Array | None:
        grad = self._grads.get(self._names[number])
        return None if grad is None or grad.shape != y.shape else round_to(grad, y.dtype.name)

    def _arrays(self, run: Run) -> dict[str, Array]:
        names, gradients = list(self._named), run.gradients or {}
        found = dict(zip(self._outputs, run.outputs, strict=True))
        return found | {_gradient(names[n]): gradients[n] for n in self._wanted if n in gradients}

    def _find_misfits(self) -> dict[str, list[str]]:
        kernel, reference = self._titles
        if len(self._names) != len(self._outputs) or (
            len(self._names) > 1 and self._names != self._outputs
        ):
            fused, plain = (", ".join(x) or "no tensor" for x in (self._names, self._outputs))
            return {"the results": [f"{kernel} gives {fused}, and {reference} gives {plain}"]}
        pairs = zip(self._outputs, self._fused.outputs, self._plain.outputs, strict=True)
        return {
            name: [f"{kernel} gives {_form(fused)}, and {reference} gives {_form(plain)}"]
            for name, fused, plain in pairs
            if describe(fused) != describe(plain)
        }

    def _is_bounded(self, name: str, fused: Judged, plain: Judged, blind: str | None) -> bool:
        """Whether the graph is what the reference computes. Its own rounding may still be poor."""
        if blind:
            return not fused.is_wrong and not plain.is_wrong
        if not plain.is_wrong:
            return True
        wide = self._wide.get(name)
        return wide is not None and not Judged(plain.expected, wide, plain.averages).is_wrong

    @cached_property
    def _wide(self) -> dict[str, Array]:
        try:
            return self.in_float64()
        except (RuntimeError, TypeError, ValueError):  # it does not run in float64
            return {}

    def _unfollowed(self, function: str | None) -> str:
        reference = self._titles[1]
        if function:
            return f"it depends on {function}, which no bound covers; spell it out in {reference}"
        return (
            f"{reference} does not compute what its recorded calls do, as with a hand-written "
            "gradient; write it in the framework's own functions"
        )

    def _nearer(self, name: str, fused: dict[str, Judged], plain: dict[str, Judged]) -> str:
        sides = zip(self._titles, (fused[name].distance, plain[name].distance), strict=True)
        (near, small), (far, large) = sorted(sides, key=lambda side: side[1])
        text = f"{near} is nearer to float64: off by {small:.2g} of the norm, {far} by {large:.2g}"
        if small == large:
            text = f"both are as near to float64: off by {small:.2g} of the norm"
        return text + f"; {self._titles[1]} is outside the bound too" * plain[name].is_wrong

    def _with_hints(self, found: Findings[str], fused: dict[str, Judged]) -> Findings[str]:
        outputs = [fused[name] for name in self._outputs if name in fused]
        if not found.faults and outputs and all(x.passes_zeros for x in outputs):
            name = self._outputs[0]
            found.shares.pop(name, None)
            found.undecided.setdefault(name, f"all zeros would pass; {MORE_TELLING}")
        pairs = zip(self._outputs, self._fused.followed, strict=True)
        lost = [name for name, followed in pairs if name in self._grads and not followed]
        for name in found.faults.keys() - {*self._outputs} if lost else ():
            found.faults[name].append(
                f"no gradient flows back from {' or '.join(lost)} of {self._titles[0]}; if that "
                f"is meant, detach it in {self._titles[1]}, or pass inputs that need no gradient"
            )
        return found


def _tensors_of(
    inputs: tuple[Any, ...], reference: Callable[..., Any]
) -> tuple[Functions, dict[str, Any]]:
    """Each tensor once, under the name of the reference's parameter."""
    parameters = _parameters(reference)
    names: dict[int, str] = {}
    owners = set()
    for number, argument in enumerate(inputs):
        title = parameters[number] if number < len(parameters) else f"input {number}"
        for leaf in leaves_of(argument):
            if _is_tensor(leaf.value):
                owners.add(owner_of(leaf.value))
                names.setdefault(id(leaf.value), f"{title}.{leaf.name}" if leaf.name else title)
    if len(owners) != 1 or (owner := owners.pop()) is None:
        raise TypeError("the inputs must hold tensors of one framework; NumPy's arrays are data")
    functions = owner.functions()
    found = {id(leaf): leaf for leaf in functions.leaves(inputs) if _is_tensor(leaf)}
    named = {names.get(key, f"tensor {n}"): x for n, (key, x) in enumerate(found.items())}
    return functions, named


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a built-in function
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def _is_tensor(value: Any) -> bool:
    return framework_of(value) not in (None, "numpy")


def _differ(first: Any, second: Any) -> bool:
    arrays = to_array(first), to_array(second)
    return arrays[0] is not None and arrays[1] is not None and not same_bits(*arrays)


def _gradient(name: str) -> str:
    return f"the gradient of {name}"


def _form(array: Array) -> str:
    return f"{array.dtype.name}{list(array.shape)}"
