"""Bring attribute values into their one form, or refuse them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opspec.spec.op import Op

LAYOUT_ATTRIBUTE = {"layout": '"NCHW" has the channels on axis 1, and "NHWC" on the last axis.'}
LAYOUT_RULE = {"layout": 'layout is "NCHW" or "NHWC"'}
_FLOAT_RANGE = 1e308  # a larger int has no float


def is_int(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def is_real(value: Any) -> bool:
    if is_int(value):
        return -_FLOAT_RANGE < int(value) < _FLOAT_RANGE
    return isinstance(value, (float, np.floating))


def is_sequence(value: Any, length: int | None = None) -> bool:
    return isinstance(value, (list, tuple)) and (length is None or len(value) == length)


def is_int_pair(value: Any) -> bool:
    return is_sequence(value, 2) and is_int(value[0]) and is_int(value[1])


def plain(value: Any) -> Any:
    """A NumPy array of attribute values as nested lists."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def positive_pair(op: Op, name: str, value: Any) -> tuple[int, int]:
    pair = (value, value) if is_int(value) else plain(value)
    op.require(is_int_pair(pair) and pair[0] > 0 and pair[1] > 0, name, **{name: value})
    return int(pair[0]), int(pair[1])


def finite_number(op: Op, name: str, value: Any) -> float:
    op.require(is_real(value) and -math.inf < value < math.inf, name, **{name: value})
    return float(value)


def flag(op: Op, name: str, value: Any) -> bool:
    is_flag = isinstance(value, (bool, np.bool_)) or (is_int(value) and value in (0, 1))
    op.require(is_flag, name, **{name: value})
    return bool(value)


def choice(op: Op, name: str, value: Any, spellings: Mapping[str, str]) -> str:
    """The first spelling of a name given in any letter case."""
    op.require(isinstance(value, str) and value.lower() in spellings, name, **{name: value})
    return spellings[value.lower()]


def check_layout(op: Op, value: Any) -> str:
    return choice(op, "layout", value, {"nchw": "NCHW", "nhwc": "NHWC"})
