"""Reproduces a failure that `opspec check` found. It exits with 0 once the fault is mended."""

import base64
import zlib
from math import inf, nan

import ml_dtypes  # teaches NumPy "bfloat16"
import numpy as np

import opspec


def array(values, dtype, shape, strides=None, offset=0):
    if isinstance(values, bytes):
        values = np.frombuffer(zlib.decompress(base64.b85decode(values)), "<f8")
    memory = np.array(values, np.float64).astype(dtype)
    return np.ndarray(shape, memory.dtype, memory, offset, strides)


def run(op, make_inputs, attrs, differentiable, kept, mode):
    """The op's outputs and gradients by name."""

    def call(function, names):
        given = make_inputs()
        present = [name for name in names if name in given]

        def body(*values):
            return function(*map(dict(zip(present, values)).get, names))

        tensors = [ops.from_numpy(given[name]) for name in present]
        result = (ops.compile(body, None if mode == "graph" else mode) if mode else body)(*tensors)
        for name, tensor in zip(present, tensors):
            same = np.array_equal(1.0 * ops.to_numpy(tensor), 1.0 * make_inputs()[name], True)
            assert same or name not in kept, f"{name} was changed"
        return result if isinstance(result, (tuple, list)) else (result,)

    def forward(*tensors):
        return getattr(ops, op)(*tensors, **attrs)

    def backward(grad, *tensors):
        return ops.gradients(op, grad, *tensors, **attrs)

    results = dict(zip(("y", "running_mean", "running_var"), call(forward, INPUTS)))
    if differentiable:
        results.update(zip(differentiable, call(backward, ("grad", *INPUTS))))
    return results


def judge(name, tensor, dtype, value, bound):
    got = ops.to_numpy(tensor)
    assert (got.shape, got.dtype.name) == (value.shape, dtype), f"{name} is {got.dtype}{got.shape}"
    got = got.astype(np.float64)
    with np.errstate(all="ignore"):
        right = (abs(got - value) <= bound) | np.isinf(bound) | (np.isnan(got) & np.isnan(value))
        right |= got == value.astype(dtype)
    for at in map(tuple, np.argwhere(~right).tolist()):
        values = f"expected {value[at]}, got {got[at]}, bound {bound[at]}"
        raise SystemExit(f"{name}{list(at)}: {values}")


ops = opspec.load('kinked:Kinked', device=None, tf32=False)
INPUTS = ('x',)
results = run(
    'hswish',
    lambda: {
        'x': array([-2.0, 0.0, -3.0, 0.0, -3.0, 3.0], 'float32', (2, 3)),
        'grad': array([-2.0, -3.0, -1.0, 0.0, 2.0, 4.0], 'float32', (2, 3)),
    },
    {},
    ['grad_x'],
    ['x', 'grad'],
    None,
)
judge('y', results['y'], 'float32',
    array([-0.3333333333333333, 0.0, 0.0, 0.0, 0.0, 3.0], 'float64', (2, 3)),
    array([4.96724804131358e-07, 0.0, 7.15255779978885e-07, 0.0, 7.15255779978885e-07, 8.942443372877973e-07], 'float64', (2, 3)))
judge('grad_x', results['grad_x'], 'float32',
    array([0.33333333333333326, -1.5, -0.0, 0.0, 0.0, 4.0], 'float64', (2, 3)),
    array([7.35143397457653e-07, 1.1623779486227837e-06, 0.0, 0.0, 0.0, 1.6691629697029864e-06], 'float64', (2, 3)))
print("conforms")
