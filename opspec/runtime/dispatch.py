"""The module-level ops, whose backend follows the type of the first tensor."""

from collections.abc import Callable
from typing import Any

from opspec.runtime.frameworks import framework_of
from opspec.runtime.frontend import Ops, check_frameworks
from opspec.runtime.loading import load
from opspec.runtime.op_methods import as_op
from opspec.runtime.tape import Tracked
from opspec.spec.op import Op


class _Defaults:
    """Holds each framework's backend as an attribute, from its first use."""


def _load_default(framework: str) -> bool:
    if not hasattr(_Defaults, framework):
        setattr(_Defaults, framework, load(framework))
    return True


# What torch.compiler.assume_constant_result sets: run the import rather than trace it.
_load_default._dynamo_marked_constant = True  # type: ignore[attr-defined]


def op_function(op: Op) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        tensors, attrs = op.arguments(*args, **kwargs)
        for tensor in tensors:
            if isinstance(tensor, Tracked):
                return Ops(tensor.backend)._call(op, tensors, attrs)
        framework = framework_of(tensors[0]) if tensors else None
        if framework is None:
            check_frameworks(
                op.taking(len(tensors)), tensors, lambda tensor: framework_of(tensor) is not None
            )
        if framework == "paddle":
            from opspec.runtime.paddle_default import OPS

            return OPS._call(op, tensors, attrs)
        _load_default(str(framework))
        return getattr(_Defaults, str(framework))._call(op, tensors, attrs)

    function.__module__ = "opspec"
    return as_op(op, function)
