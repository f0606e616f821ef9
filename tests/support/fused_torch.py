"""Plain references on torch tensors, each with correct and with faulty kernels."""

import functools
import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from support.fused import Problem, normal, rows


def wide(function):
    """As a fused kernel works: in float32 at least, and rounded once."""

    def kernel(*inputs, **options):
        dtype = inputs[0].dtype
        held = torch.promote_types(dtype, torch.float32)
        widened = (x.to(held) if x.is_floating_point() else x for x in inputs)
        return function(*widened, **options).to(dtype)

    return kernel


def form(function, **options):
    return functools.partial(wide(function), **options)


def inductor(function):
    return torch.compile(function, dynamic=False)


def gradient_times(x, factor):
    return x.detach() + (x - x.detach()) * factor


def with_gradient(value, carrier):
    """The values of the first, and the gradient of the second."""
    return value.detach() + (carrier - carrier.detach())


def in_tail(x, count, factor):
    return x * torch.where(torch.arange(x.shape[-1]) < x.shape[-1] - count, 1, factor)


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain + bias


def other_layer_norm(x, gain, bias, eps=1e-5, correction=0, counted=None, fixed=""):
    mean = x[..., :counted].mean(-1, keepdim=True)
    scale = torch.rsqrt(x[..., :counted].var(-1, correction=correction, keepdim=True) + eps)
    mean, scale = (y.detach() if n in fixed else y for n, y in (("mean", mean), ("scale", scale)))
    return (x - mean) * (scale * gain) + bias


class FusedLayerNorm(torch.autograd.Function):
    """Keeps the mean and the scale, and has the usual three-term gradient."""

    @staticmethod
    def forward(ctx, x, gain, bias, summed=None):
        ctx.summed = summed
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        scale = torch.rsqrt(variance + 1e-5)
        ctx.save_for_backward(x, gain, mean, scale)
        return (x - mean) * scale * gain + bias

    @staticmethod
    def backward(ctx, grad):
        x, gain, mean, scale = ctx.saved_tensors
        unit, scaled = (x - mean) * scale, grad * gain
        along = (unit * scaled).mean(-1, keepdim=True)
        dx = (scaled - unit * along - scaled.mean(-1, keepdim=True)) * scale
        return dx, (grad * unit)[: ctx.summed].sum(0), grad.sum(0), None


