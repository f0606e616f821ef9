import numpy as np
import opspec

x = np.array([[[[1, 2, 3, 4]]]], np.float32)
w = np.array([[[[1, 10, 100]]]], np.float32)
assert opspec.conv2d(x, w, stride=2, padding="same").ravel().tolist() == [321, 43]

ops = opspec.load("numpy")  # or "torch", "paddle", "jax", "native", ...


def loss(parameters, x):
    return ops.conv2d(x, parameters["w"]).sum()


def step(parameters, x):
    value, gradients = ops.value_and_grad(loss)(parameters, x)
    return value, ops.sgd_step(parameters, gradients, lr=0.1)[0]


value, parameters = ops.compile(step)({"w": ops.from_numpy(w)}, ops.from_numpy(x))
