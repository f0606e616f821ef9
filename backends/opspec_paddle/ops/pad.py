from collections.abc import Sequence

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from opspec import Unsupported
from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.positions import Widths, last_axis_first
from opspec.ops.pad import source_positions
from opspec.runtime.frameworks import constant_like
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import dtype_name
from opspec_paddle.ops._shared import ints

_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_FORMATS = {3: "NCL", 4: "NCHW", 5: "NCDHW"}


def stock(x: Tensor, *, widths: Widths, mode: str, value: float) -> Tensor:
    if mode == "constant":
        return F.pad(x, [amount for pair in widths for amount in pair], value=value)
    if any(pair != (0, 0) for pair in widths[:2]) or x.ndim not in _FORMATS:
        raise Unsupported(f"Paddle's {mode} mode pads only the spatial axes of rank 3 to 5")
    return F.pad(x, last_axis_first(widths[2:]), _MODES[mode], data_format=_FORMATS[x.ndim])


@correction
def pad_by_index(x: Tensor, *, widths: Widths, mode: str, value: float) -> Tensor:
    """`pad` cannot crop, copies only along spatial axes, and no further than they are long."""
    for axis, (before, after) in enumerate(widths):
        size = x.shape[axis]
        if mode != "constant" and (before or after):
            positions = paddle.arange(-before, size + after)
            x = paddle.gather(x, source_positions(positions, size, mode), axis)
        elif min(before, after) < 0:
            x = paddle.slice(x, [axis], [max(-before, 0)], [after if after < 0 else 2**62])
    if mode == "constant" and any(max(pair) > 0 for pair in widths):
        amounts = [max(amount, 0) for pair in widths for amount in pair]
        inside, x = x, paddle._C_ops.pad(x, amounts, value)
        if dtype_name(x) == "float64" and value != 0:  # a graph rounds the value to float32
            outside = paddle._C_ops.pad(paddle.zeros_like(inside), amounts, 1.0) > 0
            x = paddle.where(outside, constant_like(value, x), x)
    return x


def seen(x: Tensor, amounts: Sequence[int], value: float) -> Sighting:
    widths = list(zip(ints(amounts)[::2], ints(amounts)[1::2], strict=True))
    return Sighting("pad", (x,), {"widths": widths, "mode": "constant", "value": value})


def seen_pad3d(
    added: list[int], x: Tensor, amounts: Sequence[int], mode: str, value: float, layout: str
) -> Sighting:
    """`F.pad` reaches this rank-5 kernel after giving `x` the `added` axes."""
    left, right, top, bottom, front, back = ints(amounts)
    spatial = [(front, back), (top, bottom), (left, right)]
    widths = [(0, 0), (0, 0), *spatial] if layout == "NCDHW" else [(0, 0), *spatial, (0, 0)]
    kept = [axis for axis in range(5) if axis not in added or widths[axis] != (0, 0)]
    attrs = {"widths": [widths[axis] for axis in kept], "mode": mode, "value": value}
    return Sighting("pad", (x,), attrs, shape=tuple(x.shape[axis] for axis in kept))


PAD = Binding("pad", stock, pad_by_index, {("pad",): seen, ("pad3d",): seen_pad3d})
