"""Casts, and the same elements in other places."""

from typing import Any, ClassVar

import numpy as np

from opspec.ops.reshape import Reshape
from opspec.primitives._base import AXIS_RULE, EVERY, Primitive, free_where
from opspec.primitives._pointwise import stretches, summed_to, summing_error
from opspec.spec import limits
from opspec.spec.argument_types import Ints, TensorT
from opspec.spec.attributes import is_int, is_sequence, plain
from opspec.spec.dtypes import FLOATS, FORMATS, INTEGERS, Array, round_to
from opspec.spec.inputs import Input
from opspec.spec.op import Arguments, Attrs, Shape, TensorInfo
from opspec.spec.rounding import Precision, magnitude


class _Moving(Primitive):
    moves_data = True

    def backward_error(self, p: Precision, *arrays: Array, **attrs: Any) -> tuple[Any, ...]:
        return (0.0,) * len(self.inputs)

    def readings(self, p: Precision, *arrays: Any) -> Any:
        return []  # a subnormal that is read as 0 is one that is written as 0


class Cast(Primitive):
    """`x` in another dtype. A float becomes an integer by truncation, and integers wrap around.

    All but 0 is true. Unspecified: a float that the integer type cannot hold.
    """

    name = "cast"
    moves_data = True
    attributes: ClassVar = {"dtype": "The name of the result's dtype."}
    rules: ClassVar = {"target": "dtype names a floating type, an integer type or bool"}

    def arguments(self, x: TensorT, *, dtype: str) -> Arguments:
        return (x,), {"dtype": dtype}

    def check(self, x: TensorInfo, *, dtype: Any) -> Attrs:
        self.check_kinds(x=x)
        self.require(isinstance(dtype, str) and dtype in EVERY.names, "target", dtype=dtype)
        return {"dtype": dtype}

    def result_dtype(self, x: TensorInfo, *, dtype: str) -> str:
        return dtype

    def forward(self, x: Array, *, dtype: str) -> Array:
        return round_to(x, "float64" if dtype in FLOATS else dtype)

    def backward(self, grad: Array, x: Array, *, dtype: str) -> tuple[Array]:
        return (grad,)

    def forward_error(self, p: Precision, y: Array, /, *arrays: Any, **attrs: Any) -> Any:
        dtype = attrs["dtype"]
        if dtype in FLOATS:
            return _double_rounding(y, p.dtype, dtype)
        if dtype in INTEGERS and p.dtype in FLOATS:
            whole, held = np.trunc(arrays[0]), np.iinfo(dtype)
            return free_where(~((whole >= held.min) & (whole < float(held.max + 1))), 0.0)
        return 0.0

    def backward_error(self, p: Precision, grad: Array, x: Array, *, dtype: str) -> tuple[Any]:
        flushed = Precision(dtype).flushed(grad)
        return (_double_rounding(grad, dtype, p.dtype) + flushed,)


def _double_rounding(values: Array, source: str, target: str) -> Any:
    """A wide value may be rounded on its way, and so land on a tie between two of the target's."""
    if source not in ("float64", "int32", "int64", "uint32", "uint64") or target == "float64":
        return 0.0
    if source == "float64" and target == "float32":
        return 0.0
    step = 2 * FORMATS["float64" if target == "float32" else "float32"].u
    below, above = (round_to(values * (1 + side * step), target) for side in (-1, 1))
    rounded = round_to(values, "float32") != values if step > 1e-9 else np.abs(values) >= 2.0**53
    return np.where((below != above) & rounded, step * magnitude(values), 0.0)


class Detach(_Moving):
    """`x`, with a gradient of 0."""

    name = "detach"

    def forward(self, x: Array) -> Array:
        return x

    def backward(self, grad: Array, x: Array) -> tuple[Array]:
        return (np.zeros(x.shape),)


class View(_Moving):
    """As the op `reshape`, on every dtype."""

    name = "view"
    attributes: ClassVar = Reshape.attributes
    rules: ClassVar = Reshape.rules

    def arguments(self, x: TensorT, *, shape: Ints) -> Arguments:
        return (x,), {"shape": shape}

    def check_floats(self, **infos: Any) -> None:
        self.check_kinds(**infos)

    check: Any = Reshape.check
    shape: Any = Reshape.shape
    forward: Any = Reshape.forward
    backward: Any = Reshape.backward


class Transpose(_Moving):
    """Axis `i` of the result is axis `axes[i]` of `x`."""

    name = "transpose"
    attributes: ClassVar = {"axes": "Every axis of x, in the new order."}
    rules: ClassVar = {"axes": "axes holds each axis of x once"}

    def arguments(self, x: TensorT, *, axes: Ints) -> Arguments:
        return (x,), {"axes": axes}

    def check(self, x: TensorInfo, *, axes: Any) -> Attrs:
        self.check_kinds(x=x)
        rank, given = len(x.shape), plain(axes)
        valid = is_sequence(given, rank) and all(is_int(i) and -rank <= i < rank for i in given)
        self.require(valid and len({i % rank for i in given}) == rank, "axes", x=x, axes=axes)
        return {"axes": tuple(int(i) % rank for i in given)}

    def shape(self, x: TensorInfo, *, axes: Shape) -> Shape:
        return tuple(x.shape[axis] for axis in axes)

    def forward(self, x: Array, *, axes: Shape) -> Array:
        return x.transpose(axes)

    def backward(self, grad: Array, x: Array, *, axes: Shape) -> tuple[Array]:
        return (grad.transpose([axes.index(axis) for axis in range(x.ndim)]),)


