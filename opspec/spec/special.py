"""The error function and its complement, which NumPy lacks, from the C library."""

import math
from collections.abc import Callable

import numpy as np

from opspec.spec.dtypes import Array


def erf(x: Array) -> Array:
    return _of_each(math.erf, x)


def erfc(x: Array) -> Array:
    return _of_each(math.erfc, x)


def _of_each(function: Callable[[float], float], x: Array) -> Array:
    values = map(function, np.ravel(x).tolist())
    return np.fromiter(values, np.float64, np.size(x)).reshape(np.shape(x))
