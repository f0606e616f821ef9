"""The frameworks' graph modes. Compiling is the cost here, so the networks are narrow."""

import paddle
import pytest

import opspec
from opspec.spec.distances import same_bits
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.formats.casefile import load_call
from opspec_conformance.resnet import network
from opspec_conformance.resnet.run import Request, prepare
from opspec_conformance.resnet.training import Trainer
from opspec_paddle.backend.adapter import PaddleBackend
from support.resnet import TINY, WEIGHTS, first_fault, run_tiny

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_blocks(monkeypatch):
    """Building a graph takes time for each layer, and these blocks hold every kind of layer."""
    monkeypatch.setitem(network._BLOCKS, 18, (1, 1))
    monkeypatch.setitem(network._BLOCKS, 50, (2, 1))


def test_one_static_program_runs_at_two_batch_sizes():
    traced_shapes = []

    class Watched(PaddleBackend):
        def max_pool2d(self, x, **attrs):
            if not paddle.in_dynamic_mode():
                traced_shapes.append(list(x.shape))
            return super().max_pool2d(x, **attrs)

    experiment = prepare(Request(TINY | {"batch": 5}))
    dygraph, static = (
        Trainer(opspec.load(Watched), experiment.network, experiment.settings, mode)
        for mode in (None, "static")
    )
    whole = experiment.batch(1)
    for batch in (whole, whole._replace(images=whole.images[:3], labels=whole.labels[:3])):
        expected, got = (t.step(experiment.state, batch, 0.01).results for t in (dygraph, static))
        assert len(got["fc", "y"]) == len(batch.labels)
        assert [key for key in expected if not same_bits(expected[key], got[key])] == []
    assert traced_shapes == [[-1, 4, 16, 16]]


def test_a_fault_in_static_mode_alone_is_caught_and_replays(tmp_path):
    class StaticOnly(PaddleBackend):
        def conv2d(self, x, weight, bias, **attrs):
            y = super().conv2d(x, weight, bias, **attrs)
            planted = tuple(weight.shape) == WEIGHTS["layer2.0.downsample.0.weight"].shape
            return y * 1.0001 if planted and not paddle.in_dynamic_mode() else y

    report = run_tiny(StaticOnly, modes=["static"], cases=tmp_path)
    assert [pair.status for pair in report.comparisons] == ["pass", "fail"]
    fault = first_fault(report)
    assert (fault.layer, fault.tensor) == ("layer2.0.downsample.0", "y")
    assert "only in static mode" in fault.cause
    call = load_call(fault.case)
    assert Assessor(call).attempt(StaticOnly()).status == "fail"


def test_another_correct_kernel_in_static_mode_is_rounding():
    class OtherOrder(PaddleBackend):
        def linear(self, x, weight, bias):
            if paddle.in_dynamic_mode():
                return super().linear(x, weight, bias)
            head = super().linear(x[:, :3], weight[:, :3], bias)
            return head + super().linear(x[:, 3:], weight[:, 3:], None)

    report = run_tiny(OtherOrder, modes=["static"])
    assert report.status == "pass"
    dygraph, static = report.comparisons
    assert (dygraph.checks, static.checks) == (["lock-step"], ["lock-step", "float64 step"])


def test_a_difference_that_vanishes_when_watched_fails():
    class Elusive(PaddleBackend):
        def compile(self, function, **options):
            def nudged(images, *others):
                watched = len(others) > 3
                return function(images if watched else images * (1 + 1e-6), *others)

            return super().compile(nudged, **options)

    fault = first_fault(run_tiny(Elusive, modes=["static"], reference=False))
    assert (fault.check, fault.layer) == ("bit for bit", "bn1")


def test_stock_paddle_agrees_with_itself_but_not_with_the_spec():
    report = run_tiny("paddle-raw", modes=["static"])
    assert [pair.status for pair in report.comparisons] == ["fail", "pass"]
    fault = first_fault(report)
    assert fault.layer == "bn1"
    assert fault.tensor.startswith("running_")


def test_two_modes_that_both_lose_a_gradient_fail_without_the_reference():
    class Detached(PaddleBackend):
        def linear(self, x, weight, bias):
            return super().linear(x, weight, bias.detach() + bias * 0.0)

    fault = first_fault(run_tiny(Detached, modes=["static"], reference=False))
    assert (fault.layer, fault.tensor) == ("fc", "grad_bias")


def test_our_kernels_train_all_six_ops_under_to_static():
    settings = {"variant": "all-ops", "optimizer": "momentum", "steps": 2}
    report = run_tiny("paddle-native", settings=settings, modes=["to_static"])
    assert report.status == "pass"
    assert report.comparisons[1].checks == ["bit for bit"]


@pytest.mark.parametrize(
    ("backend", "mode", "checks"),
    [
        ("jax", "jit", ["lock-step", "float64 step"]),
        ("torch", "export", ["bit for bit"]),
        ("paddle", "static", ["bit for bit"]),
    ],
)
def test_a_bottleneck_network_trains_alike_in_graph_mode(backend, mode, checks):
    report = run_tiny(backend, settings={"depth": 50, "steps": 2}, modes=[mode])
    assert report.status == "pass"
    eager, graph = report.comparisons
    assert eager.checks[0] == "lock-step"
    assert (graph.mode, graph.checks, graph.graph_proved) == (mode, checks, True)
