import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from opspec.spec import windows
from opspec.spec.argument_types import Amounts, Ints, TensorT
from opspec.spec.dtypes import Array
from opspec.spec.layout import channels_first, into_layout
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, magnitude
from opspec.spec.sharing import once

_SHORT_KERNEL = 8


class MaxPool2d(Op):
    """The maximum of each window. `stride` defaults to `kernel`, and `padding` is as for conv2d.

    Padding never wins, not even against -inf. The first maximum in row-major order takes the
    gradient. `ceil_mode` rounds the number of windows up, then drops a last window that starts
    past the input. The result is exact. Unspecified: the gradient of a window that holds NaN.
    """

    name = "max_pool2d"
    takes = (windows.IMAGES,)
    attributes: ClassVar = windows.POOL_ATTRIBUTES
    rules: ClassVar = windows.POOL_RULES

    def arguments(
        self,
        x: TensorT,
        kernel: Ints,
        *,
        stride: Ints | None = None,
        padding: Amounts | str = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        layout: str = "NCHW",
    ) -> Arguments:
        attrs = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        return (x,), attrs | {"ceil_mode": ceil_mode, "layout": layout}

    def check(self, x: TensorInfo, **attrs: Any) -> Attrs:
        return windows.check_pool(self, x, **attrs)

    def shape(self, x: TensorInfo, **attrs: Any) -> Shape:
        return windows.pooled_shape(x, **attrs)

    def forward(self, x: Array, **attrs: Any) -> Array:
        axes, layout = windows.window_axes(x.shape, **attrs), attrs["layout"]
        taps = windows.gather(channels_first(x, layout), axes, -np.inf)
        return into_layout(_largest(_largest(taps)), layout)

    def backward(self, grad: Array, x: Array, **attrs: Any) -> tuple[Array]:
        return (once(self._router, x, **attrs)(grad),)

    def forward_error(self, p: Precision, y: Array, x: Array, **attrs: Any) -> Any:
        lost = p.flushed(x)
        if not lost.any():
            return 0.0
        # Where subnormals compare as 0, any of them can win a window whose maximum is that small.
        rival = self.forward(lost, **attrs)
        return np.where((np.abs(y) < p.tiny) & (rival > 0), np.abs(y) + rival, 0.0)

    def backward_error(self, p: Precision, grad: Array, x: Array, **attrs: Any) -> tuple[Array]:
        route, y = once(self._router, x, **attrs), once(self.forward, x, **attrs)
        error = p.routing_error(route, grad)
        # Flushed subnormals tie with each other and with 0.
        if p.flushed(x).any():
            tied = (np.abs(y) < p.tiny) & (self.forward(p.flushed(x), **attrs) > 0)
            error = error + _spread(tied * magnitude(grad), x, attrs)
        if np.isnan(y).any():
            error = np.where(_spread(np.isnan(y), x, attrs) > 0, UNSPECIFIED, error)
        if not np.isfinite(grad).all():
            odd = ~np.isfinite(grad)
            unselected = (_spread(odd, x, attrs) > route(odd)) & ~np.isnan(route(grad))
            error = np.where(unselected, UNSPECIFIED, error)
        return (error,)

    def _router(self, x: Array, **attrs: Any) -> Callable[[Array], Array]:
        """The linear map that sends each window's value to the window's first maximum."""
        if x.size == 0:
            return lambda grad: np.zeros(x.shape)
        index, layout = self.winners(x, **attrs), attrs["layout"]

        def route(grad: Array) -> Array:
            totals = np.bincount(index, channels_first(grad, layout).ravel(), x.size + 1)
            return into_layout(totals[:-1].reshape(channels_first(x, layout).shape), layout)

        return route

    def winners(self, x: Array, **attrs: Any) -> Array:
        """Each window's first maximum, as a flat index into the channels-first `x`."""
        axes, layout = windows.window_axes(x.shape, **attrs), attrs["layout"]
        first = channels_first(x, layout)
        taps = windows.gather(first, axes, np.nan)  # NaN equals no maximum
        best = channels_first(once(self.forward, x, **attrs), layout)
        wins = (taps == best[..., None, None]).reshape(*best.shape, axes[0].kernel * axes[1].kernel)
        tap = np.divmod(wins.argmax(axis=-1), axes[1].kernel)
        image, channel, *window = np.ix_(*map(np.arange, best.shape))
        position = [
            window[i] * axis.stride + tap[i] * axis.dilation - axis.before
            for i, axis in enumerate(axes)
        ]
        index = np.ravel_multi_index((image, channel, *position), first.shape, mode="clip")
        # A window that holds NaN has no maximum, so its gradient goes to a spare slot.
        return np.where(np.isnan(best), x.size, index).ravel()


def _largest(taps: Array) -> Array:
    """The maximum over axis 4. NumPy is slow to reduce a short axis of many rows."""
    if taps.shape[4] > _SHORT_KERNEL:
        return np.asarray(taps.max(axis=4))
    return np.array(functools.reduce(np.maximum, np.moveaxis(taps, 4, 0)))


def _spread(values: Array, x: Array, attrs: Attrs) -> Array:
    axes, layout = windows.window_axes(x.shape, **attrs), attrs["layout"]
    return into_layout(windows.spread(1.0 * channels_first(values, layout), axes), layout)


OP = MaxPool2d()
