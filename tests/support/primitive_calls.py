"""Calls of each primitive over wide ranges, special values, ties and Python numbers."""

import itertools

import numpy as np

from opspec.errors import SpecError
from opspec.primitives import PRIMITIVES
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, numpy_dtype, round_to

NUMBERS = (0.1, 3.0, -2.0, 0.5, 1e-5, 12345.678, -1e9)


def values(rng, dtype, kind, *shape):
    """`kind` is "ordinary", "ties", "offset", or "wide", which spans the type and its edges."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype not in FORMATS:
        held = np.iinfo(dtype)
        low, high = (held.min, held.max) if kind == "wide" else (max(held.min, -4), 5)
        return rng.integers(low, high, shape, numpy_dtype(dtype), endpoint=True)
    x = rng.standard_normal(shape)
    if kind == "wide":
        number = FORMATS[dtype]
        edges = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, np.inf, np.nan, number.tiny, number.max])
        reach = rng.choice([3, 8, 8, np.log2(number.max)], shape)
        x = np.sign(x) * np.exp2(np.minimum(rng.uniform(-1.1, 1, shape) * reach, 1023))
        near_one = 1 + rng.choice([-1, 1], shape) * number.u ** rng.random(shape)
        x = np.where(rng.random(shape) < 0.1, np.copysign(near_one, x), x)
        x = np.where(rng.random(shape) < 0.15, np.copysign(rng.choice(edges, shape), x), x)
    forms = {"ties": np.rint(2 * x) / 2, "offset": 1 + x / 50} if kind != "wide" else {}
    return round_to(forms.get(kind, x), dtype)


def calls(name, dtype, seed=0, rows=24, numbers=NUMBERS):
    """Valid calls only, with an incoming gradient wherever there is one."""
    rng, op = np.random.default_rng(seed), PRIMITIVES[name]
    for kind in ("ordinary", "ties", "offset", "wide"):

        def draw(*shape, kind=kind):
            return values(rng, dtype, kind, *shape)

        numeric = numbers if dtype in FORMATS and dtype != "float64" and kind != "offset" else ()
        for tensors, attrs in _arguments(op, draw, rng, rows, numeric):
            try:
                call = Call.of(op, *tensors, **attrs)
            except SpecError as error:
                if not str(error).endswith(".dtype]"):
                    raise
                return
            y = call.results["y"]
            if y.dtype in FORMATS and dtype in FORMATS:
                call = call.with_tensors(grad=values(rng, y.dtype, "ordinary", *y.shape))
            yield kind, call


def _arguments(op, draw, rng, rows, numbers):
    x, name = draw(rows, 67), op.name
    if name == "where":
        for y in (draw(67), *numbers):
            yield (rng.random(x.shape) < 0.5, x, y), {}
    elif name == "clip":
        yield from (((x, *limits), {}) for limits in [(draw(67), draw(rows, 1)), (None, draw(67))])
        yield from (((x, -abs(number), abs(number)), {}) for number in numbers)
    elif op.inputs == ("x", "y"):
        yield from (((x, y), {}) for y in (draw(rows, 67), draw(67), *numbers))
        yield from (((number, x), {}) for number in numbers[:2])
    elif "indices" in op.inputs:
        shape = (rows, 90) if op.by_element else (90,)
        tensors = (x, rng.integers(0, 67, shape), draw(rows, 90))[: len(op.inputs)]
        ways = (None, "add", "mul", "max", "min") if "reduce" in op.attributes else ()
        for more in [{"reduce": way} for way in ways] or [{}]:
            yield tensors, {"axis": 1, **more}
    elif name == "cast":
        targets = ("float16", "bfloat16", "float32", "float64", "int32", "uint8", "bool")
        yield from (((x,), {"dtype": target}) for target in targets)
    elif name == "broadcast":
        yield (draw(rows, 1),), {"shape": (3, rows, 67)}
    elif name == "view":
        yield (x,), {"shape": (67, -1)}
    elif name == "transpose":
        yield (draw(rows, 5, 7),), {"axes": (1, 2, 0)}
    elif name == "slice":
        yield (x,), {"starts": (1, -60), "stops": (None, 50), "steps": (1, 3)}
    elif name == "join":
        yield (x, draw(rows, 0), draw(rows, 3)), {"axis": -1}
    elif name == "nonzero":
        yield (x,), {"count": np.count_nonzero(x)}
    elif name == "top_indices":
        yield from (((x,), {"count": 30, "axis": 1, "descending": way}) for way in (True, False))
    elif op.attributes:
        key = "axes" if "axes" in op.attributes else "axis"
        mores = [{"correction": 0}, {"correction": 1}] if name == "variance" else [{}]
        for (one, axis), more in itertools.product([(x, 1), (draw(3, 4 * rows), 0)], mores):
            yield (one,), {key: axis, **more}
    else:
        yield (x,), {}
