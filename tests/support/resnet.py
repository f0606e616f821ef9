"""A narrow ResNet that trains in a moment, and backends with a fault planted in one layer."""

import numpy as np

import opspec
from opspec.runtime.reference import NumpyBackend
from opspec_conformance.resnet.network import Network
from opspec_conformance.resnet.run import Request, run
from opspec_conformance.resnet.settings import Settings
from opspec_conformance.resnet.weights import seeded_weights
from opspec_conformance.workers.host import Host
from opspec_conformance.workers.target import Profile, Target

TINY = {"depth": 18, "width": 4, "size": 32, "batch": 4, "steps": 1, "classes": 10}
TINY_OPTIONS = [f"--{name}={value}" for name, value in TINY.items()]
WEIGHTS = seeded_weights(Network(Settings(**TINY)), 0)


class InProcess:
    """A worker for backends that a test defines, or that are already loaded."""

    def __init__(self, ops):
        self.host = Host(Target(ops.name), ops, Profile.of(ops.backend), progress=None)

    def start(self):
        return self.host.profile

    def call(self, job, on_progress=None):
        self.host.progress = on_progress
        return job(self.host)

    def close(self):
        self.host.kept.clear()


def run_here(backends, request):
    return run({name: InProcess(ops) for name, ops in backends.items()}, request)


def run_tiny(*backends, settings=None, **options):
    loaded = [opspec.load(backend) for backend in backends]
    return run_here({ops.name: ops for ops in loaded}, Request(TINY | (settings or {}), **options))


def first_fault(report):
    assert report.status == "fail"
    return next(pair.faults[0] for pair in report.comparisons if pair.faults)


def is_layer(weight, layer):
    return np.array_equal(weight, WEIGHTS[f"{layer}.weight"])


class LateEps(NumpyBackend):
    def batch_norm(self, x, weight, *others, eps, **attrs):
        eps = 1e-4 if is_layer(weight, "layer4.1.bn1") else eps
        return super().batch_norm(x, weight, *others, eps=eps, **attrs)


class UnbiasedVariance(NumpyBackend):
    def batch_norm(self, x, weight, bias, *running, **attrs):
        y, *new = super().batch_norm(x, weight, bias, *running, **attrs)
        if is_layer(weight, "layer2.0.bn2") and attrs["training"]:
            std = np.sqrt(x.var((0, 2, 3), ddof=1, keepdims=True) + attrs["eps"])
            unit = (x - x.mean((0, 2, 3), keepdims=True)) / std
            y = unit * weight[:, None, None] + bias[:, None, None]
        return y, *new


class WrongRunningVariance(NumpyBackend):
    def batch_norm(self, x, weight, *others, unbiased, **attrs):
        unbiased = not is_layer(weight, "layer3.1.bn1")
        return super().batch_norm(x, weight, *others, unbiased=unbiased, **attrs)


class GradientOffByAPercent(NumpyBackend):
    def conv2d_grad(self, grad, x, weight, bias, **attrs):
        dx, dweight, dbias = super().conv2d_grad(grad, x, weight, bias, **attrs)
        return dx, dweight * (1.01 if is_layer(weight, "layer2.1.conv1") else 1), dbias


class ShiftedPadding(NumpyBackend):
    def conv2d(self, x, weight, bias, *, padding, **attrs):
        padding = ((0, 2), (0, 2)) if is_layer(weight, "layer1.1.conv2") else padding
        return super().conv2d(x, weight, bias, padding=padding, **attrs)


class DroppedShortcut(NumpyBackend):
    def add(self, x, y):
        return x if x.shape[1] == 4 * TINY["width"] else super().add(x, y)


class OnlyRelu(opspec.Backend):
    name = "only-relu"
    dtypes = ("float32",)

    def relu(self, x):
        return np.maximum(x, 0)
