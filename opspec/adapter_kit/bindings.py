"""How one framework has one op. Each is declared in a file of that adapter's `ops` folder."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from opspec.errors import Unsupported
from opspec.ops import OPS
from opspec.trace.recording import Sighting

# An op's method without `self`: tensors by position, and attributes by keyword.
Kernel = Callable[..., Any]
# Has the signature of a framework's function. Returns None for a form that the spec lacks.
Translator = Callable[..., Sighting | None]
F = TypeVar("F", bound=Kernel)


@dataclass(frozen=True)
class Missing:
    reason: str


@dataclass(frozen=True)
class Binding:
    op: str
    # The framework's own op, with the arguments translated. The `-raw` backend runs just this.
    stock: Kernel | Missing
    # What the adapter runs in its place, if the stock op misses the spec.
    corrected: Kernel | None = None
    # For the recorder: the framework's functions that make this op, and their translators.
    recorded: Mapping[tuple[Any, ...], Translator] | Missing | None = None
    # Why the op goes without the adapter's wrapper for half types, and that for empty tensors.
    own_halves: str = ""
    own_empties: str = ""


def correction(function: F) -> F:
    """Mark a remedy for the fault of a stock op that its docstring states. The docs list these."""
    vars(function)["is_correction"] = True
    return function


def _declared(package: str) -> Iterator[Any]:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        yield from vars(importlib.import_module(f"{package}.{module.name}")).values()


def bindings_in(package: str) -> list[Binding]:
    return [value for value in _declared(package) if isinstance(value, Binding)]


def corrections_in(package: str) -> dict[str, Kernel]:
    marked = (x for x in _declared(package) if "is_correction" in getattr(x, "__dict__", ()))
    return {function.__name__: function for function in marked}


def stock_kernels(bindings: Iterable[Binding]) -> dict[str, Kernel]:
    return {one.op: one.stock for one in bindings if not isinstance(one.stock, Missing)}


def corrected_kernels(
    bindings: Iterable[Binding], halves: Kernel, empties: Kernel | None = None
) -> Iterator[tuple[str, Kernel]]:
    """The wrappers are called as `halves(kernel, ...)` and `empties(op, kernel, ...)`."""
    for one in bindings:
        if not isinstance(kernel := one.corrected or one.stock, Missing):
            if empties and not one.own_empties:
                kernel = functools.partial(empties, OPS[one.op], kernel)
            yield one.op, kernel if one.own_halves else functools.partial(halves, kernel)


def translators(bindings: Iterable[Binding]) -> dict[Any, Translator]:
    tables = (one.recorded for one in bindings if isinstance(one.recorded, Mapping))
    return {key: found for table in tables for keys, found in table.items() for key in keys}


def unary(op: str) -> Translator:
    """Translates a function whose one tensor is its first argument."""
    return lambda input, *_, **__: Sighting(op, (input,))


def refusing(method: Kernel, errors: tuple[type[Exception], ...]) -> Kernel:
    """For a `-raw` backend: a stock op's refusal becomes `Unsupported`."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except errors as error:
            raise Unsupported(" ".join(str(error).split())[:300]) from error

    return guarded
