"""Faults of conv_transpose2d and resize."""

import numpy as np

from opspec.spec.windows import Padding
from support.correct_upsampling import Fourier
from support.plain import Plain
from support.planting import around, fault, only_in_half_types, with_attrs, with_result, with_tensor


def bilinear_as(coordinates):
    return lambda mode, **_: {"coordinates": coordinates} if mode == "bilinear" else None


def output_padding_first(padding, output_padding, **_):
    pairs = zip(padding, output_padding, strict=True)
    return {"padding": Padding(tuple((a - more, b + more) for (a, b), more in pairs))}


def overwriting(self, size, index, parts):
    total = np.zeros(size + 1, parts.dtype)
    total[index.ravel()] = parts.ravel()
    return total[:-1]


def in_half_type(self, kind, *line):
    return Plain.sampled_at(self, kind, *line).astype(self.stored).astype(kind)


def ties_to_even(self, places, rounding):
    return Plain.nearest(self, np.rint(places) if "round" in rounding else places, rounding)


def unclamped(self, places, length):
    lower = np.clip(np.floor(places), 0, max(length - 2, 0)).astype(int)
    return lower, np.minimum(lower + 1, length - 1), (places - lower).astype(places.dtype)


with_tensor(
    "transposed-conv-flipped",
    "conv_transpose2d",
    1,
    lambda w: w[:, :, ::-1, ::-1],
    "kernel-flipped",
)
with_attrs(
    "transposed-conv-pads-output-first",
    "conv_transpose2d",
    output_padding_first,
    "output-padding-first",
)
with_attrs(
    "transposed-conv-padding-reversed",
    "conv_transpose2d",
    lambda padding, **_: {"padding": Padding(tuple(pair[::-1] for pair in padding))},
    "padding-reversed",
)
fault("transposed-conv-overlaps-overwrite", "conv_transpose2d", route=overwriting)
with_result(
    "transposed-conv-bias-gradient-halved", "conv_transpose2d_grad", lambda d: d / 2, slot=2
)
with_attrs("resize-aligns-corners", "resize", bilinear_as("align_corners"), "resize-align-corners")
with_attrs("resize-asymmetric", "resize", bilinear_as("asymmetric"), "resize-asymmetric")
with_attrs(
    "resize-half-pixel", "resize", lambda **_: {"coordinates": "half_pixel"}, "resize-half-pixel"
)
with_attrs(
    "resize-rounds-up-at-ties",
    "resize",
    lambda rounding, **_: {"rounding": rounding.replace("prefer_floor", "prefer_ceil")},
    "resize-round-prefer-ceil",
)
with_attrs("resize-scale-recomputed", "resize", lambda **_: {"scale": None}, "scale-ignored")
fault("resize-rounds-to-even", "resize", "resize-round-half-even", nearest=ties_to_even)
fault("resize-half-places", "resize", sampled_at=in_half_type)
fault("resize-extrapolates", "resize", neighbours=unclamped)
fault("resize-gradient-overwrites", "resize", route=overwriting)
around(
    "resize-gradient-of-nearest",
    "resize_grad",
    lambda run, *tensors, **attrs: run(*tensors, **attrs | {"mode": "nearest"}),
    "mode-ignored",
)

# A declaration excuses the transform's error, and nothing else.
fault("undeclared-fft", "conv2d", None, Fourier, accuracy=("winograd",))
fault(
    "fft-flips-the-kernel",
    "conv2d",
    "kernel-flipped",
    Fourier,
    conv2d=lambda self, x, w, b, **a: Fourier.conv2d(self, x, w[:, :, ::-1, ::-1], b, **a),
)
only_in_half_types("resize-half-places")
