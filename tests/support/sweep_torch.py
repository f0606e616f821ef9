"""Record torch's own samples of its functions, and list what is opaque or wrongly spelled out.

Needs `pip install expecttest`. Run by hand:
PYTHONPATH=tests python -m support.sweep_torch DTYPE SAMPLES [NAME ...]
"""

import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

import opspec_torch
from support.recorded import Tally


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def run(model, sample):
    result = model(sample.input, *sample.args, **sample.kwargs)
    results = result if isinstance(result, (tuple, list)) else [result]
    followed = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    torch.autograd.backward(followed, [torch.randn_like(y) for y in followed])


def sweep(info, dtype, count):
    wants_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=wants_gradients))
    tally, model = Tally(), Function(info.op)
    for sample in random.Random(0).sample(samples, min(count, len(samples))):
        try:
            run(model, sample)
        except Exception:  # torch refuses it, recorded or not
            continue
        with tally.trying(sample.summary()):
            with opspec_torch.record(model) as trace:
                run(model, sample)
            tally.add(trace, replays=dtype != torch.bfloat16)
    return tally


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dtype, count, names = getattr(torch, sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    total = Tally()
    for info in op_db:
        if dtype in info.supported_dtypes("cpu") and (not names or info.name in names):
            total.report(info.full_name, sweep(info, dtype, count))
    print(total)
