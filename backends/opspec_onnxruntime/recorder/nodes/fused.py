"""onnxruntime's own operators, which a model holds after it has been optimised and saved."""

from functools import partial

from opspec.graph.spelling import arithmetic, scaled, swapped, tensor
from opspec.graph.symbols import Symbol, apply
from opspec_onnxruntime.recorder.nodes.call import Call, Rule
from opspec_onnxruntime.recorder.nodes.layers import trailing_norm


def _plus(x: Symbol, bias: Symbol | None) -> Symbol:
    return x if bias is None else arithmetic("add", x.dtype, x, bias)


def _gelu(approximate: str, a: Call) -> Symbol:
    return apply("gelu", _plus(a.x, a.input(1)), approximate=approximate)


def _quick_gelu(a: Call) -> Symbol:
    steep = tensor(scaled(a.x, a.attr("alpha", 1.702), a.y.dtype), a.y.dtype)
    return apply("mul", a.x, apply("sigmoid", steep))


def _skip_norm(op: str, count: int, a: Call) -> list[Symbol | None]:
    """The skip comes first, then `count` parameters, then a bias for the sum."""
    total = _plus(_plus(a.x, a.inputs[1]), a.input(2 + count))
    parameters = map(a.input, range(2, 2 + count))
    return [trailing_norm(op, a, total, *parameters, eps=1e-12), None, None, total]


def _product(a: Call) -> Symbol:
    a.require(transBatchA=0, transBatchB=0)
    left, right = (
        swapped(x, -1, -2) if a.attr(f"trans{side}") and x.ndim > 1 else x
        for x, side in zip(a.inputs, "AB", strict=True)
    )
    return tensor(scaled(apply("matmul", left, right), a.attr("alpha", 1), a.y.dtype), a.y.dtype)


RULES: dict[str, Rule] = {
    "SimplifiedLayerNormalization": lambda a: trailing_norm("rms_norm", a, *a.inputs),
    "com.microsoft.Gelu": partial(_gelu, "none"),
    "com.microsoft.BiasGelu": partial(_gelu, "none"),
    "com.microsoft.FastGelu": partial(_gelu, "tanh"),
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SkipLayerNormalization": partial(_skip_norm, "layer_norm", 2),
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_skip_norm, "rms_norm", 1),
    "com.microsoft.FusedMatMul": _product,
}
