"""ONNX's own tests of an operator, recorded on onnxruntime, are spelled out right."""

import pytest

from opspec.files import InputError
from support import onnx_sweep
from support.imported import examine

# The module that makes the tests, and the operator.
OPERATORS = {
    "conv": "Conv",
    "convtranspose": "ConvTranspose",
    "gemm": "Gemm",
    "pad": "Pad",
    "slice": "Slice",
    "gathernd": "GatherND",
    "scatterelements": "ScatterElements",
    "groupnormalization": "GroupNormalization",
    "depthtospace": "DepthToSpace",
    "cumsum": "CumSum",
    "topk": "TopK",
    "gru": "GRU",
    "lstm": "LSTM",
    "rotaryembedding": "RotaryEmbedding",
    "splittosequence": "SplitToSequence",
}


@pytest.mark.parametrize("module", OPERATORS)
def test_no_spelling_disagrees_with_onnxruntime(module):
    cases = onnx_sweep.node_tests([module])
    spelled = 0
    for case in (x for x in cases if x.model.graph.node[0].op_type == OPERATORS[module]):
        try:
            found = examine(onnx_sweep.recorded(case), gap=onnx_sweep.gap_for(case))
        except InputError:  # onnxruntime lacks this form
            continue
        assert not found.faults and not found.gaps, case.name
        spelled += not found.opaque
    assert spelled
