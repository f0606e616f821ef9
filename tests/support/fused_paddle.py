"""Plain references on Paddle tensors, with its stock functions as kernels."""

import paddle
import paddle.nn.functional as F

from support.fused import Problem, normal, rows


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / paddle.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-5) * gain + bias


def gelu(x):
    return 0.5 * x * (1 + paddle.erf(x * paddle.full([], 0.5**0.5, x.dtype)))


def log_softmax(x):
    shifted = x - x.max(-1, keepdim=True).detach()
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


PROBLEMS = [
    Problem(
        "layer norm",
        lambda rng: [rows(rng, 48, 72), 1 + normal(rng, 72) / 4, normal(rng, 72)],
        layer_norm,
        correct={"stock": lambda x, gain, bias: F.layer_norm(x, [72], gain, bias)},
        faulty={"eps 1e-3": lambda x, gain, bias: F.layer_norm(x, [72], gain, bias, 1e-3)},
        framework="paddle",
    ),
    Problem(
        "GELU",
        lambda rng: [2 * normal(rng, 48, 72)],
        gelu,
        correct={"stock": F.gelu},
        faulty={"tanh form": lambda x: F.gelu(x, approximate=True)},
        framework="paddle",
    ),
    Problem(
        "log-softmax",
        lambda rng: [2 * normal(rng, 48, 40)],
        log_softmax,
        correct={"stock": F.log_softmax},
        faulty={"wrong axis": lambda x: F.log_softmax(x, 0)},
        framework="paddle",
    ),
]
