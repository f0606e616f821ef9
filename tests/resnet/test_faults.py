"""Each planted fault is caught, at its layer."""

import itertools

import jax
import numpy as np
import pytest

import opspec
from opspec.runtime.reference import NumpyBackend
from opspec.runtime.tape import value_and_grad
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.formats.casefile import load_call
from opspec_conformance.resnet.run import Request
from support import resnet as planted
from support.resnet import TINY, WEIGHTS, OnlyRelu, first_fault, run_here, run_tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("backend", "layer", "op", "tensor", "cause"),
    [
        (planted.LateEps, "layer4.1.bn1", "batch_norm", "y", "eps"),
        (planted.UnbiasedVariance, "layer2.0.bn2", "batch_norm", "y", "unbiased"),
        (planted.WrongRunningVariance, "layer3.1.bn1", "batch_norm", "running_var", "biased"),
        (planted.GradientOffByAPercent, "layer2.1.conv1", "conv2d", "grad_weight", "factor"),
        (planted.ShiftedPadding, "layer1.1.conv2", "conv2d", "y", "padding"),
        (planted.DroppedShortcut, "layer3.0.add", "add", "y", "shortcut is dropped"),
    ],
)
def test_a_fault_is_named_and_its_case_replays(backend, layer, op, tensor, cause, tmp_path):
    fault = first_fault(run_tiny(backend, cases=tmp_path))
    assert (fault.layer, fault.op, fault.tensor, fault.step) == (layer, op, tensor, 1)
    assert cause in fault.cause
    call = load_call(fault.case)
    assert Assessor(call).attempt(backend()).status == "fail"
    assert Assessor(call).attempt(NumpyBackend()).status == "pass"


def test_a_weight_cached_from_the_first_step_is_caught_at_the_second():
    class Stale(NumpyBackend):
        def linear(self, x, weight, bias):
            return super().linear(x, WEIGHTS["fc.weight"].astype(x.dtype), bias)

    fault = first_fault(run_tiny(Stale, settings={"steps": 2}))
    assert (fault.layer, fault.step) == ("fc", 2)


def test_a_fault_in_eval_mode_alone_is_caught():
    class IgnoresRunningStatistics(NumpyBackend):
        def batch_norm(self, *arrays, training, **attrs):
            y, *new = super().batch_norm(*arrays, training=True, **attrs)
            return y, *(new if training else arrays[3:])

    fault = first_fault(run_tiny(IgnoresRunningStatistics))
    assert (fault.layer, fault.step) == ("bn1", "eval")


def test_nan_fails_at_the_layer_that_made_it():
    class Poisoned(NumpyBackend):
        def max_pool2d(self, x, **attrs):
            return super().max_pool2d(x, **attrs) * np.nan

    assert first_fault(run_tiny(Poisoned)).layer == "maxpool"


def test_a_correct_backend_that_overflows_fails():
    with np.errstate(all="ignore"):
        report = run_tiny("numpy", settings={"lr": 1e30, "steps": 3})
    assert "finite" in [fault.check for fault in report.comparisons[0].faults]


class Autodiff(NumpyBackend):
    """Has all that a framework has, so the network runs on it directly."""

    def value_and_grad(self, function):
        return value_and_grad(self, function)


def test_a_parameter_that_does_not_move_fails():
    class Forgetful(opspec.Ops):
        def sgd_step(self, parameters, *args, **kwargs):
            moved, velocity = super().sgd_step(parameters, *args, **kwargs)
            return moved | {"layer2.0.bn1.bias": parameters["layer2.0.bn1.bias"]}, velocity

    fault = first_fault(run_here({"mine": Forgetful(Autodiff())}, Request(TINY, modes=["eager"])))
    assert (fault.layer, fault.tensor, fault.check) == ("layer2.0.bn1", "bias", "update")
    assert "did not move" in fault.detail


