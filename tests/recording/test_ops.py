"""What the recorders capture, and that they leave no mark."""

import re
import tracemalloc

import numpy as np
import paddle
import pytest
import torch

import opspec
import opspec_paddle
import opspec_torch
from opspec.ops import OPS
from opspec.trace.reader import TraceFile
from support.comparing import images, save_trace

X = images(2, 4, 6, 7)


def read(trace, folder):
    trace.save(folder / "t.trace")
    with TraceFile(folder / "t.trace") as file:
        return [call for call in file.nodes if call.is_call and call.op in OPS]


def torch_calls():
    nn, F = torch.nn, torch.nn.functional
    return [
        ("conv2d", nn.Conv2d(4, 6, (3, 2), (1, 2), (2, 1), (2, 1), groups=2)),
        ("conv2d", nn.Conv2d(4, 4, 3, padding="same", bias=False)),
        ("batch_norm", nn.BatchNorm2d(4, momentum=None)),
        ("batch_norm", nn.BatchNorm2d(4, affine=False, track_running_stats=False).eval()),
        ("max_pool2d", nn.MaxPool2d((3, 2), padding=1, ceil_mode=True, dilation=(1, 2))),
        ("max_pool2d", lambda x: F.max_pool2d(x, 2, return_indices=True)[0]),
        ("avg_pool2d", nn.AvgPool2d((3, 2), 2, 1, ceil_mode=True, count_include_pad=False)),
        ("pad", lambda x: F.pad(x, (1, 2, 3, 0), "circular")),
        ("pad", nn.ConstantPad1d((1, -2), -np.inf)),
        ("linear", nn.Linear(7, 3)),
        ("relu", nn.ReLU(inplace=True)),
        ("hswish", nn.Hardswish(inplace=True)),
        ("leaky_relu", nn.LeakyReLU(0.2, inplace=True)),
        ("elu", nn.ELU(0.7)),
        ("sigmoid", nn.Sigmoid()),
        ("softmax", nn.Softmax(1)),
        ("add", lambda x: x.add_(x * 3)),
        ("add", lambda x: x + x.flip(0)),
        ("reshape", lambda x: x.view(2, -1)),
        ("reshape", nn.Flatten(1, 2)),
        ("global_avg_pool2d", nn.AdaptiveAvgPool2d(1)),
        ("global_avg_pool2d", lambda x: x.mean(dim=(1, 2))),
        ("cross_entropy", lambda x: nn.CrossEntropyLoss()(x[:, 0, 0], torch.arange(2))),
        ("hswish", opspec_torch.HSwish()),
        ("batch_norm", opspec_torch.BatchNorm2d(4)),
        ("inplace_abn", opspec_torch.InPlaceABN(4)),
    ]


def paddle_calls():
    nn, F = paddle.nn, paddle.nn.functional
    return [
        ("conv2d", nn.Conv2D(4, 6, (3, 2), (1, 2), [2, 1, 0, 3], (2, 1), groups=2)),
        ("conv2d", nn.Conv2D(7, 7, 2, padding="same", groups=7, data_format="NHWC")),
        ("conv2d", lambda x: F.conv2d(x, paddle.ones([4, 1, 3, 3]), dilation=2, groups=4)),
        ("batch_norm", nn.BatchNorm2D(7, momentum=0.8, data_format="NHWC")),
        ("batch_norm", nn.BatchNorm(4, use_global_stats=True)),
        ("max_pool2d", nn.MaxPool2D((3, 2), padding=[1, 0, 0, 1])),
        ("max_pool2d", lambda x: F.max_pool2d(x, 2, return_mask=True)[0]),
        ("avg_pool2d", nn.AvgPool2D((3, 2), 2, 1)),
        ("pad", nn.Pad2D([1, 2, 3, 0], "reflect")),
        ("pad", nn.Pad2D([1, 2, 3, 0], "replicate", data_format="NHWC")),
        ("pad", lambda x: F.pad(x, [0, 1, 2, 0, 0, 0, 1, 3], value=2.5)),
        ("linear", nn.Linear(7, 3)),
        ("linear", nn.Linear(7, 7, bias_attr=False)),
        ("relu", F.relu_),
        ("hswish", nn.Hardswish()),
        ("leaky_relu", nn.LeakyReLU(0.2)),
        ("elu", lambda x: F.elu(x * 0 - 2, 0.7)),
        ("sigmoid", nn.Sigmoid()),
        ("softmax", nn.Softmax(1)),
        ("add", lambda x: x.add_(x * 3)),
        ("add", lambda x: x + x.flip(0)),
        ("reshape", lambda x: x.reshape([0, -1])),
        ("reshape", nn.Flatten(1, 2)),
        ("global_avg_pool2d", nn.AdaptiveAvgPool2D(1)),
        ("global_avg_pool2d", lambda x: x.mean([1, 2])),
        ("cross_entropy", lambda x: nn.CrossEntropyLoss()(x[:, 0, 0], paddle.arange(2))),
        ("hswish", opspec_paddle.HSwish()),
        ("batch_norm", opspec_paddle.BatchNorm2D(4)),
        ("inplace_abn", opspec_paddle.InPlaceABN(4)),
    ]


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_each_call_is_translated_with_its_own_gradients(framework, compare, tmp_path):
    """The audit holds each translation to the reference. `x` has a second consumer throughout."""
    if framework == "torch":
        calls, recorder = torch_calls(), opspec_torch.record(torch.nn.Identity())
        leaf, tensor = torch.tensor(X, requires_grad=True), torch.tensor
    else:
        calls, recorder = paddle_calls(), opspec_paddle.record(paddle.nn.Identity())
        leaf, tensor = paddle.to_tensor(X, stop_gradient=False), paddle.to_tensor
    with recorder as trace:
        for _, function in calls:
            x = leaf * 2
            other = (x - 1).sum()
            y = function(x)
            ((y * tensor(np.array(images(1, *y.shape)[0]))).sum() - other).backward()
    recorded = read(trace, tmp_path)
    assert [call.op for call in recorded] == [op for op, _ in calls]
    for call in recorded:
        assert call.grad and f"grad_{OPS[call.op].inputs[0]}" in call.outputs, call
        assert "bias" not in call.inputs or {"grad_weight", "grad_bias"} <= set(call.outputs)
    result = compare(tmp_path / "t.trace")
    assert result.code == 0, result.text
    assert re.search(r"\b(\d+) of \1 calls judged", result.text)


