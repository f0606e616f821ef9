"""The part of `Plain` that has gelu, silu, tanh and hardsigmoid."""

import math

import numpy as np

from support.plain_kit import storing

ROOT = math.sqrt(2 / math.pi)


class PlainGates:
    def erf(self, x):
        values = np.fromiter(map(math.erf, np.ravel(x).tolist()), x.dtype, x.size)
        return np.zeros_like(x) + values.reshape(x.shape)  # in the arithmetic of `x`

    def hyperbolic(self, x):
        return np.tanh(x)

    def logistic(self, x):
        return 1 / (1 + np.exp(-x))

    def bell(self, x):
        return np.exp(-0.5 * (x * x)) * (ROOT / 2)

    def gelu_gate(self, x, approximate):
        if approximate == "none":
            return 0.5 * (1 + self.erf(x * math.sqrt(0.5)))
        return 0.5 * (1 + self.hyperbolic(ROOT * (x + 0.044715 * (x * x * x))))

    def gelu_gate_slope(self, x, approximate):
        if approximate == "none":
            return self.bell(x)
        t = self.hyperbolic(ROOT * (x + 0.044715 * (x * x * x)))
        return 0.5 * (1 - t * t) * (ROOT * (1 + 0.134145 * (x * x)))

    @storing
    def gelu(self, x, approximate):
        return x * self.gelu_gate(x, approximate)

    @storing
    def gelu_grad(self, grad, x, approximate):
        return (grad * (self.gelu_gate(x, approximate) + x * self.gelu_gate_slope(x, approximate)),)

    @storing
    def silu(self, x):
        return x * self.logistic(x)

    @storing
    def silu_grad(self, grad, x):
        gate = self.logistic(x)
        return (grad * (gate * (1 + x * (1 - gate))),)

    @storing
    def tanh(self, x):
        return self.hyperbolic(x)

    @storing
    def tanh_grad(self, grad, x):
        y = self.hyperbolic(x)
        return (grad * (1 - y * y),)

    @storing
    def hardsigmoid(self, x, slope, offset):
        return np.clip(x * slope + offset, 0, 1)

    @storing
    def hardsigmoid_grad(self, grad, x, slope, offset):
        line = x * slope + offset
        return (np.where((line > 0) & (line < 1), grad * slope, 0),)