def test_an_update_without_weight_decay_fails():
    class NoDecay(opspec.Ops):
        def sgd_step(self, *args, weight_decay, **kwargs):
            return super().sgd_step(*args, **kwargs)

    request = Request(TINY | {"optimizer": "momentum"}, modes=["eager"])
    assert first_fault(run_here({"mine": NoDecay(Autodiff())}, request)).check == "update"


def test_a_graph_mode_that_runs_eagerly_fails():
    class Pretends(Autodiff):
        def compile(self, function):
            return function

    report = run_tiny(Pretends)
    assert first_fault(report).check == "graph mode"
    assert not report.comparisons[1].graph_proved


def test_the_float64_step_finds_what_watching_hides():
    class Unwatched(Autodiff):
        def value_and_grad(self, function):
            def differentiated(parameters, *others):
                result, gradients = value_and_grad(self, function)(parameters, *others)
                if len(parameters) < len(WEIGHTS):  # no taps
                    gradients["layer3.0.conv1.weight"] *= 1.0001
                return result, gradients

            return differentiated

    fault = first_fault(run_tiny(Unwatched, modes=["eager"]))
    assert (fault.check, fault.layer) == ("float64 step", "layer3.0.conv1")


def test_a_partial_backend_is_judged_on_its_own_ops_alone():
    (pair,) = run_tiny(OnlyRelu).comparisons
    assert pair.status == "pass"
    assert pair.shares and all("relu" in layer for layer in pair.shares)
    assert {"conv2d", "batch_norm", "relu gradients"} <= set(pair.not_checked)


def test_a_partial_backends_gradient_is_judged():
    class Leaky(OnlyRelu):
        def relu_grad(self, grad, x):
            return (np.where(x > 0, grad, grad / 1000),)

    fault = first_fault(run_tiny(Leaky))
    assert (fault.layer, fault.tensor) == ("layer4.1.relu2", "grad_x")


@pytest.mark.parametrize(("leak", "status"), [(0.0, "pass"), (0.001, "fail")])
def test_a_partial_backends_graph_mode_is_judged_op_by_op(leak, status):
    class Jitted(OnlyRelu):
        def relu(self, x):
            return jax.nn.leaky_relu(x, leak if isinstance(x, jax.core.Tracer) else 0.0)

        def compile(self, function):
            return jax.jit(function)

    eager, graph = run_tiny(Jitted).comparisons
    assert (eager.status, graph.status, graph.graph_proved) == ("pass", status, True)
    assert [fault.layer for fault in graph.faults[:1]] == ["relu"] * (status == "fail")


def test_a_backend_with_none_of_the_networks_ops_does_not_pass():
    class OnlySigmoid(opspec.Backend):
        name, dtypes = "only-sigmoid", ("float32",)

        def sigmoid(self, x):
            return 1 / (1 + np.exp(-x))

    assert run_tiny(OnlySigmoid).status == "unsupported"


