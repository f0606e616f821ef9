"""From a call of a function to a jaxpr, with a name for each array that enters or leaves it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.interpreters.partial_eval import const_fold_rules

from opspec.trace.calls import CONSTANT, INPUT, PARAMETER
from opspec.trace.containers import leaves_of, may_hide_tensors
from opspec_jax.recorder import flax_layers, op_calls

# Part of `jit`'s cache key, so that a function that has run before is traced anew.
_RECORDING: Any = jax.make_user_context(False)
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Leaf(NamedTuple):
    kind: str
    array: Any
    name: str
    is_trained: bool


class Staged:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        flax_layers.check_callable(function)
        kwargs = dict(sorted(kwargs.items()))  # as every recorder lists them
        owner: Any = function
        self._method = ""
        if inspect.ismethod(function) and flax_layers.is_nnx(function.__self__):
            owner, self._method = function.__self__, function.__name__
        self._modules = flax_layers.Modules([owner, *args, *kwargs.values()])
        self._first_holds_parameters = (
            bool(args) and isinstance(args[0], Mapping) and not self._modules.arrays
        )
        self._keywords = list(kwargs)
        self._parts: list[Any] = [
            jax.tree_util.tree_flatten_with_path(x) for x in self._modules.others
        ]
        self.leaves = [
            Leaf(PARAMETER if is_weight else CONSTANT, array, name, is_trained)
            for name, array, is_weight, is_trained in self._modules.arrays
        ]
        labels = [None, *self._positions(args), *kwargs]
        for label, (pairs, _) in zip(labels, self._parts, strict=True):
            self.leaves += _leaves(label, [(_keys(path), x) for path, x in pairs if is_array(x)])
        if any(isinstance(leaf.array, jax.core.Tracer) for leaf in self.leaves):
            raise TypeError("opspec_jax.record needs values: call it outside jit, grad and vmap")
        self.outputs: list[str] = []
        self.unseen: list[str] = []

    def _positions(self, args: Sequence[Any]) -> list[str | None]:
        """The model's own inputs count from 0. None stands for the parameters."""
        skipped = self._first_holds_parameters or (bool(args) and self._modules.others[1] is None)
        return [None if skipped and n == 0 else str(n - skipped) for n in range(len(args))]

    @property
    def device(self) -> Any:
        placed = (leaf.array for leaf in self.leaves if isinstance(leaf.array, jax.Array))
        first = next(placed, None)
        return jax.devices()[0] if first is None else min(first.devices(), key=lambda x: x.id)

    def jaxpr(self) -> Any:
        """Also fills in `outputs` and `unseen`."""
        try:
            return jaxpr_of(self._call, *(leaf.array for leaf in self.leaves))
        except _NEEDS_VALUES as error:
            raise TypeError(
                "opspec_jax.record traces the function as jit does, and it reads an array's value "
                "into Python: use lax.cond or jnp.where, or pass that value as a Python number"
            ) from error

    def _call(self, *arrays: Any) -> list[Any]:
        count = len(self._modules.arrays)
        rest = iter(arrays[count:])
        others = [
            tree.unflatten([next(rest) if is_array(x) else x for _, x in pairs])
            for pairs, tree in self._parts
        ]
        with self._modules.merged(arrays[:count], others) as (owner, *given):
            cut = len(given) - len(self._keywords)
            function = getattr(owner, self._method) if self._method else owner
            result = function(*given[:cut], **dict(zip(self._keywords, given[cut:], strict=True)))
        found = list(leaves_of(result))
        self.outputs = [leaf.name for leaf in found if is_array(leaf.value)]
        self.unseen = [
            leaf.name or "the model's result"
            for leaf in found
            if not leaf.in_object and may_hide_tensors(leaf.value)
        ]
        return [leaf.value for leaf in found if is_array(leaf.value)]


def _leaves(label: str | None, arrays: list[tuple[list[str], Any]]) -> list[Leaf]:
    if label is not None:
        kind = CONSTANT if label == "rngs" else INPUT
        return [Leaf(kind, x, ".".join([label, *keys]), True) for keys, x in arrays]
    # Linen's variables are collections, of which only this one is trained.
    if any(keys[:1] == ["params"] and keys[1:] for keys, _ in arrays):
        return [
            Leaf(PARAMETER, x, ".".join(keys[1:] or keys), keys[0] == "params")
            for keys, x in arrays
        ]
    return [Leaf(PARAMETER, x, ".".join(keys), True) for keys, x in arrays]


def _keys(path: Sequence[Any]) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def is_array(value: object) -> bool:
    return isinstance(value, (jax.Array, np.ndarray, np.generic))


def jaxpr_of(function: Callable[..., Any], *arrays: Any) -> Any:
    with _RECORDING(True), _numbers_unrounded(), op_calls.marked():
        # A fresh function object, as an earlier trace of the same one would be reused.
        return jax.make_jaxpr(lambda *xs: function(*xs))(*arrays)


@contextmanager
def _numbers_unrounded() -> Iterator[None]:
    """JAX would fold the 0.1 of `x * 0.1` to bfloat16's 0.100098, which is another function."""
    folding = const_fold_rules.pop(jax.lax.convert_element_type_p, None)
    try:
        yield
    finally:
        if folding is not None:
            const_fold_rules[jax.lax.convert_element_type_p] = folding