def torch_model():
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(80, 3))


def paddle_model():
    paddle.seed(0)
    nn = paddle.nn
    layers = [nn.Conv2D(4, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.Dropout(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(80, 3))


FRAMEWORKS = pytest.mark.parametrize(
    ("build", "record", "tensor"),
    [
        (torch_model, opspec_torch.record, torch.tensor),
        (paddle_model, opspec_paddle.record, paddle.to_tensor),
    ],
    ids=["torch", "paddle"],
)


@FRAMEWORKS
def test_recording_changes_no_bit(build, record, tensor, tmp_path):
    def step(model):
        y = model(tensor(X))
        y.square().sum().backward()
        gradients = [item.grad for item in model.parameters() if item.grad is not None]
        return [t.detach().numpy().tobytes() for t in (y, *gradients, *model.state_dict().values())]

    plain = step(build())
    model = build()
    with record(model) as trace:
        assert step(model) == plain
    calls = read(trace, tmp_path)
    assert [call.layer for call in calls] == ["0", "1", "2", "4", "5"]
    assert calls[0].source.startswith("test_ops.py:")
    assert calls[1].attrs["momentum"] == pytest.approx(0.1)
    assert calls[-1].inputs["weight"].shape == (3, 80)


def test_gradients_that_do_not_belong_together_are_not_judged(compare, tmp_path):
    layer, x = torch.nn.Linear(7, 3), torch.tensor(X, requires_grad=True)
    with opspec_torch.record(layer) as trace:
        twice = layer(x)
        torch.autograd.grad(twice.sum(), x, retain_graph=True)
        twice.square().sum().backward()
        view = layer(x)
        (view.sum() * 2 - view.mul_(3).sum()).backward()
    trace.save(tmp_path / "t.trace")
    result = compare(tmp_path / "t.trace")
    assert result.code == 0, result.text


def test_attention_keeps_its_fused_kernel():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 1).eval()
    x, padding = torch.tensor(images(2, 3, 8)), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    with torch.no_grad():
        plain = model(x, src_key_padding_mask=padding)
        with opspec_torch.record(model):
            assert torch.equal(model(x, src_key_padding_mask=padding), plain)


def installed_hooks():
    hooks = torch.nn.modules.module
    return (
        [len(hooks._global_forward_hooks), len(hooks._global_forward_pre_hooks)],
        torch._C._len_torch_function_stack(),
        dict(vars(paddle._C_ops)),
        [paddle.Tensor.__add__, paddle.nn.Layer.__call__, paddle.nn.functional.cross_entropy],
        opspec.Ops._run,
    )


@FRAMEWORKS
def test_an_exception_removes_the_hooks_and_keeps_the_calls(build, record, tensor, tmp_path):
    model, before = build(), installed_hooks()
    with pytest.raises((RuntimeError, ValueError)), record(model) as trace:
        y = model(tensor(X))
        model(tensor(X[:, :, 1:]))
    assert installed_hooks() == before
    y.sum().backward()
    model(tensor(X))
    calls = read(trace, tmp_path)
    assert len(calls) == 9
    assert not any(call.grad for call in calls)


def test_autocast_is_judged_in_the_type_that_ran(compare, tmp_path):
    # No convolution: without AVX-512, torch sums its bfloat16 weight gradient in bfloat16, which
    # is a real fault and would make the verdict depend on the processor.
    model = torch_model()
    model[0], model[-1] = torch.nn.Linear(7, 5), torch.nn.Linear(120, 3)
    with opspec_torch.record(model) as trace:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.tensor(X)).square().sum() - model(torch.tensor(-X)).sum()
        loss.backward()
    assert read(trace, tmp_path)[0].outputs["grad_weight"].dtype == "bfloat16"
    result = compare(tmp_path / "t.trace")
    assert result.code == 0, result.text


