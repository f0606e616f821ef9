"""The module-level ops, whose backend follows the type of the first tensor."""

from collections.abc import Callable
from typing import Any

from opspec.declaring.term import Term, applied
from opspec.runtime.frameworks import FRAMEWORKS, framework_of, owner_of, untraced
from opspec.runtime.frontend import Ops, check_frameworks
from opspec.runtime.loading import load
from opspec.runtime.op_methods import as_op
from opspec.runtime.tape import Tracked
from opspec.spec.op import Op

_loaded: set[str] = set()


@untraced
def _load_default(name: str) -> bool:
    if name not in _loaded:
        framework = FRAMEWORKS[name]
        framework.ops = framework.ops or load(name)
        _loaded.add(name)
    return True


def op_function(op: Op) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        tensors, attrs = op.arguments(*args, **kwargs)
        for tensor in tensors:
            if isinstance(tensor, Tracked):
                return Ops(tensor.backend)._call(op, tensors, attrs)
            if isinstance(tensor, Term):
                return applied(op, tensors, attrs)
        framework: Any = owner_of(tensors[0]) if tensors else None
        if framework is None:
            check_frameworks(
                op.taking(len(tensors)), tensors, lambda tensor: framework_of(tensor) is not None
            )
        _load_default(framework.name)
        return framework.ops._call(op, tensors, attrs)

    function.__module__ = "opspec"
    return as_op(op, function)
