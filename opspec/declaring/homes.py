"""Where ops were declared, so that another process can declare them too."""

import threading
from collections.abc import Iterable

from opspec.declaring.op import Declared
from opspec.ops import OPS
from opspec.runtime.loading import import_code

_importing = threading.Lock()


def homes() -> tuple[str, ...]:
    """A module of a package by its name, and any other by its file."""
    found = []
    for op in map(OPS.loaded, OPS):
        if isinstance(op, Declared):
            module = op.reference.__module__
            in_package = "." in module and not module.startswith("opspec_folder_")
            found.append(module if in_package else op.file)
    return tuple(dict.fromkeys(found))


def import_homes(names: Iterable[str]) -> None:
    with _importing:
        for name in sorted({*names} - {*homes()}):
            import_code(name)
