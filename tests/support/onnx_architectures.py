"""Export each architecture with both of torch's exporters, and audit and replay its trace:

PYTHONPATH=tests python -m support.onnx_architectures [--dtype=NAME] [NAME ...]
"""

import logging
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import opspec_onnxruntime
from opspec.trace.containers import leaves_of
from support.architectures import MAIN, OTHERS
from support.imported import examine


class Positional(torch.nn.Module):
    """The exporters want tensors in order, and tensors back."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.names, tensors, strict=True)))
        return tuple(x for _, x, inner in leaves_of(result) if torch.is_tensor(x) and not inner)


def built(name, dtype="float32"):
    torch.manual_seed(0)
    (model, inputs), dtype = (MAIN | OTHERS)[name](), getattr(torch, dtype)
    inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    return Positional(model.to(dtype), list(inputs)).eval(), tuple(inputs.values())


def exported(model, inputs, dynamo):
    """The trace of the export. Torch's failure to make one is a `RuntimeError`."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "m.onnx")
        torch.onnx.export(model, inputs, path, dynamo=dynamo, verbose=False)
        return opspec_onnxruntime.record(path, inputs)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    dtype = next((x.partition("=")[2] for x in sys.argv if x.startswith("--dtype=")), "float32")
    for name in [x for x in sys.argv[1:] if not x.startswith("--")] or MAIN | OTHERS:
        for dynamo in (True, False):
            try:
                found = examine(exported(*built(name, dtype), dynamo), dtype == "float32", 1e-3)
                said = f"{found.calls} calls. {found}"
            except (RuntimeError, ValueError) as error:
                said = f"not run: {error!s:.200}"
            print(f"{name}, {'dynamo' if dynamo else 'legacy'}: {said}", flush=True)
