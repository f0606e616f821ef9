"""Spell a call out by its rule or, failing that, by torch's own decomposition of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opspec.graph.spelling import NotSpelled, cast
from opspec.graph.symbols import Symbol, constant
from opspec.lowering.given import Given, by_rule
from opspec.runtime.frameworks import Memory
from opspec.spec.dtypes import HALVES
from opspec.spec.op import TensorInfo
from opspec.trace.aliases import seen_through
from opspec_torch.backend.arrays import dtype_name, elements
from opspec_torch.recorder.aten.call import FILLS, RULES, name_of, named_arguments

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Mode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports the compiler, which takes seconds


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_composite(func: Any) -> bool:
    """Whether its only kernel calls other operators."""
    has = func.has_kernel_for_dispatch_key
    own = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(has(_COMPOSITE) and own(func.name(), _COMPOSITE) and not own(func.name(), "CPU"))


def run_composite(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return func._op_dk(_COMPOSITE, *args, **kwargs)


def written_names(func: Any) -> list[str]:
    return [x.name for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]


def by_strides(symbol: Symbol, source: Tensor, views: Sequence[Tensor]) -> list[Symbol]:
    def memory(tensor: Tensor) -> Memory:
        return Memory(0, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    if any(view.dtype != source.dtype for view in views):
        raise NotSpelled
    return [seen_through(symbol, memory(source), memory(view)) for view in views]


def by_decomposition(
    func: Any, arguments: Mapping[str, Any], results: Sequence[TensorInfo]
) -> list[Symbol]:
    """`arguments` holds symbols, and a `TensorInfo` for an `out`."""
    if func not in decomposition_table:
        raise NotSpelled
    leaves = tree_leaves(dict(arguments), lambda x: isinstance(x, TensorInfo))
    dtypes = {x.dtype for x in (*leaves, *results) if isinstance(x, (Symbol, TensorInfo))}
    shadow = _Shadow(None if "float32" in dtypes else next(iter(dtypes & set(HALVES)), None))
    given = tree_map_only(
        (Symbol, TensorInfo), shadow.stand_in, dict(arguments), lambda x: isinstance(x, TensorInfo)
    )
    keywords = {x.name: given.pop(x.name) for x in func._schema.arguments if x.kwarg_only}
    try:
        with shadow:
            found = tensors_in(decomposition_table[func](*given.values(), **keywords))
    except Exception as error:  # decompositions refuse forms, or need values, in many ways
        raise NotSpelled from error
    symbols = [shadow.symbol(tensor) for tensor in found]
    if [x.shape for x in symbols] != [like.shape for like in results]:
        raise NotSpelled
    return [cast(symbol, like.dtype) for symbol, like in zip(symbols, results, strict=True)]


class _Shadow(Mode):
    """Runs on tensors with no data, and keeps the symbol of each.

    A decomposition widens a `half` type, though the real kernel may round every step in it.
    """

    def __init__(self, half: str | None) -> None:
        super().__init__()
        self._half = half
        self._symbols: dict[int, tuple[Tensor, Symbol]] = {}

    def stand_in(self, like: Symbol | TensorInfo) -> Tensor:
        tensor = torch.empty(like.shape, dtype=getattr(torch, like.dtype), device="meta")
        if isinstance(like, Symbol):
            self._symbols[id(tensor)] = tensor, like
        return tensor

    def symbol(self, tensor: Tensor) -> Symbol:
        if id(tensor) in self._symbols:
            return self._symbols[id(tensor)][1]
        if tensor.is_meta:
            raise NotSpelled
        return self._narrowed(constant(elements(tensor)))

    def _narrowed(self, symbol: Symbol) -> Symbol:
        return cast(symbol, self._half) if self._half and symbol.dtype == "float32" else symbol

    def _info(self, tensor: Tensor) -> TensorInfo:
        dtype = dtype_name(tensor)
        return TensorInfo(tuple(tensor.shape), (dtype == "float32" and self._half) or dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        tensors = tensors_in((args, kwargs))
        if inner := self._in_other_operators(func, bool(tensors)):
            with self:
                if (found := inner(*args, **kwargs)) is not NotImplemented:
                    return found
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotSpelled
        arguments = named_arguments(func, args, kwargs)
        ignored = [x.name for x in func._schema.arguments if x.is_out]
        ignored += ["self"] * (name in FILLS)
        read = {key: value for key, value in arguments.items() if key not in ignored}
        given = dict.fromkeys(arguments) | tree_map_only(Tensor, self.symbol, read)
        result = func(*args, **kwargs)
        results = tensors_in(result)
        if name in RULES:
            symbols = by_rule(RULES[name], Given(given, list(map(self._info, results))))
        elif not tensors:
            made = func(*args, **kwargs | {"device": "cpu"})
            symbols = [self.symbol(made)]
        elif func.is_view:
            symbols = by_strides(given["self"], args[0], results)
        else:
            raise NotSpelled
        for tensor, symbol in zip(results, symbols, strict=True):
            if written_names(func):
                self._forget_aliases(tensor)
            if symbol:
                self._symbols[id(tensor)] = tensor, symbol
        return result

    def _in_other_operators(self, func: Any, has_tensors: bool) -> Callable[..., Any] | None:
        found: Callable[..., Any] | None = None
        if is_composite(func):
            found = func.decompose
        elif func.namespace == "prims":
            found = getattr(func, "impl_aten", None)
        elif name_of(func) not in RULES and has_tensors and not func.is_view:
            found = decomposition_table.get(func)
        return found

    def _forget_aliases(self, written: Tensor) -> None:
        storage = written.untyped_storage()._cdata
        for key, (tensor, _) in list(self._symbols.items()):
            if tensor.untyped_storage()._cdata == storage:
                del self._symbols[key]
