from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opspec import Unsupported
from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.resampling import convention, resize_by_gathering, scale_gives_size
from opspec.spec.layout import spatial_size
from opspec.trace.recording import Sighting
from opspec_torch.ops._shared import in_layout

# torch's `mode` and `align_corners` for each convention that it has.
_OPTIONS: dict[tuple[str, ...], tuple[str, bool | None]] = {
    ("nearest", "asymmetric", "floor"): ("nearest", None),
    ("nearest", "half_pixel", "round_prefer_ceil"): ("nearest-exact", None),
    ("bilinear", "half_pixel"): ("bilinear", False),
    ("bilinear", "align_corners"): ("bilinear", True),
}
_CONVENTIONS = {(mode, bool(aligned)): key for key, (mode, aligned) in _OPTIONS.items()}


def stock(x: Tensor, **attrs: Any) -> Tensor:
    size, scale, layout = attrs["size"], attrs["scale"], attrs["layout"]
    if convention(**attrs) not in _OPTIONS:
        raise Unsupported(f"torch's interpolate has no {' '.join(convention(**attrs))}")
    if scale and not scale_gives_size(spatial_size(x.shape, layout), size, scale):
        raise Unsupported("torch's interpolate rounds a scaled size down")
    options = _OPTIONS[convention(**attrs)]
    return in_layout(
        lambda x: F.interpolate(x, None if scale else size, scale, *options), x, layout
    )


@correction
def resize_by_index(x: Tensor, **attrs: Any) -> Tensor:
    """`interpolate` has four conventions.

    Some of its kernels ignore a scale that leaves an axis as long, or twice as long.
    """
    y: Tensor = resize_by_gathering(
        x,
        lambda x, index, axis: x.index_select(axis, torch.as_tensor(index, device=x.device)),
        lambda weights: torch.as_tensor(weights, dtype=x.dtype, device=x.device),
        **attrs,
    )
    return y


def corrected(x: Tensor, **attrs: Any) -> Tensor:
    has_it = convention(**attrs) in _OPTIONS and attrs["scale"] is None
    return (stock if has_it else resize_by_index)(x, **attrs)


def seen(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Sighting | None:
    found = _CONVENTIONS.get((mode, bool(align_corners)))
    if found is None or input.dim() != 4 or antialias:
        return None
    scale = None
    if size is None:
        scale = [float(factor) for factor in _each_axis(scale_factor)]
        size = [input.shape[2] * scale[0], input.shape[3] * scale[1]]
    attrs: dict[str, Any] = dict(zip(("mode", "coordinates", "rounding"), found, strict=False))
    attrs["size"] = [int(length) for length in _each_axis(size)]
    attrs["scale"] = None if recompute_scale_factor or align_corners else scale
    return Sighting("resize", (input,), attrs)


def _each_axis(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else (value, value)


RESIZE = Binding("resize", stock, corrected, {(F.interpolate,): seen})
