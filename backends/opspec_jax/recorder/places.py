"""The layer and the line of the user's code that an equation comes from."""

import functools
import os
import sys
import sysconfig
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.source_info_util import new_name_stack

LAYER_SCOPE = "opspec layer "
_SCOPE = type(new_name_stack("any").stack[0])
_JAX = os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = ("jax", "flax", "opspec", "opspec_jax")


@dataclass(frozen=True)
class Place:
    """A Flax module names the layer. Outside any, the scopes of `jax.named_scope` do."""

    module: str | None = None
    scopes: tuple[str, ...] = ()
    source: str = ""
    # JAX's own function that is running. Its jaxpr is cached with the lines of its first caller.
    function: str = ""

    @property
    def layer(self) -> str:
        return ".".join(self.scopes) if self.module is None else self.module

    def of(self, equation: Any) -> "Place":
        if self.function:
            return self
        module, scopes = self.module, self.scopes
        for entry in equation.source_info.name_stack.stack:
            if isinstance(entry, _SCOPE) and entry.name.startswith(LAYER_SCOPE):
                module = entry.name.removeprefix(LAYER_SCOPE)
            elif isinstance(entry, _SCOPE):
                scopes += (entry.name,)
        return Place(module, scopes, _source(equation) or self.source)

    def inside(self, jaxpr: Any) -> "Place":
        return replace(self, function=self.function or own_function(jaxpr))


def own_function(jaxpr: Any) -> str:
    """The name of the function that a jaxpr was traced from, if it is one of JAX's."""
    info = jaxpr.jaxpr.debug_info
    file = str(info.func_filename or "")
    # These only wrap the user's function.
    wraps = file.endswith(("api.py", "api_util.py", "checkpoint.py", "derivatives.py", "util.py"))
    return str(info.func_name).lstrip("_") if file.startswith(_JAX) and not wraps else ""


def callers(equation: Any) -> list[Any]:
    """The code objects that were running when it was traced, the innermost first."""
    traceback = equation.source_info.traceback
    return list(traceback.raw_frames()[0]) if traceback else []


def _source(equation: Any) -> str:
    traceback = equation.source_info.traceback
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if code.co_name == "_call" and code.co_filename.endswith("staging.py"):
            break
        if not _is_library(code.co_filename):
            return f"{os.path.basename(code.co_filename)}:{traceback.code_addr2line(code, offset)}"
    return ""


@functools.cache
def _is_library(file: str) -> bool:
    modules = filter(None, map(sys.modules.get, _LIBRARIES))
    folders = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in modules)
    return file.startswith(folders) or os.path.dirname(file) == sysconfig.get_path("stdlib")
