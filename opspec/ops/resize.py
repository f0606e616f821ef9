import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from opspec.ops._resampling import COORDINATES, ROUNDINGS, Line, Tap, lines
from opspec.spec import attributes, limits, windows
from opspec.spec.argument_types import Ints, TensorT
from opspec.spec.dtypes import Array
from opspec.spec.layout import channel_axis, image_shape, spatial_size
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, finite, magnitude
from opspec.spec.steps import Stepped, either

_USUAL_COORDINATES = {"nearest": "asymmetric", "bilinear": "half_pixel"}
# Of the products and differences that make one output, each of which may be flushed to 0.
_STEPS = 8


class Resize(Op):
    """Images resampled to `size`, with no antialiasing.

    Along an axis of `n` inputs, with `s = scale` or else `size / n`, output `i` lies at:

        asymmetric            i / s
        half_pixel            (i + 0.5) / s - 0.5
        pytorch_half_pixel    the same, but 0 if there is one output
        half_pixel_symmetric  (i + 0.5 - size / 2) / s + n / 2 - 0.5
        align_corners         i * (n - 1) / (size - 1), and 0 if there is one output

    These are ONNX's names: torch's own bilinear is `half_pixel`, even for one output. A place
    outside the input moves to its edge. Nearest takes the input that `rounding` picks, and
    bilinear weighs the two on either side. Places may be computed in float32. So within that error
    of a boundary nearest may take either input, unless the step is a power of two, or a whole
    factor that float32 applies exactly. Unspecified: bilinear beside an infinity, or with a weight
    of 0 on NaN, or between inputs whose difference overflows.
    """

    name = "resize"
    takes = (windows.IMAGES,)
    attributes: ClassVar = attributes.LAYOUT_ATTRIBUTE | {
        "size": "The result's (height, width), or one int for both.",
        "mode": '"nearest" or "bilinear".',
        "coordinates": 'Where the outputs lie. None means "asymmetric" for nearest, and '
        '"half_pixel" for bilinear.',
        "rounding": 'For nearest: "floor", "ceil", "round_prefer_floor" or "round_prefer_ceil".',
        "scale": "The (height, width) factors that place the outputs, if not size / input size.",
    }
    gradient_sums_terms = True
    rules: ClassVar = {
        **windows.IMAGE_RULES,
        **limits.SIZE_RULE,
        "size": "size is a positive int or a pair of them",
        "mode": 'mode is "nearest" or "bilinear"',
        "coordinates": f"coordinates is None or one of {', '.join(COORDINATES)}",
        "rounding": f"rounding is one of {', '.join(ROUNDINGS)}",
        "scale": "scale is None, a positive number or a pair of them, and the input's size times "
        "scale, rounded up or down, is size",
    }

    def arguments(
        self,
        x: TensorT,
        size: Ints,
        *,
        mode: str = "nearest",
        coordinates: str | None = None,
        rounding: str = "floor",
        scale: float | Sequence[float] | None = None,
        layout: str = "NCHW",
    ) -> Arguments:
        attrs = {"size": size, "mode": mode, "coordinates": coordinates, "rounding": rounding}
        return (x,), attrs | {"scale": scale, "layout": layout}

    def check(self, x: TensorInfo, size: Any, scale: Any, layout: Any, **given: Any) -> Attrs:
        self.check_floats(x=x)
        windows.check_image(self, x)
        layout = attributes.check_layout(self, layout)
        size = attributes.positive_pair(self, "size", size)
        mode = self._one_of("mode", given["mode"], tuple(_USUAL_COORDINATES))
        rounding = self._one_of("rounding", given["rounding"], tuple(ROUNDINGS))
        asked = _USUAL_COORDINATES[mode] if given["coordinates"] is None else given["coordinates"]
        result = self.shape(x, size=size, layout=layout)
        self.require(limits.fits(result), "too-large", x=x, size=size)
        return {
            "size": size,
            "mode": mode,
            "coordinates": self._one_of("coordinates", asked, COORDINATES),
            "rounding": rounding if mode == "nearest" else "floor",
            "scale": None if scale is None else self._scale(x, size, scale, layout),
            "layout": layout,
        }

    def _one_of(self, name: str, value: Any, names: tuple[str, ...]) -> str:
        return attributes.choice(self, name, value, {one: one for one in names})

    def _scale(
        self, x: TensorInfo, size: tuple[int, int], given: Any, layout: str
    ) -> tuple[float, float] | None:
        """None where it says no more than `size` does."""
        scale = (given, given) if attributes.is_real(given) else attributes.plain(given)
        old = spatial_size(x.shape, layout)
        valid = attributes.is_sequence(scale, 2) and all(
            attributes.is_real(scale[i]) and abs(float(scale[i]) * old[i] - size[i]) < 1
            for i in (0, 1)
        )
        self.require(valid, "scale", x=x, size=size, scale=given)
        pair = float(scale[0]), float(scale[1])
        return None if pair == (size[0] / old[0], size[1] / old[1]) else pair

    def shape(self, x: TensorInfo, size: tuple[int, int], layout: str, **_: Any) -> Shape:
        return image_shape(x.shape[0], x.shape[channel_axis(4, layout)], size, layout)

    def forward(self, x: Array, **attrs: Any) -> Array:
        rows, columns = lines(x.shape, **attrs)
        return rows.gather(columns.gather(x, columns.taps()), rows.taps())

    def backward(self, grad: Array, x: Array, **attrs: Any) -> tuple[Any, ...]:
        rows, columns = lines(x.shape, **attrs)
        return (columns.scatter(rows.scatter(grad, rows.taps()), columns.taps()),)

    def forward_error(self, p: Precision, y: Array, x: Array, **attrs: Any) -> Any:
        """Along each axis, `(1 - t) a + t b` rounds a weight, the products and the sum.

        `a + t (b - a)` rounds the sum, and twice a value that is at most the inputs' spread. An
        error in `t` itself, from its place or from half a rounding, moves either by that spread.
        """
        both = lines(x.shape, **attrs)
        if attrs["mode"] == "nearest" and not any(_is_open(p, line).any() for line in both):
            return 0.0
        low, high = (_extreme(p, pick, x, both) for pick in (np.minimum, np.maximum))
        if attrs["mode"] == "nearest":
            error = np.where(low == high, 0.0, np.maximum(high - y, y - low))
            rows, columns = (line.along(_is_open(p, line)) for line in both)
            return np.where(rows | columns, np.where(np.isnan(error), UNSPECIFIED, error), 0.0)
        total, spread = self.forward(magnitude(x), **attrs), high - low
        drift = sum(line.along(line.drift(p)) for line in both)
        error = (drift + p.u) * spread + np.maximum(6 * p.u * total, p.u * (2 * total + 4 * spread))
        tiny, largest = (p.tiny, p.max) if p.u > p.sum_u else (p.sum_tiny, p.sum_max)
        error += np.minimum(_STEPS * tiny, total + 2 * spread)
        if (flushed := p.flushed(x)).any():
            error += self.forward(flushed, **attrs)
        error = np.where(spread * (1 + 4 * p.u) < largest, error, UNSPECIFIED)
        if np.isnan(x).any():
            error = np.where(self.forward(1.0 * np.isnan(x), **attrs) > drift + p.u, 0.0, error)
        return error

    def backward_error(self, p: Precision, grad: Array, x: Array, **attrs: Any) -> tuple[Any, ...]:
        """The sum's error, and what the terms gain if each weight is as large as it may be."""
        rows, columns = both = lines(x.shape, **attrs)

        def route(values: Array, taps: Sequence[list[Tap]]) -> Array:
            return columns.scatter(rows.scatter(values, taps[0]), taps[1])

        own, sizes = [line.taps() for line in both], magnitude(grad)
        reached = [[(index, 1.0 * new) for index, new in line.within_reach(p)] for line in both]
        counts = [
            line.along(np.sum([np.bincount(index, new, line.length) for index, new in taps], 0))
            for line, taps in zip(both, reached, strict=True)
        ]
        if attrs["mode"] == "nearest":
            sure = [
                [(taps[0][0], 1.0 * ~_is_open(p, line))]
                for line, taps in zip(both, own, strict=True)
            ]
            total = route(sizes, reached)
            exact = p.is_exact(total, grad)
            error = np.where(exact, 0.0, np.maximum(counts[0] * counts[1] - 1, 0) * p.sum_u * total)
            if any(_is_open(p, line).any() for line in both):
                error += total - route(sizes, sure)
            if p.u > p.sum_u:
                error += _between_axes(p, finite(grad), both)
        else:
            slack = [_slack(p, line) for line in both]
            widest = [a + b for a, b in zip(own, slack, strict=True)]
            sure = [
                _less(line, taps, line.drift(p) + p.u) for line, taps in zip(both, own, strict=True)
            ]
            total, count = route(sizes, widest), counts[0] * counts[1]
            # Along each axis a weight and a product are rounded, and the first axis's sum is too.
            error = total - route(sizes, own) + (5 * p.u + count * p.sum_u) * total
            tiny = p.tiny if p.u > p.sum_u else p.sum_tiny
            error += np.minimum(2 * count * tiny, total)
        if (flushed := p.flushed(grad)).any():
            error += route(flushed, own)
        if not np.isfinite(grad).all():
            due = route(1.0 * np.isnan(grad), sure) > 0
            odd = 1.0 - np.isfinite(grad)
            free = route(odd, reached) > (route(odd, sure) if attrs["mode"] == "nearest" else 0)
            error = np.where(free & ~due, UNSPECIFIED, error)
        return (p.unless_overflow(total, error),)

    def forward_steps(self, x: Stepped, **attrs: Any) -> Stepped:
        p, both = x.p, lines(x.value.shape, **attrs)
        y = self.forward(x.value, **attrs)
        if attrs["mode"] == "nearest":
            return Stepped(p, y, self.forward_error(p, y, x.value, **attrs) + p.flushed(y))
        low, high = (_extreme(p, pick, x.value, both) for pick in (np.minimum, np.maximum))
        drift = sum(line.along(line.drift(p)) for line in both)
        orders = (functools.reduce(_blended, order, x) for order in (both, both[::-1]))
        return either(*orders).off_by(drift * (high - low))


