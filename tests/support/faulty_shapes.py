"""Backends with a fault on one path, which only some shapes take."""

import math
from types import SimpleNamespace

import numpy as np

from opspec.ops import OPS
from opspec.spec.op import describe
from support.planting import FAULTS, around


def facts(op, infos, attrs):
    """What a kernel's dispatcher looks at."""
    x, weight = infos[0], (infos[1] if len(infos) > 1 else None)
    s = SimpleNamespace(**attrs, dtype=x.dtype, shape=x.shape, rank=len(x.shape))
    s.size, s.nhwc = math.prod(x.shape), attrs.get("layout") == "NHWC"
    if "layout" in attrs:
        s.n, s.c = x.shape[0], x.shape[-1 if s.nhwc else 1]
        s.plane = x.shape[1:-1] if s.nhwc else x.shape[2:]
        s.pixels = math.prod(s.plane)
    if op in ("conv2d", "linear"):
        s.out, s.depth, s.kernel = *weight.shape[:2], weight.shape[2:]
        s.bias, s.rows = infos[2] is not None, math.prod(x.shape[:-1])
    s.padded = np.any(attrs.get("padding", 0))
    return s


def on_path(name, method, taken, slot=0):
    """One element of one result is wrong whenever `taken(facts)`."""
    op = method.removesuffix("_grad")

    def call(run, *tensors, **attrs):
        result = run(*tensors, **attrs)
        inputs = tensors[method != op :]
        parts = list(result) if isinstance(result, tuple) else [result]
        if parts[slot] is not None and taken(facts(op, list(map(describe, inputs)), attrs)):
            parts[slot] = wrong = np.array(parts[slot])
            wrong.flat[-1:] = 1 + 2 * np.abs(wrong).max(initial=0)
        return tuple(parts) if isinstance(result, tuple) else parts[0]

    def reached(sketch):
        infos, attrs, _ = sketch.described
        return taken(facts(op, list(map(infos.get, OPS[op].inputs)), attrs))

    around(name, method, call)
    FAULTS[name].reached = reached


def aligned(width, *sizes):
    return all(size % width == 0 for size in sizes)


# The fast paths of real layers
on_path("resnet-layers", "conv2d", lambda s: min(s.out, s.depth) >= 64 and aligned(8, s.out, s.c))
on_path("aligned-depth", "linear", lambda s: s.depth >= 256 and aligned(8, s.depth))
on_path(
    "winograd-tiles-bfloat16",
    "conv2d_grad",
    lambda s: (
        (s.dtype, s.kernel, s.nhwc) == ("bfloat16", (3, 3), True)
        and min(s.out, s.depth) >= 128
        and s.pixels >= 4096
    ),
    slot=1,
)
on_path(
    "wide-depthwise-float16",
    "conv2d",
    lambda s: s.dtype == "float16" and s.groups == s.c >= 512 and s.kernel == (5, 5),
)
on_path(
    "patch-embedding", "conv2d_grad", lambda s: s.kernel == s.stride == (16, 16) and s.out >= 128
)
on_path(
    "split-depth-float16",
    "linear",
    lambda s: s.dtype == "float16" and s.depth >= 4096 and aligned(64, s.depth, s.out, s.rows),
)
on_path(
    "persistent-norm",
    "batch_norm_grad",
    lambda s: s.nhwc and s.training and s.c >= 128 and s.pixels >= 4096 and s.dtype == "bfloat16",
)
on_path("wide-pool-nhwc", "max_pool2d_grad", lambda s: s.nhwc and s.c >= 64 and s.pixels >= 3136)
on_path(
    "vocabulary-loss",
    "cross_entropy_grad",
    lambda s: s.shape[1] >= 30000 and aligned(8, *s.shape) and s.dtype == "bfloat16",
)
on_path(
    "attention-softmax",
    "softmax",
    lambda s: s.rank == 4 and s.axis == 3 and s.shape[2] == s.shape[3] >= 128,
)
on_path("activation-tiles", "hswish", lambda s: s.rank == 4 and min(s.shape[1:]) >= 64)

# Long axes in combination
on_path("batch-of-pixels", "batch_norm", lambda s: s.n > 65535 and s.plane == (1, 1) and s.c > 1)
on_path("abn-many-rows", "inplace_abn_grad", lambda s: s.n >= 1024 and s.c >= 32 and s.pixels == 1)
on_path("norm-rank-5-channels", "batch_norm", lambda s: s.rank == 5 and s.nhwc and s.c > 1024)
on_path("softmax-row-tiles", "softmax_grad", lambda s: s.shape[0] >= 1024 and s.shape[1:] == (32,))
on_path(
    "reflect-grid-limit",
    "pad",
    lambda s: s.mode == "reflect" and s.rank == 3 and s.shape[0] > 65535,
)
on_path("pool-batch-and-channels", "avg_pool2d", lambda s: s.nhwc and min(s.n, s.c) >= 256)
on_path("half-vector-left", "global_avg_pool2d", lambda s: s.nhwc and s.c > 4096 and s.c % 32 == 16)
on_path("depth-remainder-7", "linear", lambda s: s.depth > 256 and s.depth % 32 == 7)
on_path("row-remainder-4", "sigmoid", lambda s: s.size > 4096 and s.shape[-1] % 8 == 4)

# Special kernels in combination
on_path(
    "strided-pointwise-nhwc",
    "conv2d",
    lambda s: (
        (s.kernel, s.groups, s.nhwc) == ((1, 1), 1, True)
        and not s.padded
        and max(s.stride) > 1
        and s.c < 8
    ),
)
on_path(
    "strided-depthwise-5x5",
    "conv2d_grad",
    lambda s: (
        (s.kernel, s.stride, s.nhwc) == ((5, 5), (2, 2), True) and s.groups == s.c > 1 and s.padded
    ),
)
on_path(
    "column-kernel-blocked",
    "conv2d",
    lambda s: s.kernel == (3, 1) and aligned(16, s.depth) and s.stride == (2, 2) and not s.nhwc,
)
on_path(
    "halving-pool-tail",
    "max_pool2d",
    lambda s: s.kernel == s.stride == (2, 2) and s.nhwc and s.c > 16 and s.c % 8 and not s.padded,
)
on_path("one-row-product", "linear", lambda s: s.rows == 1 and s.depth >= 512 and s.out % 8 == 5)
