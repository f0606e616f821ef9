from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from opspec import Unsupported
from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.resampling import convention, resize_by_gathering, scale_gives_size
from opspec.spec.layout import spatial_size
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import dtype_name

# Paddle's `align_corners` and `align_mode` for each convention that it has.
_OPTIONS: dict[tuple[str, ...], tuple[bool, int]] = {
    ("nearest", "asymmetric", "floor"): (False, 0),
    ("bilinear", "half_pixel"): (False, 0),
    ("bilinear", "asymmetric"): (False, 1),
    ("bilinear", "align_corners"): (True, 0),
}


def stock(x: Tensor, **attrs: Any) -> Tensor:
    size, scale, layout = attrs["size"], attrs["scale"], attrs["layout"]
    if convention(**attrs) not in _OPTIONS:
        raise Unsupported(f"Paddle's interpolate has no {' '.join(convention(**attrs))}")
    if scale and not scale_gives_size(spatial_size(x.shape, layout), size, scale):
        raise Unsupported("Paddle's interpolate rounds a scaled size down")
    options = _OPTIONS[convention(**attrs)]
    return F.interpolate(x, None if scale else size, scale, attrs["mode"], *options, layout)


@correction
def resize_by_index(x: Tensor, **attrs: Any) -> Any:
    """`interpolate` has four conventions, and float32 weights even beside float64.

    It ignores a scale that leaves the size as it is, and puts a lone output on the first input.
    """
    return resize_by_gathering(
        x,
        lambda x, index, axis: paddle.gather(x, paddle.assign(index), axis),
        lambda weights: paddle.assign(np.asarray(weights, dtype_name(x))),
        **attrs,
    )


def seen(x: Tensor, sizes: Any, each: Any, factors: Any, layout: str, *given: Any) -> Sighting:
    """A size or a scale comes as a tensor, a list of tensors or an attribute."""
    _, height, width, scale, mode, aligned, align_mode = given
    old, scale = spatial_size(x.shape, layout), scale if factors is None else factors.tolist()
    scale = [float(factor) for factor in (*scale, *scale)[:2]] or None
    size = [int(n) for n in each or (() if sizes is None else sizes.tolist())] or [height, width]
    if scale:
        size = [int(n * factor) for n, factor in zip(old, scale, strict=True)]
    centred = "half_pixel" if mode == "bilinear" and align_mode == 0 else "asymmetric"
    attrs = {"size": size, "mode": mode, "coordinates": "align_corners" if aligned else centred}
    attrs |= {"rounding": "round_prefer_ceil" if aligned else "floor", "layout": layout}
    return Sighting("resize", (x,), attrs | {"scale": None if aligned else scale})


RESIZE = Binding("resize", stock, resize_by_index, {("nearest_interp", "bilinear_interp"): seen})
