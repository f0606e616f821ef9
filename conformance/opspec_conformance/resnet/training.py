"""The training step, written once on `ops`, and a way to run it in any mode from NumPy arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opspec import Ops
from opspec.expected import gradient_name
from opspec.runtime.frameworks import FRAMEWORKS, Framework
from opspec.runtime.trees import tree_map
from opspec.spec.dtypes import Array
from opspec_conformance.engine.execute import RanEagerly
from opspec_conformance.engine.witness import GraphWitness
from opspec_conformance.resnet.data import Batch
from opspec_conformance.resnet.network import (
    Checked,
    Network,
    Tensors,
    forward,
    split_name,
    tap_name,
)
from opspec_conformance.resnet.partial import Completed
from opspec_conformance.resnet.settings import Settings

Arrays = dict[str, Array]
# By (layer, tensor), in the order in which a step computes them.
Results = dict[tuple[str, str], Array]


class State(NamedTuple):
    parameters: Arrays
    statistics: Arrays
    velocity: Arrays

    def astype(self, dtype: str) -> "State":
        converted: State = tree_map(lambda array: array.astype(dtype, copy=False), self)
        return converted


class Stepped(NamedTuple):
    """What one training step or eval pass left."""

    state: State
    gradients: Arrays
    results: Results


class Watched(NamedTuple):
    """Every layer's output and, in training, the gradient at each parameter and tap."""

    outputs: Arrays
    statistics: Arrays
    gradients: Arrays


def first_state(network: Network, weights: Arrays, settings: Settings) -> State:
    parameters = {name: weights[name] for name in network.parameters}
    # A velocity of zeros gives SGD's first step, and one graph then serves every step.
    velocity = {name: np.zeros_like(w) for name, w in parameters.items() if settings.momentum}
    statistics = {name: weights[name] for name in network.statistics}
    return State(parameters, statistics, velocity).astype(settings.parameter_dtype)


