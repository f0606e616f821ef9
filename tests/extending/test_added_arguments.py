"""A backend's method gets an argument from a later release only when the caller used it."""

from typing import ClassVar

import numpy as np
import pytest

import opspec
from opspec.expected import expect
from opspec.ops import OPS
from opspec.ops.leaky_relu import LeakyRelu
from opspec.spec import Input, Role
from opspec.spec.call import Call
from opspec_conformance.engine.assess import Assessor

X = np.float32([-2, 3])


class Later(LeakyRelu):
    """leaky_relu as a later release might have it, with one more input and one more attribute."""

    takes = (*LeakyRelu.takes, Input("shift", "Added.", Role.PARAMETER, optional=True))
    added: ClassVar = {"shift": None, "gain": 1.0}

    def arguments(self, x, shift=None, *, slope=0.01, gain=1.0):
        return (x, shift), {"slope": slope, "gain": gain}

    def check(self, x, shift, *, slope, gain):
        return super().check(x, slope=slope) | {"gain": float(gain)}

    def forward(self, x, shift, *, slope, gain):
        return gain * super().forward(x, slope=slope) + (0 if shift is None else shift)

    def backward(self, grad, x, shift, *, slope, gain):
        return gain * grad * self.slope(x, slope=slope), None if shift is None else grad

    def forward_error(self, p, y, *arrays, **attrs):
        return 0.0

    def backward_error(self, p, *arrays, **attrs):
        return 0.0, 0.0


class Released(opspec.Backend):
    name, dtypes = "released", ("float32",)

    def leaky_relu(self, x, *, slope):
        return np.where(x > 0, x, slope * x)

    def leaky_relu_grad(self, grad, x, *, slope):
        return (grad * np.where(x > 0, 1, slope).astype(x.dtype),)


class ByVjp(Released):
    leaky_relu_grad = None

    def vjp(self, function, inputs, grad):
        (x,) = inputs
        return (grad * function(x) / x,)


class Current(Released):
    def leaky_relu(self, x, shift=None, *, slope, gain=1.0):
        return gain * super().leaky_relu(x, slope=slope) + (0 if shift is None else shift)

    def leaky_relu_grad(self, grad, x, *shift, slope, gain=1.0):
        return gain * super().leaky_relu_grad(grad, x, slope=slope)[0], *[grad for _ in shift]


def status(backend, *tensors, **attrs):
    outcome = Assessor(Call.of(Later(), X, *tensors, grad=X, slope=0.5, **attrs)).attempt(backend())
    return outcome.status, outcome.gradients


@pytest.mark.parametrize("backend", [Released, ByVjp, Current])
def test_an_unused_argument_is_not_passed(backend):
    assert status(backend) == status(backend, None, gain=1) == ("pass", True)


@pytest.mark.parametrize(("tensors", "attrs"), [((X,), {}), ((), {"gain": 2})])
def test_a_used_one_is_passed_to_a_method_that_takes_it(tensors, attrs):
    assert status(Current, *tensors, **attrs) == ("pass", True)
    assert status(Released, *tensors, **attrs) == ("unsupported", False)


def test_it_holds_for_direct_calls_and_on_the_tape():
    ops, op = opspec.load(Released), Later()
    value, gradients = ops.value_and_grad(
        lambda p: ops._call(op, *op.arguments(p["x"], slope=0.5)).sum()
    )({"x": X})
    assert (value, gradients["x"].tolist()) == (2, [0.5, 1])
    with pytest.raises(opspec.Unsupported, match="does not take gain"):
        ops._call(op, *op.arguments(X, gain=2))


def test_expect_takes_the_released_arguments():
    assert expect(Later(), [X], {"slope": 0.5})["y"].value.tolist() == [-1, 3]


@pytest.mark.parametrize("op", OPS.own.values(), ids=OPS.own)
def test_each_added_argument_defaults_to_asking_for_nothing_new(op):
    assert {name: op.signature.parameters[name].default for name in op.added} == op.added
