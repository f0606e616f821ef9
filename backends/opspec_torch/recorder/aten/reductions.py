"""The operators that reduce, scan or sort along axes."""

from functools import partial

from opspec.graph.spelling import cast, viewed
from opspec.graph.symbols import Symbol, apply
from opspec_torch.recorder.aten.call import Aten, Rule


def _ranked(a: Aten, dtype: str | None = None) -> Symbol:
    """torch lets a tensor of rank 0 have the axis 0."""
    return viewed(cast(a.x, dtype or a.x.dtype), a.x.shape or (1,))


def _reduced(name: str, x: Symbol, a: Aten, **attrs: float) -> Symbol:
    dim = a.get("dim")
    axes = [dim] if isinstance(dim, int) else dim or None
    return viewed(apply(name, x, axes=axes, keepdims=a.get("keepdim", False), **attrs), a.y.shape)


def _plain(name: str, a: Aten) -> Symbol:
    return _reduced(name, _ranked(a, a.y.dtype), a)


def _logical(name: str, a: Aten) -> Symbol:
    x = _ranked(a, "bool")
    return viewed(x, a.y.shape) if a.get("dim") == [] else _reduced(name, x, a)


def _spread(root: bool, a: Aten) -> list[Symbol]:
    variance = _reduced("variance", _ranked(a), a, correction=a.get("correction", 1))
    means = [_plain("mean", a)] if len(a.results) > 1 else []
    return [apply("sqrt", variance) if root else variance, *means]


def _position(name: str, a: Aten) -> Symbol:
    x = viewed(a.x, (-1,)) if a.dim is None else _ranked(a)
    return viewed(apply(name, x, axis=a.dim or 0, keepdims=a.keepdim), a.y.shape)


def _extreme(name: str, a: Aten) -> list[Symbol]:
    """Along an axis, the gradient goes to the one element that the index names."""
    if a.get("dim") is None:
        return [_plain(name, a)]
    x, indices = _ranked(a), _position(f"arg{name}", a)
    kept = list(x.shape)
    kept[a.dim] = 1
    return [viewed(apply("gather", x, viewed(indices, kept), axis=a.dim), a.y.shape), indices]


def _sorted(a: Aten) -> list[Symbol]:
    x, descending = _ranked(a), a.get("largest", a.get("descending"))
    count = a.get("k", x.shape[a.dim])
    indices = apply("top_indices", x, count=count, axis=a.dim, descending=descending)
    return [viewed(y, a.y.shape) for y in (apply("gather", x, indices, axis=a.dim), indices)]


def _along(name: str, a: Aten) -> Symbol:
    return viewed(apply(name, _ranked(a, a.y.dtype), axis=a.dim), a.y.shape)


def _safe_softmax(a: Aten) -> Symbol:
    """A row with nothing but -inf gives zeros."""
    x = _ranked(a, a.y.dtype)
    empty = apply("all", apply("equal", x, -float("inf")), axes=[a.dim], keepdims=True)
    y = apply("softmax", apply("where", empty, 0.0, x), axis=a.dim)
    return viewed(apply("where", empty, 0.0, y), a.y.shape)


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
    "safe_softmax": _safe_softmax,
}
