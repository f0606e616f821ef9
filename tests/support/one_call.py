"""Tests of a backend on one call, as functions of the backend."""

from dataclasses import replace

import numpy as np

from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import round_to
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.execute import execute


def conforms(op, *tensors, dtype="float32", grad=1.0, views=None, **attrs):
    """A test of a backend: whether it passes this call, with its gradients."""
    arrays = [t if t is None or is_labels(t) else round_to(t, dtype) for t in tensors]
    call = Call.of(OPS[op], *arrays, **attrs)
    grad = round_to(np.broadcast_to(grad, call.results["y"].shape), dtype)
    call = replace(call, grad=grad, views=views or {})

    def test(backend):
        outcome = Assessor(call).attempt(backend, diagnose=False)
        if outcome.status == "unsupported" or (outcome.status == "pass" and not outcome.gradients):
            execute(backend, call)  # raises the refusal itself
        assert outcome.status in ("pass", "fail"), outcome.message
        return outcome.status == "pass"

    return test


def is_labels(tensor):
    return isinstance(tensor, np.ndarray) and tensor.dtype in (np.int64, np.bool_)


def gives(right, within, op, *arrays, **attrs):
    """For what conformance does not ask: a closer result, or one for a call that is refused."""

    def test(backend):
        tensors = [None if array is None else backend.from_numpy(array) for array in arrays]
        y = OPS[op].name_outputs(getattr(backend, op)(*tensors, **attrs))["y"]
        return np.allclose(backend.to_numpy(y), right, 0, within, equal_nan=True)

    return test
