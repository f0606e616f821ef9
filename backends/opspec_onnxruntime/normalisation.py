"""Batch normalisation as a graph.

ONNX's node keeps the biased variance and holds its momentum in float32. So the node gives only the
batch's statistics, and plain arithmetic nodes fold those into the running ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opspec.spec.dtypes import Array
from opspec_onnxruntime.graph import Graph, attribute


def wide_type(x: Array) -> np.dtype[Any]:
    return np.dtype(np.float64 if x.dtype == np.float64 else np.float32)


def normalise(
    graph: Graph,
    x: Array,
    inputs: Sequence[str],
    running: Sequence[Array],
    *,
    training: bool,
    momentum: float,
    eps: float,
    unbiased: bool,
) -> tuple[str, dict[str, np.dtype[Any]]]:
    """The result, and any new running statistics. `inputs` name x, the scale and the shift."""
    epsilon, wide = attribute(eps, x), wide_type(x)
    if not training:
        stored = map(graph.constant, running)
        return graph.node("BatchNormalization", *inputs, *stored, epsilon=epsilon), {}
    zeros = [graph.input(np.zeros(x.shape[1], wide)) for _ in range(2)]
    y, *batch = graph.outputs_of(
        3, "BatchNormalization", *inputs, *zeros, epsilon=epsilon, momentum=0.0, training_mode=1
    )

    def times(value: str, factor: float) -> str:
        return graph.node("Mul", value, graph.constant(np.array(factor, wide)))

    count = x.size // x.shape[1]
    shares = (momentum, momentum * count / (count - 1) if unbiased else momentum)
    updated = {}
    for old, new, share in zip(running, batch, shares, strict=False):
        kept = times(graph.cast(graph.input(old), old.dtype, wide), 1 - momentum)
        total = graph.node("Add", kept, times(new, share))
        updated[graph.cast(total, wide, old.dtype)] = old.dtype
    return y, updated
