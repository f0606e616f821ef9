from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from opspec import Unsupported
from opspec.adapter_kit.bindings import Binding
from opspec.adapter_kit.resampling import convention, scale_gives_size
from opspec.spec.layout import spatial_size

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


RESIZE = Binding("resize", stock)
