"""One `Family` for each op: those in a module's `DECLARED`, and `opspec.cases` entry points."""

import importlib
import pkgutil
from collections.abc import Iterator

from opspec.declaring.op import Declared
from opspec.ops import OPS, main_first
from opspec.spec.registry import Registry
from opspec_conformance.cases.families._declared import family_of
from opspec_conformance.cases.family import Family

_own = {
    family.op: family
    for module in pkgutil.iter_modules(__path__)
    for family in getattr(importlib.import_module(f"{__name__}.{module.name}"), "DECLARED", ())
}


class _Families(Registry[Family]):
    """An op from `opspec.declare` needs none of its own, as its axes give one."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or isinstance(OPS.get(str(name)), Declared)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys((*super().__iter__(), *(x for x in OPS if x in self))))

    def __getitem__(self, name: str) -> Family:
        if not super().__contains__(name) and isinstance(op := OPS.get(name), Declared):
            return family_of(op)
        return super().__getitem__(name)


FAMILIES: Registry[Family] = _Families(
    "opspec.cases", Family, "op", {name: _own[name] for name in main_first(_own)}
)
