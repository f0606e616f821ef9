"""The activations, which are ops or a few primitives."""

from opspec.graph.spelling import cast, viewed
from opspec.graph.symbols import Symbol, apply
from opspec.lowering.given import Given, Rule
from opspec.spec.dtypes import FLOATS


def _relu(a: Given) -> Symbol:
    return apply("relu", a.x) if a.x.dtype in FLOATS else apply("maximum", a.x, 0)


def elu(x: Symbol, alpha: float, scale: float = 1, input_scale: float = 1) -> Symbol:
    if input_scale == 1:
        y = apply("elu", x, alpha=alpha)
    else:
        below = apply("mul", apply("expm1", apply("mul", x, input_scale)), alpha)
        y = apply("where", apply("less", 0.0, x), x, below)
    return y if scale == 1 else apply("mul", y, scale)


def softplus(x: Symbol, beta: float = 1, threshold: float = 20) -> Symbol:
    steep = x if beta == 1 else apply("mul", x, beta)
    curved = apply("log1p", apply("exp", apply("clip", steep, None, threshold)))
    curved = curved if beta == 1 else apply("div", curved, beta)
    return apply("where", apply("less", threshold, steep), x, curved)


def prelu(x: Symbol, slopes: Symbol, axis: int) -> Symbol:
    shape = [-1 if other == axis % max(x.ndim, 1) else 1 for other in range(x.ndim)]
    return apply("where", apply("less", 0.0, x), x, apply("mul", x, viewed(slopes, shape)))


def _op(name: str) -> Rule:
    return lambda a: apply(name, cast(a.x, a.y.dtype))


RULES: dict[str, Rule] = {
    **{name: _op(name) for name in ("sigmoid", "tanh", "silu", "hardsigmoid")},
    "relu": _relu,
    "hardswish": _op("hswish"),
    "leaky_relu": lambda a: apply("leaky_relu", a.x, slope=a.negative_slope),
    "elu": lambda a: elu(a.x, a.alpha, a.get("scale", 1), a.get("input_scale", 1)),
    "gelu": lambda a: apply("gelu", a.x, approximate=a.approximate),
    "softplus": lambda a: softplus(a.x, a.get("beta", 1), a.get("threshold", 20)),
    "mish": lambda a: apply("mul", a.x, apply("tanh", softplus(a.x, 1, a.get("threshold", 40)))),
}
