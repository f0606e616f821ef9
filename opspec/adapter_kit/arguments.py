"""The tensors that a kernel and its reference are given, and those that two layers hold."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from opspec.runtime.frameworks import framework_of, owner_of
from opspec.runtime.functions import Functions
from opspec.spec.distances import same_bits
from opspec.trace.containers import leaves_of
from opspec.trace.tensors import to_array

Function = Callable[..., Any]
# The name of the argument that holds two layers' parameters and buffers.
LAYER = "layer"
# Where a layer keeps a tensor: a dictionary and a key.
_Slot = tuple[dict[str, Any], str]


def tensors_of(inputs: tuple[Any, ...], reference: Function) -> tuple[Functions, dict[str, Any]]:
    """Each tensor once, under the name of the reference's parameter."""
    names: dict[int, str] = {}
    owners = set()
    for title, argument in zip(_titles(reference, len(inputs)), inputs, strict=True):
        for leaf in leaves_of(argument):
            if is_tensor(leaf.value):
                owners.add(owner_of(leaf.value))
                names.setdefault(id(leaf.value), f"{title}.{leaf.name}" if leaf.name else title)
    if len(owners) != 1 or (owner := owners.pop()) is None:
        raise TypeError("the inputs must hold tensors of one framework; NumPy's arrays are data")
    functions = owner.functions()
    found = {id(leaf): leaf for leaf in functions.leaves(inputs) if is_tensor(leaf)}
    named = {names.get(key, f"tensor {n}"): x for n, (key, x) in enumerate(found.items())}
    return functions, named


def is_tensor(value: Any) -> bool:
    return framework_of(value) not in (None, "numpy")


def as_number(value: Any) -> Any:
    """A number, a string or NumPy's data in Python's own types, and None for anything else."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist() if value.dtype.kind != "O" else None
    return value if isinstance(value, (int, float, str)) else None


def differ(first: Any, second: Any) -> bool:
    one, other = to_array(first), to_array(second)
    return one is not None and other is not None and not same_bits(one, other)


def with_state(
    kernel: Function, reference: Function, inputs: tuple[Any, ...]
) -> tuple[Function, Function, tuple[Any, ...]]:
    """Two layers that hold equal tensors become functions that take those as their last input."""
    ours, theirs = dict(_slots(kernel)), dict(_slots(reference))
    state = {name: held[key] for name, (held, key) in theirs.items()}
    if not state or ours.keys() != state.keys():
        return kernel, reference, inputs
    if any(differ(held[key], state[name]) for name, (held, key) in ours.items()):
        return kernel, reference, inputs
    count = len(inputs)
    return _Stateless(kernel, ours, count), _Stateless(reference, theirs, count), (*inputs, state)


class _Stateless:
    def __init__(self, layer: Function, slots: Mapping[str, _Slot], count: int) -> None:
        self._layer, self._slots = layer, slots
        self.titles = [*_titles(layer, count), LAYER]

    def __call__(self, *inputs: Any) -> Any:
        with self._holding(inputs[-1]):
            return self._layer(*inputs[:-1])

    @contextmanager
    def _holding(self, state: Mapping[str, Any]) -> Iterator[None]:
        own = {name: held[key] for name, (held, key) in self._slots.items()}
        try:
            self._put(state)
            yield
        finally:
            self._put(own)

    def _put(self, state: Mapping[str, Any]) -> None:
        for name, (held, key) in self._slots.items():
            held[key] = state[name]


def _slots(layer: Any, path: str = "") -> Iterator[tuple[str, _Slot]]:
    """By their paths, in which a compiler's wrapper does not count."""
    if not hasattr(layer, "named_children"):
        return
    layer = getattr(layer, "_orig_mod", layer)
    for held in (layer._parameters, layer._buffers):
        yield from ((path + key, (held, key)) for key, x in held.items() if x is not None)
    for name, child in layer.named_children():
        yield from _slots(child, f"{path}{name}.")


def _titles(function: Function, count: int) -> list[str]:
    if isinstance(function, _Stateless):
        return function.titles
    try:
        given = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):  # a built-in function
        given = []
    names = [x.name for x in given if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [names[n] if n < len(names) else f"input {n}" for n in range(count)]
