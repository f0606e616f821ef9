"""One contender's whole training step."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opspec.spec.dtypes import Array
from opspec_conformance.bench.contenders import Contender, Entrant
from opspec_conformance.bench.networks import CLASSES, Layers, Sum, Training, output_image
from opspec_conformance.bench.problems import Workload
from opspec_conformance.bench.timing import Step

Tensors = dict[str, Any]
# Takes x, every tensor of the model, and a dict in which to leave new running statistics.
Function = Callable[[Any, Tensors, Tensors], Any]

_RATE = 1e-3  # low, so that no number of steps on one batch leads to infinities or subnormals


class _Model:
    """Turns layers into functions, and gives them the same first values for every contender."""

    def __init__(self, entrant: Entrant, layout: str) -> None:
        self.entrant, self.layout = entrant, layout
        self.rng = np.random.default_rng(0)
        self.parameters: Tensors = {}
        self.state: Tensors = {}

    def add(self, tensors: Tensors, array: Array) -> str:
        name = f"tensor{len(self.parameters) + len(self.state)}"
        tensors[name] = self.entrant.tensor(array, self.layout, is_image=False)
        return name

    def add_weight(self, shape: tuple[int, ...]) -> str:
        values = self.rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        return self.add(self.parameters, values)

    def sequence(self, layers: Layers) -> Function:
        functions = [self._function(layer) for layer in layers]

        def run(x: Any, tensors: Tensors, statistics: Tensors) -> Any:
            for function in functions:
                x = function(x, tensors, statistics)
            return x

        return run

    def _function(self, layer: Any) -> Function:
        if isinstance(layer, Sum):
            main, shortcut = map(self.sequence, layer)
            return lambda *arguments: main(*arguments) + shortcut(*arguments)
        if not isinstance(layer, Workload):
            relu = self.entrant.peer.relu
            return lambda x, *_: relu(x)
        op = self.entrant.op(replace(layer, layout=self.layout))
        if layer.op == "conv2d":
            weight = self.add_weight(layer.filters)
            return lambda x, tensors, _: op(x, tensors[weight], None)
        return self._norm(op, layer.nchw[1]) if layer.op == "batch_norm" else lambda x, *_: op(x)

    def _norm(self, op: Callable[..., Any], channels: int) -> Function:
        weight, bias = (self.add(self.parameters, np.full(channels, n, np.float32)) for n in (1, 0))
        mean, var = (self.add(self.state, np.full(channels, n, np.float32)) for n in (0, 1))

        def run(x: Any, t: Tensors, statistics: Tensors) -> Any:
            y, statistics[mean], statistics[var] = op(x, t[weight], t[bias], t[mean], t[var])
            return y

        return run


def make_step(contender: Contender, problem: Training) -> Step:
    """Compiles and runs the step once. A step returns its loss."""
    entrant, layers = Entrant(contender), problem.layers
    model, stock = _Model(entrant, problem.layout), entrant.stock
    features = model.sequence(layers)
    weight = model.add_weight((CLASSES, output_image(layers)[1]))
    images = model.rng.standard_normal(problem.nchw, np.float32)
    if problem.layout == "NHWC":
        images = np.ascontiguousarray(np.moveaxis(images, 1, -1))
    batch = {
        "images": entrant.tensor(images, problem.layout),
        "labels": stock.from_numpy(model.rng.integers(CLASSES, size=len(images), dtype=np.int32)),
    }
    layout = entrant.layout_for(problem.layout)

    def loss(parameters: Tensors, state: Tensors) -> tuple[Any, Tensors]:
        statistics: Tensors = {}
        x = features(state["images"], parameters | state, statistics)
        logits = stock.linear(stock.global_avg_pool2d(x, layout=layout), parameters[weight])
        return stock.cross_entropy(logits, state["labels"]), statistics

    state = model.state | batch
    step: Step = entrant.peer.training_step(
        loss, model.parameters, state, _RATE, contender.compiled
    )
    step()
    return step
