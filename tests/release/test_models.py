"""Models that were saved with the release load, and compute what they did."""

import pickle

import numpy as np
import paddle
import torch

import opspec_paddle
import opspec_torch
from support.released import SAMPLES, behaviour, paddle_model, torch_model

MODELS = SAMPLES / "models"
# For another processor's rounding. A lost setting or statistic moves the results by far more.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def assert_behaves_as_recorded(model, tensor, name):
    with np.load(MODELS / name) as recorded:
        for key, value in behaviour(model, tensor(recorded["x"])).items():
            np.testing.assert_allclose(value, recorded[key], err_msg=key, **CLOSE)


def classes(package, *names):
    return {getattr(package, name) for name in ("ABN", "InPlaceABN", "InPlaceABNSync", *names)}


def test_a_pickled_torch_model_gives_its_result():
    saved = torch.load(SAMPLES / "layers.pt", weights_only=False)
    torch.testing.assert_close(saved["model"](saved["x"]), saved["y"])


def test_every_pickled_torch_layer_trains():
    model = torch.load(MODELS / "torch-model.pt", weights_only=False)
    assert set(map(type, model)) >= classes(opspec_torch, "BatchNorm2d", "HSwish")
    assert_behaves_as_recorded(model, torch.tensor, "torch.npz")


def test_a_pickled_converted_model_converts_back():
    converted = torch.load(MODELS / "torch-model.pt", weights_only=False)[0]
    _, norm, activation = opspec_torch.to_batch_norm(converted)
    assert (type(norm), activation.negative_slope) == (torch.nn.BatchNorm2d, 0.1)


def test_a_torch_checkpoint_loads():
    model = torch_model()
    model.load_state_dict(torch.load(MODELS / "torch-state.pt"))
    assert_behaves_as_recorded(model, torch.tensor, "torch.npz")


def test_every_pickled_paddle_layer_trains():
    model = pickle.loads((MODELS / "paddle-model.pickle").read_bytes())
    assert set(map(type, model)) >= classes(opspec_paddle, "BatchNorm2D", "HSwish")
    assert_behaves_as_recorded(model, paddle.to_tensor, "paddle.npz")


def test_a_paddle_checkpoint_loads():
    model = paddle_model()
    assert model.set_state_dict(paddle.load(str(MODELS / "paddle-state.pdparams"))) == ([], [])
    assert_behaves_as_recorded(model, paddle.to_tensor, "paddle.npz")


def test_a_saved_paddle_program_runs_our_kernels():
    import opspec_paddle.native_shim

    opspec_paddle.native_shim.load()
    assert "opspec_keep_" in (MODELS / "paddle-program.json").read_text()
    program = paddle.jit.load(str(MODELS / "paddle-program"))
    with np.load(MODELS / "paddle-program.npz") as recorded:
        y = program(paddle.to_tensor(recorded["x"]))
        np.testing.assert_allclose(y.numpy(), recorded["y"], **CLOSE)
