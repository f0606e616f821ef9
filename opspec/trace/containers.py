"""Find what a model's arguments and results hold, in any container."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from types import ModuleType
from typing import Any, NamedTuple

from opspec.runtime.frameworks import framework_of


class Leaf(NamedTuple):
    """A tensor, or anything else that is not looked into."""

    name: str
    value: Any
    # Whether it is an attribute of some object, which also keeps its settings there.
    in_object: bool


def leaves_of(value: Any, *, by_key: bool = False) -> Iterator[Leaf]:
    """In each container's own order, or with mappings sorted `by_key`."""
    pending: list[tuple[Leaf, tuple[int, ...]]] = [(Leaf("", value, False), ())]
    objects: dict[int, Any] = {}
    while pending:
        leaf, parents = pending.pop()
        if id(leaf.value) in parents or id(leaf.value) in objects:
            continue
        items = _items(leaf.value, by_key)
        if is_object := items is None:
            if not (items := _attributes(leaf.value)):
                yield leaf
                continue
            objects[id(leaf.value)] = leaf.value
        prefix, inside = leaf.name and f"{leaf.name}.", (*parents, id(leaf.value))
        found = [Leaf(f"{prefix}{key}", x, leaf.in_object or is_object) for key, x in items or ()]
        pending += [(item, inside) for item in reversed(found)]


def may_hide_tensors(value: Any) -> bool:
    """Whether a leaf would give its tensors only in no order, or by running more code."""
    if isinstance(value, Set):
        return any(map(framework_of, value))
    return isinstance(value, Iterator) or (callable(value) and not isinstance(value, type))


def _items(value: Any, by_key: bool) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0])) if by_key else value.items()
    if isinstance(value, (list, tuple, deque)):
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
        return zip(names, value, strict=True) if len(names) == len(value) else enumerate(value)
    return None


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Layers, functions and classes are code, and no data."""
    if framework_of(value) or callable(value) or isinstance(value, (ModuleType, Iterator)):
        return []
    slots = [vars(kind).get("__slots__", ()) for kind in reversed(type(value).__mro__)]
    names = [name for group in slots for name in ([group] if isinstance(group, str) else group)]
    found = [(n, getattr(value, n)) for n in names if n[:2] != "__" and hasattr(value, n)]
    return [*found, *getattr(value, "__dict__", {}).items()]
