"""The activations that are no op, with the steps that Paddle's kernels take."""

from opspec.graph.spelling import NotSpelled, sliced, viewed
from opspec.graph.symbols import Symbol, apply
from opspec.lowering import activations
from opspec.lowering.given import Given
from opspec_paddle.recorder.kernels.kernel import Kernel


def _elu(x: Symbol, alpha: float, width: float = 1) -> Symbol:
    below = apply("sub", apply("exp", apply("div", apply("clip", x, None, 0.0), width)), 1.0)
    return apply("where", apply("less", 0.0, x), x, apply("mul", below, alpha))


def _softplus(x: Symbol, beta: float, threshold: float) -> Symbol:
    steep = apply("mul", x, beta)
    grown = apply("broadcast_add", apply("exp", apply("clip", steep, None, threshold)), 1.0)
    return apply(
        "where", apply("less", threshold, steep), x, apply("div", apply("log", grown), beta)
    )


def _with_slope(x: Symbol, y: Symbol, slope: Symbol) -> Symbol:
    """For a backward kernel whose own formula for the slope cancels."""
    step = apply("mul", apply("sub", x, apply("detach", x)), apply("detach", slope))
    return apply("add", apply("detach", y), step)


def _selu(a: Given) -> Symbol:
    y = _elu(a.x, a.alpha)
    slope = apply("where", apply("less", 0.0, a.x), 1.0, apply("broadcast_add", y, a.alpha))
    return apply("mul", _with_slope(a.x, y, slope), a.scale)


def _mish(a: Given) -> Symbol:
    y = _softplus(a.x, 1, a.threshold)
    slope = apply("sub", 1.0, apply("exp", apply("neg", y)))
    return apply("mul", a.x, apply("tanh", _with_slope(a.x, y, slope)))


def _swiglu(a: Given) -> Symbol:
    half = a.y.shape[-1]
    gate = a.x if a.other else sliced(a.x, {-1: slice(half)})
    return apply("mul", apply("silu", gate), a.other or sliced(a.x, {-1: slice(half, None)}))


def _prelu(a: Given) -> Symbol:
    if a.mode == "element":
        raise NotSpelled
    return activations.prelu(a.x, a.weight, 1 if a.layout.startswith("NC") else -1)


def _beyond(a: Given, y: Symbol) -> Symbol:
    return apply("where", apply("less", a.threshold, apply("abs", a.x)), y, 0.0)


def _softshrink(a: Given) -> Symbol:
    return _beyond(a, apply("sub", a.x, apply("mul", apply("sign", a.x), a.threshold)))


def _maxout(a: Given) -> Symbol:
    after = a.dim % a.x.ndim + 1
    groups = viewed(a.x, (*a.y.shape[:after], a.groups, *a.y.shape[after:]))
    return apply("max", groups, axes=[after])


KERNELS = {
    **{name: Kernel("x", name) for name in ("sigmoid", "tanh", "relu", "silu", "hardswish")},
    "hardtanh": Kernel("x min max", "clamp"),
    "relu6": Kernel("x", lambda a: apply("clip", a.x, 0.0, 6.0)),
    "softplus": Kernel(
        "x beta threshold", lambda a: _softplus(a.x, a.get("beta", 1), a.get("threshold", 20))
    ),
    "mish": Kernel("x threshold", _mish),
    "logsigmoid": Kernel("x", lambda a: apply("neg", _softplus(apply("neg", a.x), 1, 40))),
    "selu": Kernel("x scale alpha", _selu),
    "celu": Kernel("x alpha", lambda a: _elu(a.x, a.alpha, a.alpha)),
    "softsign": Kernel(
        "x", lambda a: apply("div", a.x, apply("broadcast_add", apply("abs", a.x), 1.0))
    ),
    "stanh": Kernel("x a b", lambda a: apply("mul", apply("tanh", apply("mul", a.x, a.a)), a.b)),
    "tanh_shrink": Kernel("x", lambda a: apply("sub", a.x, apply("tanh", a.x))),
    "hardshrink": Kernel("x threshold", lambda a: _beyond(a, a.x)),
    "softshrink": Kernel("x threshold", _softshrink),
    "thresholded_relu": Kernel(
        "x threshold value", lambda a: apply("where", apply("less", a.threshold, a.x), a.x, a.value)
    ),
    "prelu": Kernel("x weight layout mode", _prelu),
    "swiglu": Kernel("x other", _swiglu),
    "maxout": Kernel("x groups dim", _maxout),
}
