"""Under every form of activation checkpointing, our layers train as stock layers do."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import opspec
import opspec_torch
from opspec_torch import ABN, BatchNorm2d, InPlaceABN, InPlaceABNSync
from opspec_torch.layers import functions

pytestmark = pytest.mark.slow

each_form = pytest.mark.parametrize("reentrant", [True, False])


@pytest.fixture(params=["native", "composed"])
def route(request, monkeypatch):
    if request.param == "composed":
        monkeypatch.setattr(functions, "_NATIVE_DEVICES", ())


class Stock(nn.BatchNorm2d):
    def forward(self, x):
        return nn.functional.leaky_relu(super().forward(x), 0.01)


class Function(InPlaceABN):
    def forward(self, x):
        self.num_batches_tracked += 1
        state = (self.weight, self.bias, self.running_mean, self.running_var)
        return opspec_torch.inplace_abn(x, *state)


def trained(kind, step, *, frozen=False, **options):
    """Outputs, gradients and state after two steps of `step(norm, conv, x)`."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model = nn.Sequential(kind(4, **options), nn.Conv2d(4, 4, 1)).double()
    if issubclass(kind, InPlaceABN):
        model[0].weight.data -= model[0].eps
    found = []
    for x in torch.randn(2, 3, 4, 2, 2, dtype=torch.float64):
        given = x.requires_grad_(not frozen).clone()
        y = step(*model, given)
        y.pow(3).sum().backward()
        found += [y, x.grad]
    return found, [p.grad for p in model.parameters()], list(model.buffers())


def assert_trains_as_stock(step, kind=InPlaceABN, **options):
    assert_close(trained(kind, step, **options), trained(Stock, step, **options))


def anchor():
    """The usual way to make a reentrant checkpoint of frozen features train."""
    return torch.ones(1, requires_grad=True)


def hooked(norm, x):
    with torch.autograd.graph.save_on_cpu():
        return norm(x)


# Each takes the checkpoint function, the two layers and the input.
SEGMENTS = {
    "alone": lambda run, norm, conv, x: run(lambda x, _: norm(x), x, anchor()),
    "first": lambda run, norm, conv, x: run(lambda x, _: conv(norm(x)), x, anchor()),
    "last": lambda run, norm, conv, x: run(lambda x, _: norm(conv(x)), x, anchor()),
    "view": lambda run, norm, conv, x: run(lambda x, _: conv(norm(x[1:].mT)), x, anchor()),
    "detached": lambda run, norm, conv, x: run(lambda x, _: norm(x.detach()), x, anchor()),
    "shortcut": lambda run, norm, conv, x: run(lambda x, _: conv(x) + norm(x), x, anchor()),
    "closure": lambda run, norm, conv, x: run(lambda _: conv(norm(x.detach())), anchor()),
    "in a list": lambda run, norm, conv, x: run(lambda xs, _: norm(xs[0]), [x.detach()], anchor()),
    "hooks on top": lambda run, norm, conv, x: run(lambda x, _: conv(hooked(norm, x)), x, anchor()),
    "twice": lambda run, norm, conv, x: run(norm, run(lambda x, _: norm(x), x, anchor())),
    "nested": lambda run, norm, conv, x: run(
        lambda x, a: conv(run(lambda x, _: norm(x), x, a)), x, anchor()
    ),
}


@each_form
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("segment", SEGMENTS)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_segment_trains_as_with_stock_layers(route, segment, frozen, reentrant):
    run = functools.partial(checkpoint, use_reentrant=reentrant)
    assert_trains_as_stock(functools.partial(SEGMENTS[segment], run), frozen=frozen)


@each_form
@pytest.mark.parametrize("kind", [InPlaceABNSync, Function, ABN])
def test_so_do_the_other_layers_and_the_function(kind, reentrant):
    assert_trains_as_stock(lambda norm, _, x: checkpoint(norm, x, use_reentrant=reentrant), kind)