def pooled_in_bfloat16(compare, path, pool, x, grad):
    with opspec_torch.record(pool) as trace:
        pool(x.bfloat16().requires_grad_()).backward(grad.bfloat16())
    trace.save(path)
    result = compare(path)
    assert result.code == 1
    return result.text


def test_overlapping_windows_summed_in_bfloat16_are_not_blamed_on_ties(compare, tmp_path):
    # The middle element wins three windows. 1 + 2^-8 rounds back to 1, twice.
    x, grad = (torch.tensor(v).view(1, 1, -1, 1) for v in ([0, 1, 4, 2, 3], [1, 2**-8, 2**-8]))
    text = pooled_in_bfloat16(compare, tmp_path / "a.trace", torch.nn.MaxPool2d((3, 1), 1), x, grad)
    assert "tied" not in text
    # One wrong element proves no cause, and many do.
    torch.manual_seed(0)
    x, grad = torch.randn(2, 1, 16, 16, 16)
    text = pooled_in_bfloat16(compare, tmp_path / "b.trace", torch.nn.MaxPool2d(3, 1, 1), x, grad)
    assert "narrow-sums" in text


def test_a_model_that_hides_its_calls_is_refused():
    for record, model in [
        (opspec_torch.record, torch.compile(torch_model())),
        (opspec_paddle.record, paddle.jit.to_static(paddle_model(), full_graph=True)),
    ]:
        with pytest.raises(TypeError, match="hides its calls"), record(model):
            pass


def loss_on(ops):
    def loss(parameters, x, labels):
        x = ops.conv2d(x, parameters["stem.weight"], padding="same")
        ones = ops.from_numpy(np.ones(4, np.float32))
        y, _, _ = ops.inplace_abn(ops.hswish(x), parameters["norm.weight"], ones, training=True)
        return ops.cross_entropy(ops.global_avg_pool2d(ops.add(x, y)), labels)

    return loss


def record_on(backend, path, compiled=False):
    ops = opspec.load(backend)
    arrays = {"stem.weight": images(4, 4, 3, 3, seed=1) / 6, "norm.weight": images(4, seed=2)}
    parameters = {name: ops.from_numpy(array) for name, array in arrays.items()}
    step = ops.value_and_grad(loss_on(ops))
    step = ops.compile(step) if compiled else step
    arguments = parameters, ops.from_numpy(X), ops.from_numpy(np.arange(2, dtype=np.int32))
    with opspec.record(ops, parameters) as trace:
        _, gradients = step(*arguments)
    trace.save(path)
    for name, gradient in step(*arguments)[1].items():
        assert ops.to_numpy(gradient).tobytes() == ops.to_numpy(gradients[name]).tobytes()
    return path


@pytest.mark.parametrize("backend", ["torch", "paddle", "jax", "native"])
def test_a_model_on_ops_records_on_any_backend(backend, compare, tmp_path):
    result = compare(record_on("numpy", tmp_path / "a"), record_on(backend, tmp_path / "b"))
    assert result.code == 0, result.text
    assert "B: 6 of 6 calls judged against the reference, 6 with gradients" in result.text
    assert [row["layers"][1] for row in result.report["rows"][:3]] == ["stem", "hswish #1", "norm"]


def test_calls_under_jit_are_reported_as_unseen(compare, tmp_path):
    result = compare(record_on("jax", tmp_path / "a", compiled=True))
    assert result.code == 2
    assert "inside a compiled graph" in result.text


def test_tensors_stream_to_and_from_disk(compare, tmp_path):
    def peak(depth):
        model = torch.nn.Sequential(*[torch.nn.LeakyReLU(0.9) for _ in range(depth)])
        tracemalloc.start()
        path = save_trace(model, images(1 << 17), tmp_path / "t.trace")
        assert compare(path, path).code == 0
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used, path.stat().st_size

    peak(1)  # imports
    # Both are deeper than the few tensors that a reader keeps at hand.
    (short, small), (long, large) = peak(20), peak(60)
    assert long - short < (large - small) / 8
