"""What all primitives share: their dtypes, their axes, and the ways to read an operand."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from opspec.spec.argument_types import TensorT
from opspec.spec.attributes import is_int
from opspec.spec.dtypes import FLOATS, INTEGERS, Array, round_to, widen
from opspec.spec.inputs import Input
from opspec.spec.op import Arguments, Attrs, Op, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision


class Kinds(NamedTuple):
    """The dtypes that a primitive takes."""

    text: str
    names: tuple[str, ...]


FLOATING = Kinds("floats", FLOATS)
INTEGRAL = Kinds("integers", INTEGERS)
BOOLEAN = Kinds("booleans", ("bool",))
BITS = Kinds("integers or booleans", (*INTEGERS, "bool"))
NUMERIC = Kinds("floats or integers", (*FLOATS, *INTEGERS))
EVERY = Kinds("floats, integers or booleans", (*FLOATS, *INTEGERS, "bool"))

X = Input("x", "A tensor of any rank.")
AXIS_ATTRIBUTE = {"axis": "An axis of x. A negative one counts from the end."}
AXIS_RULE = {"axis": "axis is an integer from -rank to rank - 1"}


class Primitive(Op):
    """Integer and boolean calls are exact, except where `undefined`. Floating ones have `error`."""

    kinds: ClassVar[Kinds] = EVERY

    @classmethod
    def named(cls, name: str, meaning: str, **members: Any) -> Self:
        """A primitive that differs from this class in a few values and plain functions."""
        own = {k: staticmethod(v) if inspect.isroutine(v) else v for k, v in members.items()}
        made: Self = type(cls.__name__, (cls,), own | {"name": name, "__doc__": meaning})()
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.name, len(self.inputs))  # `named` classes cannot be imported

    @property
    def all_rules(self) -> dict[str, str]:
        return super().all_rules | {"dtype": f"the operands are {self.kinds.text} of one dtype"}

    def _only_x(self, x: TensorT) -> Arguments:
        return (x,), {}

    def _check_x(self, x: TensorInfo) -> Attrs:
        self.check_kinds(x=x)
        return {}

    arguments: Any = _only_x
    check: Any = _check_x

    def check_values(self, *tensors: Any, **attrs: Any) -> None:
        """A primitive's rules on values get the attributes too."""

    def check_contents(self, tensors: Sequence[Any], attrs: Attrs) -> None:
        self.check_values(*tensors, **attrs)

    def check_kinds(self, **infos: TensorInfo) -> None:
        dtypes = {info.dtype for info in infos.values()}
        self.require(len(dtypes) == 1 and dtypes <= {*self.kinds.names}, "dtype", **infos)

    def check_axis(self, x: TensorInfo, axis: Any) -> int:
        rank = len(x.shape)
        self.require(is_int(axis) and -rank <= axis < rank, "axis", x=x, axis=axis)
        return int(axis) % rank

    def forward_error(self, p: Precision, result: Array, /, *arrays: Any, **attrs: Any) -> Any:
        if p.dtype in FLOATS:
            return self.error(p, result, *arrays, **attrs)
        return np.where(self.undefined(*arrays, **attrs), UNSPECIFIED, 0.0)

    def _exact(self, *arrays: Any, **attrs: Any) -> float:
        return 0.0

    def _as_declared(self, *arrays: Any, **attrs: Any) -> Iterable[Attrs]:
        return ({},)

    error: Any = _exact  # (p, result, *arrays, **attrs)
    undefined: Any = _exact  # (*arrays, **attrs), a mask
    # (p, name, got, *arrays, **attrs): the keywords under which the reference makes each right
    # choice at a tie or a kink, its own among them.
    conventions: Any = _as_declared

    def choices(
        self, p: Precision, name: str, got: Array, /, *arrays: Any, **attrs: Any
    ) -> Iterator[Arguments]:
        for reading in self.readings(p, *arrays):
            for convention in self.conventions(p, name, got, *reading, **attrs):
                yield reading, attrs | convention

    def readings(self, p: Precision, *arrays: Any) -> Iterable[tuple[Any, ...]]:
        """The operands as a kernel may see them."""
        return itertools.product(*(readings_of(p, x) for x in arrays))


def _unpickled(name: str, inputs: int) -> Op:
    from opspec.primitives import PRIMITIVES

    return PRIMITIVES[name].taking(inputs)


def readings_of(p: Precision, x: Array | None) -> list[Any]:
    """An operand, then its roundings if it is a Python number, and each with subnormals as 0."""
    if x is None or x.dtype != np.float64:
        return [x]
    found = [x, *roundings_of(p, x)]
    return found + [flush(p, one) for one in found if p.flushed(one).any()]


def roundings_of(p: Precision, x: Array) -> list[Array]:
    """The other values that a Python number may have in a kernel. A tensor has none."""
    if x.ndim or p.dtype == "float64" or not np.isfinite(x):
        return []
    single = round_to(x, "float32")
    held = {float(single), float(round_to(single, p.dtype)), float(round_to(x, p.dtype))}
    return [np.asarray(value) for value in sorted(held - {float(x)})]


def number_error(p: Precision, x: Array) -> float:
    """The relative error of rounding a Python number. One out of range is left to `choices`."""
    errors = (abs(float(held / x) - 1) for held in roundings_of(p, x))
    return max((error for error in errors if error <= 2 * p.saved_u), default=0.0)


def flush(p: Precision, x: Array) -> Array:
    return np.where(np.abs(x) < p.tiny, np.copysign(0.0, x), x)


def held_in(x: Array, dtype: str) -> Array:
    return np.asarray(widen(round_to(x, dtype)))


def free_where(mask: Any, error: Any) -> Any:
    """`error`, but unspecified under the mask."""
    return np.where(mask, UNSPECIFIED, error) if np.any(mask) else error


def range_error(p: Precision, value: Array, *intermediates: Any) -> Any:
    """What `value` loses when a factor or divisor on the way to it leaves the normal range."""
    error: Any = 0.0
    for step in map(np.abs, intermediates):
        if np.any(lost := (step < p.tiny) & (step > 0)):
            error = np.maximum(error, np.where(lost & np.isfinite(value), np.abs(value), 0.0))
        error = free_where(step >= 1 / p.tiny, error)
    return error
