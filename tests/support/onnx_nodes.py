"""Run ONNX's own node tests, which the `onnx` package generates, through translations."""

import importlib
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.case import node

from opspec.spec.dtypes import FORMATS, widen


def run_node_tests(modules, translations):
    """How many tests of each operator agreed. A test that disagrees raises.

    A translation takes the attributes and the inputs. It returns the outputs, or None for a form
    that the spec lacks.
    """
    for module in modules:
        importlib.import_module(f"{node.__name__}.{module}")
    ran, wrong = Counter(), []
    for case in node._NodeTestCases:
        first, *more = case.model.graph.node
        if more or first.op_type not in translations:
            continue
        attrs = {a.name: onnx.helper.get_attribute_value(a) for a in first.attribute}
        ((inputs, outputs),) = case.data_sets
        given = map(_array, inputs)
        got = translations[first.op_type](attrs, *(next(given) if x else None for x in first.input))
        if got is not None:
            ran[first.op_type] += 1
            got = got if isinstance(got, tuple) else (got,)
            for ours, theirs in zip(got, map(_array, outputs), strict=False):
                if not _agree(np.asarray(ours), theirs, case.rtol):
                    wrong.append(case.name)
    assert not wrong, wrong
    return ran


def _agree(ours, theirs, rtol):
    if ours.shape != theirs.shape or theirs.dtype.kind in "iub":
        return np.array_equal(ours, theirs)
    if theirs.dtype.name == "bfloat16":  # ONNX rounds each step, which its own rtol is too fine for
        rtol = 4 * FORMATS["bfloat16"].u
    return np.allclose(widen(ours), widen(theirs), rtol, 1e-6, equal_nan=True)


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)