@each_form
def test_the_native_op_leaves_a_segment_s_input_alone(reentrant):
    ops, x, weight = opspec.load("torch-native"), torch.randn(3, 4), anchor().expand(4)

    def segment(x, weight):
        return ops.inplace_abn(x, weight, training=True)[0]

    checkpoint(segment, given := x.clone(), weight, use_reentrant=reentrant).sum().backward()
    assert torch.equal(given, x)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("kinds", [(InPlaceABN, Stock), (BatchNorm2d, nn.BatchNorm2d)])
def test_a_second_run_that_stops_early_updates_the_statistics(kinds, momentum):
    def step(norm, conv, x):
        return checkpoint(norm, x, use_reentrant=False)

    ours, stock = (trained(kind, step, momentum=momentum) for kind in kinds)
    assert_close(ours, stock)
    assert ours[2][-1] == 4


@each_form
def test_checkpoint_sequential(reentrant):
    def step(norm, conv, x):
        return checkpoint_sequential([norm, conv] * 3, 3, x, use_reentrant=reentrant)

    assert_trains_as_stock(step)


def test_another_library_s_reentrant_checkpoint():
    class Rerun(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer, ctx.x = layer, x.detach().requires_grad_()
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                ctx.layer(ctx.x).backward(grad)
            return None, ctx.x.grad

    assert_trains_as_stock(lambda norm, conv, x: Rerun.apply(norm, x))


def keeping_convolutions():
    return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])


def selective(norm, conv, x):
    def segment(x):
        return norm(conv(norm(x)))

    return checkpoint(segment, x, use_reentrant=False, context_fn=keeping_convolutions)


def test_a_selective_checkpoint_keeps_what_it_saved(route):
    assert_trains_as_stock(selective)


@each_form
def test_a_checkpoint_inside_a_compiled_function(reentrant):
    def step(norm, conv, x):
        return checkpoint(lambda x: conv(norm(x)), x, use_reentrant=reentrant)

    assert_trains_as_stock(torch.compile(step, fullgraph=True, backend="aot_eager"))


@each_form
def test_a_graph_that_overwrites_its_input_is_not_reused_in_a_segment(reentrant):
    torch.compiler.reset()
    layer, x = InPlaceABN(4), torch.randn(3, 4)
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch.set_grad_enabled(not reentrant):
        assert torch.equal(compiled(given := x.clone()), given)
    y = checkpoint(lambda x, _: compiled(x), given := x.clone(), anchor(), use_reentrant=reentrant)
    y.pow(3).sum().backward()
    assert torch.equal(given, x)
    twin(x).pow(3).sum().backward()
    assert_close(layer.weight.grad, twin.weight.grad)


@each_form
@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_as_a_statement_still_overwrites(compiled, reentrant):
    def statement(norm, conv, x):
        y = conv(x)
        norm(y)
        return y

    def step(norm, conv, x):
        if isinstance(norm, Stock):
            return checkpoint(lambda x: norm(conv(x)), x, use_reentrant=reentrant)
        return checkpoint(statement, norm, conv, x, use_reentrant=reentrant)

    assert_trains_as_stock(torch.compile(step, backend="aot_eager") if compiled else step)


@each_form
def test_a_statement_that_overwrites_the_segment_s_input_is_an_error(reentrant):
    layer, x = InPlaceABN(4), torch.randn(3, 4)

    def segment(scale):
        layer(x)
        return x * scale

    y = checkpoint(segment, anchor(), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="use the result of the call"):
        y.sum().backward()


@each_form
def test_changing_the_output_inside_a_segment_is_an_error(route, reentrant):
    layer = InPlaceABN(4)
    y = checkpoint(lambda x: layer(x).add_(1).sin(), anchor().expand(3, 4), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, torch.autograd.graph.save_on_cpu]
)
def test_outside_a_segment_the_input_is_overwritten(context):
    with context():
        x = torch.randn(3, 4)
        assert InPlaceABN(4)(x) is x
