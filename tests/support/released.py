"""The released samples, and the models and calls that they were made from."""

import json
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).parents[1] / "release" / "d5b9391"
BENCH = ("bench", "torch", "--op", "hswish", "--layout", "NCHW", "--rounds", 1, "--no-compile")


def read_json(path):
    return json.loads(Path(path).read_text())


def values(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def calls():
    """One call of each released op, as (tensors, attributes), with every default left alone."""
    image, rows, vector = values(2, 3, 5, 4), values(2, 3), values(3)
    norm = ((image, vector, vector, vector, vector**2), {"training": True})
    unary = ("elu", "global_avg_pool2d", "hswish", "leaky_relu", "relu", "sigmoid", "softmax")
    return dict.fromkeys(unary, ((image,), {})) | {
        "add": ((image, image), {}),
        "avg_pool2d": ((image,), {"kernel": 2}),
        "batch_norm": norm,
        "conv2d": ((image, values(3, 3, 2, 2), vector), {}),
        "cross_entropy": ((rows, np.array([2, 0])), {}),
        "inplace_abn": norm,
        "linear": ((rows, values(3, 3), vector), {}),
        "max_pool2d": ((image,), {"kernel": 2}),
        "pad": ((rows,), {"widths": ((0, 1), (2, 0))}),
        "reshape": ((rows,), {"shape": (3, 2)}),
    }


def torch_model():
    """Every public layer, and what `to_inplace_abn` leaves in a model."""
    from torch import nn

    import opspec_torch as ours

    stock = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.LeakyReLU(0.1))
    return nn.Sequential(
        ours.to_inplace_abn(stock),
        ours.BatchNorm2d(3, eps=1e-2),
        ours.HSwish(),
        ours.ABN(3, momentum=None, activation="relu"),
        nn.Conv2d(3, 3, 1),
        ours.InPlaceABN(3, activation="elu", activation_param=0.5),
        nn.Conv2d(3, 3, 1),
        ours.InPlaceABNSync(3, momentum=0.3, activation_param=0.2),
    )


def paddle_model():
    """Every public layer."""
    from paddle import nn

    import opspec_paddle as ours

    return nn.Sequential(
        nn.Conv2D(3, 3, 1),
        ours.BatchNorm2D(3, epsilon=1e-2),
        ours.HSwish(),
        ours.ABN(3, activation="relu"),
        nn.Conv2D(3, 3, 1),
        ours.InPlaceABN(3, activation="elu", activation_param=0.5),
        nn.Conv2D(3, 3, 1),
        ours.InPlaceABNSync(3, momentum=0.3, activation_param=0.2),
    )


def behaviour(model, x):
    """A torch or Paddle model's results before, in and after a training pass."""
    found = {}
    for name, switch in (("before", model.eval), ("training", model.train), ("after", model.eval)):
        switch()
        y = model(x)
        found[name] = y.detach().numpy().copy()
        if name == "training":
            (y * x).sum().backward()
            found["gradient"] = next(iter(model.parameters())).grad.numpy().copy()
    return found
