"""Unmodified models are wholly within the spec, and their kernels raise no false alarm."""

import paddle
import pytest

import opspec_paddle
from opspec.trace.calls import PARAMETER
from support.architecture_runs import MODES, record
from support.architectures import MAIN, OTHERS
from support.recorded import assert_followed, nodes_of

pytestmark = pytest.mark.slow

RUNS = [(name, mode) for name in MAIN for mode in MODES[:3]]
RUNS += [(name, "float32") for name in OTHERS]
RUNS += [(name, "inference") for name in ("U-Net", "BERT", "nn.Transformer", "nn.LSTM")]


@pytest.mark.parametrize(("name", "mode"), RUNS)
def test_a_torch_model_passes_its_audit(name, mode, compare, tmp_path):
    trace = record((MAIN | OTHERS)[name], mode)
    trace.save(tmp_path / "t.trace")
    # Some of torch's backward kernels do add their terms up in bfloat16.
    in_float32 = mode in ("float32", "inference")
    result = compare(tmp_path / "t.trace", *["--accept=narrow-sums"] * (not in_float32))
    assert result.code == 0, result.text
    assert_followed(trace, audits=False, replays=in_float32)
    reached = [node.grad is not None for node in nodes_of(trace, PARAMETER).values()]
    assert any(reached) == (mode != "inference")


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_25"])
def test_a_paddle_model_is_wholly_spelled_out(name):
    paddle.seed(0)
    model = getattr(paddle.vision.models, name)(num_classes=5)
    model.eval()
    with opspec_paddle.record(model) as trace:
        model(paddle.randn([1, 3, 32, 32]))
    assert_followed(trace)
