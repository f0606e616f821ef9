"""The cost of comparing torch with Paddle: a ResNet-50 training pass, and many tiny calls.

Run from the repository's root: PYTHONPATH=tests python tests/compare/measure_cost.py
"""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path


def resnet50():
    import paddle

    from support import ports
    from support.comparing import images

    return (ports.resnet(50, 1000), paddle.vision.models.resnet50()), images(8, 3, 224, 224)


def tiny_calls():
    import paddle
    import torch

    from support.comparing import images

    models = [
        nn.Sequential(*(layer for _ in range(3000) for layer in (nn.Linear(8, 8), nn.Tanh())))
        for nn in (torch.nn, paddle.nn)
    ]
    return models, images(8, 8)


def record(build, paths):
    import numpy as np
    import paddle
    import torch

    from support import ports
    from support.comparing import save_trace

    torch.manual_seed(0)
    models, x = build()
    ports.copy_weights(*models)
    for model, path, framework in zip(models, paths, (torch, paddle), strict=True):
        save_trace(model, x, path, np.arange(8))
        tensor = torch.tensor if framework is torch else paddle.to_tensor
        start = time.process_time()
        framework.nn.functional.cross_entropy(model(tensor(x)), tensor(np.arange(8))).backward()
        print(f"the step in {framework.__name__}: {time.process_time() - start:.1f} s of CPU")


def measure(build):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("torch.trace", "paddle.trace")]
        # In a process of its own: a child starts with its parent's peak memory.
        recorder = multiprocessing.get_context("spawn").Process(target=record, args=(build, paths))
        recorder.start()
        recorder.join()
        command = [sys.executable, "-m", "opspec_conformance", "compare", *paths]
        command += ["--accept", "biased-variance"]
        _, _, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        print("traces:", ", ".join(f"{path.stat().st_size / 1e6:,.0f} MB" for path in paths))
        print(f"peak memory: {usage.ru_maxrss * 1024 / 1e6:,.0f} MB")
        print(f"CPU time: {usage.ru_utime + usage.ru_stime:.0f} s", flush=True)


if __name__ == "__main__":
    for build in (resnet50, tiny_calls):
        if build.__name__ in (sys.argv[1:] or [build.__name__]):
            measure(build)
