"""The floating types of the spec and what their rounding amounts to."""

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")
HALVES = ("float16", "bfloat16")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


@dataclass(frozen=True)
class Format:
    """A floating type's unit roundoff, smallest normal value and largest finite value."""

    u: float
    tiny: float
    max: float


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy spells out anew each time, at the cost of several small ops."""
    return dtype.name


def _format(name: str) -> Format:
    info = ml_dtypes.finfo(numpy_dtype(name))
    return Format(float(info.eps) / 2, float(info.tiny), float(info.max))


FORMATS = {name: _format(name) for name in FLOATS}


def summing_dtype(name: str) -> str:
    """The narrowest type in which sums of `name` values may be held."""
    return "float32" if name in HALVES else name


def round_to(values: Any, name: str) -> Array:
    """`values` as an array of the named type. What is too large becomes an infinity."""
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(numpy_dtype(name))


def ulp(values: Array, name: str) -> Array:
    """The gap between the named type's numbers, at each of these float64 values."""
    powers = (values.view(np.int64) & 0x7FF << 52).view(np.float64)
    return np.asarray(np.maximum(powers, FORMATS[name].tiny) * (2 * FORMATS[name].u))


def widen(array: Array | None) -> Any:
    """A floating array as float64. Labels and absent inputs pass through."""
    if array is None or name_of(array.dtype) not in FLOATS:
        return array
    with np.errstate(invalid="ignore"):
        return np.asarray(array, dtype=np.float64)