def _is_open(p: Precision, line: Line) -> Array:
    """The outputs for which nearest may take more than one input."""
    lower, upper = line.reach(p)
    return np.asarray(lower != upper)


def _extreme(p: Precision, pick: np.ufunc, x: Array, both: Sequence[Line]) -> Array:
    """The least or the greatest of the inputs that each output may read."""
    for line in reversed(both):
        x = functools.reduce(pick, [x.take(index, line.axis) for index, _ in line.within_reach(p)])
    return x


def _slack(p: Precision, line: Line) -> list[Tap]:
    """The error of each weight that is not relative to it: from its place, and from `1 - t`."""
    drift, (lower, rest), (upper, fraction) = line.drift(p), *line.taps()
    held = np.maximum(p.stored(fraction), p.stored(rest))
    anywhere = [(index, drift * new) for index, new in line.within_reach(p)]
    return [*anywhere, (lower, held + p.u * fraction), (upper, held + p.u * rest * (fraction > 0))]


def _less(line: Line, taps: list[Tap], doubt: Array) -> list[Tap]:
    """1 for each weight that cannot be 0."""
    return [(index, 1.0 * (weights > doubt)) for index, weights in taps]


def _between_axes(p: Precision, grad: Array, both: Sequence[Line]) -> Array:
    """A kernel that takes one axis at a time stores the first one's sums."""
    errors = []
    for first, second in (both, both[::-1]):
        stored = p.stored(first.scatter(grad, first.taps()))
        errors.append(second.scatter(stored, second.taps()))
    return np.asarray(np.maximum(*errors))


def _blended(x: Stepped, line: Line) -> Stepped:
    (lower, _), (upper, fraction) = line.taps()
    a, b = x.take(lower, line.axis), x.take(upper, line.axis)
    t = Stepped(x.p, line.along(fraction)).rounded()
    rest = (-t).plus_unrounded(Stepped(x.p, 1.0)).rounded()
    return either(a * rest + b * t, a + (b - a) * t)


OP = Resize()
