"""Backends on the frameworks' base classes, as their authors would write them."""

import jax
import numpy as np
import paddle
import torch

import opspec_jax
import opspec_paddle
import opspec_torch


class Declared:
    name = "mine"
    dtypes = ("float32",)


class Torch(Declared, opspec_torch.Backend):
    def relu(self, x):
        return torch.relu(x)


class Paddle(Declared, opspec_paddle.Backend):
    def relu(self, x):
        return paddle.where(x <= 0, paddle.zeros_like(x), x)


class Jax(Declared, opspec_jax.Backend):
    def relu(self, x):
        return jax.nn.relu(x)


BACKENDS = {"torch": Torch, "paddle": Paddle, "jax": Jax}
DETACH = {"torch": torch.detach, "paddle": paddle.Tensor.detach, "jax": jax.lax.stop_gradient}


def through_numpy(framework):
    class Opaque(BACKENDS[framework]):
        def relu(self, x):
            return self.from_numpy(np.maximum(self.to_numpy(x), 0))

    return Opaque


def detached(framework):
    class Detached(BACKENDS[framework]):
        def relu(self, x):
            return super().relu(DETACH[framework](x))

        def add(self, x, y):
            return x + DETACH[framework](y)

    return Detached
