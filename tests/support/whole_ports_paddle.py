"""The Paddle ports of `whole_ports`. They spell attention out, and add their mask."""

import math

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

import opspec_paddle
from support.porting_mistakes import planted


class Waves(nn.Layer):
    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake

    def forward(self, t):
        steps = paddle.arange(8, dtype="float32") / (8 - (self.mistake == "frequency-shift"))
        angles = t.unsqueeze(1).astype("float32") * paddle.exp(-math.log(10000) * steps)
        waves = [paddle.sin(angles), paddle.cos(angles)]
        return paddle.concat(waves[:: -1 if self.mistake == "sin-cos-order" else 1], -1)


class Time(nn.Layer):
    def __init__(self, mistake):
        super().__init__()
        self.waves, self.fc1, self.fc2 = Waves(mistake), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, t):
        return self.fc2(functional.silu(self.fc1(self.waves(t))))


class Residual(nn.Layer):
    def __init__(self, path, given, width, mistake):
        super().__init__()
        gap = 2 if planted(mistake, f"{path}.conv1") == "dilation" else 1
        self.norm1 = nn.GroupNorm(4, given, 1e-6 if planted(mistake, f"{path}.norm1") else 1e-5)
        self.act1, self.conv1 = nn.Silu(), nn.Conv2D(given, width, 3, padding=gap, dilation=gap)
        self.time, self.norm2 = nn.Linear(16, width), nn.GroupNorm(4, width)
        for parameter in self.norm2.parameters():
            parameter.stop_gradient = bool(planted(mistake, f"{path}.norm2"))
        self.act2 = nn.ReLU() if planted(mistake, f"{path}.act2") else nn.Silu()
        bias = False if planted(mistake, f"{path}.conv2") else None
        self.conv2 = nn.Conv2D(width, width, 3, padding=1, bias_attr=bias)
        self.skip = nn.Conv2D(given, width, 1) if given != width else None

    def forward(self, x, time):
        h = self.conv1(self.act1(self.norm1(x))) + self.time(time).unsqueeze([2, 3])
        return self.conv2(self.act2(self.norm2(h))) + (x if self.skip is None else self.skip(x))


class Middle(nn.Layer):
    def __init__(self, mistake):
        super().__init__()
        self.norm = nn.GroupNorm(2 if mistake == "norm-groups" else 4, 16)
        self.qkv, self.out, self.mistake = nn.Linear(16, 48), nn.Linear(16, 16), mistake

    def forward(self, x):
        tokens = self.norm(x).flatten(2).transpose([0, 2, 1])
        q, k, v = self.qkv(tokens).reshape([0, 0, 3, 2, 8]).transpose([2, 0, 3, 1, 4]).unbind()
        scale = (2 if self.mistake == "double-scale" else 1) / math.sqrt(8)
        mixed = functional.softmax(paddle.matmul(q, k, transpose_y=True) * scale) @ v
        y = self.out(mixed.transpose([0, 2, 1, 3]).flatten(2)).transpose([0, 2, 1]).reshape(x.shape)
        return y if self.mistake == "no-residual" else x + y


class Join(nn.Layer):
    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake

    def forward(self, x, skip):
        parts = [x, skip.detach() if self.mistake == "detached-skip" else skip]
        return paddle.concat(parts[:: -1 if self.mistake == "skip-order" else 1], 1)


class UNet(nn.Layer):
    def __init__(self, mistake):
        super().__init__()
        mode = "reflect" if mistake == "reflect-padding" else "zeros"
        self.time, self.stem = Time(mistake), nn.Conv2D(3, 8, 3, padding=1, padding_mode=mode)
        self.down = Residual("down", 8, 8, mistake)
        self.reduce = nn.Conv2D(8, 16, 3, 2, padding="SAME" if mistake == "same-padding" else 1)
        self.pool = nn.AvgPool2D(3, 2, 1, exclusive=mistake == "pool-divisor")
        self.pool = nn.MaxPool2D(3, 2, 1) if mistake == "max-pool" else self.pool
        self.mid = Middle(mistake)
        smooth = {"mode": "bilinear", "align_corners": mistake == "align-corners"}
        self.resize = nn.Upsample(scale_factor=2, **({} if mistake == "nearest-resize" else smooth))
        self.up, self.join = nn.Conv2DTranspose(16, 8, 4, 2, 1), Join(mistake)
        self.merge, self.head = Residual("merge", 16, 8, mistake), nn.Conv2D(8, 3, 1)

    def forward(self, x, t):
        time = self.time(t)
        skip = self.down(self.stem(x.astype("float32")), time)
        low = self.reduce(skip)
        low = low + self.resize(self.mid(self.pool(low)))
        return self.head(self.merge(self.join(self.up(low), skip), time))


