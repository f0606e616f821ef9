"""Record the listed calls, and show what is opaque or wrongly spelled out. Run by hand:

PYTHONPATH=tests python -m support.sweep_calls torch|paddle DTYPE [PATTERN]
"""

import importlib
import re
import sys
import warnings

import numpy as np

from opspec.trace.containers import leaves_of
from support.recorded import Tally


def _put(x, where, value):
    y = x.clone()
    y[where] = value
    return y


def _backward(result, noise):
    results = [leaf.value for leaf in leaves_of(result) if leaf.value is not None]
    followed = [y for y in results if y.requires_grad and y.is_floating_point()]
    if followed:
        sum((y * noise(*y.shape).detach()).sum() for y in followed).backward()


def record_call(framework, text, dtype="float32", spread=1, rows=5):
    """A larger `spread` and more `rows` reach the values at which a kernel's steps cancel."""
    library, random = importlib.import_module(framework), np.random.default_rng(0)
    library.manual_seed(0)

    def tensor(array):
        return library.tensor(np.asarray(array), dtype=getattr(library, dtype), requires_grad=True)

    def new(*shape):
        return tensor(random.standard_normal(shape))

    names = {framework: library, "nn": library.nn, "F": library.nn.functional}
    names |= {"r": new, "put": _put, "S": np.s_}

    class Expression(library.nn.Module):
        def forward(self, **tensors):
            return eval(text, names | tensors)

    image = (2, 4, rows, 6)
    shapes = {"x": image, "y": image, "m": (4, 4), "s": (2, 4, 7), "v": (2, 2, 4, 5, 4)}
    given = {name: tensor(spread * random.standard_normal(shape)) for name, shape in shapes.items()}
    given |= {"p": tensor(random.uniform(0.02, 0.98, image)), "i": library.tensor([2, 1, 3, 1])}
    model, used = Expression(), compile(text, "", "eval").co_names
    with importlib.import_module(f"opspec_{framework}").record(model) as trace:
        _backward(model(**{name: x for name, x in given.items() if name in used}), new)
    return trace


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    framework, dtype, pattern, total = *[*sys.argv, ""][1:4], Tally()
    for text in importlib.import_module(f"support.{framework}_calls").CALLS:
        if re.search(pattern, text):
            tally = Tally()
            with tally.trying(""):
                tally.add(record_call(framework, text, dtype, 5, 100), dtype != "bfloat16")
            total.report(text, tally)
    print(total)
