"""The small operations in which a recorded model spells out whatever is no op.

They are declared as ops are, but no backend implements them. Each module lists its `DECLARED`.
"""

import importlib
import pkgutil
from collections import ChainMap
from collections.abc import Mapping

from opspec.errors import SpecError, unknown_name
from opspec.ops import OPS
from opspec.primitives._base import Primitive
from opspec.spec.op import Op

PRIMITIVES: dict[str, Primitive] = {
    op.name: op
    for module in pkgutil.iter_modules(__path__)
    for op in getattr(importlib.import_module(f"{__name__}.{module.name}"), "DECLARED", ())
}
# All that a graph can hold. A `ChainMap` that is never written to takes any mapping.
SPEC: Mapping[str, Op] = ChainMap(PRIMITIVES, OPS)  # type: ignore[arg-type]


def find(name: str) -> Op:
    """The op or primitive for a name that a user typed."""
    if name not in SPEC:
        raise SpecError(unknown_name("op", name, SPEC))
    return SPEC[name]
