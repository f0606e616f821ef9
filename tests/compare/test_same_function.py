"""Verdicts that need the replay: stored roundings, gradients, outputs and what cannot be seen."""

import copy
import math
import types

import numpy as np
import paddle
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.comparing import images

X = torch.tensor(images(2, 4, 8))
IDS = torch.tensor([[1, 5, 0, 7], [3, 3, 9, 0]])


class Model(nn.Module):
    """`function(self, x)`, with layers whose weights are the same in every instance."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.out, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.words, self.function = nn.Embedding(10, 8), function

    def forward(self, x):
        return self.function(self, x)

    def encode(self, x):
        return self.function(self, x)


def forward(model):
    return model(X.to(model.fc.weight.dtype))


def backward(model, x=X):
    model(x).square().mean().backward()


@pytest.fixture
def both(compare_runs):
    return lambda a, b, run=forward: compare_runs(Model(a), Model(b), run)


def spelled_gelu(x, cubic=0.044715):
    number = lambda value: torch.tensor(value, dtype=x.dtype)  # noqa: E731
    inner = number(math.sqrt(2 / math.pi)) * (x + number(cubic) * x**3)
    return 0.5 * x * (1 + inner.tanh())


@pytest.mark.parametrize(
    ("form", "cubic", "message"),
    [("tanh", 0.044715, None), ("none", 0.044715, "exact GELU against tanh"), ("tanh", 0.046, "")],
)
def test_constants_in_bfloat16_hide_no_other_formula(form, cubic, message, compare_runs):
    a = Model(lambda m, x: m.out(F.gelu(m.fc(x), approximate=form)))
    b = Model(lambda m, x: m.out(spelled_gelu(m.fc(x), cubic))).bfloat16()
    result = compare_runs(a, b, forward)
    assert result.code == (message is not None), result.text
    assert message is None or message in result.message


def test_a_weight_that_one_side_splits_and_casts_is_the_same(compare_runs):
    def halves(model, x):
        return torch.cat([F.linear(x, weight) for weight in (model.first, model.second)], -1)

    a, b = Model(lambda m, x: F.linear(x, m.fc.weight)), Model(halves)
    b.first, b.second = (nn.Parameter(x.clone()) for x in b.fc.weight.detach().chunk(2))
    result = compare_runs(a, b.bfloat16(), forward)
    assert result.code == 0 and "but for the rounding of" not in result.text, result.text


@pytest.mark.parametrize(("base", "code"), [(10000, 0), (9000, 1)])
def test_a_stored_table_against_one_that_is_computed(base, code, both):
    def waves(base):
        return (torch.arange(4.0)[:, None] * base ** (-torch.arange(8.0) / 8)).sin()

    table = waves(base)
    result = both(lambda m, x: m.fc(x + waves(10000)), lambda m, x: m.fc(x + table))
    assert result.code == code, result.text


def test_a_nearest_resize_by_indices_is_no_rounding_of_a_bilinear_one(both):
    def nearest(model, x):
        return model.fc(x[:, ((torch.arange(8) + 0.5) / 2).floor().long()])

    result = both(lambda m, x: m.fc(F.interpolate(x[None], (8, 8), mode="bilinear")[0]), nearest)
    assert result.code == 1, result.text


def test_a_scale_is_named_beside_a_mask_of_huge_numbers(both):
    mask = torch.full((4, 4), torch.finfo(torch.float32).min).triu(1)

    def attention(scale):
        return lambda m, x: torch.softmax(m.fc(x) @ x.mT * scale + mask, -1) @ x

    assert "the scale is twice A's" in both(attention(0.3), attention(0.6)).message


def test_a_token_may_be_taken_before_the_head(both):
    assert both(lambda m, x: m.fc(x)[:, 0], lambda m, x: m.fc(x[:, 0])).code == 0


def test_an_output_that_is_zero_in_theory_agrees(both):
    def centred(x):
        return x - x.mean(-1, keepdim=True)

    result = both(lambda m, x: centred(m.fc(x)).sum(-1), lambda m, x: centred(m.fc(x) * 3).sum(-1))
    assert result.code == 0, result.text


def language_model(model, ids, head=lambda weight: weight):
    return model.fc(model.norm(model.words(ids))) @ head(model.words.weight).T


@pytest.mark.parametrize(
    ("plant", "layer", "words"),
    [
        (lambda m: m.norm.requires_grad_(False), "norm", "weight gets no gradient in B"),
        (lambda m: setattr(m.words, "padding_idx", 0), "words", "padding_index 0 is set only in B"),
        (
            lambda m: setattr(m, "function", lambda m, x: language_model(m, x, torch.detach)),
            "words",
            "words.weight is detached before matmul #1",
        ),
        (
            lambda m: m.norm.register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
            "words",
            "is scaled by -1",
        ),
    ],
)
def test_the_same_function_with_other_gradients(plant, layer, words, compare_runs):
    a, b = Model(language_model), Model(language_model)
    assert compare_runs(a, b, lambda m: backward(m, IDS)).code == 0
    plant(b)
    result = compare_runs(a, b, lambda m: backward(m, IDS))
    assert result.code == 1 and result.found[0][1] == layer, result.text
    assert words in result.message


def test_a_detach_that_changes_no_gradient_is_no_difference(both):
    def spelled(model, x):
        terms = (model.fc(x) - model.fc(x).amax(-1, keepdim=True).detach()).exp()
        return terms / terms.sum(-1, keepdim=True)

    result = both(lambda m, x: m.fc(x).softmax(-1), spelled, backward)
    assert result.code == 0, result.text


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (0.5, 1)])
def test_a_custom_backward_is_held_to_its_forward(factor, code, both):
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(context, grad):
            (x,) = context.saved_tensors
            return factor * grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))

    sides = [lambda m, x, act=act: m.out(act(m.fc(x))) for act in (F.silu, Swish.apply)]
    result = both(*sides, backward)
    assert result.code == code, result.text


def two(model, x):
    return model.fc(x), model.out(x)


@pytest.mark.parametrize(
    ("port", "code", "words"),
    [
        (lambda m, x: dict(zip("yx", two(m, x), strict=True)), 0, "2 of 2 results"),
        (lambda m, x: types.SimpleNamespace(both=two(m, x)), 0, "2 of 2 results"),
        (lambda m, x: two(m, x)[::-1], 1, "they are in another order"),
        (lambda m, x: m.fc(x), 2, "Undecided: only A returns output 1"),
        (lambda m, x: (m.fc(x), m.out(x).sum().item()), 2, "Undecided"),
        (lambda m, x: (m.fc(x), m.out(x).mT), 1, "is transposed"),
    ],
)
def test_outputs_pair_in_their_own_order(port, code, words, both):
    result = both(two, port)
    assert result.code == code and words in result.text, result.text
    assert (result.report["verdict"] == "undecided") == (code == 2)


def test_dicts_with_the_same_keys_pair_by_key(both):
    def named(order):
        return lambda m, x: dict([*zip("xy", two(m, x), strict=True)][::order])

    assert both(named(1), named(-1)).code == 0


def test_a_method_other_than_forward_has_outputs_too(both):
    sides = lambda m, x: m.fc(x).mean(1), lambda m, x: m.fc(x)[:, 0]
    assert both(*sides, lambda m: m.encode(X)).code == 1


def test_dropout_on_both_sides_is_undecided_and_a_later_mistake_still_shows(both):
    def dropping(act):
        return lambda m, x: act(m.out(F.dropout(m.fc(x), 0.5)))

    result = both(dropping(F.relu), dropping(F.relu))
    assert result.code == 2 and "set dropout to 0" in result.text, result.text
    assert both(dropping(F.relu), dropping(F.silu)).message == "relu against silu"


@torch.library.custom_op("opspec_tests::scaled_silu", mutates_args=())
def scaled_silu(x: torch.Tensor, factor: float) -> torch.Tensor:
    return F.silu(x) * factor


def around(act):
    return lambda m, x: m.out(act(m.fc(x)))


@pytest.mark.parametrize(
    ("ours", "factor", "code", "words"),
    [
        (F.silu, 1.0, 0, "within the bound of what the other side runs"),
        (F.silu, 1.001, 1, "its result is wrong"),
        (F.silu, 2.0, 1, "its result is wrong"),
        (lambda x: scaled_silu(x, 1.0), 1.0, 0, "the replay goes on from A's results"),
        (lambda x: scaled_silu(x, 1.0), 2.0, 1, "factor 1.0 against 2.0"),
        (lambda x: scaled_silu(x.relu(), 1.0), 1.0, 1, "relu runs only in A"),
    ],
)
def test_an_opaque_function_passes_only_where_something_proves_it(ours, factor, code, words, both):
    with torch.no_grad():
        result = both(around(ours), around(lambda x: scaled_silu(x, factor)))
    assert result.code == code and words in result.text, result.text


def test_a_result_that_is_all_nan_proves_nothing(both):
    result = both(*[lambda m, x: m.fc(x) * math.nan] * 2)
    assert result.code == 2 and "all NaN" in result.text, result.text


@pytest.mark.parametrize(
    ("finish", "found"), [(None, []), ("tanh", ["wiring"]), ("log", ["kernel"])]
)
def test_a_clipped_softmax_is_a_note_until_it_moves_a_result(finish, found, compare_models):
    mask = np.triu(np.full((4, 8), -200, np.float32), 1)

    class Original(nn.Module):
        def forward(self, x):
            y = (x + torch.tensor(mask)).softmax(-1)
            return (y + 1e-30).log() if finish == "log" else y

    class Port(paddle.nn.Layer):
        def forward(self, x):
            y = paddle.nn.functional.softmax(x + paddle.to_tensor(mask))
            return (y + 1e-30).log() if finish == "log" else y.tanh() if finish else y

    result = compare_models(Original(), Port(), X.numpy())
    assert [kind for kind, _ in result.found] == found, result.text
    assert "softmax-clipped" in result.text


@pytest.mark.parametrize(("rows", "code"), [(8, 0), (4096, 1)])
def test_a_narrow_sum_is_a_fault_once_it_outgrows_its_terms_rounding(rows, code, compare_runs):
    a = nn.LayerNorm(32)
    b, x = copy.deepcopy(a).bfloat16(), torch.tensor(images(rows, 32))

    def run(model):
        y = model(x.to(model.weight.dtype))
        y.backward((x.abs() + 1).to(y.dtype))

    result = compare_runs(a, b, run)
    assert result.code == code and (not code or "narrow-sums" in result.text), result.text
    assert compare_runs(a, b, run, flags=["--accept", "narrow-sums"]).code == 0


def test_a_timestep_embedding_amplifies_rounding_and_is_the_same(compare_models):
    def embedding(framework, t):
        steps = framework.arange(160, dtype=framework.float32)
        return (t[:, None] * framework.exp(-math.log(10000) * steps / 160)).sin()

    a, b = nn.Module(), paddle.nn.Layer()
    a.forward, b.forward = (lambda t, f=f: embedding(f, t) for f in (torch, paddle))
    assert compare_models(a, b, np.float32([999, 500])).code == 0


def test_a_reshape_in_place_of_a_transposition_is_no_other_layout(both):
    def image(model, x):
        return model.fc(x).view(2, 2, 4, 4)

    sides = lambda m, x: image(m, x).permute(0, 2, 3, 1), lambda m, x: image(m, x).view(2, 4, 4, 2)
    assert both(*sides).code == 1
    assert both(image, sides[0]).code == 0


def test_a_state_of_zeros_is_no_weight_that_hides_its_gate(both):
    def gates(order):
        def function(model, x):
            kept = [layer(x).sigmoid() * torch.zeros(8) for layer in (model.fc, model.out)[::order]]
            return x + kept[0] + kept[1]

        return function

    assert both(gates(1), gates(-1)).code == 0


def test_a_row_that_is_masked_throughout_is_uniform_as_in_float32(both):
    keep = torch.tensor([True, True, False, False])[:, None].expand(4, 8)
    added = lambda m, x: (m.fc(x) + ~keep * -1e9).softmax(-1)  # noqa: E731
    assert both(added, lambda m, x: m.fc(x).masked_fill(~keep, -1e9).softmax(-1)).code == 0


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (1.05, 1)])
def test_a_hook_shows_in_bfloat16(factor, code, compare_runs):
    def hooked(model, x):
        (y := model.fc(x).tanh()).register_hook(lambda grad: grad * factor)
        return model.out(y)

    a, b = Model(around(torch.tanh)), Model(hooked).bfloat16()
    result = compare_runs(a, b, lambda m: backward(m, X.to(m.fc.weight.dtype)))
    assert result.code == code, result.text


def rotating(halves, base=1e4):
    def rotated(x):
        angles = torch.arange(4.0)[:, None] * base ** (-torch.arange(4.0) / 4)
        if halves:
            angles, turned = angles.repeat(1, 2), torch.cat([-x[..., 4:], x[..., :4]], -1)
        else:
            angles = angles.repeat_interleave(2, -1)
            turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        return x * angles.cos() + turned * angles.sin()

    return lambda m, x: (rotated(m.fc(x)) @ rotated(m.out(x)).mT).softmax(-1)


def test_a_rotary_embeddings_pairs_and_base_are_named(both):
    message = both(rotating(True), rotating(False)).message
    assert message == "the rotary embedding pairs halves in A, and neighbours in B"
    assert both(rotating(True), rotating(True, 5e5)).message == "base 10000 against 500000"


def test_a_faint_branch_must_match_by_itself(both):
    def block(form):
        return lambda m, x: x + 1e-8 * m.out(F.gelu(m.fc(x), approximate=form))

    assert both(block("none"), block("tanh")).message == "exact GELU against tanh"


def test_mistakes_in_a_row_are_each_named(both):
    def block(groups, eps, act):
        return lambda m, x: m.out(act(F.group_norm(m.fc(x), groups, eps=eps)))

    result = both(block(2, 1e-5, F.gelu), block(4, 1e-3, F.silu))
    messages = [found["message"] for found in result.report["differences"]]
    assert messages == ["groups 2 against 4", "eps 1e-05 against 0.001", "exact GELU against silu"]


def test_a_filter_that_rounding_tips_is_undecided(compare_runs):
    x = torch.tensor([0.1, 0.3, 0.5, 0.25])
    a, b = (
        Model(lambda m, x, d=d: (y := (x.to(d) * 1.003))[y > 0.25] * 2)
        for d in (torch.float32, torch.bfloat16)
    )
    result = compare_runs(a, b, lambda m: m(x))
    assert result.code == 2 and "rounding decides how many" in result.text, result.text


def routed(act):
    def block(m, x):
        x = act(m.fc(x)).reshape(8, 8)
        choice, y = m.out(x).argmax(1) % 3, torch.zeros_like(x)
        for expert in range(3):
            (rows,) = torch.where(choice == expert)
            y = y.index_add(0, rows, m.norm(x[rows]) * (expert + 2))
        return y

    return block


def test_a_mistake_that_changes_a_routing_is_the_only_difference(both):
    result = both(routed(F.gelu), routed(torch.sigmoid))
    assert [x["message"] for x in result.report["differences"]] == ["exact GELU against sigmoid"]
    assert "mend those" in result.text and "rounding decides" not in result.text


def test_a_residual_from_after_the_norm_is_placed_at_the_sum(both):
    def block(after):
        def run(m, x):
            x = m.fc(x)
            normed = m.norm(x)
            return ((normed if after else x) + m.out(normed)).tanh()

        return run

    assert "add #1: it is fed by fc in A, but by norm in B" in both(block(False), block(True)).text


def test_a_group_norm_by_the_unbiased_variance_is_named(both):
    def spelled(m, x):
        rows = m.fc(x).reshape(2, 2, -1)
        rows = rows - rows.mean(2, True)
        unit = rows / (rows.square().sum(2, True) / 15 + 1e-5).sqrt()
        return m.out(unit.reshape(x.shape))

    result = both(lambda m, x: m.out(F.group_norm(m.fc(x), 2)), spelled)
    assert result.message == "B divides by the unbiased variance"


def test_a_step_of_a_function_that_both_sides_run_is_not_called_that_function(both):
    result = both(*(lambda m, x, p=p: F.normalize(m.fc(x), p, -1) for p in (2, 1)))
    messages = [found["message"] for found in result.report["differences"]]
    assert messages and all(" inside linalg_vector_norm runs only in A" in x for x in messages)


@pytest.mark.parametrize("seed", range(4))
def test_a_small_mask_that_matches_by_luck_places_no_mistake(seed, compare_runs):
    def gated(scale):
        def run(m, x):
            h = m.fc(x).flatten(0, 1)
            gate, new = (m.out(m.norm(h) * scale) + m.fc(h)).sigmoid(), m.out(h)
            h = (gate * new).tanh() + h
            return h[h[:, 0] > 0]

        return Model(run)

    x = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(seed))
    result = compare_runs(gated(2.0), gated(6.0), lambda m: m(x))
    assert [x["message"][:17] for x in result.report["differences"]] == ["scale 2 against 6"]
