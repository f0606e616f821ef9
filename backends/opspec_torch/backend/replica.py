"""A private copy of a user's `Module`, which runs eagerly or as a graph."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from opspec.adapter_kit.replica import (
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
from opspec.trace import Trace
from opspec_torch.backend.base import Backend
from opspec_torch.recorder.custom_gradients import spelled_gradients
from opspec_torch.recorder.watcher import record

Probes = dict[str, Tensor]


class Compiler(NamedTuple):
    """Compiles our entry for some example arguments, or else the user's model itself."""

    name: str
    of_entry: Callable[[torch.nn.Module, tuple[Any, ...]], Callable[..., Any]] | None = None
    of_model: Callable[[torch.nn.Module], Callable[..., Any]] | None = None


class _Entry(torch.nn.Module):
    """Returns the model's outputs, what the taps saw, and whether it was traced."""

    def __init__(self, model: Callable[..., Any], taps: Taps) -> None:
        super().__init__()
        self.model = model
        # A function, as export refuses tensors that appear in an attribute.
        self.taps: Callable[[], Taps] = lambda: taps

    def forward(self, inputs: Any, probes: Probes) -> tuple[Any, Probes, bool]:
        outputs, seen = self.taps().around(self.model, inputs, probes)
        return outputs, seen, torch.compiler.is_compiling()


class _Recorded(_Entry):
    written: Sequence[str] = ()

    def forward(self, inputs: Any, probes: list[Tensor], names: list[str]) -> Any:  # type: ignore[override]
        outputs, _ = self.taps().around(self.model, inputs, dict(zip(names, probes, strict=True)))
        written = [tensors_in(inputs)[name] for name in self.written]
        return [*tensors_in(outputs).values(), *self.get_submodule("model").buffers(), *written]