class Slice(_Moving):
    """`x[start:stop:step, ...]`, as Python reads it."""

    name = "slice"
    attributes: ClassVar = {
        "starts": "For each axis the first position, or None.",
        "stops": "For each axis the position to stop before, or None.",
        "steps": "For each axis the step, which may be negative, or None.",
    }
    rules: ClassVar = {
        "slices": "starts, stops and steps hold an integer or None for each axis, and no step is 0"
    }

    def arguments(self, x: TensorT, *, starts: Any, stops: Any, steps: Any) -> Arguments:
        return (x,), {"starts": starts, "stops": stops, "steps": steps}

    def check(self, x: TensorInfo, **attrs: Any) -> Attrs:
        self.check_kinds(x=x)
        parts = [plain(attrs[name]) for name in self.attributes]
        valid = all(is_sequence(part, len(x.shape)) for part in parts)
        valid = valid and all(i is None or is_int(i) for part in parts for i in part)
        self.require(valid and 0 not in parts[2], "slices", x=x, **attrs)
        taken = [range(size)[slice(*ends)] for size, *ends in zip(x.shape, *parts, strict=True)]
        # One form for the slices that take the same elements.
        taken = [r if len(r) > 1 else range(r[0], r[0] + 1) if r else range(0) for r in taken]
        stops = [r[-1] + (1 if r.step > 0 else -1) if r else 0 for r in taken]
        return {
            "starts": tuple(r.start for r in taken),
            "stops": tuple(None if stop < 0 else stop for stop in stops),
            "steps": tuple(r.step for r in taken),
        }

    def shape(self, x: TensorInfo, **attrs: Any) -> Shape:
        return tuple(len(range(n)[part]) for n, part in zip(x.shape, _slices(**attrs), strict=True))

    def forward(self, x: Array, **attrs: Any) -> Array:
        return np.asarray(x[_slices(**attrs)])

    def backward(self, grad: Array, x: Array, **attrs: Any) -> tuple[Array]:
        spread = np.zeros(x.shape)
        spread[_slices(**attrs)] = grad
        return (spread,)


def _slices(starts: Shape, stops: Shape, steps: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, starts, stops, steps))


class Broadcast(_Moving):
    """`x` repeated along new leading axes, and along those of size 1."""

    name = "broadcast"
    attributes: ClassVar = {"shape": "The result's sizes."}
    rules: ClassVar = {"shape": "shape holds sizes that x broadcasts to", **limits.SIZE_RULE}
    gradient_sums_terms = True

    def arguments(self, x: TensorT, *, shape: Ints) -> Arguments:
        return (x,), {"shape": shape}

    def check(self, x: TensorInfo, *, shape: Any) -> Attrs:
        self.check_kinds(x=x)
        sizes = (shape,) if is_int(shape) else plain(shape)
        valid = is_sequence(sizes) and len(sizes) <= 32 and all(is_int(n) and n >= 0 for n in sizes)
        self.require(valid and stretches(x.shape, sizes), "shape", x=x, shape=shape)
        sizes = tuple(map(int, sizes))
        self.require(limits.fits(sizes), "too-large", shape=shape)
        return {"shape": sizes}

    def shape(self, x: TensorInfo, *, shape: Shape) -> Shape:
        return shape

    def forward(self, x: Array, *, shape: Shape) -> Array:
        return np.broadcast_to(x, shape)

    def backward(self, grad: Array, x: Array, *, shape: Shape) -> tuple[Array]:
        return (summed_to(grad, x.shape),)

    def backward_error(self, p: Precision, *arrays: Array, **attrs: Any) -> tuple[Any]:
        grad, x = arrays
        return (summing_error(p, grad, x.shape),)


class Join(_Moving):
    """The tensors one after another along the axis, on every dtype."""

    name = "join"
    takes = (Input("xs", "Tensors that differ only in the size of the axis.", variadic=True),)
    attributes: ClassVar = {"axis": "The axis to join along. A negative one counts from the end."}
    rules: ClassVar = {**AXIS_RULE, "shapes": "the shapes differ only on the axis"}

    def arguments(self, *xs: TensorT, axis: int) -> Arguments:
        return xs, {"axis": axis}

    def check(self, *xs: TensorInfo, axis: Any) -> Attrs:
        named = dict(zip(self.inputs, xs, strict=True))
        self.check_kinds(**named)
        axis = self.check_axis(xs[0], axis)
        others = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in xs}
        self.require(len(others) == 1, "shapes", **named, axis=axis)
        return {"axis": axis}

    def shape(self, *xs: TensorInfo, axis: int) -> Shape:
        first = xs[0].shape
        return (*first[:axis], sum(x.shape[axis] for x in xs), *first[axis + 1 :])

    def forward(self, *xs: Array, axis: int) -> Array:
        return np.concatenate(xs, axis)

    def backward(self, grad: Array, *xs: Array, axis: int) -> tuple[Array, ...]:
        return tuple(np.split(grad, np.cumsum([x.shape[axis] for x in xs[:-1]], dtype=int), axis))


DECLARED = (Cast(), Detach(), View(), Transpose(), Slice(), Broadcast(), Join())
