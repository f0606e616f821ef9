"""The primitives against every ONNX node test that they can express."""

import functools

import numpy as np
import onnx

from opspec.primitives import PRIMITIVES
from opspec.spec.call import Call
from opspec.spec.dtypes import round_to
from opspec_conformance.engine.judge import expected_for
from support.onnx_nodes import run_node_tests

SAME_NAME = (
    *("Sub", "Mul", "Exp", "Log", "Sqrt", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh"),
    *("Cosh", "Asinh", "Acosh", "Atanh", "Erf", "Equal", "Less", "Neg", "Abs", "Sign", "Floor"),
    *("Ceil", "Round", "Where", "Clip", "Expm1", "Log1p"),
)
RENAMED = {
    "Add": "broadcast_add",
    "LessOrEqual": "less_equal",
    "Not": "bitwise_not",
    **{name: f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
}
MODULES = (
    *(name.lower() for name in SAME_NAME),
    *(
        "add",
        "less_or_equal",
        "not_",
        "and_",
        "or_",
        "xor",
        "bitwiseand",
        "bitwiseor",
        "bitwisexor",
    ),
    *("bitwisenot", "bitshift", "greater", "greater_or_equal", "div", "mod", "pow", "reciprocal"),
    *("max", "min", "reducesum", "reducemean", "reducemax", "reducemin", "reduceprod", "argmax"),
    *("argmin", "cumsum", "cumprod", "topk", "nonzero", "cast", "transpose", "slice", "expand"),
    *("reshape", "concat", "gather", "gatherelements", "scatterelements"),
)
DTYPES = PRIMITIVES["cast"].kinds.names


def run(name, *tensors, **attrs):
    y = expected_for(Call.of(PRIMITIVES[name], *tensors, **attrs))["y"]
    return round_to(y.value, y.dtype)


def plain(name):
    return lambda a, *xs: run(name, *xs) if xs[0].dtype.name in DTYPES else None


def reduction(name):
    def translation(a, x, axes=None):
        axes = list(a.get("axes", () if axes is None else axes))
        if name in ("max", "min") and x.size == 0:
            return None  # the spec has a rule against it
        chosen = axes or (() if a.get("noop_with_empty_axes") else None)
        return run(name, x, axes=chosen, keepdims=bool(a.get("keepdims", 1)))

    return translation


def position(name):
    def translation(a, x):
        attrs = {"axis": a.get("axis", 0), "keepdims": bool(a.get("keepdims", 1))}
        if not a.get("select_last_index"):
            return run(name, x, **attrs)
        return x.shape[attrs["axis"]] - 1 - run(name, np.flip(x, attrs["axis"]), **attrs)

    return translation


def scan(name):
    def translation(a, x, axis):
        flip = functools.partial(np.flip, axis=axis.item()) if a.get("reverse") else np.asarray
        return None if a.get("exclusive") else flip(run(name, flip(x), axis=axis.item()))

    return translation


def power(a, x, y):
    """The primitive takes one dtype."""
    common = np.result_type(x, y)
    return run("pow", x.astype(common), y.astype(common)).astype(x.dtype)


def top(a, x, count):
    axis, descending = a.get("axis", -1), bool(a.get("largest", 1))
    indices = run("top_indices", x, count=count.item(), axis=axis, descending=descending)
    return run("gather", x, indices, axis=axis), indices


def cast(a, x):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(a["to"]).name
    return run("cast", x, dtype=dtype) if {x.dtype.name, dtype} <= {*DTYPES} else None


def sliced(a, x, starts, stops, axes=None, steps=None):
    attrs = {name: [None] * x.ndim for name in ("starts", "stops", "steps")}
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        attrs["starts"][axis], attrs["stops"][axis] = starts[i], stops[i]
        attrs["steps"][axis] = None if steps is None else steps[i]
    return run("slice", x, **attrs)


def view(a, x, shape):
    sizes = [x.shape[i] if n == 0 and not a.get("allowzero") else n for i, n in enumerate(shape)]
    return run("view", x, shape=sizes)


def scatter(a, *tensors):
    way = a.get("reduction", b"none").decode()
    if way == "mean":
        return None
    return run("scatter", *tensors, axis=a.get("axis", 0), reduce=None if way == "none" else way)


TRANSLATIONS = {
    **{name: plain(name.lower()) for name in SAME_NAME},
    **{name: plain(ours) for name, ours in RENAMED.items()},
    **{f"Reduce{x}": reduction(x.lower()) for x in ("Sum", "Mean", "Max", "Min", "Prod")},
    **{name: position(name.lower()) for name in ("ArgMax", "ArgMin")},
    **{name: scan(name.lower()) for name in ("CumSum", "CumProd")},
    "Greater": lambda a, x, y: run("less", y, x),
    "GreaterOrEqual": lambda a, x, y: run("less_equal", y, x),
    "BitShift": lambda a, x, y: run(f"shift_{a['direction'].decode().lower()}", x, y),
    "Div": lambda a, x, y: run("trunc_div" if x.dtype.kind in "iu" else "div", x, y),
    "Mod": lambda a, x, y: run("fmod" if a.get("fmod") else "mod", x, y),
    "Pow": power,
    "Reciprocal": lambda a, x: run("div", 1.0, x),
    "Max": lambda a, *xs: functools.reduce(functools.partial(run, "maximum"), xs),
    "Min": lambda a, *xs: functools.reduce(functools.partial(run, "minimum"), xs),
    "TopK": top,
    "NonZero": lambda a, x: run("nonzero", x, count=np.count_nonzero(x)).T,
    "Cast": cast,
    "Transpose": lambda a, x: run("transpose", x, axes=a.get("perm", [*range(x.ndim)][::-1])),
    "Slice": sliced,
    "Expand": lambda a, x, to: run("broadcast", x, shape=np.broadcast_shapes(x.shape, tuple(to))),
    "Reshape": view,
    "Concat": lambda a, *xs: run("join", *xs, axis=a["axis"]),
    "Gather": lambda a, *tensors: run("take", *tensors, axis=a.get("axis", 0)),
    "GatherElements": lambda a, *tensors: run("gather", *tensors, axis=a.get("axis", 0)),
    "ScatterElements": scatter,
}


def test_every_applicable_node_test():
    ran = run_node_tests(MODULES, TRANSLATIONS)
    assert ran.keys() == TRANSLATIONS.keys()
    assert sum(ran.values()) >= 440
