"""One `Family` for each op: those in a module's `DECLARED`, and `opspec.cases` entry points."""

import importlib
import pkgutil

from opspec.ops import main_first
from opspec.spec.registry import Registry
from opspec_conformance.cases.family import Family

_own = {
    family.op: family
    for module in pkgutil.iter_modules(__path__)
    for family in getattr(importlib.import_module(f"{__name__}.{module.name}"), "DECLARED", ())
}
FAMILIES: Registry[Family] = Registry(
    "opspec.cases", Family, "op", {name: _own[name] for name in main_first(_own)}
)
