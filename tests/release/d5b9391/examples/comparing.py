import numpy as np
import paddle
import torch

import opspec_paddle
import opspec_torch

x = np.random.default_rng(0).standard_normal((2, 3, 8, 8), dtype=np.float32)

model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, bias=False), torch.nn.BatchNorm2d(4)).eval()
with opspec_torch.record(model) as trace:
    model(torch.tensor(x))
trace.save("torch.trace")

port = paddle.nn.Sequential(
    ("conv", paddle.nn.Conv2D(3, 4, 3, bias_attr=False)),
    ("norm", paddle.nn.BatchNorm2D(4, epsilon=1e-3)),
)
port.conv.weight.set_value(model[0].weight.detach().numpy())
port.eval()
with opspec_paddle.record(port) as trace:
    port(paddle.to_tensor(x))
trace.save("paddle.trace")

import opspec

weight = np.ones((4, 3, 3, 3), np.float32)
for name in ("numpy", "jax"):
    ops = opspec.load(name)
    parameters = {"stem.weight": ops.from_numpy(weight)}
    with opspec.record(ops, parameters) as trace:
        ops.relu(ops.conv2d(ops.from_numpy(x), parameters["stem.weight"]))
    trace.save(f"{name}.trace")

from opspec_conformance import assert_conforms

y = torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(weight), padding=1)
assert_conforms("conv2d", y, x, weight, padding=1)
