"""Faults that show only in a chain, in a subset of gradients, next door, or in a later call."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import as_strided

from support.plain import Plain
from support.planting import FAULTS, fault
from support.sequential import Box, Boxed, Caching, Fusing, Tracing

# Fusion


def pool_folding(op):
    def fuse(self, inner, pad, outer, attrs):
        attrs = self.padding(pad, attrs)
        return attrs and getattr(self, op)(*inner, **attrs)

    return {f"fuse_pad_{op}": fuse}


def fusion(name, op, **members):
    fault(name, op, "a compiled chain", Fusing, stratum="chains", **members)


fusion("pad-folded-evenly", "conv2d", merged=lambda self, w, p: np.add(w, p)[:, ::-1])
fusion("pad-replaces-padding", "conv2d", merged=lambda self, w, p: w)
fusion(
    "pad-folded-whatever-its-value",
    "conv2d",
    foldable=lambda self, pad: pad["mode"] == "constant" and np.min(pad["widths"]) >= 0,
)
fusion(
    "reflection-folded-as-zeros",
    "conv2d",
    foldable=lambda self, pad: not pad["value"] and np.min(pad["widths"]) >= 0,
)
fusion("zero-pad-folded-into-max-pool", "max_pool2d", **pool_folding("max_pool2d"))
fusion("zero-pad-folded-into-average", "avg_pool2d", **pool_folding("avg_pool2d"))
fusion(
    "folding-forgets-eps",
    "conv2d",
    gain=lambda self, scale, variance, eps: scale / np.sqrt(variance),
)
fusion(
    "folding-leaves-bias-unscaled",
    "batch_norm",
    folded_bias=lambda self, bias, mean, gain: bias - mean * gain,
)
fusion("folds-while-training", "conv2d", folds=lambda self, norm: True)
fusion(
    "relu-before-residual",
    "add",
    fuse_add_relu=lambda self, inner, *_: self.add(self.relu(inner[0]), inner[1]),
)
fusion(
    "fused-slope-is-the-default",
    "conv2d",
    fuse_conv2d_leaky_relu=lambda self, inner, attrs, *_: self.leaky_relu(
        self.conv2d(*inner, **attrs), slope=0.01
    ),
)


def first_shapes(axes):
    """The graph's first sizes hold along these axes."""

    def fitted(self, tensors, example):
        shape = [
            (old if i in axes else new)
            for i, (old, new) in enumerate(zip(example[0].shape, tensors[0].shape, strict=True))
        ]
        return np.resize(tensors[0], shape), *tensors[1:]

    return fitted


fault(
    "graph-keeps-its-batch",
    "linear",
    "another shape",
    Fusing,
    stratum="chains",
    fitted=first_shapes([0]),
)
fault(
    "graph-keeps-its-image",
    "global_avg_pool2d",
    "another shape",
    Fusing,
    stratum="chains",
    fitted=first_shapes([2, 3]),
)


# Gradient subsets


def subset(name, op, change):
    def pull(self, op, needed, *tensors, **attrs):
        return change(needed, *Tracing.pull(self, op, needed, *tensors, **attrs))

    fault(name, op, "not some without", Tracing, stratum="subsets", pull=pull)


def zero_unless(holds, array):
    return array if holds or array is None else np.zeros_like(array)


subset("bias-gradient-needs-the-weights", "conv2d", lambda n, x, w, b: (x, w, zero_unless(n[1], b)))
subset(
    "input-gradient-needs-the-sums",
    "batch_norm",
    lambda n, x, w, b: (zero_unless(n[1] or w is None, x), w, b),
)
subset(
    "parameters-need-the-input",
    "linear",
    lambda n, x, w, b: (x, zero_unless(n[0] or not n[2], w), b),
)
subset("second-operand-alone", "add", lambda n, x, y: (x, zero_unless(n[0], y)))


# Caches


def stale(name, op, **members):
    fault(name, op, "update in place", Caching, stratum="updates", **members)


def folded_once(self, x, weight, bias, mean, variance, *, training, **attrs):
    used = variance if training or weight is None else self.cached(variance, beside=weight)
    y, *state = Plain.batch_norm(self, x, weight, bias, mean, used, training=training, **attrs)
    return (y, *state) if training else (y, mean, variance)


