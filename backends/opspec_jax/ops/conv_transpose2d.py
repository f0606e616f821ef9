from typing import Any

from jax import Array

from opspec.adapter_kit.bindings import Binding, Kernel
from opspec.ops.conv_transpose2d import result_axes
from opspec.spec.windows import Padding
from opspec_jax.ops import conv2d


def _by(kernel: Kernel, x: Array, weight: Array, bias: Array | None, **attrs: Any) -> Any:
    """Convolve the spread-out input with flipped filters, as `lax.conv_transpose` does.

    That function has no groups.
    """
    groups, axes = attrs["groups"], result_axes(x.shape, weight.shape[2:], **attrs)
    filters = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    filters = filters.reshape(-1, *filters.shape[2:])[:, :, ::-1, ::-1]
    rows, columns = ((axis.span - 1 - axis.before, axis.span - 1 - axis.after) for axis in axes)
    spread = {"spacing": attrs["stride"], "stride": (1, 1), "padding": Padding((rows, columns))}
    return kernel(x, filters, bias, **attrs | spread)


def stock(*arrays: Any, **attrs: Any) -> Any:
    return _by(conv2d.stock, *arrays, **attrs)


def corrected(*arrays: Any, **attrs: Any) -> Any:
    return _by(conv2d.corrected, *arrays, **attrs)


CONV_TRANSPOSE2D = Binding("conv_transpose2d", stock, corrected)
