"""Things by name: our own, and those that other installed packages declare as entry points."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import entry_points
from typing import TypeVar

from opspec.errors import BackendError, SpecError, one_line, unknown_name

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """An entry point is imported when its name is first looked up, and so in every process.

    It names an instance of `base` whose attribute `key` is the entry point's own name.
    """

    def __init__(self, group: str, base: type[T], key: str, own: Mapping[str, T]) -> None:
        self.group, self._base, self._key = group, base, key
        self.own = dict(own)
        self._loaded = dict(self.own)

    @cached_property
    def _declared(self) -> dict[str, str]:
        """As text, since an `EntryPoint` crashes a bytecode translator that looks in here."""
        targets: dict[str, str] = {}
        for point in sorted(entry_points(group=self.group), key=lambda point: point.name):
            name, target = point.name, f"{point.module}:{point.attr or ''}"
            if name in self.own or targets.setdefault(name, target) != target:
                raise BackendError(f"{self._title(name, target)} takes a name that is in use")
        return targets

    def __contains__(self, name: object) -> bool:
        return name in self._loaded or name in self._declared

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys((*self.own, *self._declared, *self._loaded)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> T:
        if name not in self._loaded:
            self._loaded[name] = self._load(name, self._declared[name])
        return self._loaded[name]

    def loaded(self, name: str) -> T | None:
        """The entry, if it is there without an import."""
        return self._loaded.get(name)

    def add(self, name: str, entry: T) -> None:
        """An entry that this process has made."""
        self._loaded[name] = entry

    def find(self, name: str) -> T:
        """The entry for a name that a user typed."""
        if name not in self:
            raise SpecError(unknown_name(self._base.__name__.lower(), name, self))
        return self[name]

    def _load(self, name: str, target: str) -> T:
        try:
            found = pkgutil.resolve_name(target)
        except Exception as error:
            raise BackendError(
                f"cannot import {self._title(name, target)}: {one_line(error)}"
            ) from error
        if not isinstance(found, self._base) or getattr(found, self._key, None) != name:
            raise BackendError(
                f"{self._title(name, target)} must be an instance of {self._base.__name__} "
                f"whose {self._key} is {name!r}"
            )
        return found

    def _title(self, name: str, target: str) -> str:
        return f"the {self.group} entry point {name} = {target}"
