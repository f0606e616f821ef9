"""Other right ways to compute gelu, silu, tanh, hardsigmoid and embedding."""

import math

import numpy as np

from support.plain import Plain, storing
from support.plain_gates import ROOT
from support.stepwise import Stepwise

GATES = ("gelu", "silu", "tanh", "hardsigmoid")


class Polynomials(Plain):
    """Abramowitz and Stegun's 7.1.26 for erf, as vector kernels have it, and tanh by expm1."""

    dtypes = ("float16", "bfloat16", "float32")
    differs_in = ("gelu", "tanh")

    def erf(self, x):
        t, series = 1 / (1 + 0.3275911 * np.abs(x)), 0
        for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
            series = (series + coefficient) * t
        return np.sign(x) * (1 - series * np.exp(-x * x))

    def hyperbolic(self, x):
        lowered = np.expm1(-2 * np.abs(x))
        return np.sign(x) * (-lowered / (lowered + 2))

    @storing
    def tanh_grad(self, grad, x):
        return (grad / np.square(np.cosh(x)),)


class OtherForms:
    """Halves `x` first, takes tanh's gate as a sigmoid, and has the gradients of autodiff."""

    differs_in = GATES

    def logistic(self, x):
        small = np.exp(-np.abs(x))
        return np.where(x < 0, small, 1) * (1 / (1 + small))

    @storing
    def gelu(self, x, approximate):
        if approximate == "none":
            return 0.5 * x * (1 + self.erf(x / math.sqrt(2)))
        return x / (1 + np.exp(-2 * ROOT * x * (1 + 0.044715 * x * x)))

    @storing
    def gelu_grad(self, grad, x, approximate):
        gate, slope = self.gelu_gate(x, approximate), self.gelu_gate_slope(x, approximate)
        return (grad * gate + (grad * x) * slope,)

    @storing
    def silu(self, x):
        return x / (1 + np.exp(-x))

    @storing
    def silu_grad(self, grad, x):
        gate = self.logistic(x)
        return (grad * gate + (grad * x) * (gate * (1 - gate)),)

    @storing
    def tanh_grad(self, grad, x):
        y = self.hyperbolic(x).astype(self.stored).astype(x.dtype)
        part = grad * (1 - y)
        return (part + part * y,)

    @storing
    def hardsigmoid(self, x, slope, offset):
        if slope <= 0:
            return np.clip(x * slope + offset, 0, 1)
        return np.clip(x + offset / slope, 0, 1 / slope) * slope

    def hardsigmoid_grad(self, grad, x, slope, offset):
        y = self.read(self.hardsigmoid(x, slope=slope, offset=offset))
        with np.errstate(all="ignore"):
            return (self.store(np.where((y > 0) & (y < 1), self.read(grad) * slope, 0), x.dtype),)


class GatesByAutodiff(OtherForms, Plain):
    pass


class StepwiseGates(Stepwise):
    differs_in = GATES


class StepwiseGatesByAutodiff(OtherForms, Stepwise):
    pass


class LastUseFirst(Plain):
    """An embedding's gradient added up from the last use back."""

    differs_in = ("embedding",)

    def scatter_rows(self, table, indices, rows):
        np.add.at(table, indices[::-1], rows[::-1])


CORRECT = (Polynomials, GatesByAutodiff, StepwiseGates, StepwiseGatesByAutodiff, LastUseFirst)
