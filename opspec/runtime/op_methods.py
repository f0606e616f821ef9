"""Each op as a method. `make docs` writes their types into op_methods.pyi, for editors."""

import inspect
from collections.abc import Callable
from typing import Any

from opspec.ops import OPS
from opspec.spec.op import Op


class OpMethods:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Another package's op."""
        if name.startswith("_") or name not in OPS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return _method(OPS[name]).__get__(self)


def as_op(op: Op, function: Callable[..., Any], *leading: inspect.Parameter) -> Callable[..., Any]:
    """Give `function` the op's name, signature and manual, for `help` and for tracebacks."""

    def holder() -> None: ...

    # `inspect` follows `__wrapped__`. A tracing compiler would bind to a direct `__signature__`.
    holder.__signature__ = op.signature.replace(
        parameters=[*leading, *op.signature.parameters.values()]
    )
    function.__wrapped__ = holder
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = op.manual
    return function


def _method(op: Op) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors, attrs = op.arguments(*args, **kwargs)
        return self._call(op, tensors, attrs)

    return as_op(op, method, inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY))


for _op in OPS.own.values():
    setattr(OpMethods, _op.name, _method(_op))
