"""The text that describes an input of a declared op, such as "n 2*w" or "n: vocabulary"."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from opspec.errors import SpecError
from opspec.spec.dtypes import FLOATS, INTEGERS
from opspec.spec.op import Shape

_AXIS = re.compile(r"(?:([1-9]\d*)\*)?([^\W\d]\w*)|([1-9]\d*)")


class Axis(NamedTuple):
    """`factor` times a named size. With no name, the size is `factor`."""

    factor: int
    name: str | None


@dataclass(frozen=True)
class Form:
    text: str
    axes: tuple[Axis, ...]
    # None stands for the dtype that the call computes in.
    dtype: str | None = None
    # For indices, the axis along which they point.
    below: str | None = None

    @staticmethod
    def parse(text: str, owner: str) -> "Form":
        words, _, kind = map(str.strip, text.partition(":"))
        axes = []
        for word in words.split():
            if not (match := _AXIS.fullmatch(word)):
                raise SpecError(f"{owner}: an axis is written as w, 2*w or 64; got {word!r}")
            axes.append(Axis(int(match[1] or match[3] or 1), match[2]))
        if kind in ("", "bool", *FLOATS):
            return Form(text, tuple(axes), kind or None)
        if kind in INTEGERS:
            raise SpecError(f"{owner}: after the colon, name the axis that the integers index")
        return Form(text, tuple(axes), "int64", kind)

    @property
    def is_floating(self) -> bool:
        return self.dtype in (None, *FLOATS)

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(factor * (sizes[name] if name else 1) for factor, name in self.axes)

    def fits(self, shape: Shape, sizes: dict[str, int]) -> bool:
        """Whether `shape` has this form. `sizes` gains the axes that it lacked."""
        if len(shape) != len(self.axes) or None in shape:
            return False
        for size, (factor, name) in zip(shape, self.axes, strict=True):
            if name:
                sizes.setdefault(name, size // factor)
        return self.shape(sizes) == tuple(shape)
