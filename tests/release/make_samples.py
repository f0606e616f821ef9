"""Adds samples to a release's folder. At that commit, in tests/: `python -m release.make_samples`.

It is kept to show how the samples were made, and to start the next release's from.
"""

import json
import pickle
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import paddle
import torch

import opspec
from support.commands import ROOT, run
from support.released import BENCH, SAMPLES, behaviour, calls, paddle_model, torch_model, values

MODELS = SAMPLES / "models"
NATIVE = opspec.load("paddle-native")


def methods():
    reference, table = opspec.load("numpy").backend, {}

    def watched(name):
        def method(self, *tensors, **attrs):
            table[name] = {"positional": len(tensors), "keywords": sorted(attrs)}
            return getattr(reference, name)(*tensors, **attrs)

        return method

    members = {name: watched(name) for op in calls() for name in (op, f"{op}_grad")}
    members |= {"name": "watching", "dtypes": ("float32",)}
    ops = opspec.load(type("Watching", (opspec.Backend,), members))
    for op, (tensors, attrs) in sorted(calls().items()):
        result = getattr(ops, op)(*tensors, **attrs)
        ops.gradients(op, result[0] if isinstance(result, tuple) else result, *tensors, **attrs)
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in table.items())
    (SAMPLES / "methods.json").write_text(f"{{\n{lines}\n}}\n")


def examples():
    (SAMPLES / "examples").mkdir(exist_ok=True)
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S):
            (SAMPLES / "examples" / f"{page.stem.lower()}.py").write_text("\n".join(blocks))


def torch_models():
    torch.manual_seed(0)
    model, x = torch_model(), torch.tensor(values(2, 3, 5, 4))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()
        model(x)
    torch.save(model, MODELS / "torch-model.pt")
    torch.save(model.state_dict(), MODELS / "torch-state.pt")
    np.savez(MODELS / "torch.npz", x=x.numpy(), **behaviour(model, x))


class NativeOps(paddle.nn.Layer):
    """The kernels that no layer uses."""

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([2, 3, 2, 2])

    def forward(self, x):
        x = NATIVE.pad(x, ((0, 0), (0, 0), (1, 2), (2, 0)), mode="reflect")
        x = NATIVE.conv2d(x, self.weight, padding="same", dilation=(2, 1))
        return NATIVE.max_pool2d(x, 3, stride=2, ceil_mode=True)


def paddle_models():
    paddle.seed(0)
    model, x = paddle_model(), paddle.to_tensor(values(2, 3, 5, 4))
    for parameter in model.parameters():
        if not parameter.stop_gradient:
            parameter.set_value(paddle.randn(parameter.shape))
    model(x)
    (MODELS / "paddle-model.pickle").write_bytes(pickle.dumps(model))
    paddle.save(model.state_dict(), str(MODELS / "paddle-state.pdparams"))
    np.savez(MODELS / "paddle.npz", x=x.numpy(), **behaviour(model, x))
    whole = paddle.nn.Sequential(model, NativeOps())
    whole.eval()
    np.savez(MODELS / "paddle-program.npz", x=x.numpy(), y=whole(x).numpy())
    shapes = [paddle.static.InputSpec([-1, 3, 5, 4])]
    paddle.jit.save(whole, str(MODELS / "paddle-program"), input_spec=shapes)


def reports(folder):
    shutil.copy(SAMPLES / "kinked.py", folder)
    np.save(folder / "x.npy", values(2, 3))
    # Named as a module, the backend leaves no path in the script.
    run("check", "kinked:Kinked", "--op", "hswish", "--save", "saved", cwd=folder)
    shutil.copy(folder / "saved" / "kinked_hswish_1.py", SAMPLES / "saved")
    report = SAMPLES / "op-comparison.json"
    run("compare", "--op", "hswish", "x.npy", "--on", "numpy", "--json", report, cwd=folder)
    run(*BENCH, "--json", SAMPLES / "benchmark.json")


if __name__ == "__main__":
    MODELS.mkdir(exist_ok=True)
    methods()
    examples()
    torch_models()
    paddle_models()
    with tempfile.TemporaryDirectory() as name:
        reports(Path(name))
