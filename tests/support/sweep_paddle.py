"""Record Paddle's functions and vision models, and list what is opaque or wrongly spelled out.

Run by hand: PYTHONPATH=tests python -m support.sweep_paddle [models | TEXT ...]
"""

import sys
import warnings
from functools import partial

import numpy as np
import paddle

import opspec_paddle
from opspec.trace.containers import leaves_of
from support.paddle_calls import CALLS
from support.recorded import Tally

_SHAPES = {"x": (2, 4, 5, 6), "y": (2, 4, 5, 6), "m": (4, 4), "s": (2, 4, 7), "v": (2, 2, 4, 5, 4)}
MODELS = {"LeNet": (1, 28), "inception_v3": (3, 96), "googlenet": (3, 224), "alexnet": (3, 96)}
MODELS |= dict.fromkeys(("resnet18", "resnext50_32x4d", "densenet121", "squeezenet1_1"), (3, 64))
MODELS |= dict.fromkeys(("mobilenet_v1", "mobilenet_v2", "mobilenet_v3_small"), (3, 64))
MODELS |= {"shufflenet_v2_swish": (3, 64)}


def _put(x, where, value):
    y = x.clone()
    y[where] = value
    return y


class Expression(paddle.nn.Layer):
    def __init__(self, text, new):
        super().__init__()
        self.text = text
        self.names = {"paddle": paddle, "nn": paddle.nn, "F": paddle.nn.functional, "r": new}
        self.names |= {"put": _put, "S": np.s_}

    def forward(self, **tensors):
        return eval(self.text, self.names | tensors)


def record(model, *args, **kwargs):
    with opspec_paddle.record(model) as trace:
        results = [leaf.value for leaf in leaves_of(model(*args, **kwargs))]
        followed = [y for y in results if y is not None and not y.stop_gradient]
        if terms := [
            (y * paddle.randn(y.shape, y.dtype)).sum() for y in followed if "float" in str(y.dtype)
        ]:
            sum(terms).backward()
    return trace


def record_call(text, seed=0):
    random = np.random.default_rng(seed)
    paddle.seed(seed)
    tensor = partial(paddle.to_tensor, dtype="float32", stop_gradient=False)
    given = {name: tensor(random.standard_normal(shape)) for name, shape in _SHAPES.items()}
    given["p"] = tensor(random.uniform(0.1, 0.9, _SHAPES["x"]))
    given["i"] = paddle.to_tensor([2, 1, 3, 1])
    used = {name: x for name, x in given.items() if name in compile(text, "", "eval").co_names}
    return record(Expression(text, lambda *shape: tensor(random.standard_normal(shape))), **used)


def record_model(name):
    channels, size = MODELS[name]
    model = getattr(paddle.vision.models, name)(num_classes=5)
    return record(model, paddle.randn([2, channels, size, size]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    total, wanted = Tally(), sys.argv[1:] or [""]
    calls = [text for text in CALLS if any(part in text for part in wanted)]
    for name in MODELS if wanted == ["models"] else calls:
        tally = Tally()
        with tally.trying(""):
            # In a deep model, a few ReLUs flip in float64, which moves the gradients.
            tally.add((record_model if name in MODELS else record_call)(name), name not in MODELS)
        total.report(name, tally)
    print(total)
