"""A stand-in for a NumPy array, which writes down the graph of what is done to it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np

from opspec.errors import SpecError
from opspec.graph import spelling
from opspec.graph.indexing import subscripted
from opspec.graph.products import einsum
from opspec.graph.symbols import Symbol, apply, constant
from opspec.runtime.trees import leaves, tree_map
from opspec.spec.dtypes import FLOATS, FORMATS, numpy_dtype
from opspec.spec.op import Attrs, Op


@dataclass(frozen=True)
class Dtype:
    """For `astype` alone. A reference's values must not depend on the type that holds them."""

    name: str


class Term:
    """`working` is the dtype of the call, which NumPy's own arrays and numbers take on."""

    def __init__(self, symbol: Symbol, working: str) -> None:
        self.symbol, self.working = symbol, working
        self.shape, self.ndim, self.size = symbol.shape, symbol.ndim, math.prod(symbol.shape)
        self.dtype = Dtype(symbol.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._call(name, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(function.__name__, *args, **kwargs)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a reference cannot read its inputs' values; choose with np.where")

    __bool__ = __float__ = __index__ = __array__

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, items: Any) -> "Term":
        items = items if isinstance(items, tuple) else (items,)
        given = [_tensor(x) if isinstance(x, (Term, np.ndarray, list)) else x for x in items]
        if any(isinstance(x, Symbol) and x.dtype == "bool" for x in given):
            raise TypeError("a mask as an index gives no fixed shape; choose with np.where")
        return Term(subscripted(self.symbol, given), self.working)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """NumPy's methods are its functions."""
        if name not in _FUNCTIONS:
            raise AttributeError(f"a reference cannot use .{name}")
        return partial(self._call, name, self)

    @property
    def T(self) -> Any:
        return self._call("transpose", self)

    def astype(self, dtype: Any) -> "Term":
        name = dtype.name if isinstance(dtype, Dtype) else numpy_dtype(dtype).name
        return Term(spelling.cast(self.symbol, name), self.working)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name not in _FUNCTIONS:
            raise TypeError(f"a reference cannot use np.{name}")
        return tree_map(partial(Term, working=self.working), _FUNCTIONS[name](*args, **kwargs))

    def _operator(self, name: str, *others: Any) -> Any:
        return self._call(name, self, *others)

    def _mirrored(self, name: str, other: Any) -> Any:
        return self._call(name, other, self)


def applied(op: Op, tensors: Sequence[Any], attrs: Attrs) -> Term:
    """One of the spec's ops on terms."""
    op, working = op.taking(len(tensors)), _working(tensors)
    if op.state:
        raise TypeError(f"a reference cannot use {op.name}, which has several results")
    inputs = tuple(x if x is None else _held(x, working) for x in tensors)
    infos = [x.info if x else None for x in inputs]
    attrs = op.check(*infos, **attrs)
    return Term(Symbol(op.results(infos, attrs)["y"], op, inputs, attrs), working)


def _working(operands: Any) -> str:
    return next(x.working for x in leaves(operands) if isinstance(x, Term))


def _tensor(x: Any) -> Symbol:
    return x.symbol if isinstance(x, Term) else constant(x)


def _held(x: Any, dtype: str) -> Symbol:
    """A term as it is, and NumPy's floating array in `dtype`."""
    symbol = _tensor(x)
    is_weak = not isinstance(x, Term) and symbol.dtype in FLOATS
    return spelling.cast(symbol, dtype) if is_weak else symbol


def _operand(x: Any) -> Any:
    return _tensor(x) if isinstance(x, Term) or np.ndim(x) else np.asarray(x).item()


def _common(*xs: Any, floating: bool = False) -> str:
    """The widest floating type of the terms. NumPy's arrays and numbers do not widen it."""
    if floats := {x.dtype.name for x in xs if isinstance(x, Term)} & {*FLOATS}:
        both_halves = floats == {"float16", "bfloat16"}
        return "float32" if both_halves else min(floats, key=lambda name: FORMATS[name].u)
    dtypes = {_tensor(x).dtype for x in xs}
    if floating or dtypes & {*FLOATS}:
        return next((x.working for x in xs if isinstance(x, Term)), "float64")
    return "bool" if dtypes == {"bool"} else "int64"


def _alike(*xs: Any) -> list[Symbol]:
    return [spelling.cast(_tensor(x), _common(*xs)) for x in xs]


def _pointwise(name: str, *xs: Any, floating: bool = False) -> Symbol:
    return spelling.arithmetic(name, _common(*xs, floating=floating), *map(_operand, xs))


def _where(condition: Any, x: Any, y: Any) -> Symbol:
    dtype = _common(condition, x, y)
    return spelling.chosen(_tensor(condition), _operand(x), _operand(y), dtype)


def _clip(x: Term, low: Any = None, high: Any = None) -> Symbol:
    ends = (None if end is None else _operand(end) for end in (low, high))
    limits = (None if end is None else spelling.operand(end, x.dtype.name) for end in ends)
    return apply("clip", x.symbol, *limits)


def _reduced(name: str, x: Term, axis: Any = None, *, keepdims: bool = False, **more: Any) -> Any:
    symbol = x.symbol
    if name in ("sum", "mean") and symbol.dtype not in FLOATS:
        symbol = spelling.cast(symbol, "int64" if name == "sum" else x.working)
    axes = [axis] if isinstance(axis, int) else axis
    return apply(name, symbol, axes=axes, keepdims=keepdims, **more)


def _variance(x: Term, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return _reduced("variance", x, axis, keepdims=keepdims, correction=ddof)


def _sizes(given: Sequence[Any]) -> Sequence[int]:
    """Of `reshape(2, 3)` and of `reshape((2, 3))`."""
    return given[0] if len(given) == 1 and not isinstance(given[0], int) else given


def _matmul(*xs: Any) -> Symbol:
    a, b = _alike(*xs)
    if min(a.ndim, b.ndim) > 1:
        return apply("matmul", a, b)
    return einsum(("k,k" if a.ndim == 1 else "...k,k") if b.ndim == 1 else "k,...kn", a, b)


def _split(x: Term, parts: Any, axis: int = 0) -> list[Symbol]:
    size = x.shape[axis]
    if isinstance(parts, int) and size % parts:
        raise SpecError(f"split: an axis of {size} has no {parts} equal parts")
    sizes = [size // parts] * parts if isinstance(parts, int) else np.diff([0, *parts, size])
    return spelling.split(x.symbol, list(map(int, sizes)), axis)


_AS_THEY_ARE = {"add": "add", "subtract": "sub", "multiply": "mul", "power": "pow"}
_AS_THEY_ARE |= {"negative": "neg", "absolute": "abs", "rint": "round", "remainder": "mod"}
_AS_THEY_ARE |= {"floor_divide": "floor_div", "invert": "bitwise_not"}
_AS_THEY_ARE |= {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor", "not")}
_AS_THEY_ARE |= {
    name: name
    for name in (
        *("maximum", "minimum", "sign", "floor", "ceil", "trunc", "round", "fmod"),
        *("equal", "not_equal", "less", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor"),
    )
}
_ON_FLOATS = {"divide": "div", "arctan2": "atan2"}
_ON_FLOATS |= {name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")}
_ON_FLOATS |= {name: name for name in ("sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh")}
_ON_FLOATS |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}

# By NumPy's name. Each returns symbols.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_pointwise, ours) for name, ours in _AS_THEY_ARE.items()},
    **{name: partial(_pointwise, ours, floating=True) for name, ours in _ON_FLOATS.items()},
    **{n: partial(_reduced, n) for n in ("sum", "mean", "prod", "max", "min", "any", "all")},
    "greater": lambda x, y: _pointwise("less", y, x),
    "greater_equal": lambda x, y: _pointwise("less_equal", y, x),
    "square": lambda x: _pointwise("mul", x, x),
    "reciprocal": lambda x: _pointwise("div", 1.0, x),
    "where": _where,
    "clip": _clip,
    "var": _variance,
    "std": lambda *args, **kwargs: apply("sqrt", _variance(*args, **kwargs)),
    "cumsum": lambda x, axis: apply("cumsum", x.symbol, axis=axis),
    "argmax": lambda x, axis, keepdims=False: apply(
        "argmax", x.symbol, axis=axis, keepdims=keepdims
    ),
    "matmul": _matmul,
    "einsum": lambda equation, *xs: einsum(equation, *_alike(*xs)),
    "reshape": lambda x, *shape: spelling.viewed(x.symbol, _sizes(shape)),
    "transpose": lambda x, *axes: spelling.transposed(
        x.symbol, _sizes(axes) or range(x.ndim)[::-1]
    ),
    "swapaxes": lambda x, first, second: spelling.swapped(x.symbol, first, second),
    "expand_dims": lambda x, axis: spelling.with_axis(x.symbol, axis),
    "broadcast_to": lambda x, shape: spelling.broadcast(x.symbol, shape),
    "concatenate": lambda xs, axis=0: spelling.joined(_alike(*xs), axis),
    "stack": lambda xs, axis=0: spelling.joined(
        [spelling.with_axis(x, axis) for x in _alike(*xs)], axis
    ),
    "split": _split,
    "take_along_axis": lambda x, indices, axis: apply(
        "gather", _tensor(x), _tensor(indices), axis=axis
    ),
}

_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
_OPERATORS |= {"floordiv": "floor_divide", "mod": "remainder", "pow": "power", "matmul": "matmul"}
_OPERATORS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_ONE_WAY = {"neg": "negative", "abs": "absolute", "invert": "invert", "eq": "equal"}
_ONE_WAY |= {"ne": "not_equal", "lt": "less", "le": "less_equal"}
_ONE_WAY |= {"gt": "greater", "ge": "greater_equal"}
for _operator, _name in (_OPERATORS | _ONE_WAY).items():
    setattr(Term, f"__{_operator}__", partialmethod(Term._operator, _name))
for _operator, _name in _OPERATORS.items():
    setattr(Term, f"__r{_operator}__", partialmethod(Term._mirrored, _name))
