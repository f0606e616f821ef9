"""Find where modules have imported Paddle's kernels by name, and so call them past `_C_ops`."""

import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, ModuleType

import paddle

# For each module, how many names it had, and which of them were kernels.
_SEARCHED: dict[str, tuple[int, list[tuple[str, str]]]] = {}


def imported_kernels() -> Iterator[tuple[ModuleType, str, str]]:
    """Each module, its name for a kernel, and the kernel's own name."""
    kernels = {id(value): name for name, value in vars(paddle._C_ops).items()}
    for path, module in list(sys.modules.items()):
        if type(module) is not ModuleType or path.startswith(("paddle._", "paddle.base.libpaddle")):
            continue
        names = vars(module)
        if _SEARCHED.get(path, (None,))[0] != len(names):
            built_in = [(n, id(x)) for n, x in names.items() if type(x) is BuiltinFunctionType]
            _SEARCHED[path] = len(names), [(n, kernels[x]) for n, x in built_in if x in kernels]
        yield from ((module, name, kernel) for name, kernel in _SEARCHED[path][1])
