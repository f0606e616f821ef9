"""Whether an opaque function computes what a recorded one does, but for rounding."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opspec.adapter_kit.findings import ZEROS_PASS, Findings, Sides
from opspec.graph.judging import Judged
from opspec.graph.symbols import Symbol
from opspec.runtime.frameworks import framework_of, owner_of
from opspec.runtime.functions import Flat, Functions, Run
from opspec.spec.distances import same_bits
from opspec.spec.dtypes import Array, round_to
from opspec.trace.bounded import Bounded
from opspec.trace.calls import INPUT, OUTPUT
from opspec.trace.containers import leaves_of
from opspec.trace.program import Program
from opspec.trace.tensors import to_array


class Trial(NamedTuple):
    """One run of a kernel: its results and gradients by name, unless they have the wrong form."""

    arrays: dict[str, Array]
    misfits: dict[str, list[str]]
    # The outputs from which only the reference sends a gradient back.
    unfollowed: list[str]


class Reference:
    """A function on one set of inputs. `titles` are what messages call a kernel, and this.

    `recorded` stands in for a function that cannot be recorded as it is.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        titles: tuple[str, str] = ("the kernel", "the reference"),
        recorded: Callable[..., Any] | None = None,
    ) -> None:
        self._function, self._recorded = function, recorded or function
        self._inputs, self._titles = tuple(inputs), titles
        self._functions, self._named = _tensors_of(self._inputs, function)
        self._tensors = list(self._named.values())
        self._grads: dict[str, Array] = {}
        # The inputs that the function overwrites, which are results too.
        self._written: list[str] | None = None
        self._outputs, run = self._run(function, self._tensors, draws=True)
        if not self._outputs:
            raise TypeError(f"{titles[1]} returns no tensor, and changes none of its inputs")
        self.arrays = self._arrays(run)

    def tried(self, kernel: Callable[..., Any]) -> Trial:
        names, run = self._run(kernel, self._tensors)
        if names != self._outputs and not len(names) == len(self._outputs) == 1:
            forms = {"the results": [", ".join(x) or "no tensor" for x in (names, self._outputs)]}
        else:
            pairs = zip(self._outputs, run.outputs, strict=True)
            forms = {name: [_form(y), _form(self.arrays[name])] for name, y in pairs}
        misfits = {
            name: [f"{self._titles[0]} gives {fused}, and {self._titles[1]} gives {plain}"]
            for name, (fused, plain) in forms.items()
            if fused != plain
        }
        if misfits:
            return Trial({}, misfits, [])
        followed = dict(zip(self._outputs, run.followed, strict=True))
        arrays = {name: x for name, x in self._arrays(run).items() if name in self.arrays}
        return Trial(arrays, {}, [name for name in self._grads if not followed[name]])

    @cached_property
    def in_float64(self) -> dict[str, Array]:
        """Its results and gradients from the same values, or none if it does not run so."""
        with self._functions.widened(self._tensors) as tensors:
            try:
                return self._arrays(self._run(self._function, tensors)[1])
            except (RuntimeError, TypeError, ValueError):
                return {}

    def findings(
        self, trials: Sequence[Trial], accuracy: Sequence[str] = (), same_draws: bool = False
    ) -> list[Findings[str]]:
        """`same_draws` says that the kernels draw the same random numbers as the reference."""
        if all(trial.misfits for trial in trials):
            return [Findings(faults=trial.misfits) for trial in trials]
        trace = self._functions.record(self._flat(self._recorded, []), self._tensors)
        program, wanted = Program.of(trace), {name for trial in trials for name in trial.arrays}

        def symbols(kind: str, names: Iterable[str]) -> dict[str, Symbol]:
            found = {node.name: x for node, x in program.of_kind(kind).items()}
            pairs = ((name, found.get(str(number))) for number, name in enumerate(names))
            return {name: x for name, x in pairs if x and name in wanted}

        gradients = symbols(INPUT, map(_gradient, self._named))
        bounded = Bounded(program, symbols(OUTPUT, self._outputs), gradients, same_draws=same_draws)
        sides = [*(trial.arrays for trial in trials), self.arrays]
        grads = self._grads if gradients else {}
        *fused, plain = bounded.judge(sides, grads, (*accuracy, *trace._summary.accuracy))
        pairs = zip(trials, fused, strict=True)
        return [self._concluded(trial, one, plain, bounded.blind) for trial, one in pairs]

    def _run(
        self, function: Callable[..., Any], tensors: Sequence[Any], draws: bool = False
    ) -> tuple[list[str], Run]:
        """The names of its outputs, and the run. The first one `draws` the incoming gradients."""
        names: list[str] = []

        def seed(number: int, y: Array) -> Array | None:
            if draws:
                self._grads[names[number]] = _drawn_like(y, number)
            name = names[number] if draws or len(names) > 1 else self._outputs[0]
            grad = self._grads.get(name)
            return None if grad is None or grad.shape != y.shape else round_to(grad, y.dtype.name)

        return names, self._functions.run(self._flat(function, names), tensors, seed)

    def _flat(self, function: Callable[..., Any], names: list[str]) -> Flat:
        """It fills `names` with those of its outputs."""

        def flat(*tensors: Any) -> list[Any]:
            twins = {id(x): twin for x, twin in zip(self._tensors, tensors, strict=True)}
            given = [twins.get(id(leaf), leaf) for leaf in self._functions.leaves(self._inputs)]
            result = function(*self._functions.with_leaves(self._inputs, given))
            named = dict(zip(self._named, tensors, strict=True))
            if self._written is None:
                self._written = [key for key, x in named.items() if _differ(x, self._named[key])]
            outputs = {
                f"output {leaf.name}" if leaf.name else "the output": leaf.value
                for leaf in leaves_of(result, by_key=True)
                if _is_tensor(leaf.value)
            }
            outputs |= {f"the updated {name}": named[name] for name in self._written}
            names[:] = outputs
            return list(outputs.values())

        return flat

    def _arrays(self, run: Run) -> dict[str, Array]:
        names, gradients = list(self._named), (self._grads and run.gradients) or {}
        found = dict(zip(self._outputs, run.outputs, strict=True))
        return found | {_gradient(names[number]): x for number, x in gradients.items()}

    def _concluded(
        self,
        trial: Trial,
        fused: dict[str, Judged],
        plain: dict[str, Judged],
        blind: dict[str, str],
    ) -> Findings[str]:
        found: Findings[str] = Findings(faults=dict(trial.misfits))
        for name, array in trial.arrays.items():
            sides = Sides(array, self.arrays[name], fused.get(name), plain.get(name))
            is_gradient = name not in self._outputs
            found.add(name, sides, lambda: self.in_float64, blind.get(name), is_gradient)
            if (
                name in found.faults
                and name in fused
                and fused[name].is_wrong
                and name not in blind
            ):
                found.faults[name].append(self._nearer(fused[name], plain[name]))
            if name in found.faults and is_gradient and trial.unfollowed:
                found.faults[name].append(
                    f"no gradient flows back from {' or '.join(trial.unfollowed)} of "
                    f"{self._titles[0]}; if that is meant, detach it in {self._titles[1]}, or pass "
                    "inputs that need no gradient"
                )
        outputs = [fused[name] for name in self._outputs if name in fused]
        if not found.faults and outputs and all(x.passes_zeros for x in outputs):
            found.shares.pop(self._outputs[0], None)
            found.undecided.setdefault(self._outputs[0], ZEROS_PASS)
        return found

    def _nearer(self, fused: Judged, plain: Judged) -> str:
        sides = zip(self._titles, (fused.distance, plain.distance), strict=True)
        (near, small), (far, large) = sorted(sides, key=lambda side: side[1])
        text = f"{near} is nearer to float64: off by {small:.2g} of the norm, {far} by {large:.2g}"
        if small == large:
            text = f"both are as near to float64: off by {small:.2g} of the norm"
        return text + f"; {self._titles[1]} is outside the bound too" * plain.is_wrong


def _drawn_like(y: Array, seed: int) -> Array:
    """Never near 0, which would hide that element's share of the gradient."""
    draws = np.random.default_rng(seed).standard_normal(y.shape, np.float32)
    return round_to(draws + np.copysign(np.float32(0.25), draws), y.dtype.name)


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
    one, other = to_array(first), to_array(second)
    return one is not None and other is not None and not same_bits(one, other)


def _gradient(name: str) -> str:
    return f"the gradient of {name}"


def _form(array: Array) -> str:
    return f"{array.dtype.name}{list(array.shape)}"
