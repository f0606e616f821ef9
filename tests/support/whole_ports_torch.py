"""The originals of `whole_ports`. They take mistakes too, for an export to ONNX to hold."""

import math
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import opspec_torch
from support.porting_mistakes import planted


class Waves(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake

    def forward(self, t):
        steps = torch.arange(8, dtype=torch.float32) / (8 - (self.mistake == "frequency-shift"))
        angles = t[:, None].float() * torch.exp(-math.log(10000) * steps)
        waves = [angles.sin(), angles.cos()]
        return torch.cat(waves[:: -1 if self.mistake == "sin-cos-order" else 1], -1)


class Time(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.waves, self.fc1, self.fc2 = Waves(mistake), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, t):
        return self.fc2(functional.silu(self.fc1(self.waves(t).to(self.fc1.weight.dtype))))


class Residual(nn.Module):
    def __init__(self, path, given, width, mistake):
        super().__init__()
        gap = 2 if planted(mistake, f"{path}.conv1") == "dilation" else 1
        self.norm1 = nn.GroupNorm(4, given, 1e-6 if planted(mistake, f"{path}.norm1") else 1e-5)
        self.act1, self.conv1 = nn.SiLU(), nn.Conv2d(given, width, 3, padding=gap, dilation=gap)
        self.time, self.norm2 = nn.Linear(16, width), nn.GroupNorm(4, width)
        self.norm2.requires_grad_(not planted(mistake, f"{path}.norm2"))
        self.act2 = nn.ReLU() if planted(mistake, f"{path}.act2") else nn.SiLU()
        has_bias = not planted(mistake, f"{path}.conv2")
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=has_bias)
        self.skip = nn.Conv2d(given, width, 1) if given != width else None

    def forward(self, x, time):
        h = self.conv1(self.act1(self.norm1(x))) + self.time(time)[:, :, None, None]
        return self.conv2(self.act2(self.norm2(h))) + (x if self.skip is None else self.skip(x))


