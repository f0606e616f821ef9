"""resize for a framework whose own function lacks a convention."""

from collections.abc import Callable
from typing import Any

from opspec.ops._resampling import lines
from opspec.spec.dtypes import Array


def resize_by_gathering(
    x: Any, take: Callable[[Any, Array, int], Any], like_x: Callable[[Array], Any], **attrs: Any
) -> Any:
    """`take(x, indices, axis)` gathers, and `like_x` makes a tensor of an array of weights."""
    for line in lines(x.shape, **attrs):
        taps = line.taps()
        parts = [take(x, index, line.axis) for index, _ in taps]
        if line.mode == "nearest":
            x = parts[0]
        else:
            lower, upper = (like_x(line.along(weights)) for _, weights in taps)
            x = parts[0] * lower + parts[1] * upper
    return x


def convention(*, mode: str, coordinates: str, rounding: str, **attrs: Any) -> tuple[str, ...]:
    """The mode, the coordinates and any rounding, as half_pixel where its variants equal it."""
    plain = {
        "pytorch_half_pixel": min(attrs["size"]) > 1,
        "half_pixel_symmetric": attrs["scale"] is None,
    }
    coordinates = "half_pixel" if plain.get(coordinates) else coordinates
    return (mode, coordinates, rounding) if mode == "nearest" else (mode, coordinates)


def scale_gives_size(old: tuple[int, int], size: tuple[int, int], scale: Any) -> bool:
    """Whether a function that takes only the scale, and rounds down, would return `size`."""
    return (int(old[0] * scale[0]), int(old[1] * scale[1])) == size
