"""Stored JSON as the dataclass that declares it, or one line that names the wrong key."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from annotated_types import Ge, Le

from opspec.files import InputError
from opspec_conformance.formats.documents import NON_FINITE

T = TypeVar("T")
Key = tuple[str | int, ...]
Count = Annotated[int, Ge(0), Le(2**63)]


def load(
    schema: type[T],
    document: Mapping[str, Any],
    source: Path,
    may_lack: Callable[[str], bool] = lambda key: False,
) -> T:
    """`document` as a `schema`. Keys that the schema does not declare are ignored.

    A field's default stands in only for a key that the document `may_lack`, as an older format
    does: elsewhere it would turn a deleted `interrupted` or `not_run` into a pass.
    """
    from pydantic import ValidationError  # slow to import, and only readers need it

    declared: type = schema
    try:
        loaded: T = _validator(declared)(document)
    except ValidationError as error:
        first = error.errors()[0]
        why = "is missing" if first["type"] == "missing" else first["msg"]
        why = str(first.get("ctx", {}).get("error", why))
        raise InputError(f"{source}: {_spell(first['loc'])}: {why}") from error
    for key, why in _repairs(document, loaded, (), may_lack):
        raise InputError(f"{source}: {_spell(key)}: {why}")
    return loaded


@functools.cache
def _validator(schema: type) -> Callable[[Any], Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(schema).validate_python


def _repairs(
    stored: Any, loaded: Any, key: Key, may_lack: Callable[[str], bool]
) -> Iterator[tuple[Key, str]]:
    """Where validation filled in a default, or took text or a truth value for a number.

    Its strict mode would do, but for the strings that stand for NaN and the infinities.
    """
    if isinstance(loaded, (int, float)):
        truths = isinstance(stored, bool), isinstance(loaded, bool)
        if truths[0] != truths[1] or (isinstance(stored, str) and stored not in NON_FINITE):
            yield key, f"should be {'true or false' if truths[1] else 'a number'}"
    elif is_dataclass(loaded):
        for name in (field.name for field in fields(loaded)):
            if name in stored:
                yield from _repairs(stored[name], getattr(loaded, name), (*key, name), may_lack)
            elif not may_lack(name):
                yield (*key, name), "is missing"
    elif isinstance(loaded, dict):
        for (name, one), other in zip(stored.items(), loaded.values(), strict=False):
            yield from _repairs(one, other, (*key, name), may_lack)
    elif isinstance(loaded, (list, tuple)):
        for index, (one, other) in enumerate(zip(stored, loaded, strict=True)):
            yield from _repairs(one, other, (*key, index), may_lack)


def _spell(key: Sequence[str | int]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{ascii(part)[1:-1]}" for part in key)
    return "".join(parts).removeprefix(".")
