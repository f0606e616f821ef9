"""What it takes to declare an op. Each file in `opspec.ops` holds one subclass of `Op`."""

import inspect
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from types import GenericAlias
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from opspec.errors import SpecError
from opspec.spec.argument_types import TensorT
from opspec.spec.dtypes import FLOATS, Array, name_of
from opspec.spec.inputs import ANY_RANK, Autocast, Input, Role

Shape = tuple[Any, ...]  # ints, or None for a batch size that is unknown while tracing
Attrs = dict[str, Any]
Arguments = tuple[tuple[Any, ...], Attrs]

COMMON_RULES = {
    "tensor": "every input is a tensor of the backend's framework",
    "dtype": "floating inputs share one of float16, bfloat16, float32 and float64",
}


class TensorInfo(NamedTuple):
    """All that the rules know of a tensor."""

    shape: Shape
    dtype: str


def describe(array: Array | None) -> TensorInfo | None:
    return None if array is None else TensorInfo(array.shape, name_of(array.dtype))


class Op:
    """One op: its docstring is the semantics, and its methods are described below.

    A subclass defines these, with the op's tensors by position and its attributes by keyword:

    arguments(...)                  the public signature; returns (tensors, attributes)
    check(*infos, **attrs)          applies `rules`; returns the attributes in their one form
    shape(*infos, **attrs)          the shape of the result, `y`
    result_dtype(*infos, **attrs)   its dtype, if that is not the one that the call computes in
    forward(*arrays, **attrs)       the outputs, computed in float64
    backward(grad, *arrays, ...)    one gradient for each of `differentiable`
    forward_error(p, y, *arrays, ...)       how far each output may be off before its last rounding
    backward_error(p, grad, *arrays, ...)   the same for each gradient

    An op of many steps may also define these, which the tests of a whole half tensor need. They
    take `Stepped` tensors, and follow its formulas:

    forward_steps(*tensors, **attrs)            `y`
    backward_steps(grad, *tensors, **attrs)     one gradient for each of `differentiable`

    Where more than one result is right, as at a tie, this yields the (arrays, attributes) under
    which the reference gives each. They are asked for only if the result `got` misses the first:

    choices(p, name, got, *arrays, **attrs)

    An error of 0 demands the exact result, and an infinite one marks it as unspecified.
    """

    name: ClassVar[str]
    takes: ClassVar[tuple[Input, ...]] = (ANY_RANK,)
    # A line on each attribute, for the manual and for editors.
    attributes: ClassVar[dict[str, str]] = {}
    # Attributes and trailing inputs that came after the op's first release, each with the value
    # that asks for nothing new. A backend's method gets one only when it has another value.
    added: ClassVar[dict[str, Any]] = {}
    # Whether the activations may come in any order.
    commutes: ClassVar[bool] = False
    # Whether the result is just the input's elements, rearranged or cast, whoever computes it.
    moves_data: ClassVar[bool] = False
    autocast: ClassVar[Autocast] = Autocast.NONE
    # Compensated and running sums turn an infinite term into NaN, which such an op accepts.
    sums_terms: ClassVar[bool] = False
    gradient_sums_terms: ClassVar[bool] = False
    rules: ClassVar[dict[str, str]] = {}

    arguments: Callable[..., Arguments]
    forward: Callable[..., Any]
    backward: Callable[..., tuple[Any, ...]]
    forward_error: Callable[..., Any]
    backward_error: Callable[..., tuple[Any, ...]]
    forward_steps: Callable[..., Any]
    backward_steps: Callable[..., tuple[Any, ...]]
    choices: Callable[..., Iterable[Arguments]]

    def __init__(self, members: int = 1) -> None:
        """`members` counts the tensors of a variadic input."""
        *each, last = self.takes
        if any(item.variadic for item in each):
            raise SpecError(f"{self.name}: only the last input may be variadic")
        if last.variadic:
            each += [replace(last, name=f"{last.name}{i}") for i in range(members)]
        else:
            each.append(last)
        self.input = {item.name: item for item in each}
        # Plain attributes, as the frameworks' compilers trace the code that reads them.
        self.inputs = tuple(self.input)
        self.activations = self._with_role(Role.ACTIVATION)
        self.parameters = self._with_role(Role.PARAMETER)
        self.differentiable = self._with_role(Role.ACTIVATION, Role.PARAMETER)
        self.state = self._with_role(Role.STATE)
        self.indices = self._with_role(Role.INDEX)
        self.optional = tuple(item.name for item in each if item.optional)
        self.overwrites = tuple(item.name for item in each if item.overwritten)
        self.outputs = ("y", *self.state)

    def _with_role(self, *roles: Role) -> tuple[str, ...]:
        return tuple(name for name, item in self.input.items() if item.role in roles)

    def _check_first(self, x: TensorInfo) -> Attrs:
        self.check_floats(**{self.inputs[0]: x})
        return {}

    def _shape_of_first(self, x: TensorInfo, *others: Any, **attrs: Any) -> Shape:
        return x.shape

    def _working_dtype(self, *infos: TensorInfo | None, **attrs: Any) -> str:
        return self.working_dtype(infos)

    check: Callable[..., Attrs] = _check_first
    result_dtype: Callable[..., str] = _working_dtype
    shape: Callable[..., Shape] = _shape_of_first

    def check_values(self, *tensors: Any) -> None:
        """Apply the rules that need the values of index inputs. Most ops have none."""

    def check_contents(self, tensors: Sequence[Any], attrs: Attrs) -> None:
        """`check_values` for a checked call. An op overrides this if it needs the attributes."""
        self.check_values(*tensors)

    def working_dtype(self, infos: Sequence[TensorInfo | None]) -> str:
        """The type that a call computes in: that of its first input that is no index."""
        for name, info in zip(self.inputs, infos, strict=True):
            if info is not None and name not in self.indices:
                return info.dtype
        raise SpecError(f"{self.name}: a call needs an input that is no index")

    def taking(self, count: int) -> Self:
        """This op for a call with so many tensors, which matters only if it is variadic."""
        if not self.takes[-1].variadic or count == len(self.inputs):
            return self
        self.require(count >= len(self.takes), "tensor", **{self.takes[-1].name: ()})
        return type(self)(count - len(self.takes) + 1)

    def holding(self, names: Container[str]) -> Self:
        """This op for a stored call, whose tensors have these names."""
        members = 1
        while f"{self.takes[-1].name}{members}" in names:
            members += 1
        return self.taking(len(self.takes) - 1 + members)

    def completed(self, tensors: Sequence[Any], attrs: Attrs) -> Arguments:
        """A call's arguments, with those of `added` that were left out."""
        absent = (None,) * (len(self.inputs) - len(tensors))
        unused = {key: value for key, value in self.added.items() if key not in self.inputs}
        return (*tensors, *absent), unused | attrs

    def results(self, infos: Sequence[TensorInfo | None], attrs: Attrs) -> dict[str, TensorInfo]:
        """The shape and dtype of each output that is present."""
        named = {name: info for name, info in zip(self.inputs, infos, strict=True) if info}
        y = TensorInfo(self.shape(*infos, **attrs), self.result_dtype(*infos, **attrs))
        return {"y": y} | {name: named[name] for name in self.state if name in named}

    def name_outputs(self, result: Any) -> dict[str, Any]:
        """What a backend's method returned, by output name."""
        values = result if len(self.outputs) > 1 else (result,)
        return dict(zip(self.outputs, values, strict=True))

    @property
    def signature(self) -> inspect.Signature:
        """The public one. The result is of the kind of the tensor that is marked `TensorT`."""
        returns = (
            GenericAlias(tuple, (TensorT, *[Any] * len(self.state))) if self.state else TensorT
        )
        return inspect.signature(self.arguments).replace(return_annotation=returns)

    @property
    def about(self) -> dict[str, str]:
        """A line on each argument, in the signature's order."""
        lines = {item.name: item.about for item in self.takes} | self.attributes
        return {name: lines.get(name, "") for name in self.signature.parameters}

    @property
    def manual(self) -> str:
        arguments = "".join(f"\n    {name}: {line}" for name, line in self.about.items())
        return f"{inspect.getdoc(self)}\n\nArgs:{arguments}"

    @property
    def all_rules(self) -> dict[str, str]:
        return COMMON_RULES | self.rules

    def refuse(self, rule: str, **values: Any) -> NoReturn:
        """Raise the error for a broken rule, quoting the values that broke it."""
        shown = ", ".join(f"{name}={_show(value)}" for name, value in values.items())
        raise SpecError(f"{self.name}: {self.all_rules[rule]}; got {shown} [{self.name}.{rule}]")

    def require(self, holds: bool, rule: str, **values: Any) -> None:
        if not holds:
            self.refuse(rule, **values)

    def check_floats(self, **infos: TensorInfo | None) -> None:
        present = {name: info for name, info in infos.items() if info is not None}
        dtypes = [info.dtype for info in present.values()]
        self.require(dtypes[0] in FLOATS and len(set(dtypes)) == 1, "dtype", **present)


def public_attrs(attrs: Attrs) -> Attrs:
    """Attributes as a caller would write them, and as JSON holds them: a padding by its name."""
    return {key: getattr(value, "name", None) or value for key, value in attrs.items()}


def same_size(first: int | None, second: int | None) -> bool:
    """Equality that lets an unknown size match any."""
    return first is None or second is None or first == second


def _show(value: Any) -> str:
    if isinstance(value, TensorInfo):
        sizes = ", ".join("?" if size is None else str(size) for size in value.shape)
        return f"{value.dtype}[{sizes}]"
    if isinstance(value, (list, tuple)):
        return f"({', '.join(_show(item) for item in value)}{',' if len(value) == 1 else ''})"
    if hasattr(value, "shape") and not hasattr(value, "__array_interface__"):
        return "a tensor"  # each framework prints its own differently
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