class TorchReplica(Replica):
    def __init__(
        self,
        user: Any,
        compiler: Compiler | None = None,
        *,
        tapped: bool = False,
        in_float64: bool = False,
    ) -> None:
        # Computed attributes, such as a normalised weight, cannot be deep-copied.
        held = tensors_in([vars(module) for module in user[0].modules()]).values()
        memo = {id(x): x.detach().clone() for x in held if not x.is_leaf}
        model, self._optimizer, self._loss_of = copy.deepcopy(user, memo)
        self._model, self._compiler, self._in_float64 = _uncompiled(model), compiler, in_float64
        if in_float64:
            self._model.double()
        self._taps = Taps(lambda x: isinstance(x, Tensor) and x.is_floating_point())
        for name, module in self._model.named_modules() if tapped else ():
            if name:
                _tap(module, name, self._taps)
        own = compiler and compiler.of_model
        self._entry = _Entry(own(self._model) if own else self._model, self._taps)
        self._graphs: dict[str, Callable[..., Any]] = {}
        self._direct: list[Tensor | None] = []

    def forward(
        self, step: Pass, probes: Probes | None = None, cuts: Arrays | None = None
    ) -> Arrays:
        self._taps.cuts = bool(cuts)
        with self._prepared(step, probes) as inputs:
            before = self._inputs_of(step)
            for key, array in (cuts or {}).items():
                self._probes[key.name].detach().copy_(Backend().from_numpy(array))
            run = self._graph if self._compiler else self._eagerly
            self._outputs, seen = run(step, inputs, self._probes)
        self._cut, self.numbers = seen if cuts else {}, numbers_in(self._outputs)
        found = labelled(Kind.TAPPED, seen.items())
        found |= labelled(Kind.OUTPUT, tensors_in(self._outputs).items())
        found |= labelled(Kind.BUFFER, self._model.named_buffers())
        return _arrays(found | overwritten(inputs, before))

    def loss(self, step: Pass) -> Arrays:
        if self._loss_of is None:
            return {}
        twins = with_tensors(self._outputs, self._copy)
        # By the first of their names, as one tensor's gradient is sent back once.
        named = {id(x): (name, x) for name, x in list(tensors_in(twins).items())[::-1]}
        followed = dict(x for x in list(named.values())[::-1] if x[1].requires_grad)
        with torch.set_grad_enabled(step.training):
            outputs = with_tensors(twins, torch.clone)  # which the loss may write to
            loss = self._loss_of(outputs, with_tensors(step.target, self._copy))
        found = {Label(Kind.LOSS): loss}
        if step.training:
            # The loss may take the parameters directly too, as a penalty does.
            wanted = [*followed.values(), *self._trained().values()]
            gradients = torch.autograd.grad(loss, wanted, retain_graph=True, allow_unused=True)
            found |= labelled(Kind.INCOMING, zip(followed, gradients, strict=False))
            self._direct = list(gradients[len(followed) :])
        return _arrays(found)

    def backward(self, incoming: Arrays) -> Arrays:
        outputs = tensors_in(self._outputs) | self._cut
        pairs = [
            (y, Backend().from_numpy(grad).to(y))
            for key, grad in incoming.items()
            if (y := outputs.get(key.name)) is not None and y.requires_grad
        ]
        wanted = labelled(Kind.TAPPED_GRADIENT, reversed(self._probes.items()))
        wanted |= labelled(Kind.GRADIENT, reversed(self._trained().items()))
        self._model.zero_grad()
        if pairs:
            ys, grads = zip(*pairs, strict=True)
            # Checkpoints that are reentrant refuse a list of inputs.
            torch.autograd.backward(ys, grads)
        return _arrays({key: x.grad for key, x in wanted.items()})

    def update(self) -> Arrays:
        if self._optimizer is None:
            return {}
        for parameter, direct in zip(self._trained().values(), self._direct, strict=True):
            if direct is not None:
                parameter.grad = direct if parameter.grad is None else parameter.grad + direct
        self._optimizer.step()
        return _arrays(labelled(Kind.UPDATED, self._model.named_parameters()))

    def load(self, other: "TorchReplica") -> None:
        theirs = dict((*other._model.named_parameters(), *other._model.named_buffers()))
        with torch.no_grad():
            for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
                if name in theirs and theirs[name].shape == tensor.shape:
                    tensor.copy_(theirs[name])

    def eager_copy(self, *, tapped: bool = False, in_float64: bool = False) -> "TorchReplica":
        return TorchReplica((self._model, None, None), tapped=tapped, in_float64=in_float64)

    def new_probes(self, step: Pass) -> Probes:
        with self._prepared(step, None) as inputs:
            _, seen = self._eagerly(step, inputs, {})
        return {k: torch.zeros_like(x, requires_grad=x.requires_grad) for k, x in seen.items()}

    def record(
        self, step: Pass, probes: Probes | None, spells_gradients: bool, written: Sequence[str]
    ) -> Trace:
        entry = _Recorded(self._model, self._taps)
        entry.written = written
        with (
            self._prepared(step, probes) as inputs,
            _no_compiler(),
            spelled_gradients() if spells_gradients else nullcontext(),
            record(entry) as trace,
        ):
            entry(inputs, list(self._probes.values()), list(self._probes))
        return trace

    def layers(self) -> Iterable[tuple[str, object]]:
        return list(self._model.named_modules())

    def _trained(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._model.named_parameters() if p.requires_grad}

    def _copy(self, tensor: Tensor) -> Tensor:
        dtype = torch.float64 if self._in_float64 and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    def _inputs_of(self, step: Pass) -> Any:
        return with_tensors(step.inputs, lambda x: self._copy(x.detach()))

    @contextmanager
    def _prepared(self, step: Pass, probes: Probes | None) -> Iterator[Any]:
        """Gives a copy of the inputs. A model in training keeps the layers that its user froze."""
        if not step.training or not self._model.training:
            self._model.train(step.training)
        self._probes: Probes = with_tensors(probes or {}, self._copy)
        inputs = self._inputs_of(step)
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64 if self._in_float64 else usual)
        torch.manual_seed(step.seed)
        try:
            with torch.set_grad_enabled(step.training):
                yield inputs
        finally:
            torch.set_default_dtype(usual)

    def _eagerly(self, step: Pass, *args: Any) -> Any:
        with _no_compiler():
            return self._entry(*args)[:2]

    def _graph(self, step: Pass, *args: Any) -> Any:
        assert self._compiler is not None
        name, of_entry, _ = self._compiler
        shapes = [x.shape for x in tensors_in(args).values()]
        key = f"{step.training} {shapes}" if name == "export" else ""
        if key not in self._graphs:
            self._graphs[key] = of_entry(self._entry, args) if of_entry else self._entry
        earlier = counters["graph_break"].copy()
        torch.manual_seed(step.seed)  # again, as tracing may have drawn
        outputs, seen, traced = self._graphs[key](*args)
        reasons = [text.strip().splitlines()[0] for text in counters["graph_break"] - earlier]
        self.graph_breaks = list(dict.fromkeys([*self.graph_breaks, *reasons]))
        if of_entry and not traced and not self.graph_breaks:
            raise AssertionError(f"{name} ran the model eagerly: is compiling disabled?")
        return outputs, seen


def _no_compiler() -> Any:
    """Some of the model's functions may be compiled."""
    return torch.compiler.set_stance("force_eager")


def _uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    module = getattr(module, "_orig_mod", module)
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _uncompiled(child)
    return module


def _tap(module: torch.nn.Module, name: str, taps: Taps) -> None:
    module.register_forward_pre_hook(
        lambda _, args, kwargs: taps.entering(name, args, kwargs), with_kwargs=True
    )
    module.register_forward_hook(lambda _, args, output: taps.through(OUTPUT_OF + name, output))


def _arrays(tensors: dict[Label, Any]) -> Arrays:
    to_numpy = Backend().to_numpy
    return {name: to_numpy(x.to_dense()) for name, x in tensors.items() if x is not None}
