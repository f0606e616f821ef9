"""Faults that change an input, or keep something from one call for the next."""

import numpy as np

from support.plain import Plain
from support.planting import FAULTS, around, fault


def updates_in_place(run, x, weight, bias, mean, var, **attrs):
    result = run(x, weight, bias, mean, var, **attrs)
    if mean is not None and mean.flags.writeable:
        mean[...] = result[1]
    return result


def scales_incoming(run, grad, x):
    result = run(grad, x)
    if grad.flags.writeable:
        grad[...] = result[0]
    return result


def cached_layout(self, x, **attrs):
    key = (x.shape, x.dtype, *(value for name, value in attrs.items() if name != "layout"))
    return Plain.max_pool2d(self, x, **vars(self).setdefault("plans", {}).setdefault(key, attrs))


def reused_buffer(self, x):
    out = (
        vars(self)
        .setdefault("buffers", {})
        .setdefault((x.shape, x.dtype), np.empty(x.shape, x.dtype))
    )
    out[...] = Plain.sigmoid(self, x)
    return out


def remembers_input(self, x):
    self.last = x.copy()
    return Plain.relu(self, x)


def frozen(self, function):
    results = []
    return lambda *tensors: (results or results.append(function(*tensors)) or results)[0]


around(
    "statistics-updated-in-place", "batch_norm", updates_in_place, "changed its input running_mean"
)
around("incoming-gradient-overwritten", "hswish_grad", scales_incoming, "incoming gradient")
fault("plan-cache-ignores-layout", "max_pool2d", max_pool2d=cached_layout)
fault("output-buffer-reused", "sigmoid", "later call", sigmoid=reused_buffer)
fault(
    "backward-uses-last-input",
    "relu",
    relu=remembers_input,
    relu_grad=lambda self, g, x: Plain.relu_grad(self, g, self.last),
)
fault("compile-is-eager", "hswish", "fell back", compile=lambda self, function: function)
fault("compile-freezes-data", "hswish", compile=frozen)

FAULTS["plan-cache-ignores-layout"].also = ("layout-ignored",)