class Middle(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.norm = nn.GroupNorm(2 if mistake == "norm-groups" else 4, 16)
        self.qkv, self.out, self.mistake = nn.Linear(16, 48), nn.Linear(16, 16), mistake

    def forward(self, x):
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(tokens).reshape(x.shape[0], -1, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
        scale = 2 / math.sqrt(8) if self.mistake == "double-scale" else None
        mixed = functional.scaled_dot_product_attention(q, k, v, scale=scale)
        y = self.out(mixed.transpose(1, 2).flatten(2)).transpose(1, 2).reshape(x.shape)
        return y if self.mistake == "no-residual" else x + y


class Join(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake

    def forward(self, x, skip):
        parts = [x, skip.detach() if self.mistake == "detached-skip" else skip]
        return torch.cat(parts[:: -1 if self.mistake == "skip-order" else 1], 1)


class UNet(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        mode = "reflect" if mistake == "reflect-padding" else "zeros"
        self.time, self.stem = Time(mistake), nn.Conv2d(3, 8, 3, padding=1, padding_mode=mode)
        self.down, self.pads = Residual("down", 8, 8, mistake), mistake == "same-padding"
        self.reduce = nn.Conv2d(8, 16, 3, 2, padding=int(not self.pads))
        self.pool = nn.AvgPool2d(3, 2, 1, count_include_pad=mistake != "pool-divisor")
        self.pool = nn.MaxPool2d(3, 2, 1) if mistake == "max-pool" else self.pool
        self.mid = Middle(mistake)
        smooth = {"mode": "bilinear", "align_corners": mistake == "align-corners"}
        self.resize = nn.Upsample(scale_factor=2, **({} if mistake == "nearest-resize" else smooth))
        self.up, self.join = nn.ConvTranspose2d(16, 8, 4, 2, 1), Join(mistake)
        self.merge, self.head = Residual("merge", 16, 8, mistake), nn.Conv2d(8, 3, 1)

    def forward(self, x, t):
        time = self.time(t)
        skip = self.down(self.stem(x), time)
        low = self.reduce(functional.pad(skip, (0, 1, 0, 1)) if self.pads else skip)
        low = low + self.resize(self.mid(self.pool(low)))
        return self.head(self.merge(self.join(self.up(low), skip), time))


class Norm(nn.LayerNorm):
    def __init__(self, mistake):
        super().__init__(16, 1e-6 if mistake == "layer-norm-eps" else 1e-12)
        self.mistake = mistake

    def forward(self, x):
        if self.mistake == "rms-norm":
            unit = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        elif self.mistake == "unbiased-variance":
            unit = (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + self.eps)
        else:
            return super().forward(x)
        return unit * self.weight + self.bias


class Activation(nn.GELU):
    def __init__(self, mistake):
        super().__init__("tanh" if mistake == "tanh-gelu" else "none")
        self.is_quick = mistake == "quick-gelu"

    def forward(self, x):
        return x * torch.sigmoid(1.702 * x) if self.is_quick else super().forward(x)


class Attention(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.mistake, self.heads = mistake, 2 if mistake == "heads" else 4

    def forward(self, x, mask):
        q, k, v = (
            layer(x).reshape(*x.shape[:2], self.heads, -1).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        keep = None if self.mistake == "no-mask" else mask.bool()[:, None, None, :]
        if self.mistake == "causal":
            keep = keep & torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        if self.mistake == "softmax-axis":
            mixed = (q @ k.transpose(2, 3) / 2).masked_fill(~keep, -1e4).softmax(-2) @ v
        else:
            scale = 0.25 if self.mistake == "scale-by-width" else None
            mixed = functional.scaled_dot_product_attention(q, k, v, keep, scale=scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, path, mistake):
        super().__init__()
        self.attention = Attention(planted(mistake, f"{path}.attention"))
        self.norm1, self.norm2 = (Norm(planted(mistake, f"{path}.norm{n}")) for n in (1, 2))
        self.fc1, self.fc2 = nn.Linear(16, 32), nn.Linear(32, 16)
        self.act = Activation(planted(mistake, f"{path}.act"))

    def forward(self, x, mask):
        x = self.norm1(x + self.attention(x, mask))
        return self.norm2(x + self.fc2(self.act(self.fc1(x))))


class Transformer(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.words, self.positions = nn.Embedding(40, 16), nn.Embedding(12, 16)
        self.norm, self.mistake = Norm(planted(mistake, "norm")), mistake
        self.blocks = nn.ModuleList(Block(f"blocks.{n}", mistake) for n in range(2))
        self.head = nn.Linear(16, 40, bias=False)
        if mistake != "untied-head":
            self.head.weight = self.words.weight

    def forward(self, ids, mask):
        first = int(self.mistake == "position-offset")
        x = self.words(ids) * 4 if self.mistake == "embedding-scale" else self.words(ids)
        x = embedded = self.norm(x + self.positions(torch.arange(first, first + ids.shape[1])))
        for block in self.blocks:
            x = block(x, mask)
        states = (x, embedded)[:: -1 if self.mistake == "swapped-outputs" else 1]
        return self.head(x), *states


def tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def build(model, weights=None, mistake=None):
    built = {"unet": UNet, "transformer": Transformer}[model](mistake)
    for name, parameter in built.named_parameters() if weights else ():
        parameter.data = tensor(weights[name])
    return built.eval()


def record(model, weights, inputs, dtype, incoming, mistake):
    built = build(model, weights, mistake)
    with opspec_torch.record(built) as trace, torch.set_grad_enabled(incoming is not None):
        result = built(*map(tensor, inputs.values()))
        if incoming:
            ys = result if isinstance(result, tuple) else [result]
            torch.autograd.backward(ys, [*map(tensor, incoming([tuple(y.shape) for y in ys]))])
    return trace


def export(model, weights, inputs, path, mistake, dynamo):
    built, tensors = build(model, weights, mistake), tuple(map(tensor, inputs.values()))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(built, tensors, path, input_names=[*inputs], dynamo=dynamo, verbose=False)
