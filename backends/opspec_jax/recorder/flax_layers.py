"""Flax's modules: their state, and a scope that names each while it is traced.

Flax is never imported here. A program that uses it has done that.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import jax

from opspec.trace.recording import replaced
from opspec_jax.recorder.places import LAYER_SCOPE

# A static attribute, which the copies that NNX's transforms make keep too.
_PATH = "_opspec_path"


def is_nnx(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, (nnx.Module, nnx.Rngs))


def check_callable(function: object) -> None:
    linen = sys.modules.get("flax.linen")
    if linen is not None and isinstance(function, linen.Module) and function.scope is None:
        raise TypeError("record a Linen module as opspec_jax.record(model.apply, variables, x)")


class Modules:
    """The NNX modules among some values, taken apart. `others` has None in their places.

    `arrays` lists their state: a name, the array, whether it is a weight, and whether trained.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self._places = [number for number, value in enumerate(values) if is_nnx(value)]
        self.others = [None if is_nnx(value) else value for value in values]
        self.arrays: list[tuple[str, Any, bool, bool]] = []
        if not self._places:
            return
        self._nnx = nnx = sys.modules["flax.nnx"]
        modules = [values[number] for number in self._places]
        self._count = sum(isinstance(module, nnx.Module) for module in modules)
        self._definition, state = nnx.split(modules)
        self._tree: Any = jax.tree.structure(state)
        for path, variable in nnx.to_flat_state(state):
            kinds = not isinstance(variable, nnx.RngState), isinstance(variable, nnx.Param)
            self.arrays += [(self._name(path), x, *kinds) for x in jax.tree.leaves(variable)]

    def _name(self, path: Sequence[Any]) -> str:
        return _joined(path[1:] if self._count <= 1 else path)

    @contextmanager
    def merged(self, arrays: Sequence[Any], others: Sequence[Any]) -> Iterator[list[Any]]:
        """The values again, with copies of the modules that hold `arrays`."""
        values = list(others)
        with ExitStack() as stack:
            if linen := sys.modules.get("flax.linen"):
                stack.enter_context(linen.intercept_methods(_in_linen_scope))
            if self._places:
                copies = self._nnx.merge(self._definition, self._tree.unflatten(arrays))
                for number, copy in zip(self._places, copies, strict=True):
                    values[number] = copy
                for kind, name in self._marked_methods(copies):
                    stack.enter_context(replaced(kind, name, _in_nnx_scope(vars(kind)[name])))
            yield values

    def _marked_methods(self, modules: list[Any]) -> set[tuple[type, str]]:
        """Mark each module with its path, and list the methods that may compute."""
        base, kinds = self._nnx.Module, set[type]()
        for path, module in list(self._nnx.iter_graph(modules)):
            if isinstance(module, base):
                setattr(module, _PATH, self._name(path))
                kinds.update(set(type(module).__mro__) - set(base.__mro__))
        return {
            (kind, name)
            for kind in kinds
            for name, member in vars(kind).items()
            if inspect.isfunction(member) and (name == "__call__" or not name.startswith("_"))
        }


def _joined(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def _scope(path: str) -> AbstractContextManager[Any]:
    return jax.named_scope(LAYER_SCOPE + path)


def _in_linen_scope(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    if context.module.scope is None:
        return method(*args, **kwargs)
    with _scope(_joined(context.module.path)):
        return method(*args, **kwargs)


def _in_nnx_scope(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (path := getattr(module, "__dict__", {}).get(_PATH)) is None:
            return method(module, *args, **kwargs)
        with _scope(path):
            return method(module, *args, **kwargs)

    return scoped
