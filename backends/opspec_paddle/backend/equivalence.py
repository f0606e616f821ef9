"""Check from a test that a user's own `Layer` trains the same in dygraph and as a static graph."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ProgramTranslator

from opspec.adapter_kit import equivalence
from opspec.adapter_kit.equivalence import Agreement, Arrays, Kind, Label, Seen, labelled
from opspec.runtime.frameworks import constant_like, framework_of
from opspec.runtime.trees import leaves, tree_map
from opspec.trace.recording import replaced
from opspec_paddle.backend.arrays import dtype_name
from opspec_paddle.backend.base import Backend


def assert_modes_agree(
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer,
    loss: Callable[[Any, Any], paddle.Tensor],
    batches: Iterable[Any],
) -> Agreement:
    """Train copies of `model` in dygraph and under `to_static`, a step for each `(inputs, target)`.

    Every step compares the outputs, `loss(outputs, target)`, buffers, gradients and updated
    parameters; eval mode comes last. A NaN, or a difference that is not rounding, raises
    `AssertionError` with the first layer's name. The model, the optimiser and the random state
    stay as they were.
    """
    __tracebackhide__ = True
    if not paddle.in_dynamic_mode():
        raise ValueError("call assert_modes_agree in dygraph: paddle.disable_static() first")
    optimised = {id(leaf) for leaf in leaves(optimizer._parameter_list)}
    if not any(id(p) in optimised and not p.stop_gradient for p in model.parameters()):
        raise ValueError("the optimizer holds no trainable parameter of this model")

    def make(graph: bool, dtype: str | None, watched: bool) -> _Replica:
        return _Replica((model, optimizer, loss), graph, dtype, watched)

    devices = {"cpu", paddle.get_device()}
    random = {device: paddle.get_rng_state(device) for device in devices}
    default_dtype = paddle.get_default_dtype()
    try:
        return equivalence.assert_agreement(make, batches, "dygraph", "to_static")
    finally:
        paddle.set_default_dtype(default_dtype)
        for device, state in random.items():
            paddle.set_rng_state(state, device)


def _entry(model: paddle.nn.Layer, graph: bool, watched: bool) -> Callable[..., Any]:
    """A function that calls the model, and also returns the watched layers' outputs."""
    seen: Seen[paddle.Tensor] = {}
    ran_eagerly = []

    def watcher(name: str) -> Any:
        def note(layer: object, inputs: object, output: object) -> None:
            equivalence.note_call(seen, name, [paddle.assign(x) for x in _tensors(output)])

        return paddle.jit.not_to_static(note)

    for name, layer in model.named_sublayers() if watched else ():
        layer.register_forward_post_hook(watcher(name))

    class Entry(paddle.nn.Layer):  # type: ignore[misc]
        def forward(self, args: Any, kwargs: Any) -> Any:
            ran_eagerly.append(paddle.in_dynamic_mode())
            seen.clear()
            outputs = self.model(*args, **kwargs)
            return outputs, seen.copy()

    entry = Entry()
    entry.model = model
    if graph:
        entry = paddle.jit.to_static(entry, full_graph=True, backend=None)

    def run(inputs: Any, training: bool) -> Any:
        if not training:
            entry.eval()
        # The model's own `forward` may be decorated with `to_static`.
        enabled = ProgramTranslator().enable_to_static
        paddle.jit.enable_to_static(enabled and graph)
        try:
            result = entry(*equivalence.split_inputs(inputs))
        finally:
            paddle.jit.enable_to_static(enabled)
        if graph and any(ran_eagerly):
            raise AssertionError("to_static ran the model in dygraph: is enable_to_static off?")
        return result

    return run


class _Replica(equivalence.Replica):
    narrows_scalars = True

    def __init__(self, user: Any, graph: bool, dtype: str | None, watched: bool) -> None:
        # A used optimiser files its learning rate under a Program, which cannot be copied.
        memo = {id(program): program for program in user[1]._learning_rate_map}
        self.originals = [p for p in user[0].parameters() if not p.stop_gradient]
        self.model, self.optimizer, self.loss_of = copy.deepcopy(user, memo)
        for original in user[0].parameters():
            # A copy is renamed, and the optimiser finds its state and its rules by name.
            twin = memo[id(original)]
            twin.name, twin.stop_gradient = original.name, original.stop_gradient
        self.dtype, self.default_dtype = dtype, dtype or paddle.get_default_dtype()
        for layer in (self.model, self.loss_of):
            if dtype and isinstance(layer, paddle.nn.Layer):
                layer._to_impl(dtype=dtype, floating_only=True)
        if not self.model.training:
            self.model.train()
        self.run = _entry(self.model, graph, watched)

    def forward(self, batch: Any, seed: int, training: bool) -> Arrays:
        inputs, target = tree_map(self._copy, tuple(batch))
        paddle.seed(seed)
        paddle.set_default_dtype(self.default_dtype)
        with paddle.set_grad_enabled(training):
            with _exact_scalars() if self.dtype == "float64" else nullcontext():
                outputs, seen = self.run(inputs, training)
            with _frozen(self.originals):  # the loss may close over the user's own model
                self.loss = self.loss_of(outputs, target)
        # Batch norm keeps its statistics as parameters that take no gradient.
        fixed = [(name, p) for name, p in self.model.named_parameters() if p.stop_gradient]
        buffers = (*fixed, *self.model.named_buffers())
        return _arrays(equivalence.forward_results(seen, _tensors(outputs), buffers, self.loss))

    def backward(self) -> Arrays:
        self.model.clear_gradients(set_to_zero=False)
        self.loss.backward()
        return _arrays(labelled(Kind.GRADIENT, [(n, p.grad) for n, p in self._trained()[::-1]]))

    def update(self) -> Arrays:
        self.optimizer.step()
        return _arrays(labelled(Kind.UPDATED, self._trained()))

    def load(self, other: "_Replica") -> None:
        theirs = other.model.state_dict()
        for name, tensor in self.model.state_dict().items():
            tensor.set_value(theirs[name].astype(tensor.dtype))

    def _trained(self) -> list[tuple[str, Any]]:
        return [(name, p) for name, p in self.model.named_parameters() if not p.stop_gradient]

    def _copy(self, leaf: Any) -> Any:
        if not isinstance(leaf, paddle.Tensor):
            return leaf
        tensor = leaf.detach().clone()
        return tensor.astype(self.dtype) if self.dtype and tensor.is_floating_point() else tensor


def _exact_scalars() -> AbstractContextManager[None]:
    """A graph's `x * 0.2` is a `scale` by a float32, which would blunt the float64 comparison."""
    stock = paddle._C_ops.scale

    def scale(x: Any, factor: Any, bias: float, bias_last: bool) -> Any:
        in_graph = isinstance(x, paddle.pir.Value) and dtype_name(x) == "float64"
        if not in_graph or not isinstance(factor, (int, float)):
            return stock(x, factor, bias, bias_last)
        factor, bias = constant_like(factor, x), constant_like(bias, x)
        return x * factor + bias if bias_last else (x + bias) * factor

    return replaced(paddle._C_ops, "scale", scale)


@contextmanager
def _frozen(parameters: list[paddle.Tensor]) -> Iterator[None]:
    for parameter in parameters:
        parameter.stop_gradient = True
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.stop_gradient = False


def _tensors(tree: object) -> list[paddle.Tensor]:
    return [leaf for leaf in leaves(tree) if framework_of(leaf) == "paddle"]


def _arrays(tensors: dict[Label, Any]) -> Arrays:
    to_numpy = Backend().to_numpy
    return {name: to_numpy(x) for name, x in tensors.items() if x is not None}