class Norm(nn.LayerNorm):
    def __init__(self, mistake):
        super().__init__(16, 1e-6 if mistake == "layer-norm-eps" else 1e-12)
        self.mistake = mistake

    def forward(self, x):
        if self.mistake == "rms-norm":
            unit = x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-12)
        elif self.mistake == "unbiased-variance":
            unit = (x - x.mean(-1, keepdim=True)) / paddle.sqrt(x.var(-1, keepdim=True) + 1e-12)
        else:
            return super().forward(x)
        return unit * self.weight + self.bias


class Activation(nn.GELU):
    def __init__(self, mistake):
        super().__init__(approximate=mistake == "tanh-gelu")
        self.is_quick = mistake == "quick-gelu"

    def forward(self, x):
        return x * functional.sigmoid(1.702 * x) if self.is_quick else super().forward(x)


class Attention(nn.Layer):
    def __init__(self, mistake):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.mistake, self.heads = mistake, 2 if mistake == "heads" else 4

    def forward(self, x, mask):
        q, k, v = (
            layer(x).reshape([0, 0, self.heads, -1]).transpose([0, 2, 1, 3])
            for layer in (self.query, self.key, self.value)
        )
        depth = 16 if self.mistake == "scale-by-width" else q.shape[-1]
        scores = paddle.matmul(q * depth**-0.5, k, transpose_y=True)
        keep = mask.astype("float32").unsqueeze([1, 2])
        if self.mistake == "causal":
            keep = keep * paddle.tril(paddle.ones([x.shape[1], x.shape[1]]))
        if self.mistake != "no-mask":
            scores = scores + (1 - keep) * -1e4
        mixed = functional.softmax(scores, -2 if self.mistake == "softmax-axis" else -1) @ v
        return self.out(mixed.transpose([0, 2, 1, 3]).flatten(2))


class Block(nn.Layer):
    def __init__(self, path, mistake):
        super().__init__()
        self.attention = Attention(planted(mistake, f"{path}.attention"))
        self.norm1, self.norm2 = (Norm(planted(mistake, f"{path}.norm{n}")) for n in (1, 2))
        self.fc1, self.fc2 = nn.Linear(16, 32), nn.Linear(32, 16)
        self.act = Activation(planted(mistake, f"{path}.act"))

    def forward(self, x, mask):
        x = self.norm1(x + self.attention(x, mask))
        return self.norm2(x + self.fc2(self.act(self.fc1(x))))


class Head(nn.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight = self.create_parameter([40, 16]) if weight is None else weight

    def forward(self, x):
        return paddle.matmul(x, self.weight, transpose_y=True)


class Transformer(nn.Layer):
    def __init__(self, mistake):
        super().__init__()
        self.words, self.positions = nn.Embedding(40, 16), nn.Embedding(12, 16)
        self.norm, self.mistake = Norm(planted(mistake, "norm")), mistake
        self.blocks = nn.LayerList([Block(f"blocks.{n}", mistake) for n in range(2)])
        self.head = Head(None if mistake == "untied-head" else self.words.weight)

    def forward(self, ids, mask):
        first = int(self.mistake == "position-offset")
        x = self.words(ids) * 4 if self.mistake == "embedding-scale" else self.words(ids)
        x = embedded = self.norm(x + self.positions(paddle.arange(first, first + ids.shape[1])))
        for block in self.blocks:
            x = block(x, mask)
        states = (x, embedded)[:: -1 if self.mistake == "swapped-outputs" else 1]
        return self.head(x), *states


def _tensor(array):
    return paddle.to_tensor(array if array.dtype.kind == "i" else array.astype(np.float32))


def build(model, weights, dtype="float32", mistake=None):
    built = {"unet": UNet, "transformer": Transformer}[model](mistake)
    layers = dict(built.named_sublayers())
    for name, parameter in built.named_parameters():
        is_linear = isinstance(layers[name.rpartition(".")[0]], nn.Linear)
        array = weights[name].astype(np.float32)
        parameter.set_value(array.T.copy() if is_linear else array)
    for layer in layers.values() if dtype != "float32" else ():
        if not layer.sublayers():
            layer.register_forward_post_hook(lambda _, __, y: y.astype(dtype).astype("float32"))
    built.eval()
    return built


def record(model, weights, inputs, dtype, incoming, mistake):
    built = build(model, weights, dtype, mistake)
    tensors = [
        _tensor(x).astype(dtype) if x.dtype.kind != "i" else _tensor(x) for x in inputs.values()
    ]
    with opspec_paddle.record(built) as trace, paddle.set_grad_enabled(incoming is not None):
        result = built(*tensors)
        if incoming:
            ys = list(result) if isinstance(result, tuple) else [result]
            paddle.autograd.backward(ys, [*map(_tensor, incoming([y.shape for y in ys]))])
    return trace