class Trainer:
    """One backend in one mode. It holds compiled functions, and no state of the model."""

    def __init__(self, ops: Ops, network: Network, settings: Settings, mode: str | None) -> None:
        self.ops, self.network, self.settings, self.mode = ops, network, settings, mode
        self.name = mode or FRAMEWORKS.get(ops.backend.framework or "", Framework).eager_mode
        self.graph_proved = False
        self._compiled: dict[tuple[str, str], Callable[..., Any]] = {}

    def held(self, state: State, batch: Batch) -> State:
        """What the layers get. In mixed precision, all but the norms get a narrowed copy."""
        dtype = batch.images.dtype
        if dtype == state.parameters["fc.weight"].dtype:
            return state
        layers = (layer for layer in self.network.layers if not layer.statistics)
        names = [name for layer in layers for name in layer.parameters]
        narrowed = {name: state.parameters[name].astype(dtype) for name in names}
        return state._replace(parameters=state.parameters | narrowed)

    def _calls(self, state: State, batch: Batch, training: bool) -> dict[str, Checked]:
        held, inputs = self.held(state, batch), {"images": batch.images, "labels": batch.labels}
        return self.network.checked(held.parameters | held.statistics | inputs, training)

    def step(self, state: State, batch: Batch, rate: float) -> Stepped:
        ops, layers = self.ops, self.network.layers
        momentum, decay = self.settings.momentum, self.settings.weight_decay
        checked = self._calls(state, batch, True) if self.mode else None

        def loss_of(parameters: Tensors, others: Tensors) -> tuple[Any, ...]:
            outputs, statistics = forward(ops, layers, {**parameters, **others}, True, checked)
            return outputs["loss"], outputs["fc"], statistics

        differentiated = ops.value_and_grad(loss_of)

        def train(images: Any, labels: Any, old: list[Tensors], lr: Any) -> tuple[Any, ...]:
            others = {**old[1], "images": images, "labels": labels}
            (loss, logits, statistics), gradients = differentiated(old[0], others)
            parameters, velocity = ops.sgd_step(
                old[0], gradients, old[2], lr=lr, momentum=momentum, weight_decay=decay
            )
            return loss, logits, gradients, [parameters, statistics, velocity]

        def differentiate(images: Any, labels: Any, old: list[Tensors]) -> Any:
            return differentiated(old[0], {**old[1], "images": images, "labels": labels})

        def update(images: Any, labels: Any, old: list[Tensors], grads: Tensors, lr: Any) -> Any:
            return ops.sgd_step(old[0], grads, old[1], lr=lr, momentum=momentum, weight_decay=decay)

        lr = np.asarray(rate, state.parameters["fc.weight"].dtype)
        if (held := self.held(state, batch)) is state:
            loss, logits, gradients, new = self._call(train, batch, list(state), lr)
        else:
            (loss, logits, statistics), narrow = self._call(differentiate, batch, list(held[:2]))
            gradients = {name: gradient.astype(lr.dtype) for name, gradient in narrow.items()}
            old = [state.parameters, state.velocity]
            parameters, velocity = self._call(update, batch, old, gradients, lr)
            new = [parameters, statistics, velocity]
        state = State(*new)
        results = {split_name(name): state.statistics[name] for name in self.network.statistics}
        results |= {("fc", "y"): logits, ("loss", "y"): loss}
        for name in reversed(self.network.parameters):
            layer, tensor = split_name(name)
            results[layer, gradient_name(tensor)] = gradients[name]
        results |= {split_name(name): state.parameters[name] for name in self.network.parameters}
        results |= {split_name(f"{name}_velocity"): value for name, value in state.velocity.items()}
        return Stepped(state, gradients, results)

    def evaluate(self, state: State, batch: Batch) -> Stepped:
        ops, layers = self.ops, self.network.layers
        checked = self._calls(state, batch, False) if self.mode else None

        def predict(images: Any, labels: Any, weights: Tensors) -> tuple[Any, Any]:
            given = {**weights, "images": images, "labels": labels}
            outputs = forward(ops, layers, given, False, checked)[0]
            return outputs["fc"], outputs["loss"]

        held = self.held(state, batch)
        logits, loss = self._call(predict, batch, held.parameters | held.statistics)
        return Stepped(state, {}, {("fc", "y"): logits, ("loss", "y"): loss})

    def watch(self, state: State, batch: Batch, training: bool) -> Watched:
        """The same pass as one whole graph that also returns its intermediates."""
        ops, layers = self.ops, self.network.layers
        calls = self._calls(state, batch, training)
        checked = calls if self.mode else None
        shapes = self.network.tap_shapes(calls)
        if not training:
            overwriting = (tap_name(x.name, 0) for x in layers if x.op == "inplace_abn")
            shapes = {name: shapes[name] for name in overwriting}
        tap_names = list(shapes)

        def loss_of(variables: Tensors, others: Tensors) -> tuple[Any, ...]:
            given = {**variables, **others}
            outputs, statistics = forward(ops, layers, given, training, checked)
            return outputs["loss"], outputs, statistics

        differentiated = ops.value_and_grad(loss_of)

        def grouped(images: Any, labels: Any, old: list[Tensors], taps: Any) -> tuple[Tensors, ...]:
            variables = {**old[0], **dict(zip(tap_names, taps, strict=True))}
            return variables, {**old[1], "images": images, "labels": labels}

        def watch_training(images: Any, labels: Any, old: list[Tensors], *taps: Any) -> Any:
            variables, others = grouped(images, labels, old, taps)
            (_, outputs, statistics), gradients = differentiated(variables, others)
            return outputs, statistics, gradients

        def watch_eval(images: Any, labels: Any, old: list[Tensors], *taps: Any) -> Any:
            _, outputs, statistics = loss_of(*grouped(images, labels, old, taps))
            return outputs, statistics, {}

        taps = [np.broadcast_to(batch.images.dtype.type(0), shape) for shape in shapes.values()]
        function = watch_training if training else watch_eval
        watched = Watched(*self._call(function, batch, list(self.held(state, batch)[:2]), *taps))
        if training:
            watched.gradients.update({name: -watched.gradients[name] for name in tap_names})
        return watched

    def place(self, arrays: Any) -> Any:
        # Copies, as a backend may share memory with an array and then write to it.
        return tree_map(lambda array: self.ops.from_numpy(np.array(array, order="C")), arrays)

    def _call(self, function: Callable[..., Any], batch: Batch, *others: Any) -> Any:
        arguments = (batch.images, batch.labels, *others)
        key = (function.__name__, batch.images.dtype.name)
        if self.mode is None:
            result = function(*self.place(arguments))
        elif key in self._compiled:
            result = self._compiled[key](*self.place(arguments))
        else:
            witness = GraphWitness()
            compiled = self._compile(function, witness, arguments)
            compiled(*self.place(arguments))  # the witness needs a second call to be sure
            result = compiled(*self.place(arguments))
            self.graph_proved = not witness.fell_back
            if witness.fell_back:
                raise RanEagerly
            self._compiled[key] = compiled
        return tree_map(self.ops.to_numpy, result)

    def _compile(
        self, function: Callable[..., Any], witness: GraphWitness, arguments: tuple[Any, ...]
    ) -> Callable[..., Any]:
        backend: Any = self.ops.backend

        def witnessed(*tensors: Any) -> Any:
            if not isinstance(backend, Completed):  # which has a witness for each op
                witness.note(tensors[0])
            return function(*tensors)

        if self.mode not in backend.open_batch_modes:
            return self.ops.compile(witnessed, self.mode if backend.graph_modes else None)
        batched = tuple(i for i, value in enumerate(arguments) if getattr(value, "ndim", 0))
        compiled: Callable[..., Any] = backend.compile(witnessed, mode=self.mode, batched=batched)
        return compiled
