"""The ops. A module here that defines `OP` declares one, as does an `opspec.ops` entry point."""

import importlib
import pkgutil

from opspec.spec.op import Op
from opspec.spec.registry import Registry

_modules = (
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
)
_own = {module.OP.name: module.OP for module in _modules if hasattr(module, "OP")}
OPS: Registry[Op] = Registry("opspec.ops", Op, "name", _own)
