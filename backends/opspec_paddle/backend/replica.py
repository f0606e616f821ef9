"""A private copy of a user's `Layer`, which runs in dygraph or as a static graph."""

import copy
import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.jit.dy2static.program_translator import ProgramTranslator

from opspec.adapter_kit.replica import (
    INPUT_OF,
    OUTPUT_OF,
    Arrays,
    Kind,
    Label,
    Pass,
    Replica,
    Taps,
    labelled,
    numbers_in,
    overwritten,
    tensors_in,
    with_tensors,
)
from opspec.runtime.frameworks import framework_of
from opspec.runtime.trees import tree_map
from opspec.spec.dtypes import FLOATS
from opspec.trace import Trace
from opspec.trace.recording import replaced
from opspec_paddle.backend.arrays import dtype_name
from opspec_paddle.backend.base import Backend
from opspec_paddle.recorder.custom_gradients import spelled_gradients
from opspec_paddle.recorder.watcher import record

Probes = dict[str, Tensor]
# The package has a function of the same name.
_AUTOCAST: Any = importlib.import_module("paddle.amp.auto_cast")


class Compiler(NamedTuple):
    """Options for `to_static`, or the user's own way to compile the model."""

    options: dict[str, Any]
    of_model: Callable[[paddle.nn.Layer], Any] | None
    autocasts: bool = False


