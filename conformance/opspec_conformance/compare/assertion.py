"""The judge as one function, for users' own tests."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opspec.errors import SpecError, unknown_name
from opspec.expected import is_gradient
from opspec.primitives import PRIMITIVES, find
from opspec.runtime.frameworks import framework_of
from opspec.spec.call import Call
from opspec.spec.dtypes import FLOATS, Array, name_of
from opspec.spec.op import Op
from opspec.spec.rounding import ACCURACIES
from opspec.trace.tensors import to_array
from opspec_conformance.causes.catalogue import acceptable
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.outcome import Status


def assert_conforms(
    op: str,
    actual: Any,
    /,
    *args: Any,
    grad: Any = None,
    accuracy: Sequence[str] = (),
    accept: Sequence[str] = (),
    **kwargs: Any,
) -> float:
    """Assert that `actual` is `op(*args, **kwargs)` but for rounding. There is no tolerance to set.

    Tensors may be NumPy's, torch's, Paddle's or JAX's. `actual` is the result, the tuple that the
    op returns, or a dict such as `{"y": y, "grad_x": dx}`; gradients need the incoming `grad`.
    `op` may name a primitive. `accuracy` holds names such as "rounds-once", "tf32" or "fast-math",
    and `accept` the ids of causes to allow. Raises `AssertionError` for a fault, and where the
    bound is too wide to prove anything. Returns the largest error divided by its bound.
    """
    __tracebackhide__ = True
    spec = find(op)
    accuracy = (accuracy,) if isinstance(accuracy, str) else tuple(accuracy)
    for name in accuracy:
        if name not in ACCURACIES:
            raise SpecError(unknown_name("accuracy", name, ACCURACIES))
    tensors, attrs = spec.arguments(*args, **kwargs)
    inputs = _operands(spec, tensors) if op in PRIMITIVES else map(_array, tensors)
    call = Call.of(spec, *inputs, grad=_array(grad), **attrs)
    if not isinstance(actual, Mapping):
        several = isinstance(actual, (tuple, list)) and len(actual) == len(spec.outputs) > 1
        actual = spec.name_outputs(actual) if several else {"y": actual}
    arrays = {name: _array(tensor) for name, tensor in actual.items()}
    if grad is None and any(map(is_gradient, arrays)):
        raise SpecError(f"{op}: judging a gradient needs the incoming one, as grad=")
    outcome = Assessor(call, accept=acceptable(accept)).assess(arrays, accuracy)
    if outcome.status is Status.VACUOUS:
        raise AssertionError(
            f"{call} proves nothing: no result was given, or its bound admits nearly any answer"
        )
    if outcome.is_bad:
        lines = [f"{call} differs from the reference by more than rounding"]
        lines += outcome.message.splitlines()
        if outcome.cause is not None:
            lines.append(f"likely cause: {outcome.cause}")
        raise AssertionError("\n  ".join(lines))
    return outcome.share


def _operands(primitive: Op, tensors: Sequence[Any]) -> Iterator[Array | None]:
    """A Python int is an integer of the other operands' type, or else it counts as a float."""
    names = primitive.taking(len(tensors)).inputs
    given = dict(zip(names, tensors, strict=True))
    arrays = {name: _array(x) for name, x in given.items() if type(x) is not int}
    dtypes = [x.dtype for k, x in arrays.items() if x is not None and k not in primitive.indices]
    dtype = dtypes[0] if dtypes else np.dtype(np.int64)
    for name, x in given.items():
        if name in arrays:
            yield arrays[name]
        elif name_of(dtype) in FLOATS and name not in primitive.indices:
            yield np.asarray(float(x))
        elif dtype.kind in "iu" and name not in primitive.indices:
            if not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
                raise SpecError(f"{primitive.name}: {dtype.name} cannot hold {name}={x}")
            yield np.asarray(x, dtype)
        else:
            yield _array(x)


def _array(tensor: Any) -> Array | None:
    if tensor is None:
        return None
    array = to_array(tensor if framework_of(tensor) else np.asarray(tensor))
    if array is None:
        raise SpecError(f"cannot read real numbers from this {type(tensor).__name__}")
    return array
