"""`opspec_torch.assert_modes_agree` on users' own modules."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from opspec_torch import assert_modes_agree

LOSS = nn.functional.cross_entropy


def batches(count=3):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(4, 3, 8, 8, generator=generator), torch.arange(4)) for _ in range(count)]


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.middle, self.head = middle, nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.middle(self.stem(x)).mean((2, 3)))


class WarmUp(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * 1.001 if self.calls > 2 else x


class RoundsOtherwise(nn.Module):
    def forward(self, x):
        return x / 3 if torch.compiler.is_compiling() else x * (1 / 3)


class WrongGradient(nn.Module):
    def forward(self, x):
        return x + 0.01 * (x - x.detach()) if torch.compiler.is_compiling() else x


def check(model, **options):
    optimizer = torch.optim.Adam(model.parameters())
    return assert_modes_agree(model, optimizer, LOSS, batches(), **options)


@pytest.mark.parametrize("mode", ["aot_eager", "export"])
def test_a_model_in_mid_training_agrees_and_is_left_as_it_was(mode):
    model, data = Net(nn.Dropout()), batches()
    optimizer = torch.optim.AdamW(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    LOSS(model(data[0][0]), data[0][1]).backward()
    optimizer.step()

    def snapshot():
        gradients = [p.grad for p in model.parameters()]
        held = (model.state_dict(), optimizer.state_dict()["state"], gradients)
        return copy.deepcopy((*held, torch.get_rng_state(), model.training))

    before = snapshot()
    agreement = assert_modes_agree(model, optimizer, LOSS, data, mode=mode)
    assert (agreement.check, agreement.steps) == ("bit for bit", 3)
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)


def test_a_frozen_branch_is_named():
    with pytest.raises(
        AssertionError, match="step 3, first in the output of layer middle"
    ) as fault:
        check(Net(WarmUp()), mode="export")
    assert "changes the attribute middle.calls" in str(fault.value)


def test_rounding_passes_even_where_a_gradient_is_zero_in_theory():
    assert check(Net(RoundsOtherwise()), mode="export").check == "float64"


def test_a_wrong_gradient_is_named_by_its_layer():
    with pytest.raises(AssertionError, match="first in the backward pass of layer middle") as fault:
        check(Net(WrongGradient()), mode="export")
    assert "the gradient of stem.1.bias" in str(fault.value) and "frozen" not in str(fault.value)


def test_nan_in_both_modes_fails():
    with pytest.raises(AssertionError, match="NaN"):
        check(Net(nn.Threshold(0.5, float("nan"))))


def test_a_compiler_that_is_switched_off_fails():
    with torch.compiler.set_stance("force_eager"), pytest.raises(AssertionError, match="eagerly"):
        check(Net(nn.Identity()))


def test_wrong_arguments_are_refused():
    model = Net(nn.Identity())
    with pytest.raises(ValueError, match="no trainable parameter"):
        assert_modes_agree(model, torch.optim.SGD(nn.Linear(1, 1).parameters()), LOSS, batches())
    with pytest.raises(ValueError, match="at least one"):
        assert_modes_agree(model, torch.optim.SGD(model.parameters()), LOSS, [])
    with pytest.raises(ValueError, match="needs a loss"):
        assert_modes_agree(model, torch.optim.SGD(model.parameters()), None, batches())
    with pytest.raises(ValueError, match="did you mean inductor"):
        assert_modes_agree(model, None, None, batches(), mode="inducter")


class Applies(nn.Module):
    def __init__(self, eager, graph=None):
        super().__init__()
        self.eager, self.graph = eager, graph or eager

    def forward(self, x):
        return self.graph(x) if torch.compiler.is_compiling() else self.eager(x)


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


def one_step(*middle, kind=nn.Sequential, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = kind(nn.Linear(8, 16), *middle, nn.Linear(16, 4)).to(dtype)
    data = [(torch.randn(4, 8, dtype=dtype), torch.arange(4))]
    return assert_modes_agree(model, torch.optim.SGD(model.parameters()), LOSS, data, **options)


@pytest.mark.parametrize(
    ("kind", "dtype", "graph", "place"),
    [
        (Mixed, torch.float32, lambda x: x * 1.05, "the output of layer 1"),
        (Mixed, torch.float32, lambda x: x + (x - x.detach()) / 8, "the backward pass of layer 1"),
        (nn.Sequential, torch.bfloat16, lambda x: x * 1.05, "the output of layer 1"),
    ],
)
def test_a_fault_that_only_a_half_type_has_is_found_at_its_layer(kind, dtype, graph, place):
    faulty = Applies(lambda x: x, lambda x: graph(x) if x.dtype == torch.bfloat16 else x)
    with pytest.raises(AssertionError, match=f"at step 1, first in {place}"):
        one_step(faulty, kind=kind, dtype=dtype)


def test_a_model_that_casts_to_float32_itself_passes():
    def rms_norm(x, root):
        h = x.float()
        return root(h, h.pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype)

    norm = Applies(
        lambda x: rms_norm(x, lambda h, mean: h * torch.rsqrt(mean)),
        lambda x: rms_norm(x, lambda h, mean: h / mean.sqrt()),
    )
    agreement = one_step(norm, nn.Dropout(), strict=True)
    assert (agreement.check, agreement.undecided) == ("float64", ())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_running_statistics_may_follow_the_rounding_before_them(dtype):
    thirds = Applies(lambda x: x * (1 / 3), lambda x: x * 1.25 / 3.75)
    assert one_step(thirds, nn.BatchNorm1d(16), dtype=dtype, strict=True).check == "float64"


def test_amplified_rounding_is_undecided_and_no_fault():
    def gated(x, mean):
        return x * nn.functional.normalize(mean(x - mean(x)), dim=0)

    gate = Applies(
        lambda x: gated(x, lambda h: h.mean(-1, keepdim=True)),
        lambda x: gated(x, lambda h: h.cumsum(-1)[:, -1:] / 16),
    )
    with pytest.warns(UserWarning, match="undecided: aot_eager gives other bits"):
        assert "the model's output" in one_step(gate).undecided
    with pytest.raises(AssertionError, match=r"^undecided"):
        one_step(gate, strict=True, mode="export")


def test_a_function_with_no_bound_needs_the_same_bits_from_the_same_inputs():
    spectrum = Applies(lambda x: torch.fft.fft(x).abs())
    assert one_step(RoundsOtherwise(), spectrum, mode="export", strict=True).check == "float64"
    spectrum.graph = lambda x: torch.fft.fft(x.double()).abs().float()
    with pytest.warns(UserWarning, match="no bound covers"):
        assert one_step(spectrum, mode="export").undecided
    spectrum.graph = lambda x: torch.fft.fft(x).abs() * 1.01
    with pytest.raises(AssertionError, match=r"^undecided.* the output of layer 1.*is likely"):
        one_step(spectrum, mode="export")


def test_kernels_that_both_modes_share_are_no_difference_between_them():
    """In bfloat16, torch's CPU kernels sum these parameters' gradients in bfloat16."""
    torch.manual_seed(0)
    rounds = Applies(nn.functional.silu, lambda x: x * x.sigmoid())
    model = nn.Sequential(nn.Embedding(2, 8), nn.LayerNorm(8), rounds).bfloat16()
    data = [(torch.randint(2, (1024,)), torch.zeros(1024, dtype=torch.int64))]
    assert assert_modes_agree(model, None, LOSS, data, mode="export", strict=True).tensors


def test_a_hand_written_gradient_is_judged():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -grad)

    reverses = Applies(lambda x: Reversed.apply(x))
    assert one_step(RoundsOtherwise(), reverses, strict=True).check == "float64"


def test_a_layer_that_only_one_mode_calls_is_no_fault_and_its_parents_code_is_named():
    class Inlines(nn.Sequential):
        factor = 1

        def forward(self, x):
            if torch.compiler.is_compiling():
                return self[1](x.sigmoid() * x * self.factor)
            return self[1](self[0](x))

    layer = Inlines(nn.SiLU(), nn.Tanh())
    assert one_step(layer, dtype=torch.bfloat16, mode="export", strict=True).check == "float64"
    layer.factor = 1.001
    with pytest.raises(AssertionError, match="the forward pass of layer 1, in the input of"):
        one_step(layer, mode="export")


class Unpacks(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.steps = inner, nn.ModuleList([nn.Tanh()])

    def forward(self, x):
        return self.steps[0](self.inner(x)["h"])


@pytest.mark.parametrize(
    ("graph", "place"),
    [
        (lambda x: x.sin() * 1.01, "forward pass of layer 1 or layer 1.inner, in the input"),
        (lambda x: x.sin() + x - x.detach(), "backward pass of layer 1.inner"),
    ],
)
def test_a_layer_that_returns_a_dict_is_named_and_a_list_of_layers_is_not(graph, place):
    inner = Applies(lambda x: {"h": x.sin()}, lambda x: {"h": graph(x)})
    with pytest.raises(AssertionError, match=f"first in the {place}"):
        one_step(Unpacks(inner), mode="export")


def test_a_graph_break_that_the_taps_cause_is_not_taken_for_a_lack_of_fusion():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    with pytest.raises(AssertionError, match="watching its layers broke the graph"):
        one_step(Checkpointed(Applies(torch.sin, torch.tanh)))


@pytest.mark.parametrize(
    ("row", "words"), [(0, None), (1, "16 of 16 elements"), (None, "the graph writes nothing")]
)
def test_an_input_that_the_model_overwrites_is_judged(row, words):
    class Caches(nn.Module):
        def forward(self, x, cache):
            if not torch.compiler.is_compiling():
                cache[0] = x * (1 / 3)
            elif row is not None:
                cache[row] = x / 3
            return x.tanh()

    data = [{"x": torch.linspace(1, 2, 8), "cache": torch.zeros(2, 8)}]
    if not words:
        assert assert_modes_agree(Caches(), None, None, data, mode="export").tensors == 2
        return
    with pytest.raises(AssertionError, match=f"the overwritten input cache.*\n  {words}"):
        assert_modes_agree(Caches(), None, None, data, mode="export")


def test_python_numbers_among_the_outputs_count():
    def agreement(eager, graph):
        model = Applies(lambda x: (x.tanh(), eager), lambda x: (x.tanh(), graph))
        return assert_modes_agree(model, None, None, [torch.ones(2)], mode="export")

    assert agreement(0.5, 0.5).check == "bit for bit"
    with pytest.warns(UserWarning, match="a Python number has no bound"):
        assert agreement(0.5, 0.5000001).undecided == ("the model's output 1",)
    with pytest.raises(AssertionError, match=r"^undecided: export is far"):
        agreement(0.5, 0.75)
    with pytest.raises(AssertionError, match=r"not rounding.\n  the graph gives 3, and eager"):
        agreement(4, 3)


def test_layers_settle_a_tensor_that_the_whole_leaves_open_and_are_judged_in_eval_mode_too():
    def deep():
        torch.manual_seed(0)
        return [x for _ in range(3) for x in (nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU())]

    options = {"dtype": torch.bfloat16, "mode": "export", "strict": True}
    rounds = Applies(nn.functional.silu, lambda x: x * x.sigmoid())
    assert one_step(rounds, *deep(), **options).check == "float64"
    in_eval = Applies(lambda x: x, lambda x: x if torch.is_grad_enabled() else x * 1.04)
    with pytest.raises(AssertionError, match="in eval mode, first in the output of layer 2"):
        one_step(rounds, in_eval, *deep(), **options)


def test_a_graph_break_is_reported_and_inference_needs_no_optimiser():
    guard = Applies(lambda x: x if x.isfinite().all() else x.nan_to_num())
    assert "Data-dependent branching" in one_step(guard).graph_breaks[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        agreement = assert_modes_agree(Net(RoundsOtherwise()), None, None, batches(2))
    assert (agreement.check, agreement.steps, agreement.graph_breaks) == ("float64", 2, ())


def test_the_users_own_compiler_is_the_one_that_runs():
    def too_large(graph, examples):
        return lambda *inputs: [1.01 * y for y in graph(*inputs)]

    model, data = nn.Sequential(nn.Linear(8, 4), nn.Tanh()), [torch.randn(4, 8)]
    for given, options in [
        (model, {"backend": too_large}),
        (model, {"mode": lambda copy: torch.compile(copy, backend=too_large)}),
        (torch.compile(model, backend=too_large), {}),
    ]:
        with pytest.raises(AssertionError, match="This is not rounding"):
            assert_modes_agree(given, None, None, data, **options)


@pytest.mark.slow
def test_inductor_loses_the_gradient_of_a_minimum_that_it_recomputes():
    class SmallestAngle(nn.Module):
        def __init__(self):
            super().__init__()
            self.rise = nn.Parameter(torch.randn(6, 5))

        def forward(self, run):
            return torch.atan2(self.rise, run).amin(1)

    torch.manual_seed(0)
    model, run = SmallestAngle(), torch.randn(6, 5)
    wanted, found = (
        torch.autograd.grad(form(run).sum(), model.rise)[0]
        for form in (model, torch.compile(model))
    )
    if torch.allclose(wanted, found):
        pytest.skip("inductor has no such fault on this processor")
    with pytest.raises(AssertionError, match="first in the gradient of rise"):
        assert_modes_agree(model, None, lambda y, _: y.sum(), [(run, None)], mode="inductor")
