"""Faults in how a call reads strides, sizes, attributes and values, rounds, and keeps state."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opspec.spec.dtypes import HALVES
from opspec.spec.windows import Padding
from support.correct import Inverting, Tf32, Winograd
from support.plain import Plain
from support.planting import (
    FAULTS,
    around,
    fault,
    named,
    raising,
    with_attrs,
    with_result,
    with_tensor,
)


def dense(x):
    """Reads a view's memory in order, as a kernel that ignores strides would."""
    if x.base is None or x.size == 0 or min(x.strides, default=1) <= 0:
        return x
    return as_strided(x, (x.size,), (x.itemsize,)).reshape(x.shape)


def without_offset(x):
    return (
        x.base.ravel("K")[: x.size].reshape(x.shape)
        if x.base is not None and x.flags.c_contiguous
        else x
    )


def zeroed(index):
    def change(y):
        y[index] = 0
        return y

    return change


def without_tail(width):
    def change(y):
        flat = y.ravel()
        flat[max(flat.size // width * width, width) :] = 0
        return flat.reshape(y.shape)

    return change


def half_total(self, x, axis):
    if self.stored.name not in HALVES or x.shape[axis] == 0:
        return x.sum(axis, keepdims=True)
    return (
        np.cumsum(x.astype(self.stored), axis, dtype=self.stored).take([-1], axis).astype(x.dtype)
    )


def is_nhwc(*tensors, layout, **attrs):
    return layout == "NHWC"


# Strides and layouts
STRIDES = "strides-ignored"
with_tensor("conv-weight-strides", "conv2d", 1, dense, STRIDES)
with_tensor("conv-grad-strides", "conv2d_grad", 0, dense, STRIDES)
with_tensor("conv-bias-strides", "conv2d", 2, dense, STRIDES)
with_tensor(
    "pointwise-offset",
    "conv2d",
    1,
    without_offset,
    "offset-ignored",
    lambda x, w, b, **a: w.shape[2:] == (1, 1),
)
with_tensor("linear-weight-strides", "linear", 1, dense, STRIDES)
with_tensor("relu-grad-strides", "relu_grad", 1, dense, STRIDES)
with_tensor("norm-grad-channels-last", "batch_norm_grad", 0, dense, STRIDES)
with_tensor("running-var-strides", "batch_norm", 4, dense, STRIDES)
with_tensor("pool-grad-strides", "max_pool2d_grad", 0, dense, STRIDES)
with_tensor(
    "labels-strides", "cross_entropy", 1, lambda x: dense(x) % 2 if x.strides > (x.itemsize,) else x
)
with_tensor("add-broadcast", "add", 1, lambda x: x * 0 if 0 in x.strides and x.size else x)
with_tensor(
    "pad-negative-strides", "pad", 0, lambda x: np.flip(x) if min(x.strides, default=0) < 0 else x
)
with_result("nhwc-weight-gradient", "batch_norm_grad", lambda d: d[::-1], slot=1, when=is_nhwc)
around("reshape-memory-order", "reshape", lambda run, x, shape: x.ravel("K").reshape(shape).copy())

# Sizes
with_result(
    "linear-16-bit-rows", "linear", zeroed(np.s_[65536:]), when=lambda x, w, b: b is not None
)
with_result("conv-16-bit-channels", "conv2d", zeroed(np.s_[:, 65536:]))
with_result(
    "conv-15-bit-taps", "conv2d", lambda y: y * 0, when=lambda x, w, b, **a: w[0, 0].size > 1 << 15
)
with_result("norm-1024-channels", "batch_norm", zeroed(np.s_[1024:]), slot=1)
with_result("pool-16-bit-index", "max_pool2d_grad", zeroed(np.s_[:, :, 65536:]), slot=0)
with_result(
    "softmax-odd-width",
    "softmax",
    zeroed(np.s_[..., -1]),
    when=lambda x, axis: 512 < x.shape[-1] < 1024 and x.shape[-1] % 2 and len(x) > 1,
)
with_result("hswish-vector-tail", "hswish", without_tail(16))
with_result(
    "float16-vector-tail",
    "hswish_grad",
    without_tail(32),
    slot=0,
    when=lambda g, x: x.dtype == np.float16,
)
with_result("abn-nhwc-channel-tail", "inplace_abn", zeroed(np.s_[..., 32:]), slot=0, when=is_nhwc)
with_result(
    "conv-blocked-fast-path",
    "conv2d_grad",
    lambda d: d * 2,
    slot=1,
    when=lambda g, x, w, b, **a: w.shape[0] % 16 == w.shape[1] % 16 == 0,
)
with_tensor("labels-8-bit", "cross_entropy", 1, lambda labels: labels % 256)
fault(
    "mean-drops-tail",
    "global_avg_pool2d",
    total=lambda self, x, axis: x.take(
        range(x.shape[axis] // 256 * 256 or x.shape[axis]), axis
    ).sum(axis, keepdims=True),
)
with_result(
    "empty-batch-gradient",
    "conv2d_grad",
    lambda d: d + np.nan,
    slot=1,
    when=lambda g, x, *t, **a: not len(x),
)
raising("empty-batch-raises", "batch_norm", lambda x, *t, **a: len(x) == 0)
raising("rank-0-raises", "pad", lambda x, **a: x.ndim == 0)

# Attributes
with_attrs(
    "same-drops-dilation",
    "conv2d",
    lambda padding, dilation, **a: (
        padding.name == "same"
        and {
            "dilation": (1, 1),
            "padding": [
                ((b + e) // d // 2, (b + e) // d - (b + e) // d // 2)
                for (b, e), d in zip(padding, dilation, strict=True)
            ],
        }
    ),
    "same-drops-dilation",
)
with_attrs(
    "same-pads-the-start",
    "conv2d",
    lambda padding, **a: padding.name == "same" and {"padding": Padding(p[::-1] for p in padding)},
    "padding-reversed",
)
with_attrs(
    "conv-strides-swapped", "conv2d", lambda stride, **a: {"stride": stride[::-1]}, "stride-swapped"
)
with_attrs(
    "pool-padding-swapped",
    "max_pool2d",
    lambda padding, **a: {"padding": padding[::-1]},
    "padding-swapped",
)
with_attrs("pool-ignores-ceil", "max_pool2d", lambda **a: {"ceil_mode": False}, "ceil-mode-ignored")
with_attrs(
    "pool-ignores-dilation", "max_pool2d", lambda **a: {"dilation": (1, 1)}, "dilation-ignored"
)
with_attrs(
    "wrap-swaps-axes",
    "pad",
    lambda widths, mode, **a: mode == "wrap" and {"widths": (*widths[:-2], *widths[:-3:-1])},
    "widths-swapped",
)
with_attrs(
    "reflect-is-symmetric",
    "pad",
    lambda mode, **a: mode == "reflect" and {"mode": "symmetric"},
    "pads-as-symmetric",
)
with_attrs(
    "pad-value-narrowed",
    "pad",
    lambda value, **a: {"value": float(np.float32(value))},
    "through-float32",
)
with_attrs(
    "crop-ignored",
    "pad",
    lambda widths, **a: {"widths": [(max(b, 0), e + min(b, 0)) for b, e in widths]},
)
with_attrs(
    "leaky-gradient-default-slope",
    "leaky_relu_grad",
    lambda slope: {"slope": 0.01},
    "slope-ignored",
)
with_attrs("softmax-last-axis", "softmax", lambda axis: {"axis": -1}, "axis-ignored")
with_attrs(
    "abn-elu-ignores-alpha",
    "inplace_abn",
    lambda activation, **a: activation == "elu" and {"activation_param": 1.0},
)
with_tensor("conv-flips-kernel", "conv2d", 1, lambda w: w[:, :, ::-1, ::-1], "kernel-flipped")
with_tensor(
    "grouped-drops-bias",
    "conv2d",
    2,
    lambda b: None,
    "bias-ignored",
    lambda *t, groups, dilation, **a: groups > 1 and dilation != (1, 1),
)
with_result(
    "depthwise-multiplier-order",
    "conv2d",
    lambda y: y[:, ::-1],
    when=lambda x, w, b, groups, **a: w.shape[1] == 1 < groups < len(w),
)
with_result(
    "wide-reflect-zeros",
    "pad",
    zeroed(np.s_[..., 0]),
    when=lambda x, widths, mode, **a: (
        mode == "reflect" and x.ndim and widths[-1][0] >= x.shape[-1] > 1
    ),
)
fault(
    "ceil-keeps-last-window",
    "max_pool2d",
    "ceil-keeps-window",
    windows=lambda self, n, span, stride, b, a, ceil: (
        (n + b + a - span + (stride - 1) * ceil) // stride + 1
    ),
)
fault(
    "average-counts-overhang",
    "avg_pool2d",
    "overhang-counted",
    divisor=lambda self, counted, taps: np.where(counted.max() == taps, taps, counted).astype(
        counted.dtype
    ),
)
with_attrs(
    "average-always-counts-padding",
    "avg_pool2d",
    lambda **a: {"count_include_pad": True},
    "count-include-pad-ignored",
)
with_attrs(
    "average-gradient-end-padding",
    "avg_pool2d_grad",
    lambda padding, **a: {"padding": ((padding[0][0], padding[1][0] or padding[0][1]), padding[1])},
)
with_tensor(
    "average-grad-channels-last",
    "avg_pool2d_grad",
    0,
    dense,
    STRIDES,
    lambda *t, padding, **a: padding != ((0, 0), (0, 0)),
)

# Values
fault("pool-drops-nan", "max_pool2d", "nan-dropped", beats=lambda self, value, best: value > best)
fault("pool-pads-with-zero", "max_pool2d", "zero-padding-wins", padding_value=0)
fault("pool-starts-at-zero", "max_pool2d", "max-from-zero", lowest=0)
fault(
    "pool-starts-at-flt-max",
    "max_pool2d",
    "max-from-lowest",
    lowest=np.finfo(np.float32).min,
    dtypes=("float32",),
)
fault(
    "pool-last-tie",
    "max_pool2d",
    "ties-last",
    beats=lambda self, value, best: (value >= best) & (value > -np.inf) | np.isnan(value),
)
fault(
    "pool-gradient-overwrites",
    "max_pool2d",
    route=lambda self, size, index, grad: (t := np.zeros(size + 1, grad.dtype), t.put(index, grad))[
        0
    ][:-1],
)
around(
    "relu-drops-nan",
    "relu",
    lambda run, x: np.where(np.isnan(x), np.zeros_like(x), run(x)),
    "nan-dropped",
)
around(
    "hswish-tail-drops-nan",
    "hswish",
    lambda run, x: np.where(
        np.isnan(x) & (np.arange(x.size).reshape(x.shape) >= max(x.size // 64 * 64, 64)),
        np.zeros_like(x),
        run(x),
    ),
    "nan-dropped",
)
with_tensor(
    "conv-skips-nan-weight",
    "conv2d",
    1,
    lambda w: np.where(np.isnan(w), np.zeros_like(w), w),
    "nan-dropped",
)
around(
    "relu-slope-1-at-0",
    "relu_grad",
    lambda run, g, x: (np.where(x >= 0, g, np.zeros_like(g)),),
    "kink-slope",
)
fault(
    "hswish-kink-slopes",
    "hswish",
    "kink-slope",
    hswish_slope=lambda self, x: np.where(x < -3, 0, np.where(x > 3, 1, x / 3 + 0.5)),
)


fault(
    "hswish-overflows",
    "hswish",
    "early-overflow",
    hswish=named("hswish", lambda self, x: x * np.clip(x + 3, 0, 6) / 6),
)
fault(
    "hswish-short-constant",
    "hswish",
    hswish=named("hswish", lambda self, x: x * (np.clip(x + 3, 0, 6) * 0.16666)),
)
fault(
    "elu-without-expm1",
    "elu",
    "no-expm1",
    elu=named("elu", lambda self, x, alpha: np.where(x > 0, x, alpha * (np.exp(x) - 1))),
)
fault(
    "sigmoid-overflows",
    "sigmoid",
    sigmoid=named("sigmoid", lambda self, x: np.exp(x) / (1 + np.exp(x))),
)
fault("softmax-unshifted", "softmax", "softmax-unshifted", shift=lambda self, x, axis: x)
fault(
    "softmax-clips",
    "softmax",
    "softmax-clipped",
    shift=lambda self, x, axis: np.maximum(Plain.shift(self, x, axis), -64),
)
fault(
    "loss-cancels",
    "cross_entropy",
    "softmax-unshifted",
    losses=lambda self, x, labels: (
        np.log(np.exp(self.shift(x, 1)).sum(1)) + x.max(1) - x[np.arange(len(x)), labels]
    ),
)
around(
    "loss-gradient-ignores-incoming",
    "cross_entropy_grad",
    lambda run, g, *t: run(np.ones_like(g), *t),
    "constant-factor",
)

# Precision
fault("undeclared-tf32", "conv2d", "tf32", Tf32, accuracy=())
fault("undeclared-winograd", "conv2d", None, Winograd, accuracy=())
fault("half-mean", "global_avg_pool2d", total=half_total)
fault("half-norm-sums", "batch_norm", total=half_total)
fault("half-bias-gradient", "conv2d", total=half_total)
fault(
    "half-matmul",
    "linear",
    "narrow-sums",
    matmul=lambda self, a, b: (
        half_total(self, a[..., None] * b, 1)[:, 0] if a.size * b.shape[1] < 1e6 else a @ b
    ),
)
fault(
    "float64-through-float32",
    "sigmoid",
    "through-float32",
    read=lambda self, x: x.astype(np.float32),
)
fault(
    "bfloat16-truncates",
    "add",
    "truncated-store",
    store=lambda self, x, dtype: (
        (np.array(x).view(np.uint32) & 0xFFFF0000).view(np.float32).astype(dtype)
    ),
    dtypes=("bfloat16",),
)
with_result("gradient-in-float32", "linear_grad", lambda d: d.astype(np.float32), slot=2)
with_result(
    "gradient-off-by-a-percent",
    "conv2d_grad",
    lambda d: d * d.dtype.type(1.01),
    "constant-factor",
    slot=1,
)

# Normalisation
fault(
    "one-pass-variance",
    "batch_norm",
    "one-pass-variance",
    moments=lambda self, r: (
        self.mean(r, 1),
        np.maximum(self.mean(r * r, 1) - self.mean(r, 1) ** 2, 0),
    ),
)
fault(
    "biased-running-variance",
    "batch_norm",
    "biased-variance",
    stored_variance=lambda self, variance, *_: variance,
)
fault(
    "abn-biased-running-variance",
    "inplace_abn",
    "biased-variance",
    stored_variance=lambda self, variance, *_: variance,
)
fault(
    "momentum-reversed",
    "batch_norm",
    "momentum-reversed",
    blend=lambda self, old, new, m: m * old + (1 - m) * new,
)
fault(
    "eps-outside-root",
    "batch_norm",
    "eps-outside-root",
    inverse_std=lambda self, variance, eps: 1 / (np.sqrt(variance) + eps),
)
fault(
    "eps-fixed",
    "batch_norm",
    "eps-ignored",
    inverse_std=lambda self, variance, eps: 1 / np.sqrt(variance + 1e-5),
)
fault(
    "statistics-detached",
    "batch_norm",
    "statistics-detached",
    norm_gradients=lambda self, dz, unit, gain, _: Plain.norm_gradients(
        self, dz, unit, gain, False
    ),
)
with_attrs("eval-backward-trains", "batch_norm_grad", lambda **a: {"training": True}, "other-mode")
with_result(
    "abn-eval-zero-gradients",
    "inplace_abn_grad",
    lambda d: d * 0,
    "all-zeros",
    1,
    lambda *t, training, **a: not training,
)
fault("abn-raw-weight", "inplace_abn", "raw-weight", abn_scale=lambda self, weight, eps: weight)
fault("abn-scale-lacks-eps", "inplace_abn", abn_scale=lambda self, weight, eps: np.abs(weight))
fault("abn-gradient-lacks-sign", "inplace_abn", "weight-sign-lost", abn_sign=lambda self, weight: 1)
fault("abn-zero-weight-stuck", "inplace_abn", abn_sign=lambda self, weight: np.sign(weight))
fault(
    "abn-elu-inverts-to-inf",
    "inplace_abn",
    None,
    Inverting,
    saturation_floor=lambda self, ratio: ratio,
)


# State and side effects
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

# Causes that are true of a fault, though the suite need not find them.
for name, causes in {
    "conv-15-bit-taps": ("all-zeros",),
    "conv-blocked-fast-path": ("constant-factor",),
    "abn-elu-ignores-alpha": ("activation-param-ignored",),
    "sigmoid-overflows": ("early-overflow",),
    "abn-scale-lacks-eps": ("scale-lacks-eps",),
    "half-mean": ("narrow-sums",),
    "half-norm-sums": ("narrow-sums",),
    "half-bias-gradient": ("narrow-sums",),
    "hswish-short-constant": ("constant-factor",),
    "reshape-memory-order": ("strides-ignored",),
    "plan-cache-ignores-layout": ("layout-ignored",),
}.items():
    FAULTS[name].also = causes
