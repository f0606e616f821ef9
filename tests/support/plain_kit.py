"""What the parts of the `Plain` backend share."""

import functools

import numpy as np

from opspec.ops import OPS
from opspec.spec.dtypes import FLOATS, name_of


def storing(method):
    """Compute in the working type, and store each result in the type of its input."""
    name = method.__name__
    op = OPS[name.removesuffix("_grad")]

    @functools.wraps(method)
    def run(self, *tensors, **attrs):
        inputs = tensors[1:] if name != op.name else tensors
        self.stored = next(x.dtype for x in inputs if x is not None and name_of(x.dtype) in FLOATS)
        with np.errstate(all="ignore"):
            result = method(self, *(self.read(tensor) for tensor in tensors), **attrs)
            if name == op.name and len(op.outputs) == 1:
                return self.store(result, self.stored)
            likes = (inputs[0], *inputs[3:])
            if name != op.name:
                named = dict(zip(op.taking(len(inputs)).inputs, inputs, strict=False))
                likes = [x for key, x in named.items() if key not in op.indices]
            pairs = zip(result, likes, strict=False)
            return tuple(None if like is None else self.store(r, like.dtype) for r, like in pairs)

    return run


def to_first(x, layout):
    return x if layout == "NCHW" else np.moveaxis(x, -1, 1)


def to_layout(x, layout):
    return x if layout == "NCHW" else np.moveaxis(x, 1, -1)