stale("weight-cached-by-identity", "linear", fingerprint=lambda self, tensor: None)
stale(
    "weight-cached-by-its-ends",
    "linear",
    fingerprint=lambda self, t: (
        (t.flat[:4].tobytes(), t.flat[-4:].tobytes()) if t.size > 99 else t.tobytes()
    ),
)
stale("statistics-cached-with-the-weight", "batch_norm", batch_norm=folded_once)
stale(
    "flipped-weight-cached-for-backward",
    "conv2d",
    fingerprint=lambda self, tensor: None,
    conv2d_grad=lambda self, g, x, w, b, **a: Plain.conv2d_grad(self, g, x, self.cached(w), b, **a),
)


class WritableBox(Box):
    def __setitem__(self, index, other):
        self.array[index] = other.array


def by_id(self, box):
    return self.packed.setdefault((id(box), box.array.shape, box.array.dtype), box.array.copy())


for _name, _wrap in {"shared": Box, "writable": lambda a: WritableBox(a.copy())}.items():
    fault(
        f"{_name}-box-cached",
        "linear",
        "update in place",
        Boxed,
        stratum="updates",
        from_numpy=staticmethod(_wrap),
    )
fault("cache-outlives-its-tensor", "linear", None, Boxed, stratum="updates", weight=by_id)
# Whether an address comes again is up to the allocator, so a repeat can pass.
FAULTS["cache-outlives-its-tensor"].also = ("stale-address", "intermittent")


# Damage next door


def beyond(x, steps):
    """The element so many places past the last of a dense array, if that memory is ours."""
    if (
        not x.size
        or not x.flags.c_contiguous
        or not isinstance(getattr(x.base, "base", 0), memoryview)
    ):
        return np.zeros(1, x.dtype)
    return as_strided(x.reshape(-1)[-1:], (2,), (steps * x.itemsize,))[1:]


def scribbling(method, steps):
    def run(self, x, *tensors, **attrs):
        if x.flags.writeable:
            beyond(x, steps(x))[...] = 0
        return getattr(Plain, method)(self, x, *tensors, **attrs)

    return {method: run}


def fills_gaps(self, x, *tensors, **attrs):
    if x.ndim and x.size > 1 and x.shape[-1] > 1 and x.strides[-1] == 2 * x.itemsize:
        as_strided(x, (2,), (x.itemsize,))[1] = 0
    return Plain.inplace_abn(self, x, *tensors, **attrs)


def keeps_result(self, x):
    self.y = Plain.sigmoid(self, x)
    return self.y


def works_in_result(self, grad, x):
    self.y[...] = 0
    return Plain.sigmoid_grad(self, grad, x)


fault(
    "writes-past-the-end",
    "relu",
    "past the end",
    stratum="sizes",
    **scribbling("relu", lambda x: 1),
)
fault(
    "writes-before-the-start",
    "elu",
    "before the start",
    stratum="sizes",
    **scribbling("elu", lambda x: -x.size),
)
fault(
    "writes-past-the-gradient",
    "softmax",
    "incoming gradient",
    stratum="sizes",
    **scribbling("softmax_grad", lambda x: 7),
)
# Where the input is a view, the stray write lands beside its elements, and is reported so.
for _name in ("writes-past-the-end", "writes-before-the-start"):
    FAULTS[_name].also = ("broken-contract",)
fault(
    "in-place-kernel-fills-gaps", "inplace_abn", "between", stratum="memory", inplace_abn=fills_gaps
)
fault(
    "tail-is-read-and-masked",
    "hswish",
    stratum="sizes",
    hswish=lambda self, x: Plain.hswish(self, x) + (0 * beyond(x, 1)[0]).astype(x.dtype),
)
fault(
    "backward-works-in-the-result",
    "sigmoid",
    "backward pass",
    stratum="sizes",
    sigmoid=keeps_result,
    sigmoid_grad=works_in_result,
)


# Races


def racing(method, size):
    """Every fourth call on a large tensor loses an element."""

    def run(self, x, *tensors, **attrs):
        result = getattr(Plain, method)(self, x, *tensors, **attrs)
        first = result[0] if isinstance(result, tuple) else result
        if x.size >= size and next(vars(self).setdefault("calls", itertools.count(1))) % 4 == 0:
            first.flat[first.size // 2] += 1
        return result

    return {method: run}


fault("race-in-forward", "add", "some runs", stratum="large", **racing("add", 1 << 19))
fault("race-in-backward", "relu", "some runs", stratum="large", **racing("relu_grad", 1 << 19))