class PaddleReplica(Replica):
    def __init__(
        self,
        user: Any,
        compiler: Compiler | None = None,
        *,
        tapped: bool = False,
        in_float64: bool = False,
    ) -> None:
        # A used optimiser files its learning rate under a Program, which cannot be copied.
        memo = {id(program): program for program in getattr(user[1], "_learning_rate_map", ())}
        self._originals = [p for p in user[0].parameters() if not p.stop_gradient]
        self._model, self._optimizer, self._loss_of = copy.deepcopy(user, memo)
        for original in user[0].parameters():
            # A copy is renamed, and the optimiser finds its state and its rules by name.
            twin = memo[id(original)]
            twin.name, twin.stop_gradient = original.name, original.stop_gradient
        self._compiler, self._in_float64 = compiler, in_float64
        if in_float64:
            self._model._to_impl(dtype="float64", floating_only=True)
        self._taps = Taps(lambda x: framework_of(x) == "paddle" and dtype_name(x) in FLOATS)
        for name, layer in self._model.named_sublayers(include_self=True):
            if not compiler and hasattr(layer.forward, "dygraph_function"):
                layer.forward = layer.forward.dygraph_function
            if tapped and name:
                _tap(layer, name, self._taps)
        self._entry = self._new_entry()
        self._direct: dict[str, Tensor] = {}

    def forward(
        self, step: Pass, probes: Probes | None = None, cuts: Arrays | None = None
    ) -> Arrays:
        self._taps.cuts = bool(cuts)
        autocasts = self._compiler and self._compiler.autocasts
        with self._prepared(step, probes) as inputs, _paired() if autocasts else nullcontext():
            before = self._inputs_of(step)
            for key, array in (cuts or {}).items():
                probe = self._probes[key.name]
                probe.set_value(Backend().from_numpy(array).astype(probe.dtype))
            self._outputs, seen = self._entry(inputs, self._probes)
        self._cut, self.numbers = seen if cuts else {}, numbers_in(self._outputs)
        if self._compiler and not ProgramTranslator().enable_to_static:
            raise AssertionError("to_static ran the model in dygraph: is enable_to_static off?")
        found = labelled(Kind.TAPPED, [(k, seen[k]) for k in (*self._probes, *seen) if k in seen])
        found |= labelled(Kind.OUTPUT, tensors_in(self._outputs).items())
        found |= labelled(Kind.BUFFER, _buffers(self._model).items())
        return _arrays(found | overwritten(inputs, before))

    def loss(self, step: Pass) -> Arrays:
        if self._loss_of is None:
            return {}
        twins = with_tensors(self._outputs, self._copy)
        self._model.clear_gradients(set_to_zero=False)
        # The loss may close over the user's own model.
        with paddle.set_grad_enabled(step.training), _frozen(self._originals):
            outputs = with_tensors(twins, paddle.clone)  # which the loss may write to
            loss = self._loss_of(outputs, with_tensors(step.target, self._copy))
        found = {Label(Kind.LOSS): loss}
        if step.training:
            loss.backward()
            # By the first of their names, as one tensor's gradient is sent back once.
            named = {id(x): (name, x.grad) for name, x in list(tensors_in(twins).items())[::-1]}
            found |= labelled(Kind.INCOMING, list(named.values())[::-1])
            # The loss may take the parameters directly too, as a penalty does.
            trained = self._trained().items()
            self._direct = {name: p.grad.clone() for name, p in trained if p.grad is not None}
        return _arrays(found)

    def backward(self, incoming: Arrays) -> Arrays:
        outputs = tensors_in(self._outputs) | self._cut
        pairs = [
            (y, Backend().from_numpy(grad).astype(y.dtype)._copy_to(y.place, True))
            for key, grad in incoming.items()
            if (y := outputs.get(key.name)) is not None and not y.stop_gradient
        ]
        wanted = labelled(Kind.TAPPED_GRADIENT, reversed(self._probes.items()))
        wanted |= labelled(Kind.GRADIENT, reversed(self._trained().items()))
        self._model.clear_gradients(set_to_zero=False)
        if pairs:
            paddle.autograd.backward([y for y, _ in pairs], [grad for _, grad in pairs])
        return _arrays({key: x.grad for key, x in wanted.items()})

    def update(self) -> Arrays:
        if self._optimizer is None:
            return {}
        trained = self._trained()
        for name, direct in self._direct.items():
            with paddle.enable_grad():
                paddle.autograd.backward([trained[name].clone()], [direct])
        self._optimizer.step()
        return _arrays(labelled(Kind.UPDATED, trained.items()))

    def load(self, other: "PaddleReplica") -> None:
        theirs = other._trained() | _buffers(other._model)
        for name, tensor in (self._trained() | _buffers(self._model)).items():
            if name in theirs and theirs[name].shape == tensor.shape:
                tensor.set_value(theirs[name].detach())

    def eager_copy(self, *, tapped: bool = False, in_float64: bool = False) -> "PaddleReplica":
        return PaddleReplica((self._model, None, None), tapped=tapped, in_float64=in_float64)

    def new_probes(self, step: Pass) -> Probes:
        with self._prepared(step, None) as inputs:
            _, seen = self._entry(inputs, {})
        probes = {name: paddle.zeros(x.shape, x.dtype) for name, x in seen.items()}
        for name, probe in probes.items():
            probe.stop_gradient = seen[name].stop_gradient
        return probes

    def record(
        self, step: Pass, probes: Probes | None, spells_gradients: bool, written: Sequence[str]
    ) -> Trace:
        taps, names = self._taps, list(probes or ())

        class Recorded(paddle.nn.Layer):  # type: ignore[misc]
            def forward(self, inputs: Any, zeros: list[Tensor]) -> list[Tensor]:
                outputs, _ = taps.around(self.model, inputs, dict(zip(names, zeros, strict=True)))
                ends = [*tensors_in(outputs).values(), *_buffers(self.model).values()]
                return ends + [tensors_in(inputs)[name] for name in written]

        entry = Recorded()
        entry.model = self._model
        spelling = spelled_gradients() if spells_gradients else nullcontext()
        with self._prepared(step, probes) as inputs, spelling, record(entry) as trace:
            entry(inputs, list(self._probes.values()))
        return trace

    def autocast_on_cpu(self, step: Pass) -> str | None:
        """The dtype that the model asks autocast for. On the CPU, only a graph obeys that."""
        asked, stock = [], _AUTOCAST.amp_guard

        def guard(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(stock).bind(*args, **kwargs).arguments
            if given.get("enable", True) and given.get("level") != "O0":
                asked.append(given.get("dtype", "float16").lower())
            return stock(*args, **kwargs)

        if paddle.get_device() == "cpu":
            with replaced(_AUTOCAST, "amp_guard", guard), self._prepared(step, None) as inputs:
                self._entry(inputs, {})
        return min(asked, default=None)

    def layers(self) -> Iterable[tuple[str, object]]:
        return list(self._model.named_sublayers(include_self=True))

    def _new_entry(self) -> Any:
        taps, compiler = self._taps, self._compiler
        own = compiler and compiler.of_model
        settings = {"full_graph": True, "backend": None} | (compiler.options if compiler else {})

        class Entry(paddle.nn.Layer):  # type: ignore[misc]
            def forward(self, inputs: Any, probes: Probes) -> Any:
                return taps.around(self.model, inputs, probes)

        entry = Entry()
        entry.model = own(self._model) if own else self._model
        return paddle.jit.to_static(entry, **settings) if compiler and not own else entry

    def _trained(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._model.named_parameters() if not p.stop_gradient}

    def _copy(self, tensor: Tensor) -> Tensor:
        twin = tensor.detach().clone()
        twin = twin.astype("float64") if self._in_float64 and twin.is_floating_point() else twin
        twin.stop_gradient = tensor.stop_gradient
        return twin

    def _inputs_of(self, step: Pass) -> Any:
        return with_tensors(step.inputs, lambda x: self._copy(x.detach()))

    @contextmanager
    def _prepared(self, step: Pass, probes: Probes | None) -> Iterator[Any]:
        """Gives a copy of the inputs. A model in training keeps the layers that its user froze."""
        if not step.training:
            self._entry.eval()
        elif not self._model.training:
            self._entry.train()
        self._probes: Probes = tree_map(self._copy, probes or {})
        inputs = self._inputs_of(step)
        usual, enabled = paddle.get_default_dtype(), ProgramTranslator().enable_to_static
        paddle.set_default_dtype("float64" if self._in_float64 else usual)
        # Some of the model's functions may be decorated with `to_static`.
        paddle.jit.enable_to_static(enabled and self._compiler is not None)
        paddle.seed(step.seed)
        try:
            with paddle.set_grad_enabled(step.training), self._without_autocast():
                yield inputs
        finally:
            paddle.set_default_dtype(usual)
            paddle.jit.enable_to_static(enabled)

    def _without_autocast(self) -> Any:
        """On float64 tensors, Paddle's autocast ends the process."""
        if not self._in_float64:
            return nullcontext()
        return replaced(_AUTOCAST, "amp_guard", lambda *_, **__: nullcontext())


def _buffers(model: paddle.nn.Layer) -> dict[str, Tensor]:
    """Batch norm keeps its statistics as parameters that take no gradient."""
    fixed = {name: p for name, p in model.named_parameters() if p.stop_gradient}
    return fixed | dict(model.named_buffers())


def _tap(layer: paddle.nn.Layer, name: str, taps: Taps) -> None:
    def before(_: object, args: Any) -> Any:
        return taps.through(INPUT_OF + name, args)

    def after(_: object, args: Any, output: Any) -> Any:
        return taps.through(OUTPUT_OF + name, output)

    layer.register_forward_pre_hook(paddle.jit.not_to_static(before))
    layer.register_forward_post_hook(paddle.jit.not_to_static(after))


def _paired() -> Any:
    """A bfloat16 product's backward pass ends the process unless it computes both gradients."""
    stock = paddle.framework.core.call_vjp

    def call_vjp(op: Any, inputs: Any, outputs: Any, grads: Any, stops: Any) -> Any:
        if op.name() not in ("pd_op.matmul", "pd_op.bmm"):
            return stock(op, inputs, outputs, grads, stops)
        both = stock(op, inputs, outputs, grads, [[False] for _ in stops])
        return [[None] if stop[0] else grad for grad, stop in zip(both, stops, strict=True)]

    return replaced(paddle.framework.core, "call_vjp", call_vjp)


@contextmanager
def _frozen(parameters: list[Tensor]) -> Iterator[None]:
    for parameter in parameters:
        parameter.stop_gradient = True
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.stop_gradient = False


def _arrays(tensors: dict[Label, Any]) -> Arrays:
    to_numpy = Backend().to_numpy
    return {name: to_numpy(x) for name, x in tensors.items() if x is not None}
