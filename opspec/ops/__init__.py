"""The ops. A module here that defines `OP` declares one, as does an `opspec.ops` entry point."""

import importlib
import pkgutil
from collections.abc import Iterable

from opspec.spec.op import Op
from opspec.spec.registry import Registry

MAIN_OPS = ("hswish", "conv2d", "pad", "max_pool2d", "batch_norm", "inplace_abn")


def main_first(names: Iterable[str]) -> list[str]:
    """The order in which people are shown ops: the main ones, then the rest by name."""
    given = set(names)
    return [name for name in MAIN_OPS if name in given] + sorted(given.difference(MAIN_OPS))


_modules = (
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
)
_own = {module.OP.name: module.OP for module in _modules if hasattr(module, "OP")}
OPS: Registry[Op] = Registry("opspec.ops", Op, "name", {x: _own[x] for x in main_first(_own)})
