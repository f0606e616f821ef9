"""A convolution and its two gradients, from which conv2d and conv_transpose2d are both made."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opspec.ops import _fast_convolution as fast
from opspec.spec import windows
from opspec.spec.dtypes import Array
from opspec.spec.op import Shape
from opspec.spec.rounding import UNSPECIFIED, Precision

# How many gathered elements the reference holds at once.
_CHUNK = 1 << 23
# An image with so many positions fills a matrix product alone, and then needs no reordering.
_LARGE_IMAGE = 512


class Maps:
    """The three bilinear maps of one convolution, on channels-first arrays, and their errors."""

    def __init__(
        self, batch: int, weight_shape: Shape, axes: tuple[windows.Axis, windows.Axis], groups: int
    ) -> None:
        self.axes, self.groups, self.weight_shape = axes, groups, weight_shape
        self.x_shape = (batch, groups * weight_shape[1], axes[0].size, axes[1].size)
        self.size = (axes[0].windows, axes[1].windows)
        # The most products in an element of the output, the input's gradient and the weight's.
        self.taps = math.prod(weight_shape[1:])
        self.uses = weight_shape[0] // groups * math.prod(weight_shape[2:])
        self.positions = batch * math.prod(self.size)
        self._is_pointwise = all(
            (axis.kernel, axis.stride, axis.before, axis.windows) == (1, 1, 0, axis.size)
            for axis in axes
        )

    def _batches(self) -> Iterator[slice]:
        taps = self.groups * math.prod(self.weight_shape[1:]) * math.prod(self.size)
        step = 1 if math.prod(self.size) >= _LARGE_IMAGE else max(_CHUNK // taps, 1)
        return (slice(start, start + step) for start in range(0, self.x_shape[0], step))

    def _columns(self, x: Array) -> Array:
        """(groups, taps, batch * positions)"""
        taps = windows.gather(x, self.axes).transpose(1, 4, 5, 0, 2, 3)
        return taps.reshape(self.groups, math.prod(self.weight_shape[1:]), -1)

    def _grouped(self, array: Array) -> Array:
        """(groups, out / groups, everything else)"""
        return array.reshape(self.groups, self.weight_shape[0] // self.groups, -1)

    def output(self, x: Array, weight: Array) -> Array:
        y = np.empty((len(x), len(weight), *self.size))
        for batch in self._batches():
            part = self._grouped(weight) @ self._columns(x[batch])
            y[batch] = part.reshape(len(weight), -1, *self.size).swapaxes(0, 1)
        return y

    def input_gradient(self, grad: Array, weight: Array) -> Array:
        dx = np.empty(self.x_shape)
        for batch in self._batches():
            taps = self._grouped(weight).swapaxes(1, 2) @ self._grouped(grad[batch].swapaxes(0, 1))
            taps = taps.reshape(self.x_shape[1], *weight.shape[2:], -1, *self.size)
            taps = taps.transpose(3, 0, 4, 5, 1, 2)
            dx[batch] = taps[..., 0, 0] if self._is_pointwise else windows.scatter(taps, self.axes)
        return dx

    def weight_gradient(self, grad: Array, x: Array) -> Array:
        total = np.zeros(self.weight_shape)
        for batch in self._batches():
            part = self._grouped(grad[batch].swapaxes(0, 1)) @ self._columns(x[batch]).swapaxes(
                1, 2
            )
            total += part.reshape(self.weight_shape)
        return total

    def output_error(
        self, p: Precision, x: Array, weight: Array, offset: Array | None = None
    ) -> Any:
        repeats = p.repeats(weight, [1, 2, 3]).reshape(-1, 1, 1)
        error = p.product_error(
            self.output, x, weight, count=self.taps, repeats=repeats, offset=offset
        )
        planes = self._on_planes().output
        one = fast.Product(fast.Result.OUTPUT, self.output, planes, x, weight, weight.shape[1])
        error = error + fast.error(p, one, self.axes, repeats)
        if not np.isfinite(weight).all():
            odd = 1.0 - np.isfinite(weight)
            on_padding = self.output(np.ones_like(x), odd) < odd.sum((1, 2, 3))[:, None, None]
            error = np.where(on_padding, UNSPECIFIED, error)
        return error

    def input_gradient_error(
        self, p: Precision, grad: Array, weight: Array, offset: Array | None = None
    ) -> Array:
        product, repeats = self.input_gradient, p.repeats(weight, [0, 2, 3]).max()
        error = p.product_error(
            product, grad, weight, count=self.uses, repeats=repeats, offset=offset
        )
        planes, outputs = self._on_planes().input_gradient, len(weight) // self.groups
        one = fast.Product(fast.Result.INPUT_GRADIENT, product, planes, grad, weight, outputs)
        error = error + fast.error(p, one, self.axes, repeats)
        return _free_where_zeros_meet(product, grad, weight, error, self._by_input_channel)

    def weight_gradient_error(self, p: Precision, grad: Array, x: Array) -> Array:
        product, planes = self.weight_gradient, self._on_planes().weight_gradient
        repeats = np.minimum(
            p.repeats(grad, [0, 2, 3]).reshape(-1, 1, 1, 1), p.repeats(x, [0, 2, 3]).max()
        )
        error = p.product_error(product, grad, x, count=self.positions, repeats=repeats)
        one = fast.Product(fast.Result.WEIGHT_GRADIENT, product, planes, grad, x, self.positions)
        error = error + fast.error(p, one, self.axes, repeats)
        return _free_where_zeros_meet(product, grad, x, error, self._by_filter)

    def _on_planes(self) -> "Maps":
        """The same sums over channels and images, with one number for each plane."""
        point = windows.Axis(1, 1, 1, 1, 0, 0, False)
        return Maps(self.x_shape[0], (*self.weight_shape[:2], 1, 1), (point, point), self.groups)

    def _by_input_channel(self, grad: Array, weight: Array) -> Array:
        """For two masks, the planes of the input gradient that either one reaches."""
        taps = weight.reshape(self.groups, -1, *weight.shape[1:]).any((1, 3, 4)).reshape(1, -1)
        planes = grad.any((2, 3)).reshape(len(grad), self.groups, len(weight) // self.groups)
        # Zero-stuffed taps exist only under dilation; otherwise the gradient stays in its window.
        dilated = any(axis.dilation > 1 for axis in self.axes)
        reached = taps | (np.repeat(planes.any(2), weight.shape[1], axis=1) & dilated)
        return np.asarray(reached[..., None, None])

    def _by_filter(self, grad: Array, x: Array) -> Array:
        """For two masks, the filters of the weight gradient that either one reaches."""
        channels = x.any((0, 2, 3)).reshape(self.groups, -1)
        channels = np.repeat(channels, self.weight_shape[0] // self.groups, axis=0)
        return np.asarray((channels | np.reshape(grad.any((0, 2, 3)), (-1, 1)))[..., None, None])


def _free_where_zeros_meet(
    product: Callable[..., Array],
    left: Array,
    right: Array,
    error: Array,
    reach: Callable[[Array, Array], Array],
) -> Array:
    """Mark a gradient unspecified where a non-finite value may meet a padded or stuffed zero."""
    odd_left, odd_right = ~np.isfinite(left), ~np.isfinite(right)
    if not (odd_left.any() or odd_right.any()):
        return error
    real_nan = product(1.0 * np.isnan(left), np.ones(right.shape)) > 0
    real_nan |= product(np.ones(left.shape), 1.0 * np.isnan(right)) > 0
    return np.where(reach(odd_left, odd_right) & ~real_nan, UNSPECIFIED, error)
