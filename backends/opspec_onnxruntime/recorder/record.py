"""Record an ONNX model for `opspec compare`."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from opspec.graph.symbols import Symbol, constant
from opspec.runtime.frameworks import READABLE
from opspec.trace import Trace
from opspec.trace.builder import Origin
from opspec.trace.calls import INPUT
from opspec.trace.transcript import Transcript
from opspec_onnxruntime.provider import Provider
from opspec_onnxruntime.recorder.feeds import feeds_for
from opspec_onnxruntime.recorder.interpreter import Interpreter, is_tensor
from opspec_onnxruntime.recorder.model_file import ModelFile
from opspec_onnxruntime.recorder.sessions import NoKernels, Sessions

OPTIMISED = "optimised"


def record(path: str | os.PathLike[str], inputs: Any, *, device: str = "cpu") -> Trace:
    """Run the model at `path` on onnxruntime, forward only. `trace.save(path)` writes the file.

    Each node runs by itself, with no optimisation. The whole model then runs as it would be
    deployed, and each output node also holds that result, as "optimised".

    inputs: Arrays by name, or in the model's order. One of another floating or integer type is
        converted to the model's.
    device: An execution provider, as in "cuda:1".

    Raises `ValueError` for a file or an input that cannot be used.
    """
    file = ModelFile(Path(path))
    feeds = feeds_for(file, inputs)
    sessions = Sessions(file, Provider.named(device, tf32=False))
    transcript = Transcript(f"onnxruntime {onnxruntime.__version__}")
    # Its kernels for sigmoid, tanh and their kin are polynomials, and it has no exact ones.
    transcript.summary.accuracy.append("fast-math")
    if device.lower().startswith("cuda"):
        transcript.summary.accuracy += ["winograd", "fft"]  # cuDNN may choose these
    given = {
        name: transcript.leaf(INPUT, array, Origin(""), name) if is_tensor(array) else array
        for name, array in feeds.items()
    }
    interpreter = Interpreter(file, sessions, transcript)
    interpreter.take_weights()
    try:
        optimised = sessions.run_whole(feeds)
    except NoKernels as error:
        optimised = [None] * len(file.graph.output)
        warnings.warn(str(error), stacklevel=2)
    results = interpreter.run(file.graph, given)
    for output, result, fused in zip(file.graph.output, results, optimised, strict=True):
        for name, value, whole in _tensors(output.name, result, fused):
            if not isinstance(value, Symbol) and not is_tensor(value):
                transcript.summary.add_unseen(name)
                continue
            node = transcript.output(value if isinstance(value, Symbol) else constant(value), name)
            if isinstance(whole, np.ndarray) and whole.dtype.name in READABLE:
                node.outputs[OPTIMISED] = transcript.graph.spool.add(whole)
    if sessions.widened:
        transcript.summary.producer += f" ({sessions.widened} bfloat16 nodes run in float32)"
    return transcript.trace


def _tensors(name: str, result: Any, fused: Any) -> Iterator[tuple[str, Any, Any]]:
    """An output may be a sequence of them."""
    if not isinstance(result, list):
        yield name, result, fused
        return
    wholes = dict(enumerate(fused or ()))
    for number, item in enumerate(result):
        yield f"{name}.{number}", item, wholes.get(number)
