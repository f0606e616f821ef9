"""What users of the `inplace_abn` package, version 1.1.0, rely on."""

import copy
import importlib
import importlib.util
import io
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opspec
import opspec_torch
from opspec_torch import ABN, InPlaceABN, InPlaceABNSync, install_as_inplace_abn

pytestmark = pytest.mark.slow

NAMES = {
    "inplace_abn": ["ABN", "InPlaceABN", "InPlaceABNSync", "active_group", "set_active_group"],
    "inplace_abn.abn": ["ABN", "InPlaceABN", "InPlaceABNSync"],
    "inplace_abn.functions": ["inplace_abn", "inplace_abn_sync"],
    "inplace_abn.group": ["active_group", "set_active_group"],
}


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    torch.manual_seed(0)
    yield
    for name in NAMES:
        sys.modules.pop(name, None)


def alias():
    sys.modules["inplace_abn"] = opspec_torch


@pytest.mark.parametrize(
    "steps", [[install_as_inplace_abn] * 2, [alias, install_as_inplace_abn], [alias]]
)
def test_every_module_imports(steps):
    for step in steps:
        step()
    import inplace_abn

    assert inplace_abn.group.active_group is opspec_torch.active_group
    assert importlib.util.find_spec("inplace_abn")
    for module, names in NAMES.items():
        for name in names:
            assert getattr(importlib.import_module(module), name) is getattr(opspec_torch, name)


def test_the_real_package_is_not_replaced_once_imported():
    sys.modules["inplace_abn"] = types.ModuleType("inplace_abn")
    with pytest.raises(RuntimeError, match="already imported"):
        install_as_inplace_abn()


def pickled_by_the_package(layer):
    """Its layers are plain modules in `inplace_abn.abn`, and a group is an attribute."""
    name = type(layer).__name__
    package = types.ModuleType("inplace_abn.abn")
    setattr(package, name, type(name, (nn.Module,), {"__module__": package.__name__}))
    theirs = getattr(package, name)()
    for key in ("num_features", "eps", "momentum", "affine", "track_running_stats"):
        setattr(theirs, key, getattr(layer, key))
    theirs.activation, theirs.activation_param = layer.activation, layer.activation_param
    theirs.weight, theirs.bias = layer.weight, layer.bias
    register = theirs.register_buffer if layer.track_running_stats else theirs.register_parameter
    for key, buffer in layer._buffers.items():
        register(key, buffer)
    if name == "InPlaceABNSync":
        theirs.group = None
    with pytest.MonkeyPatch.context() as patch:
        for module in ("inplace_abn", "inplace_abn.abn"):
            patch.setitem(sys.modules, module, package)
        return pickle.dumps(theirs)


@pytest.mark.parametrize("tracks", [True, False])
@pytest.mark.parametrize("kind", [ABN, InPlaceABN, InPlaceABNSync])
def test_a_model_that_the_package_pickled_runs(kind, tracks):
    layer = kind(3, momentum=None, track_running_stats=tracks, activation="elu")
    layer.weight.data, x = torch.tensor([-1.0, 0.5, 2.0]), torch.randn(4, 3)
    stored = pickled_by_the_package(layer)
    install_as_inplace_abn()
    loaded = copy.deepcopy(pickle.loads(stored))
    assert type(loaded) is kind and repr(loaded) == repr(layer)
    for training in (True, False):
        assert torch.equal(loaded.train(training)(x.clone()), layer.train(training)(x.clone()))
    assert_close(loaded.state_dict(), layer.state_dict())


def test_the_autograd_function_can_be_called_directly():
    x, state = torch.randn(4, 3), (None, None, None, None, True, 0.1, 1e-5, "elu", 1.0)
    y = opspec_torch.functions.InPlaceABN.apply(x.clone(), *state, None)
    assert torch.equal(y, opspec_torch.inplace_abn(x, *state))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "relu", "activation_param": None, "momentum": None},
        {"activation": "elu", "activation_param": 1, "affine": False},
        {"activation": "identity", "activation_param": None, "track_running_stats": False},
    ],
    ids=str,
)
def test_abn_can_be_scripted(options):
    layer = ABN(3, **options)
    torch.jit.save(torch.jit.script(layer), file := io.BytesIO())
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    for training, x in zip((True, True, False), torch.randn(3, 4, 3, 2), strict=True):
        assert_close(scripted.train(training)(x), layer.train(training)(x))
    assert_close(dict(scripted.state_dict()), dict(layer.state_dict()))


def test_abn_has_second_derivatives():
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(ABN(3, activation="elu").double(), x)


@pytest.mark.parametrize("kind", [ABN, InPlaceABN])
@pytest.mark.parametrize("view", [torch.clone, lambda x: x.mT.contiguous().mT])
def test_any_rank(kind, view):
    x = torch.randn(2, 3, 2, 1, 2, 2, 3, requires_grad=True)
    y, right = kind(3)(view(x)), kind(3)(x.flatten(2).clone()).view_as(x)
    assert_close(y, right)
    assert_close(*(torch.autograd.grad(t.pow(3).sum(), x) for t in (y, right)))


def test_abn_takes_an_empty_batch():
    layer = ABN(3)
    layer(torch.randn(0, 3, 2)).sum().backward()
    assert not layer.running_mean.any() and not layer.weight.grad.any()


def test_only_an_activation_with_no_parameter_takes_none():
    x = torch.randn(4, 3)
    y = InPlaceABN(3, activation="identity", activation_param=None)(x.clone())
    assert torch.equal(y, InPlaceABN(3, activation="identity")(x))
    with pytest.raises(opspec.SpecError, match="activation_param"):
        ABN(3, activation_param=None)
