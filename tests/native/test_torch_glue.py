import pytest
import torch
from torch.autograd import forward_ad

import opspec
from opspec_native import calls
from opspec_native.library import native
from opspec_torch.native import autograd as native_autograd
from opspec_torch.native import kernels as native_kernels

OPS = opspec.load("torch-native")
WINDOW = {"stride": (2, 1), "padding": ((1, 0), (1, 1)), "dilation": (1, 1), "layout": "NCHW"}
NORM = {"training": True, "momentum": 0.1, "eps": 1e-5, "layout": "NCHW"}
SHAPE = (2, 4, 5, 6)
CALLS = {
    "hswish": (calls.Launch("hswish"), []),
    "pad": (calls.pad([(0, 0), (0, 1), (2, 0), (1, 3)], "edge", 0), []),
    "max_pool2d": (calls.max_pool2d(SHAPE, (2, 3), True, **WINDOW), []),
    "conv2d": (calls.conv2d(2, **WINDOW), [(6, 2, 3, 2), (6,)]),
    "batch_norm": (calls.norm(**NORM), [(4,), (4,), None, None]),
    "inplace_abn": (calls.norm(**NORM, activation="elu"), [(4,), None, None, None]),
}


def randn(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def inputs_of(name, memory_format=torch.contiguous_format):
    x = randn(*SHAPE).detach().contiguous(memory_format=memory_format).requires_grad_()
    return [x, *(shape and randn(*shape) for shape in CALLS[name][1])]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, memory_format):
    inputs = [*inputs_of(name, memory_format), *[None] * 5][: calls.MAX_INPUTS]
    torch.library.opcheck(native_autograd.operator, (*CALLS[name][0], *inputs))


@pytest.mark.parametrize("name", CALLS)
def test_channels_last_is_kept_and_not_copied(name, monkeypatch):
    def forward_and_backward(inputs):
        y = native_autograd.apply(CALLS[name][0], *inputs)[0]
        return y, *torch.autograd.grad(y, inputs[0], y.detach().sin())

    def must_not_copy(*_):
        raise AssertionError("a tensor was copied")

    right = forward_and_backward(inputs_of(name))
    inputs = inputs_of(name, torch.channels_last)
    monkeypatch.setattr(native_kernels, "_plans", {})
    monkeypatch.setattr(torch.Tensor, "contiguous", must_not_copy)
    found = forward_and_backward(inputs)
    monkeypatch.undo()
    torch.testing.assert_close(found, right)
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in found)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_inplace_abn_overwrites_x_and_keeps_only_y(memory_format):
    x, saved = inputs_of("hswish", memory_format)[0] * 1, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, _, _ = OPS.inplace_abn(x, randn(4), randn(4), training=True)
    assert y.data_ptr() == x.data_ptr()
    assert [t.data_ptr() for t in saved if t.numel() > 8] == [y.data_ptr()]


def test_inplace_abn_is_seen_by_autograd_as_a_change():
    y, _, _ = OPS.inplace_abn(randn(*SHAPE) * 1, training=True)
    y += 1
    needed = randn(*SHAPE).exp()
    with torch.no_grad():
        OPS.inplace_abn(needed, training=True)
    for changed in (y, needed):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            changed.sum().backward()


def test_inplace_abn_leaves_a_leaf_alone():
    x = randn(*SHAPE)
    OPS.inplace_abn(x, training=True)
    OPS.inplace_abn(x[:1], training=True)
    assert torch.equal(x, randn(*SHAPE))


def test_a_compiled_inplace_abn_of_a_graph_input_has_the_right_gradient():
    def loss(x):
        return OPS.inplace_abn(x, training=True)[0].sin().sum()

    x, compiled = randn(*SHAPE), torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x * 1), x) for f in (compiled, loss)))


def test_autocast_runs_conv_in_half_and_gives_float32_gradients():
    x, weight = (randn(*s).detach().float().requires_grad_() for s in (SHAPE, (3, 4, 1, 1)))
    with torch.autocast("cpu", torch.bfloat16):
        y = OPS.conv2d(x, weight)
    assert torch.equal(y, OPS.conv2d(x.bfloat16(), weight.bfloat16()))
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.float32


def test_a_negated_view_is_read_as_negated():
    x = randn(9).detach()
    assert torch.equal(OPS.hswish(torch._neg_view(x)), OPS.hswish(-x))


def test_function_transforms_give_per_sample_gradients():
    x = randn(3, 7)
    each = torch.func.vmap(torch.func.grad(lambda row: OPS.hswish(row).sum()))(x)
    assert torch.equal(each, torch.autograd.grad(OPS.hswish(x).sum(), x)[0])


def dual(x):
    with forward_ad.dual_level():
        return OPS.hswish(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    "derive",
    [
        dual,
        lambda x: torch.func.jvp(OPS.hswish, (x,), (x,)),
        lambda x: torch.autograd.functional.hessian(lambda x: OPS.hswish(x).sum(), x),
        lambda x: torch.func.jacrev(torch.func.grad(lambda x: OPS.hswish(x).sum()))(x),
    ],
)
def test_other_derivatives_raise(derive):
    with pytest.raises(NotImplementedError, match="reverse mode only"):
        derive(randn(3).detach())


def test_a_tensor_whose_storage_was_freed_is_refused():
    x = torch.ones(64)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="null"):
        native.run("hswish", (), (), 0, [x.__dlpack__()], [torch.ones(64).__dlpack__()])
