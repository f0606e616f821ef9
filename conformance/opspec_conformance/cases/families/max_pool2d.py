from typing import ClassVar

from opspec_conformance.cases.families import _windows
from opspec_conformance.cases.family import each


class MaxPool2d(_windows.Pool):
    op = "max_pool2d"
    options: ClassVar = _windows.Pool.options | {"dilation": _windows.DILATIONS}
    conditions: ClassVar = _windows.Pool.conditions | {"dilation": each("dilation", 1, 2)}
    variants: ClassVar = _windows.Pool.variants | {
        "dilated": {"stride": (2, 1), "padding": 1, "dilation": (1, 2)}
    }


DECLARED = (MaxPool2d(),)
