"""Record ONNX's own node tests, and audit and replay each trace. Run by hand, this tries them all:

PYTHONPATH=tests python -m support.onnx_sweep [PART_OF_A_NAME ...]
"""

import copy
import importlib
import pkgutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import onnx
from onnx.backend.test.case import node

import opspec_onnxruntime
from opspec.files import InputError
from support.imported import examine

# The `onnx` package writes some tests for an opset that onnxruntime refuses as unreleased.
RELEASED_OPSET = 26


def node_tests(modules=None):
    """The `onnx` package makes an operator's tests when its module is imported."""
    with warnings.catch_warnings(action="ignore"):
        for module in modules or (found.name for found in pkgutil.iter_modules(node.__path__)):
            importlib.import_module(f"{node.__name__}.{module}")
    return [case for case in node._NodeTestCases if "expanded" not in case.name]


def recorded(case):
    """Raises `InputError` if onnxruntime cannot run it."""
    inputs = [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        for x in case.data_sets[0][0]
    ]
    model = copy.deepcopy(case.model)
    for opset in model.opset_import:
        opset.version = min(opset.version, RELEASED_OPSET)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        onnx.save(model, Path(folder, "m.onnx"))
        return opspec_onnxruntime.record(Path(folder, "m.onnx"), inputs)


def gap_for(case):
    types = {
        x.type.tensor_type.elem_type for x in (*case.model.graph.input, *case.model.graph.output)
    }
    return 2e-2 if types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16} else 1e-4


if __name__ == "__main__":
    counts = Counter()
    for case in node_tests():
        if sys.argv[1:] and not any(part in case.name for part in sys.argv[1:]):
            continue
        try:
            found = examine(recorded(case), gap=gap_for(case))
        except InputError as error:
            counts["refused"] += 1
            print(f"{case.name}: refused: {str(error).partition('m.onnx')[2]:.150}", flush=True)
            continue
        counts[
            "wrong" if found.faults or found.gaps else "opaque" if found.opaque else "right"
        ] += 1
        if str(found):
            print(f"{case.name}: {found}", flush=True)
    print(dict(counts))
