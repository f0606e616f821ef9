"""A U-Net and a masked transformer, ported from torch. `support.port_score` has the whole score."""

import pytest

from support import port_score, whole_ports
from support.porting_mistakes import MISTAKES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model", whole_ports.MODELS)
@pytest.mark.parametrize("dtype", port_score.DTYPES)
@pytest.mark.parametrize("port", ["paddle", "flax-nhwc", "onnx"])
def test_a_faithful_port_is_only_rounding(model, dtype, port):
    report = port_score.compared(model, port, dtype, backward=port != "onnx")
    assert (report.differences, report.undecided, report.verdict) == ([], [], 0)


@pytest.mark.parametrize(("number", "mistake"), enumerate(MISTAKES))
def test_a_mistake_is_named_at_its_layer(number, mistake):
    model, backward = MISTAKES[mistake].model, MISTAKES[mistake].only_backward
    port = "flax" if model == "transformer" and number % 2 else "paddle"
    dtype = "float32" if number % 3 == 0 else "bfloat16"
    report = port_score.compared(model, port, dtype, backward, mistake)
    assert port_score.marks(mistake, report) == (True, True, True), report.differences


@pytest.mark.parametrize("mistake", ["tanh-gelu", "quick-gelu"])
def test_the_rounded_numbers_of_an_export_hide_no_cause_and_add_none(mistake):
    report = port_score.compared("transformer", "onnx", "bfloat16", False, mistake)
    assert port_score.marks(mistake, report) == (True, True, True), report.differences
