"""The functions that reduce, scan or sort along axes."""

import math
from functools import partial

from opspec.graph.spelling import NotSpelled, cast, tensor, viewed, with_axis
from opspec.graph.symbols import Symbol, apply
from opspec.lowering.given import Given, Rule, promoted


def _ranked(a: Given, dtype: str | None = None) -> Symbol:
    """A tensor of rank 0 may be given the axis 0."""
    return viewed(cast(a.x, dtype or a.x.dtype), a.x.shape or (1,))


def _axes(a: Given) -> list[int] | None:
    dim = a.get("dim")
    return [dim] if isinstance(dim, int) else dim or None


def _reduced(name: str, x: Symbol, a: Given, **attrs: float) -> Symbol:
    axes = _axes(a)
    return viewed(apply(name, x, axes=axes, keepdims=a.get("keepdim", False), **attrs), a.y.shape)


def _plain(name: str, a: Given) -> Symbol:
    return _reduced(name, _ranked(a, a.y.dtype), a)


def _logical(name: str, a: Given) -> Symbol:
    x = _ranked(a, "bool")
    return viewed(x, a.y.shape) if a.get("dim") == [] else _reduced(name, x, a)


def _spread(root: bool, a: Given) -> list[Symbol]:
    variance = _reduced("variance", _ranked(a), a, correction=a.get("correction", 1))
    means = [_plain("mean", a)] if len(a.results) > 1 else []
    return [apply("sqrt", variance) if root else variance, *means]


def _position(name: str, a: Given) -> Symbol:
    x = viewed(a.x, (-1,)) if a.dim is None else _ranked(a)
    return viewed(apply(name, x, axis=a.dim or 0, keepdims=a.keepdim), a.y.shape)


def _extreme(name: str, a: Given) -> list[Symbol]:
    """Along an axis, the gradient goes to the one element that the index names."""
    if a.get("dim") is None:
        return [_plain(name, a)]
    x, indices = _ranked(a), _position(f"arg{name}", a)
    kept = list(x.shape)
    kept[a.dim] = 1
    return [viewed(apply("gather", x, viewed(indices, kept), axis=a.dim), a.y.shape), indices]


def _sorted(a: Given) -> list[Symbol]:
    x, descending = _ranked(a), a.get("largest", a.get("descending"))
    count = a.get("k", x.shape[a.dim])
    indices = apply("top_indices", x, count=count, axis=a.dim, descending=descending)
    return [viewed(y, a.y.shape) for y in (apply("gather", x, indices, axis=a.dim), indices)]


def _along(name: str, a: Given) -> Symbol:
    return viewed(apply(name, _ranked(a, a.y.dtype), axis=a.dim), a.y.shape)


def _safe_softmax(a: Given) -> Symbol:
    """A row with nothing but -inf gives zeros."""
    x = _ranked(a, a.y.dtype)
    empty = apply("all", apply("equal", x, -math.inf), axes=[a.dim], keepdims=True)
    y = apply("softmax", apply("where", empty, 0.0, x), axis=a.dim)
    return viewed(apply("where", empty, 0.0, y), a.y.shape)


def _logsumexp(a: Given) -> Symbol:
    x, axes = _ranked(a, a.y.dtype), _axes(a)
    top = apply("detach", apply("max", x, axes=axes, keepdims=True))
    top = apply("where", apply("less", apply("abs", top), math.inf), top, 0.0)
    total = apply("sum", apply("exp", apply("sub", x, top)), axes=axes, keepdims=True)
    return viewed(apply("add", apply("log", total), top), a.y.shape)


def _norm(a: Given) -> Symbol:
    """Its gradient at 0 is 0."""
    x, order = _ranked(a, a.y.dtype), a.get("ord", 2)
    if order == 0:
        return _reduced("sum", cast(cast(x, "bool"), x.dtype), a)
    if order == 1 or math.isinf(order):
        return _reduced("sum" if order == 1 else "max" if order > 0 else "min", apply("abs", x), a)
    total = _reduced("sum", apply("pow", x if order == 2 else apply("abs", x), order), a)
    is_zero = apply("equal", total, 0.0)
    total = apply("where", is_zero, 1.0, total)
    root = apply("sqrt", total) if order == 2 else apply("pow", total, 1 / order)
    return apply("where", is_zero, 0.0, root)


def _distances(a: Given) -> Symbol:
    gaps = apply("sub", with_axis(a.x, -2), with_axis(a.x2, -3))
    return _norm(Given({"x": gaps, "ord": a.p, "dim": -1}, a.results))


def _insertion_points(a: Given) -> Symbol:
    """How many of the sorted values lie before each one. NaN comes last."""
    if a.get("sorter"):
        raise NotSpelled
    right, dtype = a.right or a.get("side") == "right", promoted(a.x, a.self)
    values, edges = with_axis(tensor(a.self, dtype), -1), cast(a.x, dtype)
    edges = with_axis(edges, -2) if edges.ndim > 1 else edges
    after = apply("less" if right else "less_equal", values, edges)
    return apply("sum", cast(apply("bitwise_not", after), "int64"), axes=[-1])


RULES: dict[str, Rule] = {
    **{name: partial(_plain, name) for name in ("sum", "mean", "prod")},
    **{name: partial(_logical, name) for name in ("any", "all")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{f"a{name}": partial(_plain, name) for name in ("max", "min")},
    **{name: partial(_position, name) for name in ("argmax", "argmin")},
    **{name: partial(_along, name) for name in ("cumsum", "cumprod", "softmax", "log_softmax")},
    **dict.fromkeys(("var", "var_mean"), partial(_spread, False)),
    **dict.fromkeys(("std", "std_mean"), partial(_spread, True)),
    **dict.fromkeys(("sort", "topk"), _sorted),
    "logsumexp": _logsumexp,
    "vector_norm": _norm,
    "cdist": _distances,
    "searchsorted": _insertion_points,
    "safe_softmax": _safe_softmax,
}
