"""Run a reference and its kernels on the same inputs and the same incoming gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opspec.adapter_kit.arguments import Function, as_number, differ, is_tensor, tensors_of
from opspec.runtime.functions import Flat, Run
from opspec.spec.distances import same_bits
from opspec.spec.dtypes import Array, round_to
from opspec.trace import Trace
from opspec.trace.aliases import memory_of
from opspec.trace.containers import leaves_of


class Trial(NamedTuple):
    """One run of a kernel: its results and gradients by name, unless they have the wrong form."""

    kernel: Function
    arrays: dict[str, Array]
    misfits: dict[str, list[str]]
    # The outputs from which only the reference sends a gradient back.
    unfollowed: Sequence[str] = ()
    # The Python floats among its results that are not the reference's.
    other_numbers: Sequence[str] = ()
    # The tensors in which its backward pass leaves a gradient, and the reference's does not.
    reused: Sequence[str] = ()


@dataclass
class _Returned:
    """What a function's first call gave."""

    names: list[str] = field(default_factory=list)
    numbers: dict[str, Any] = field(default_factory=dict)
    # The inputs that it overwrote, other than with a result.
    spoiled: list[str] | None = None


class Runs:
    """`titles` are what messages call a kernel, and the reference."""

    def __init__(self, function: Function, inputs: Sequence[Any], titles: tuple[str, str]) -> None:
        self._function, self._inputs, self.titles = function, tuple(inputs), titles
        self._functions, self.named = tensors_of(self._inputs, function)
        self._tensors = list(self.named.values())
        self.grads: dict[str, Array] = {}
        # The inputs that the reference overwrites, which are results too.
        self._written: list[str] | None = None
        returned, run = self._run(function, self._tensors, draws=True)
        self.outputs, self._numbers = returned.names, returned.numbers
        if not self.outputs:
            raise TypeError(f"{titles[1]} returns no tensor, and changes none of its inputs")
        self.arrays, self._written_backward = self._arrays(run), set(self._written_by(run))

    @property
    def has_strided_gradients(self) -> bool:
        """Whether a `strided` trial would be another one."""
        return self._functions.keeps_strides and any(x.size > 1 for x in self.grads.values())

    def tried(self, kernel: Function, strided: bool = False) -> Trial:
        """If `strided`, the incoming gradients have the same elements, and are not contiguous."""
        tested, plain = self.titles
        returned, run = self._run(kernel, self._tensors, strided=strided)
        names = returned.names
        if names != self.outputs and not len(names) == len(self.outputs) == 1:
            forms = {"the results": [", ".join(x) or "no tensor" for x in (names, self.outputs)]}
        else:
            pairs = zip(self.outputs, run.outputs, strict=True)
            forms = {name: [_form(y), _form(self.arrays[name])] for name, y in pairs}
        floats = []
        for name, number in self._numbers.items():
            if repr(other := returned.numbers.get(name)) == repr(number):
                continue
            if np.asarray(number).dtype.kind in "fc":
                floats.append(name)
            else:
                forms[name] = [repr(other), repr(number)]
        misfits = {
            name: [f"{tested} gives {ours}, and {plain} gives {theirs}"]
            for name, (ours, theirs) in forms.items()
            if ours != theirs
        }
        for name in returned.spoiled or ():
            misfits[f"the input {name}"] = [
                f"{tested} overwrites it, and {plain} does not; if that is meant, let it work on "
                "a clone"
            ]
        written = {} if misfits else self._written_by(run)
        reused = [name for name in written if name not in self._written_backward]
        for name in reused:
            left = written[name].ravel()
            if not any(same_bits(left, x.ravel()) for x in (run.gradients or {}).values()):
                misfits[name] = [
                    f"the backward pass of {tested} overwrites it, and that of {plain} does not; "
                    "let it work on a clone"
                ]
        if misfits:
            return Trial(kernel, {}, misfits)
        followed = dict(zip(self.outputs, run.followed, strict=True))
        arrays = {name: x for name, x in self._arrays(run).items() if name in self.arrays}
        unfollowed = [x for x in self.grads if not followed[x]]
        return Trial(kernel, arrays, {}, unfollowed, floats, reused)

    @cached_property
    def in_float64(self) -> dict[str, Array]:
        return self.widened(self._function)

    def widened(self, function: Function) -> dict[str, Array]:
        """Its results and gradients from the same values in float64, or none if it refuses."""
        with self._functions.widened(self._tensors) as tensors:
            try:
                return self._arrays(self._run(function, tensors)[1])
            except Exception:  # a user's kernel has its own ways to refuse a dtype
                return {}

    def record(self, function: Function, spells_gradients: bool) -> Trace:
        flat = self._flat(function, _Returned(spoiled=[]))
        return self._functions.record(flat, self._tensors, spells_gradients)

    def _run(
        self, function: Function, tensors: Sequence[Any], draws: bool = False, strided: bool = False
    ) -> tuple[_Returned, Run]:
        """The first run `draws` the incoming gradients."""
        returned = _Returned()

        def seed(number: int, y: Array) -> Array | None:
            names = returned.names
            if draws:
                self.grads[names[number]] = _drawn_like(y, number)
            grad = self.grads.get(names[number] if draws or len(names) > 1 else self.outputs[0])
            if grad is None or grad.shape != y.shape:
                return None
            grad = round_to(grad, y.dtype.name)
            return _strided(grad) if strided else grad

        return returned, self._functions.run(self._flat(function, returned), tensors, seed)

    def _flat(self, function: Function, returned: _Returned) -> Flat:
        def flat(*tensors: Any) -> list[Any]:
            twins = {id(x): twin for x, twin in zip(self._tensors, tensors, strict=True)}
            given = [twins.get(id(leaf), leaf) for leaf in self._functions.leaves(self._inputs)]
            named = dict(zip(self.named, tensors, strict=True))
            mutable = [key for key, x in named.items() if returned.spoiled is None and memory_of(x)]
            result = function(*self._functions.with_leaves(self._inputs, given))
            changed = [key for key in mutable if differ(named[key], self.named[key])]
            self._written = changed if self._written is None else self._written
            outputs = {}
            for path, value, in_object in leaves_of(result, by_key=True):
                name = f"output {path}" if path else "the output"
                if is_tensor(value):
                    outputs[name] = value
                elif not in_object and (number := as_number(value)) is not None:
                    returned.numbers[name] = number
            outputs |= {f"the updated {name}": named[name] for name in self._written}
            returned.names = list(outputs)
            if returned.spoiled is None:
                kept = list(map(_block, outputs.values())) if changed else []
                returned.spoiled = [key for key in changed if _block(named[key]) not in kept]
            return list(outputs.values())

        return flat

    def _written_by(self, run: Run) -> dict[str, Array]:
        """The tensors that a backward pass overwrote."""
        names = list(self.named)
        found = {f"the input {names[n]}": x for n, x in run.written_inputs.items()}
        seeds = run.written_seeds.items()
        return found | {f"the incoming gradient of {self.outputs[n]}": x for n, x in seeds}

    def _arrays(self, run: Run) -> dict[str, Array]:
        names, gradients = list(self.named), (self.grads and run.gradients) or {}
        found = dict(zip(self.outputs, run.outputs, strict=True))
        return found | {gradient_of(names[number]): x for number, x in gradients.items()}


def gradient_of(name: str) -> str:
    return f"the gradient of {name}"


def _block(tensor: Any) -> int | None:
    memory = memory_of(tensor)
    return memory.block if memory else None


def _drawn_like(y: Array, seed: int) -> Array:
    """Never near 0, which would hide that element's share of the gradient."""
    draws = np.random.default_rng(seed).standard_normal(y.shape, np.float32)
    draws = draws + np.copysign(np.float32(0.25), draws)
    # A lone one is negative, as a kernel for a loss may count on the usual sign.
    return round_to(-np.abs(draws) if y.size == 1 else draws, y.dtype.name)


def _strided(array: Array) -> Array:
    """Transposed in memory, or else with gaps. A kernel that ignores that stays within it."""
    if sum(size > 1 for size in array.shape) > 1:
        return np.asfortranarray(array)
    return np.stack([array, -array], -1)[..., 0] if array.size > 1 else array


def _form(array: Array) -> str:
    return f"{array.dtype.name}{list(array.shape)}"
