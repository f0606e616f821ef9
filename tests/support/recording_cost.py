"""What recording costs. Run by hand: PYTHONPATH=tests python -m support.recording_cost"""

import resource
import tempfile
import time
from pathlib import Path

import torch

import opspec_torch
from support import ports


def measure(name, model, x):
    def step():
        model(x).square().mean().backward()

    def recorded():
        with opspec_torch.record(model) as trace:
            step()
        return trace

    def timed(what, function):
        start = time.process_time()
        result = function()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{name}, {what}: {time.process_time() - start:.2f} s of CPU, peak {peak} MiB")
        return result

    step()
    timed("plain", step)
    trace = timed("recorded", recorded)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "t.trace")
        timed("saved", lambda: trace.save(path))
        print(f"{name}: {path.stat().st_size / 1e6:,.0f} MB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    layers = [layer for _ in range(3000) for layer in (torch.nn.Linear(4, 4), torch.nn.Tanh())]
    measure("6,000 tiny calls", torch.nn.Sequential(*layers), torch.randn(2, 4))
    measure("ResNet-50", ports.resnet(50, 1000), torch.randn(8, 3, 224, 224))
