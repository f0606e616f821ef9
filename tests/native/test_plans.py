"""A repeated call skips the work of the first, and none of its guards."""

import copy
import pickle
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opspec
from opspec.ops import OPS
from opspec_native.library import native
from opspec_torch.native.backend import NativeTorchBackend

READER = native.Reader((torch.Tensor,), torch.Tensor.is_neg)
SHAPE = (2, 4, 5, 6)
STATE = [(4,)] * 4
CALLS = {
    "hswish": ([], {}),
    "pad": ([], {"widths": [(0, 0), (0, 1), (2, 0), (1, 3)], "mode": "edge"}),
    "max_pool2d": ([], {"kernel": 3, "stride": 2, "padding": 1}),
    "conv2d": ([(6, 4, 3, 2), (6,)], {"padding": "same"}),
    "batch_norm": (STATE, {"training": True}),
    "inplace_abn": (STATE, {"training": False}),
    "relu": ([], {}),
}
ARRANGEMENTS = {
    "dense": lambda x: x,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "gapped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "negated": lambda x: torch._neg_view(-x),
}


@pytest.fixture
def ops():
    return opspec.load("torch-native")


def results(ops, name, seed, arrange):
    generator, (shapes, attrs) = torch.Generator().manual_seed(seed), CALLS[name]
    tensors = [torch.rand(s, generator=generator, dtype=torch.float64) for s in (SHAPE, *shapes)]
    wanted = [tensor.requires_grad_() for tensor in tensors[: 1 + seed % 3]]
    given = [arrange(t - 0.5) if t.ndim == 4 else t for t in tensors]
    y, *state = OPS[name].name_outputs(getattr(ops, name)(*given, **attrs)).values()
    return y, *state, *torch.autograd.grad(y, wanted, arrange(y.detach().cos()))


@pytest.mark.parametrize("name", CALLS)
def test_repeats_with_other_values_strides_and_gradients_are_right(ops, name):
    stock = opspec.load("torch")
    for seed in range(5):
        right = results(stock, name, seed, ARRANGEMENTS["dense"])
        for arrange in ARRANGEMENTS.values():
            torch.testing.assert_close(results(ops, name, seed, arrange), right)


def test_a_signature_is_checked_once(ops, monkeypatch):
    checked = []
    monkeypatch.setattr(type(OPS["hswish"]), "check", lambda _, x: checked.append(x.shape) or {})
    for size in (3, 3, 4, 3, 4):
        ops.hswish(torch.ones(size))
    assert checked == [(3,), (4,)]


@pytest.mark.parametrize(
    "change",
    [{"training": 0.5}, {"eps": -1e-5}, {"weight": torch.ones(3)}, {"x": torch.ones(SHAPE).int()}],
)
def test_a_bad_call_after_a_good_one_is_refused(ops, change):
    good = {"x": torch.ones(SHAPE), "weight": torch.ones(4), "training": True, "eps": 1e-5}
    ops.batch_norm(**good)
    for _ in range(2):
        with pytest.raises(opspec.SpecError):
            ops.batch_norm(**good | change)


def test_the_values_of_indices_are_checked_each_time(ops):
    ops.cross_entropy(torch.ones(1, 3), torch.tensor([2]))
    with pytest.raises(opspec.SpecError):
        ops.cross_entropy(torch.ones(1, 3), torch.tensor([3]))


def test_attributes_that_compare_equal_or_are_changed_later_are_told_apart(ops):
    x, widths = torch.ones(1), [[1, 0]]
    signs = [ops.pad(x, widths, value=zero)[0].signbit() for zero in (0.0, -0.0, 0.0, -0.0)]
    assert signs == [False, True, False, True]
    widths[0][1] = 2
    assert len(ops.pad(x, widths, value=0.0)) == 4


def test_a_repeat_heeds_the_mode_that_it_runs_in(ops):
    x, seen = torch.ones(2, 2, 2, 2), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    with torch.inference_mode():
        ops.conv2d(x, x)
    assert not ops.conv2d(x, x).is_inference()
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.conv2d(x, x).dtype == torch.bfloat16
    with Watcher():
        ops.conv2d(x, x)
    assert "opspec::kernel" in seen
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ops.conv2d(forward_ad.make_dual(x, x), x)


def test_a_repeat_keeps_autograds_rules(ops):
    x = torch.linspace(-4, 4, 9, requires_grad=True)
    for _ in range(3):
        (right,) = torch.autograd.grad(ops.hswish(x).sum(), x)
    y = checkpoint(ops.hswish, x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], right)
    (batched,) = torch.autograd.grad(ops.hswish(x), x, torch.eye(9), is_grads_batched=True)
    assert torch.equal(batched, right.diag())
    with torch.no_grad():
        assert not ops.hswish(x).requires_grad
    (slope,) = torch.autograd.grad(ops.hswish(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="reverse mode only"):
        slope.sum().backward()
    y = ops.hswish(changed := x * 1)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_repeat_holds_no_tensor_after_backward(ops):
    for _ in range(3):
        x = torch.ones(9, requires_grad=True) * 2
        y = ops.hswish(x)
        y.sum().backward()
        alive = [weakref.ref(x), weakref.ref(y)]
        del x, y
        assert [tensor() for tensor in alive] == [None, None]


def test_a_repeat_refuses_freed_storage(ops):
    x = torch.ones(64)
    ops.hswish(x)
    x.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"null|storage"):
        ops.hswish(x)


def test_a_subclass_keeps_its_own_op():
    class Doubled(NativeTorchBackend):
        def hswish(self, x):
            return 2 * super().hswish(x)

    ops = opspec.load(Doubled)
    assert [ops.hswish(torch.tensor(4.0)).item() for _ in range(2)] == [8, 8]


def test_ops_that_have_run_can_be_copied(ops):
    y = ops.hswish(torch.ones(3))
    for twin in (copy.deepcopy(ops), pickle.loads(pickle.dumps(ops))):
        assert torch.equal(twin.hswish(torch.ones(3)), y)


@pytest.mark.parametrize(
    ("x", "order", "message"),
    [
        (torch.ones(3, 3), (), "output 0 must be"),
        (torch.ones(2, 3).T, (), "not dense"),
        (torch.ones(3, 2), (1, 0), "not dense"),
        (torch.ones(3, 2), (0, 1, 2), "another rank"),
        (torch.ones(3, 2), (0, 7), "each axis once"),
        (torch.ones(3, 2, device="meta"), (), "plain tensors"),
        (torch.ones(3, 2).to_sparse(), (), "plain tensors"),
        ([1.0], (), "plain tensors"),
    ],
)
def test_a_plan_refuses_tensors_that_do_not_fit_it(x, order, message):
    output = (lambda: torch.empty(3, 2), ())
    with pytest.raises(ValueError, match=message):
        native.Plan(READER, "hswish", (), (), 0, [(None, order)], [output], None).run((x,), None)


def test_only_plain_settings_have_a_fingerprint():
    endless = []
    endless.append(endless)
    for settings in (endless, 2**70, torch.ones(1), torch.Size([1]), "é"):
        assert READER.fingerprint((), settings) is None
