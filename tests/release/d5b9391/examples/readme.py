import numpy as np
import opspec

ops = opspec.load("torch")  # or "numpy", "paddle", "jax", "torch-native", ...
rng = np.random.default_rng(0)
x = ops.from_numpy(rng.standard_normal((4, 3, 8, 8), dtype=np.float32))
labels = ops.from_numpy(np.array([0, 1, 1, 0]))
parameters = {"conv": ops.from_numpy(rng.standard_normal((2, 3, 3, 3), dtype=np.float32))}


def loss(parameters, x, labels):
    features = ops.hswish(ops.conv2d(x, parameters["conv"], padding="same"))
    return ops.cross_entropy(ops.global_avg_pool2d(features), labels)


step = ops.compile(ops.value_and_grad(loss))
before, gradients = step(parameters, x, labels)
parameters, velocity = ops.sgd_step(parameters, gradients, lr=0.1)
after, _ = step(parameters, x, labels)
assert ops.to_numpy(after) < ops.to_numpy(before)
