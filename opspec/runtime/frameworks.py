"""What the core knows of a tensor, it asks the tensor's `Framework`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from opspec.spec.dtypes import FLOATS, INTEGERS, Array, numpy_dtype
from opspec.spec.registry import Registry

if TYPE_CHECKING:
    from opspec.runtime.frontend import Ops
    from opspec.runtime.functions import Functions

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

READABLE = (*FLOATS, *INTEGERS, "bool")


class Memory(NamedTuple):
    """Where a tensor lies: the address of its block, and its place in there, in elements."""

    block: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Framework(Generic[T]):
    """One library's tensors. An `opspec.frameworks` entry point names an instance.

    Its `name` is the package that defines the tensors' class, or a base of it. The entry point is
    imported when the first such tensor is met.
    """

    name: str
    tensor_types: tuple[type, ...]
    # What `opspec.relu(x)` runs on. By default, the backend that is registered under `name`.
    ops: "Ops | None" = None
    # What its users call running with no graph.
    eager_mode = "eager"
    # The names under which it may be installed, if not `name`.
    distributions: tuple[str, ...] = ()

    def is_traced(self, tensor: T) -> bool:
        """Whether `tensor` stands for data that is not there yet, as inside a graph being built."""
        return False

    def is_followed(self, tensor: T) -> bool:
        """Whether eager autodiff follows what is computed from `tensor`."""
        return False

    def read(self, tensor: T) -> Array | None:
        """The elements, or None if there are none or their dtype is not in `READABLE`."""
        array = None if self.is_traced(tensor) else np.asarray(tensor)
        if array is None or array.dtype.name not in READABLE:
            return None
        return array.astype(numpy_dtype(array.dtype.name), copy=False)

    def memory(self, tensor: T) -> Memory | None:
        """For a framework whose tensors share memory, so that a recording can follow a write."""
        return None

    def constant(self, value: float, like: T) -> T | float:
        """`value` in a form that keeps its digits, and the dtype, in arithmetic on `like`."""
        return value

    def functions(self) -> "Functions":
        """How a plain function of its tensors is run and recorded, for `assert_matches`."""
        raise TypeError(f"a function of {self.name}'s tensors cannot be recorded")

    def alias(self, tensor: T, copy: bool) -> T:
        """An equal tensor for one call's use, so that a tap on it hears no other call."""
        return tensor

    def tapped(self, tensor: T, listener: Callable[[T], None]) -> T:
        """An equal tensor whose gradient, if it gets one, goes to `listener`."""
        return tensor


class _Numpy(Framework[Any]):
    name = "numpy"
    tensor_types = (np.ndarray, np.generic)

    def constant(self, value: float, like: Array) -> Any:
        return like.dtype.type(value)  # a Python float would widen bfloat16


FRAMEWORKS: Registry[Framework[Any]] = Registry(
    "opspec.frameworks", Framework, "name", {"numpy": _Numpy()}
)
# Read now, as a bytecode translator may make the first call, and cannot follow the search.
_NAMES = tuple(FRAMEWORKS)
_BY_TYPE: dict[type, str | None] = {}


class _Met:
    """Holds each framework as an attribute. A compiler would keep a dict as it first saw it."""


def untraced(function: F) -> F:
    """Ask a compiler that traces Python to call `function`, and take the result as a constant."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@untraced
def _name_for(kind: type) -> str | None:
    if kind not in _BY_TYPE:
        found = None
        for base in kind.__mro__:
            name = str(base.__module__).partition(".")[0]
            if name in _NAMES and issubclass(kind, FRAMEWORKS[name].tensor_types):
                setattr(_Met, name, FRAMEWORKS[name])
                found = name
        _BY_TYPE[kind] = found
    return _BY_TYPE[kind]


def framework_of(value: object) -> str | None:
    """The name of a tensor's framework, or None for anything else."""
    return _name_for(type(value))


def owner_of(value: object) -> Framework[Any] | None:
    name = _name_for(type(value))
    return None if name is None else getattr(_Met, name)


def is_traced(value: object) -> bool:
    owner = owner_of(value)
    return owner is not None and owner.is_traced(value)


def is_followed(value: object) -> bool:
    owner = owner_of(value)
    return owner is not None and owner.is_followed(value)


def constant_like(value: Any, tensor: Any) -> Any:
    """`Framework.constant` of a Python number. Anything else passes through."""
    owner = owner_of(tensor) if isinstance(value, (int, float)) else None
    return value if owner is None else owner.constant(value, tensor)