@pytest.mark.parametrize(
    ("relu", "detail"),
    [
        (lambda x: 1 // 0, "ZeroDivisionError"),
        (lambda x: x[:1], "got [1, 4, 16, 16]"),
        (lambda x: x.astype("float64"), "float64"),
        (lambda x: np.maximum(x, 0, out=x), "changed its input x"),
    ],
)
def test_a_broken_op_is_a_fault_of_its_layer(relu, detail):
    fault = first_fault(run_tiny(type("Broken", (OnlyRelu,), {"relu": staticmethod(relu)})))
    assert fault.layer == "relu"
    assert detail in fault.detail


@pytest.mark.parametrize("seed", range(5))
def test_correct_backends_pass(seed):
    variant, optimizer = [("classic", "sgd"), ("all-ops", "momentum")][seed % 2]
    settings = {"seed": seed, "variant": variant, "optimizer": optimizer}
    report = run_tiny("torch", "paddle", "native", settings=settings, modes=["eager"])
    assert [pair.status for pair in report.comparisons] == ["pass"] * 5
    assert report.comparisons[-1].against == "torch eager"


def wrong_unwatched(tensor, factor, dtype):
    """A run in which one gradient is wrong, but not in float64 and not when watched."""

    class Unwatched(Autodiff):
        def value_and_grad(self, function):
            def differentiated(parameters, *others):
                result, gradients = value_and_grad(self, function)(parameters, *others)
                if len(parameters) < len(WEIGHTS) and gradients[tensor].dtype != np.float64:
                    gradients[tensor] *= gradients[tensor].dtype.type(factor)
                return result, gradients

            return differentiated

    return run_tiny(Unwatched, settings={"dtype": dtype}, modes=["eager"])


@pytest.mark.parametrize(
    ("dtype", "tensor", "factor"),
    [("float32", "weight", 1.01), ("bfloat16", "bias", 2), ("mixed", "bias", 2)],
)
def test_an_unwatched_gradient_is_judged_in_the_trained_dtype(dtype, tensor, factor):
    fault = first_fault(wrong_unwatched(f"fc.{tensor}", factor, dtype))
    assert (fault.layer, fault.tensor) == ("fc", f"grad_{tensor}")
    assert "with nothing watched" in fault.detail


def test_a_suspect_gradient_that_rounding_may_swamp_is_undecided():
    report = wrong_unwatched("conv1.weight", 3, "bfloat16")
    assert (report.status, report.undecided) == ("unsupported", True)
    assert "conv1.grad_weight" in report.comparisons[0].notes[0]


def changed_unwatched(change, base=Autodiff, **options):
    """A run in which `change(step, results, gradients)` alters each real training pass."""
    steps = itertools.count(1)

    class Unwatched(base):
        def value_and_grad(self, function):
            def differentiated(parameters, *others):
                result, gradients = value_and_grad(self, function)(parameters, *others)
                if len(parameters) < len(WEIGHTS) and result[0].dtype != np.float64:
                    result = list(result)
                    change(next(steps), result, gradients)
                return tuple(result), gradients

            return differentiated

    return run_tiny(Unwatched, modes=["eager"], **options)


@pytest.mark.parametrize(("factor", "faults"), [(1, []), (2, [("fc", "grad_weight", 2)])])
def test_a_later_unwatched_step_is_judged_though_the_first_had_other_bits(factor, faults):
    def change(step, results, gradients):
        gradients["fc.bias"] = np.nextafter(gradients["fc.bias"], np.float32(9))
        gradients["fc.weight"] *= factor if step == 2 else 1

    report = changed_unwatched(change, settings={"steps": 2})
    assert [(x.layer, x.tensor, x.step) for x in report.comparisons[0].faults] == faults
    assert report.status == ("fail" if faults else "pass")


def test_an_accepted_cause_does_not_pass_a_gross_unwatched_fault():
    def change(step, results, gradients):
        gradients["layer1.0.conv1.weight"] *= 2

    report = changed_unwatched(change, planted.LateEps, accept=["eps-1e-4"])
    assert (report.status, report.undecided) == ("unsupported", True)


@pytest.mark.parametrize(("index", "factor"), [(0, 1.1), (1, 1.2)])
def test_an_unwatched_bfloat16_loss_must_follow_from_its_logits(index, factor):
    def change(step, results, gradients):
        results[index] = results[index] * results[index].dtype.type(factor)

    report = changed_unwatched(change, settings={"dtype": "bfloat16"})
    assert report.status != "pass" and (index or first_fault(report).layer == "loss")


def test_only_a_backend_that_compiles_each_shape_gets_the_shallow_default():
    class Compiling(OnlyRelu):
        compiles_shapes = True

    settings = {name: value for name, value in TINY.items() if name != "depth"}
    for backend, depth in ((Compiling, 18), (OnlyRelu, 50)):
        report = run_here({"mine": opspec.Ops(backend())}, Request(settings))
        assert (report.settings.depth, "--depth 50" in str(report.notes)) == (depth, depth == 18)
