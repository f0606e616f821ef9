"""An ONNX file or plain arrays as one side, and the comparison as an assertion."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import opspec_torch
from opspec_conformance import assert_traces_agree
from support.comparing import images
from support.ports import randomise_norms

X = torch.tensor(images(2, 3, 8, 8))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.GELU())
        self.body, self.head = nn.Conv2d(6, 6, 3), nn.Linear(6, 5)

    def forward(self, x):
        features = self.body(self.stem(x))
        return {"logits": self.head(features.mean((2, 3))), "features": features}


def recorded(model):
    with opspec_torch.record(model) as trace:
        model(X)
    return trace


@pytest.fixture
def model():
    torch.manual_seed(0)
    return randomise_norms(Net()).eval()


@pytest.fixture
def trace(model, tmp_path):
    recorded(model).save(tmp_path / "a.trace")
    return tmp_path / "a.trace"


def results(model, dtype=torch.float64, layers=False):
    """As another runtime would compute them."""
    with torch.no_grad():
        other, x = copy.deepcopy(model).to(dtype), X.to(dtype)
        found = other(x) | ({"stem": other.stem(x)} if layers else {})
    return {name: tensor.float().numpy() for name, tensor in found.items()}


@pytest.fixture
def with_arrays(compare, trace, tmp_path):
    def run(*listed, flags=(), **named):
        np.savez(tmp_path / "b.npz", *listed, **named)
        return compare(trace, tmp_path / "b.npz", *flags)

    return run


def test_arrays_go_by_name_or_in_order_and_in_either_layout(model, with_arrays):
    logits, features = results(model).values()
    assert with_arrays(logits, features).code == 0
    assert (
        with_arrays(features=features.transpose(0, 2, 3, 1), logits=logits, x=X.numpy()).code == 0
    )
    assert with_arrays(logits, features.swapaxes(2, 3)).found == [("result", "output features")]
    assert "shape [2, 5] against [2, 4]" in with_arrays(logits[:, :4], features).message


def test_a_layers_array_places_the_mistake_and_spares_later_layers(model, with_arrays):
    model.stem[2].approximate = "tanh"
    assert with_arrays(**results(model, layers=True)).found == [("result", "stem")]


def test_a_missing_output_is_undecided_and_an_unknown_name_is_refused(model, with_arrays):
    result = with_arrays(logits=results(model)["logits"])
    assert (result.code, result.report["verdict"]) == (2, "undecided"), result.text
    result = with_arrays(**results(model), steem=np.zeros(3))
    assert result.code == 2 and "steem" in result.text and "stem" in result.text


def test_a_runtime_that_computes_in_float16_is_judged_so_once_that_is_said(model, with_arrays):
    arrays = results(model, torch.float16)
    assert "pass --dtype float16" in with_arrays(**arrays).message
    assert with_arrays(**arrays, flags=["--dtype", "float16"]).code == 0
    halves = {name: array.astype(np.float16) for name, array in arrays.items()}
    assert with_arrays(**halves).code == 0
    assert with_arrays(**halves | {"logits": halves["logits"] * np.float16(1.1)}).code == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_with_its_norm_folded(dynamo, model, trace, compare, tmp_path):
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (X,), path, dynamo=dynamo)
    result = compare(trace, path)
    assert result.code == 0 and "optimised session of B" in result.text, result.text
    model.stem[1].eps = 1e-3
    torch.onnx.export(model, (X,), path, dynamo=dynamo)
    result = compare(trace, path)
    assert result.found == [("attribute", "stem.1")], result.text
    assert result.message == "eps 1e-05 against 0.001"
    assert compare(path, trace).message == "eps 0.001 against 1e-05"


def test_a_fault_of_the_optimised_session_alone(model, trace, compare, tmp_path, monkeypatch):
    from opspec_onnxruntime.recorder.sessions import Sessions

    whole = Sessions.run_whole
    monkeypatch.setattr(Sessions, "run_whole", lambda *args: [y * 1.001 for y in whole(*args)])
    torch.onnx.export(model, (X,), tmp_path / "model.onnx", dynamo=False)
    result = compare(trace, tmp_path / "model.onnx")
    assert result.code == 1 and "the optimised session of B is outside" in result.message


def test_a_model_or_arrays_need_a_trace(compare, tmp_path):
    result = compare(tmp_path / "model.onnx")
    assert result.code == 2 and "is compared with a trace" in result.text


def test_the_assertion_takes_traces_and_paths(model, trace):
    assert_traces_agree(trace, recorded(model))
    model.stem[1].eps = 1e-3
    with pytest.raises(AssertionError, match=r"stem\.1: eps 1e-05 against 0\.001"):
        assert_traces_agree(str(trace), recorded(model))
    with pytest.raises(ValueError, match="no-such"):
        assert_traces_agree(trace, trace, accept=["no-such"])


def test_a_fresh_norm_that_folds_into_the_same_half_weights(compare_runs):
    torch.manual_seed(0)
    a = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU()).half().eval()
    b = nn.Sequential(nn.utils.fuse_conv_bn_eval(a[0], a[1]), a[2])
    assert torch.equal(a[0].weight, b[0].weight)
    assert compare_runs(a, b, lambda m: m(X.half())).code == 0
    a[1].eps = 0.1
    assert compare_runs(a, b, lambda m: m(X.half())).code == 1


@pytest.mark.slow
@pytest.mark.parametrize(("momentum", "code"), [(0.9, 0), (0.99, 1)])
def test_the_statistics_that_flax_returns_pair_with_a_norms(momentum, code, compare, tmp_path):
    import jax
    from flax import linen

    import opspec_jax

    recorded(nn.Sequential(nn.BatchNorm2d(3))).save(tmp_path / "a")
    port, x = linen.BatchNorm(False, momentum=momentum), X.permute(0, 2, 3, 1).numpy()
    step = lambda variables, x: port.apply(variables, x, mutable=["batch_stats"])  # noqa: E731
    opspec_jax.record(step, port.init(jax.random.key(0), x), x, gradients=False).save(
        tmp_path / "b"
    )
    result = compare(tmp_path / "a", tmp_path / "b", "--accept", "biased-variance")
    assert result.code == code and "accepted biased-variance" in result.text, result.text
    assert not code or result.message == "momentum 0.1 against 0.01"
