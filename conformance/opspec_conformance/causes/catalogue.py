"""Every cause that has an id, and each op's theories."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from typing import NamedTuple

from opspec.errors import unknown_name
from opspec.files import InputError
from opspec.graph.composite import Composite
from opspec.ops import OPS
from opspec.primitives import PRIMITIVES, SPEC
from opspec.spec.chain import Chain
from opspec.spec.op import Op
from opspec_conformance import causes
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.causes import arguments, halves, narrow_sums, precision, values
from opspec_conformance.causes.cause import ENDINGS, Cause
from opspec_conformance.causes.theory import Theory

_MODULES = (
    importlib.import_module(f"{causes.__name__}.{module.name}")
    for module in pkgutil.iter_modules(causes.__path__)
)
_OF_SOME_OPS = [module for module in _MODULES if hasattr(module, "BY_OP")]
_OF_ANY_OP = (arguments, precision, narrow_sums, halves, values)


class Entry(NamedTuple):
    cause: Cause
    ops: list[str]
    acceptable: bool


def theories_of(op: Op) -> tuple[Theory, ...]:
    if isinstance(op, Composite):
        return (narrow_sums.IN_ANY_ORDER,)
    return () if isinstance(op, Chain) else _theories(op.name, len(op.inputs))


@functools.cache
def _theories(name: str, inputs: int) -> tuple[Theory, ...]:
    op = SPEC[name].taking(inputs)
    return (
        *(theory for module in _OF_SOME_OPS for theory in module.BY_OP.get(name, ())),
        *(FAMILIES[name].theories if name in FAMILIES else ()),
        *(theory for module in _OF_ANY_OP for theory in module.theories(op)),
    )


def catalogue() -> dict[str, Entry]:
    entries = {cause.id: Entry(cause, [], False) for cause in ENDINGS}
    for name in OPS:
        for theory in theories_of(OPS[name]):
            entry = entries.setdefault(theory.cause.id, Entry(theory.cause, [], theory.sharp))
            if name not in entry.ops:
                entry.ops.append(name)
    for module in _OF_SOME_OPS:
        for name in filter(PRIMITIVES.__contains__, module.BY_OP):
            for theory in module.BY_OP[name]:
                entries.setdefault(theory.cause.id, Entry(theory.cause, [name], theory.sharp))
    return dict(sorted(entries.items()))


def acceptable(ids: str | Iterable[str] | None) -> tuple[str, ...]:
    """The user's ids, each once. Raises `InputError` for one that cannot be accepted."""
    wanted = tuple(dict.fromkeys([ids] if isinstance(ids, str) else ids or ()))
    entries = catalogue() if wanted else {}
    for name in wanted:
        if name not in entries:
            offered = [key for key, entry in entries.items() if entry.acceptable]
            raise InputError(unknown_name("cause", str(name), offered))
        if not entries[name].acceptable:
            raise InputError(
                f"{name} cannot be accepted: it does not say what the results are, so any fault "
                "could hide behind it. A known-failures file can excuse such cases"
            )
    return wanted


def described(name: str) -> str:
    """A stored report may hold an id from a package that is not installed here."""
    entry = catalogue().get(name)
    return f"{name} ({entry.cause.text})" if entry else name


def unused(asked: Iterable[str], used: Iterable[str]) -> list[str]:
    """A line for each accepted cause that made no difference."""
    return [f"{name} was accepted, but no result needed it" for name in sorted({*asked} - {*used})]
