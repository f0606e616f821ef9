"""torch's own half-type convolutions, as a processor without vector support for them runs them."""

import pytest
import torch
import torch.nn.functional as F

from opspec.ops import OPS
from opspec.spec.call import Call
from opspec_conformance.engine.assess import Assessor
from opspec_torch.backend.adapter import RawTorchBackend

CALLS = [
    ("conv2d", (12, 8, 3, 3), {"padding": 1}),
    ("conv2d", (96, 8, 1, 1), {}),
    ("conv2d", (8, 1, 5, 3), {"groups": 8, "stride": (2, 1), "padding": 2}),
    ("conv2d", (6, 4, 3, 3), {"groups": 2, "dilation": 2}),
    ("conv_transpose2d", (8, 6, 4, 4), {"stride": 2, "padding": 1}),
    ("conv_transpose2d", (8, 3, 3, 3), {"stride": 2, "output_padding": 1, "groups": 2}),
]


def unfolded(op, filters, attrs, dtype, memory):
    torch.manual_seed(0)
    outputs = filters[0] if op == "conv2d" else filters[1] * attrs.get("groups", 1)
    x = torch.randn(4, 8, 11, 9).contiguous(memory_format=memory)
    tensors = [
        t.to(dtype).requires_grad_() for t in (x, torch.randn(filters), torch.randn(outputs))
    ]
    with torch.backends.mkldnn.flags(enabled=False):
        y = getattr(F, op)(*tensors, **attrs)
        y.backward(grad := torch.randn_like(y))
    read = RawTorchBackend().to_numpy
    names = ("y", "grad_x", "grad_weight", "grad_bias")
    results = dict(zip(names, map(read, (y, *(t.grad for t in tensors))), strict=True))
    return Call.of(OPS[op], *map(read, tensors), grad=read(grad), **attrs), results


@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("op", "filters", "attrs"), CALLS)
def test_the_cause_is_named_and_can_be_accepted(op, filters, attrs, dtype, memory):
    call, results = unfolded(op, filters, attrs, dtype, memory)
    outcome = Assessor(call).assess(results)
    assert (outcome.status, outcome.cause and outcome.cause.id) == ("fail", "narrow-sums")
    assert Assessor(call, accept=["narrow-sums"]).assess(results).status == "accepted"


@pytest.mark.parametrize("tensor", ["grad_x", "grad_weight"])
def test_no_other_fault_hides_behind_it(tensor):
    call, results = unfolded(*CALLS[0], torch.bfloat16, torch.contiguous_format)
    results[tensor] = results[tensor] * results[tensor].dtype.type(1.03)
    assert Assessor(call, accept=["narrow-sums"]).assess(results).status == "fail"
