"""An image file as the network's input."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from opspec.files import InputError
from opspec.spec.dtypes import Array

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None]
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)[:, None, None]
_OVERSHOOT = 0.1  # what resampling may leave outside 0 to 1
_SIGNED, _WHITE_IS_ZERO = 2, 0  # values of TIFF tags
_ADVICE = "save it with 8 or 16 unsigned bits or as floats from 0 to 1, or give an .npz"


def load_image(path: Path, size: int) -> Array:
    """An upright RGB centre square, normalised as for ImageNet. Transparency becomes white."""
    try:
        with Image.open(path) as file:
            tags = dict(getattr(file, "tag_v2", {}))
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip at 255
                return _deep_grey(np.asarray(image), tags, size)
            white = Image.new("RGBA", image.size, "white")
            pixels = np.asarray(Image.alpha_composite(white, image.convert("RGBA")))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = str(error)
        if isinstance(error, UnidentifiedImageError) and path.suffix.lower() in (".tif", ".tiff"):
            reason = (
                "it is damaged, or a TIFF of a kind that Pillow lacks, such as float16, float64 "
                "or 32-bit colour; save it with 8 or 16 unsigned bits, or give an .npz"
            )
        raise InputError(f"cannot read the image {path}: {reason}") from error
    return normalised(square(pixels.transpose(2, 0, 1)[:3], size) / 255)


def square(planes: Array, size: int) -> Array:
    """One or three planes as float32 (3, size, size)."""
    fitted = [
        np.asarray(ImageOps.fit(Image.fromarray(plane.astype(np.float32)), (size, size)))
        for plane in planes
    ]
    return np.stack(fitted * (3 // len(fitted)))


def normalised(pixels: Array) -> Array:
    return np.asarray((pixels.clip(0, 1) - _IMAGENET_MEAN) / _IMAGENET_STD)


def _deep_grey(pixels: Array, tags: Mapping[int, Any], size: int) -> Array:
    (bits, *_), signed = tags.get(BITSPERSAMPLE, (16,)), _SIGNED in tags.get(SAMPLEFORMAT, ())
    if pixels.dtype.kind == "f":
        white = _float_white(pixels)
    elif bits == 32 or signed:
        pixels = pixels if signed else pixels.view(np.uint32)  # Pillow holds both as int32
        white = _integer_white(pixels, bits, signed)
    else:
        white = 2**bits - 1
    if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        pixels = white - pixels
    if white == 255:  # in the order of an 8-bit file, so that the two give the same bits
        return normalised(square(pixels[None], size) / 255)
    return normalised(square(pixels[None] / white, size))


def _float_white(pixels: Array) -> int:
    if not np.isfinite(pixels).all():
        raise ValueError("it holds NaN or an infinity")
    if pixels.min() >= -_OVERSHOOT and pixels.max() <= 1 + _OVERSHOOT:
        return 1
    if np.array_equal(pixels, np.rint(pixels).clip(0, 255)):
        return 255
    raise _ambiguous("floats", pixels)


def _integer_white(pixels: Array, bits: int, signed: bool) -> int:
    """These types often hold a narrower one's values, so only the values tell which is white."""
    if bits == 32 and pixels.min() >= 0:
        if pixels.max() >= 2**24:
            return int(np.iinfo(pixels.dtype).max)
        if 2**8 <= pixels.max() < 2**16 or not pixels.any():
            return 2**16 - 1
    raise _ambiguous(f"{'signed ' * signed}{bits}-bit integers", pixels)


def _ambiguous(kind: str, pixels: Array) -> ValueError:
    return ValueError(
        f"it holds {kind} from {pixels.min():g} to {pixels.max():g}, a range that does not tell "
        f"which value is white; {_ADVICE}"
    )