def rms_norm(x, gain):
    """As Llama has it."""
    held = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (held * torch.rsqrt(held.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def other_rms_norm(x, gain, inside=1e-6, outside=0.0, padding=0):
    mean = x.square().sum(-1, keepdim=True) / (x.shape[-1] + padding)
    return x * gain / ((mean + inside).sqrt() + outside)


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def softmax(x, keep):
    return torch.softmax(x.masked_fill(~keep, -math.inf), -1)


def other_softmax(x, keep, fill=-math.inf, extra=0.0, base=math.e, shift=True):
    x = x.masked_fill(~keep, fill)
    x = x - x.amax(-1, keepdim=True).detach() if shift else x
    powers = torch.exp2(x * math.log2(base))
    return powers * (powers.sum(-1, keepdim=True) + extra).reciprocal()


def attention(q, k, v):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    return torch.softmax(scores.masked_fill(hidden, -math.inf), -1) @ v


def stock_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def flash(q, k, v, ahead=0, depth=None, rescales=True, keys=None, weights=None):
    """Blocks of 16 keys with an online softmax. `weights` is a dtype for the probabilities."""
    top, total, out = torch.full_like(q[..., :1], -1e4), 0, 0
    positions = torch.arange(q.shape[-2])
    for start in range(0, keys or k.shape[-2], 16):
        block = slice(start, start + 16)
        scores = q @ k[..., block, :].transpose(-1, -2) * (depth or q.shape[-1]) ** -0.5
        scores = scores.masked_fill(positions[block] > positions[:, None] + ahead, -math.inf)
        new = torch.maximum(top, scores.amax(-1, keepdim=True)).detach()
        powers, fading = torch.exp(scores - new), torch.exp(top - new)
        stored = powers.to(weights or q.dtype).to(q.dtype)
        total = total * fading + powers.sum(-1, keepdim=True)
        top, out = new, out * (fading if rescales else 1) + stored @ v[..., block, :]
    return out / total


def one_head(y, factor):
    return y * torch.tensor([1, 1, factor, 1]).view(4, 1, 1)


def gated_mlp(x, gate, up, down):
    return (F.silu(x @ gate) * (x @ up)) @ down


def merged_mlp(x, gate, up, down, activation=F.silu, depth=None):
    first, second = (x[:, :depth] @ torch.cat([gate, up], 1)[:depth]).chunk(2, -1)
    return (activation(first) * second) @ down


def split_mlp(x, gate, up, down):
    parts = zip(gate.chunk(4, 1), up.chunk(4, 1), down.chunk(4), strict=True)
    return sum(gated_mlp(x, *part) for part in parts)


def bias_relu(x, weight, bias):
    return torch.relu(x @ weight + bias)


def capped(x, residual):
    """Kinks at 0 and 6, which whole numbers hit exactly."""
    return F.leaky_relu(x + residual, 0.1).clamp(max=6)


def row_peak(x):
    return x - x.amax(-1, keepdim=True)


def pooled(x):
    return F.max_pool2d(torch.relu(x), 2)


def cross_entropy(x, labels):
    picked = torch.log_softmax(x, -1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return -(picked * (labels >= 0)).sum() / (labels >= 0).sum()


def other_cross_entropy(x, labels, counted=None, masks=True, classes=None):
    losses = x[:, :classes].logsumexp(-1) - x.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (losses * (labels >= 0) if masks else losses).sum() / (counted or (labels >= 0).sum())


def rotary(x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = angles.detach().cos(), angles.detach().sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rolled_rotary(x, angles, sign=1, shift=0):
    angles = angles.detach().roll(shift, 0).repeat(1, 2)
    half = x.shape[-1] // 2
    signs = torch.cat([-torch.ones(half), torch.ones(half)]).to(x.dtype) * sign
    return x * angles.cos() + x.roll(half, -1) * signs * angles.sin()


def _ties(rng, *shape):
    return rng.integers(-3, 5, shape).astype(float)


def _keep(rng, *shape):
    return (rng.random(shape) < 0.7) | (np.arange(shape[-1]) == 3)


LAYER_NORM = Problem(
    "layer norm",
    lambda rng: [rows(rng, 48, 72), 1 + normal(rng, 72) / 4, normal(rng, 72)],
    layer_norm,
    correct={
        "stock": lambda x, gain, bias: F.layer_norm(x, x.shape[-1:], gain, bias),
        "inductor": inductor(layer_norm),
        "folded": wide(other_layer_norm),
        "own gradient": wide(FusedLayerNorm.apply),
        "each step rounded": other_layer_norm,
    },
    faulty={
        "unbiased variance": form(other_layer_norm, correction=1),
        "eps 1e-3": form(other_layer_norm, eps=1e-3),
        "eps 1e-6": form(other_layer_norm, eps=1e-6),
        "statistics miss the tail": form(other_layer_norm, counted=64),
        "gradient ignores the mean": form(other_layer_norm, fixed="mean"),
        "gradient ignores the scale": form(other_layer_norm, fixed="scale"),
        "gain gradient misses a row": wide(lambda *xs: FusedLayerNorm.apply(*xs, 47)),
        "bias gradient 3% large": wide(lambda x, g, b: layer_norm(x, g, gradient_times(b, 1.03))),
        "2% large": wide(lambda *xs: layer_norm(*xs) * 1.02),
    },
)
RMS_NORM = Problem(
    "RMS norm",
    lambda rng: [rows(rng, 48, 72), 1 + normal(rng, 72) / 4],
    rms_norm,
    correct={
        "stock": lambda x, gain: F.rms_norm(x, x.shape[-1:], gain, 1e-6),
        "inductor": inductor(rms_norm),
        "divides": wide(other_rms_norm),
    },
    faulty={
        "eps outside the root": form(other_rms_norm, inside=0.0, outside=1e-6),
        "eps 1e-5": form(other_rms_norm, inside=1e-5),
        "counts its padding": form(other_rms_norm, padding=8),
        "centres": wide(lambda x, gain: F.layer_norm(x, (72,), gain, eps=1e-6)),
        "last 8 are 5% small": wide(lambda *xs: in_tail(rms_norm(*xs), 8, 0.95)),
        "no gain gradient": lambda x, gain: rms_norm(x, gain.detach()),
        "gradient 2% small": wide(lambda x, gain: rms_norm(gradient_times(x, 0.98), gain)),
    },
)
GELU = Problem(
    "GELU",
    lambda rng: [2 * normal(rng, 48, 72)],
    gelu,
    correct={
        "stock": F.gelu,
        "inductor": inductor(gelu),
        "by erfc": wide(lambda x: x * torch.erfc(-x * math.sqrt(0.5)) / 2),
    },
    faulty={
        "tanh form": form(F.gelu, approximate="tanh"),
        "sigmoid form": wide(lambda x: x * torch.sigmoid(1.702 * x)),
        "constant 0.707": wide(lambda x: 0.5 * x * (1 + torch.erf(x * 0.707))),
        "gradient of the gate alone": wide(
            lambda x: x * (0.5 + torch.erf(x.detach() / 2**0.5) / 2)
        ),
        "last element unwritten": lambda x: F.gelu(x) * (torch.arange(3456) < 3455).view(48, 72),
    },
)
SOFTMAX = Problem(
    "masked softmax",
    lambda rng: [2 * normal(rng, 48, 40), _keep(rng, 48, 40)],
    softmax,
    correct={
        "inductor": inductor(softmax),
        "base 2": wide(other_softmax),
        "finite mask": form(other_softmax, fill=-1e4),
        "by logarithm": wide(lambda x, keep: x.masked_fill(~keep, -1e4).log_softmax(-1).exp()),
        "each step rounded": other_softmax,
    },
    faulty={
        "mask of -10": form(other_softmax, fill=-10.0),
        "mask of 0": form(other_softmax, fill=0.0),
        "eps in the sum": form(other_softmax, extra=1e-4),
        "one more in the sum": form(other_softmax, extra=1.0),
        "log2(e) left out": form(other_softmax, base=2.0),
        "e as 2.6": form(other_softmax, base=2.6),
        "mask shifted": wide(lambda x, keep: softmax(x, keep.roll(1, -1))),
        "masks afterwards": wide(lambda x, keep: torch.softmax(x, -1) * keep),
    },
)
ATTENTION = Problem(
    "causal attention",
    lambda rng: [normal(rng, 1, 4, 40, 16) for _ in range(3)],
    attention,
    correct={
        "stock": stock_attention,
        "inductor": inductor(attention),
        "flash": wide(flash),
        "flash, narrow weights": lambda q, k, v: wide(flash)(q, k, v, weights=q.dtype),
    },
    faulty={
        "sees one ahead": form(flash, ahead=1),
        "scale of a padded head": form(flash, depth=20),
        "no rescaling": form(flash, rescales=False),
        "last block dropped": form(flash, keys=32),
        "one head 5% large": wide(lambda *xs: one_head(flash(*xs), 1.05)),
        "key gradient unscaled": wide(lambda q, k, v: flash(q, gradient_times(k, 4), v)),
        "query gradient 5% small": wide(lambda q, k, v: flash(gradient_times(q, 0.95), k, v)),
        "backward forgets the mask": wide(
            lambda *xs: with_gradient(flash(*xs), flash(*xs, ahead=40))
        ),
    },
)
STOCK_ATTENTION = Problem(
    "stock attention",
    ATTENTION.inputs,
    stock_attention,
    correct={
        "spelled out": attention,
        "flash": wide(flash),
        "flash, each step rounded": flash,
    },
    faulty={
        "sees one ahead": form(flash, ahead=1),
        "5% large": wide(lambda *xs: flash(*xs) * 1.05),
    },
)
PEAKED_ATTENTION = replace(
    STOCK_ATTENTION,
    name="stock attention, peaked",
    inputs=lambda rng: [2 * normal(rng, 1, 2, 40, 24) + 0.5 for _ in range(3)],
)
UPCAST_ATTENTION = replace(
    STOCK_ATTENTION,
    name="attention, upcast",
    reference=wide(attention),
    correct={"stock": stock_attention, "spelled out": attention},
)
STOCK_SOFTMAX = Problem(
    "stock softmax, long rows",
    lambda rng: [normal(rng, 6, 1000)],
    lambda x: x.softmax(-1),
    correct={
        "by logsumexp, each step rounded": lambda x: (x - x.logsumexp(-1, keepdim=True)).exp(),
        "each step rounded": lambda x: other_softmax(x, x == x),
    },
    faulty={"sum misses the tail": wide(lambda x: x.exp() / x[:, :896].exp().sum(-1, True))},
)
STOCK_RMS_NORM = Problem(
    "stock RMS norm",
    RMS_NORM.inputs,
    RMS_NORM.correct["stock"],
    correct={"as Llama": rms_norm, "each step rounded": other_rms_norm},
    faulty={"3% small": wide(lambda *xs: rms_norm(*xs) * 0.97)},
)
GATED_MLP = Problem(
    "gated MLP",
    lambda rng: [
        normal(rng, 24, 40),
        *(normal(rng, *s) / 6 for s in [(40, 64), (40, 64), (64, 40)]),
    ],
    gated_mlp,
    correct={
        "inductor": inductor(gated_mlp),
        "merged weights": merged_mlp,
        "rounded once": wide(gated_mlp),
        "split four ways": wide(split_mlp),
    },
    faulty={
        "gate and up swapped": lambda x, gate, up, down: gated_mlp(x, up, gate, down),
        "GELU for SiLU": form(merged_mlp, activation=F.gelu),
        "hswish for SiLU": form(merged_mlp, activation=F.hardswish),
        "depth misses one": form(merged_mlp, depth=39),
        "gate gradient lacks a term": form(
            merged_mlp, activation=lambda x: x * x.detach().sigmoid()
        ),
        "3% small": wide(lambda *xs: gated_mlp(*xs) * 0.97),
    },
)
BIAS_RELU = Problem(
    "linear and ReLU",
    lambda rng: [normal(rng, 48, 40), normal(rng, 40, 64) / 6, normal(rng, 64)],
    bias_relu,
    correct={
        "stock": lambda x, weight, bias: F.linear(x, weight.T, bias).relu(),
        "inductor": inductor(bias_relu),
        "reversed sums": wide(lambda x, weight, bias: bias_relu(x.flip(1), weight.flip(0), bias)),
    },
    faulty={
        "bias after ReLU": lambda x, weight, bias: torch.relu(x @ weight) + bias,
        "leaks": lambda x, weight, bias: F.leaky_relu(x @ weight + bias, 0.01),
        "gradient unmasked": wide(lambda x, w, b: with_gradient(bias_relu(x, w, b), x @ w + b)),
        "gradient masked before the bias": wide(
            lambda x, w, b: with_gradient(bias_relu(x, w, b), (x @ w + b) * (x @ w > 0))
        ),
    },
)
CAPPED = Problem(
    "on the kinks",
    lambda rng: [_ties(rng, 48, 40), _ties(rng, 48, 40)],
    capped,
    correct={
        "inductor": inductor(capped),
        "by where": wide(lambda x, r: torch.where(x + r > 0, x + r, (x + r) * 0.1).clamp(max=6)),
        "by minimum": lambda x, r: torch.minimum(F.leaky_relu(x + r, 0.1), torch.full_like(x, 6)),
    },
    faulty={
        "no cap": lambda x, r: F.leaky_relu(x + r, 0.1),
        "slope 0.01": lambda x, r: F.leaky_relu(x + r, 0.01).clamp(max=6),
        "gradient passes the cap": wide(
            lambda x, r: with_gradient(capped(x, r), F.leaky_relu(x + r, 0.1))
        ),
    },
)
ROW_PEAK = Problem(
    "tied maxima",
    lambda rng: [_ties(rng, 48, 12)],
    row_peak,
    correct={"inductor": inductor(row_peak), "first wins": lambda x: x - x.max(-1, True).values},
    faulty={
        "maximum has no gradient": lambda x: x - x.amax(-1, keepdim=True).detach(),
        "maximum misses the last": lambda x: x - x[:, :-1].amax(-1, keepdim=True),
    },
)
POOLED = Problem(
    "ReLU and max pool",
    lambda rng: [normal(rng, 2, 4, 12, 12)],
    pooled,
    correct={"inductor": inductor(pooled), "pools first": lambda x: F.max_pool2d(x, 2).relu()},
    faulty={
        "gradient spread evenly": wide(lambda x: with_gradient(pooled(x), F.avg_pool2d(x, 2))),
        "no ReLU": lambda x: F.max_pool2d(x, 2),
    },
)
CROSS_ENTROPY = Problem(
    "cross-entropy",
    lambda rng: [
        2 * normal(rng, 32, 50),
        np.where(np.arange(32) % 8, rng.integers(50, size=32), -1),
    ],
    cross_entropy,
    correct={
        "stock": wide(lambda x, labels: F.cross_entropy(x, labels, ignore_index=-1)),
        "inductor": inductor(cross_entropy),
        "by logsumexp": wide(other_cross_entropy),
    },
    faulty={
        "counts ignored rows": form(other_cross_entropy, counted=32),
        "sums ignored rows": form(other_cross_entropy, masks=False),
        "misses the last classes": form(other_cross_entropy, classes=48),
        "smooths": form(F.cross_entropy, ignore_index=-1, label_smoothing=0.01),
    },
)
ROTARY = Problem(
    "rotary embedding",
    lambda rng: [normal(rng, 4, 24, 32), np.arange(24.0)[:, None] * 0.6 ** np.arange(16)],
    rotary,
    correct={"inductor": inductor(rotary), "rolled": wide(rolled_rotary)},
    faulty={
        "turns backwards": form(rolled_rotary, sign=-1),
        "positions off by one": form(rolled_rotary, shift=1),
        "gradient turns forwards": wide(
            lambda x, angles: with_gradient(rotary(x, angles), rolled_rotary(x, angles, sign=-1))
        ),
    },
)
PROBLEMS = [LAYER_NORM, RMS_NORM, GELU, SOFTMAX, ATTENTION, STOCK_ATTENTION, GATED_MLP]
PROBLEMS += [PEAKED_ATTENTION, STOCK_SOFTMAX, STOCK_RMS_NORM]
PROBLEMS += [BIAS_RELU, CAPPED, ROW_PEAK, POOLED, CROSS_ENTROPY, ROTARY, UPCAST_ATTENTION]
