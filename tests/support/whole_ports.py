"""A small U-Net and a masked transformer in torch, their ports, and mistakes to plant in those.

    original = trace_of("unet", "torch", "bfloat16", backward=True)
    port = trace_of("unet", "flax", "bfloat16", backward=True, mistake="norm-groups")

Every port has torch's weights and layer names, and takes the same inputs.
"""

import importlib
import tempfile
from pathlib import Path

import numpy as np

from opspec.spec.dtypes import round_to
from support.porting_mistakes import MISTAKES, miscarried

MODELS = ("unet", "transformer")
# "flax-nhwc" also takes and gives images with channels last. The ONNX ones are torch's exporters.
FRAMEWORKS = ("torch", "paddle", "flax", "flax-nhwc", "onnx", "onnx-legacy")


def inputs_of(model, dtype="float32"):
    """By name, in the order of the model's arguments."""
    random = np.random.default_rng(1)
    if model == "unet":
        images = round_to(random.standard_normal((2, 3, 8, 8)), dtype)
        return {"x": images, "t": np.array([3, 41])}
    mask = np.arange(7) < np.array([[7], [4]])
    return {"ids": random.integers(1, 40, (2, 7)) * mask, "mask": mask.astype(np.int64)}


def weights_of(model, dtype="float32"):
    """By torch's names. No norm is left at its neutral start, which would hide mistakes."""
    random, weights = np.random.default_rng(0), {}
    for name, parameter in _module("torch").build(model).named_parameters():
        values = random.standard_normal(tuple(parameter.shape))
        if values.ndim > 1:
            values /= np.sqrt(values[0].size)
        else:
            values = values / 5 + name.endswith("weight")
        weights[name] = round_to(values, dtype)
    return weights


def incoming(shapes, dtype):
    """The gradient that each output gets. It is the same for outputs of one shape."""
    return [round_to(np.random.default_rng(2).standard_normal(shape), dtype) for shape in shapes]


def mistakes_of(model, framework, backward):
    """The names of those that such a run can show."""
    has_backward = backward and not framework.startswith("onnx")
    return [
        name
        for name, mistake in MISTAKES.items()
        if mistake.model == model and (has_backward or not mistake.only_backward)
    ]


def export(model, path, dtype="float32", mistake=None, *, dynamo=True):
    """Write the torch model as an ONNX file."""
    weights, inputs = miscarried(weights_of(model, dtype), mistake), inputs_of(model, dtype)
    _module("torch").export(model, weights, inputs, path, mistake, dynamo)
    return path


def trace_of(model, framework, dtype="float32", backward=False, mistake=None):
    """ONNX has no backward. Paddle has no bfloat16 kernels on a CPU, and rounds between layers.

    The legacy exporter's bfloat16 transformer mixes types in one node, and is refused as invalid.
    """
    if mistake is not None and MISTAKES[mistake].model != model:
        raise ValueError(f"{mistake} is no mistake of the {model}")
    inputs = inputs_of(model, dtype)
    if framework.startswith("onnx"):
        import opspec_onnxruntime

        with tempfile.TemporaryDirectory() as folder:
            path = export(model, Path(folder, "m.onnx"), dtype, mistake, dynamo=framework == "onnx")
            return opspec_onnxruntime.record(path, inputs)
    name, _, layout = framework.partition("-")
    weights = miscarried(weights_of(model, dtype), mistake)
    grads = (lambda shapes: incoming(shapes, dtype)) if backward else None
    options = {"channels_last": True} if layout else {}
    return _module(name).record(model, weights, inputs, dtype, grads, mistake, **options)


def _module(framework):
    return importlib.import_module(f"support.whole_ports_{framework}")
