"""Record an unmodified torch model for `opspec compare`."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from opspec.adapter_kit.bindings import translators
from opspec.adapter_kit.layers import abn_arguments
from opspec.graph.symbols import constant
from opspec.trace import Trace
from opspec.trace.calls import Summary, loss_form
from opspec.trace.on_ops import watch_ops
from opspec.trace.passes import Passes
from opspec.trace.recording import Recording, Seen, Sighting, replaced
from opspec.trace.values import Weight
from opspec_torch.backend.adapter import BINDINGS
from opspec_torch.layers import functions
from opspec_torch.recorder.autodiff import TorchAutodiff
from opspec_torch.recorder.dispatch import Dispatcher, declare_accuracy, read
from opspec_torch.recorder.gradients import Listener

_TRANSLATORS = translators(BINDINGS)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_INTO_PYTHON = (Tensor.numpy, Tensor.tolist, Tensor.__array__)


@contextmanager
def record(model: torch.nn.Module) -> Iterator[Trace]:
    """Record all that the model computes in the block, and the gradients if backward runs there.

    Calls are named after the layers of `model`. Afterwards, `trace.save(path)` writes the file.
    """
    _check_model(model)
    autodiff = TorchAutodiff()
    recording = Recording(Summary(f"torch {torch.__version__}", outside={}), read, autodiff)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        recording.values.weights[id(tensor)] = Weight(tensor, name)
    watcher, passes = _Watcher(recording), Passes(recording, dict(model.named_modules()))
    with ExitStack() as stack:
        stack.callback(setattr, recording, "open", False)
        stack.callback(autodiff.close)
        stack.enter_context(watch_ops(recording, lambda backend: backend.framework == "torch"))
        for kind in {
            type(layer) for layer in model.modules() if isinstance(layer, LazyModuleMixin)
        }:
            unheard = recording.paused()(kind.initialize_parameters)
            stack.enter_context(replaced(kind, "initialize_parameters", unheard))
        stack.enter_context(passes.followed(torch.nn.Module, "_call_impl"))
        for owner, name, wrap in (
            (torch.autograd, "_engine_run_backward", partial(watcher.backward, passes, autodiff)),
            (functions, "activated", watcher.abn),
            (torch.overrides, "has_torch_function", watcher.unnoticed),
        ):
            stack.enter_context(replaced(owner, name, partial(wrap, getattr(owner, name))))
        stack.enter_context(watcher.dispatcher)
        stack.enter_context(watcher)
        yield recording.trace


def _check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"opspec_torch.record takes a torch.nn.Module, not {type(model).__name__}")
    for path, module in model.named_modules():
        compiled = hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
        if compiled or isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"{path or 'the model'} is compiled or scripted, which hides its calls: "
                "record the eager module"
            )


class _Watcher(TorchFunctionMode):
    """Takes each function that is one op, and leaves the others to the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording, self.dispatcher = recording, Dispatcher(recording)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, recording, dispatcher = kwargs or {}, self.recording, self.dispatcher
        run = partial(func, *args, **kwargs)
        in_optimiser = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.optim")
        unheard = not recording.listening or in_optimiser
        if func in _BACKWARD:
            return run()
        with dispatcher.absent():
            if func in _INTO_PYTHON and not unheard:
                recording.escaped(func.__name__.strip("_"), args[0])
            if unheard or func in _INTO_PYTHON:
                return run()
            name = _outer_name(func, args, kwargs)
            sighting = _translate(func, args, kwargs)
            if sighting and (observe := self._observer(sighting, name or func.__name__.strip("_"))):
                return observe(run)
        with replaced(dispatcher, "function", name):
            result = run()
        with dispatcher.absent():
            dispatcher.settle()
            if func is torch._pad_packed_sequence:  # it writes the lengths with no operator
                recording.moved(func.__name__, None, [(result[1], constant(result[1].tolist()))])
        return result

    def backward(
        self,
        passes: Passes,
        autodiff: TorchAutodiff,
        engine: Callable[..., Any],
        roots: Sequence[Any],
        grads: Sequence[Any],
        *rest: Any,
        **options: Any,
    ) -> Any:
        """Every backward pass comes here. One that returns its gradients is an opaque function."""
        recording, run = self.recording, partial(engine, roots, grads, *rest, **options)
        if not recording.listening:
            return run()
        passes.before_backward()
        with self.dispatcher.absent(), torch._C.DisableTorchFunction():
            with autodiff.arriving(roots, grads):
                found = run()
            results = [x for x in found or () if x is not None]
            if results and (recording.layers or any(x.requires_grad for x in results)):
                named = {f"x{n}": x for n, x in enumerate(roots) if isinstance(x, Tensor)}
                Seen(recording, "autograd.grad", named).opaque(results)
        return found

    def abn(self, original: Callable[..., Any], x: Tensor, *rest: Any, **options: Any) -> Any:
        """Our in-place layers call their kernels directly. A shard's statistics are not its own."""
        run = partial(original, x, *rest, **options)
        tensors, attrs = abn_arguments(x, rest, "NCHW")
        if not self.recording.listening or (options.get("group") is not None and attrs["training"]):
            return run()
        with self.dispatcher.absent():
            observe = self._observer(Sighting("inplace_abn", tuple(tensors), attrs), "inplace_abn")
            return observe(run) if observe else run()

    def unnoticed(self, has_torch_function: Callable[[Any], bool], tensors: Any) -> bool:
        """Attention layers ask this, and would leave their fused kernels if they saw a mode."""
        if torch.overrides._get_current_function_mode() is not self:
            return has_torch_function(tensors)
        with torch.overrides._pop_mode_temporarily():
            return has_torch_function(tensors)

    def _observer(self, sighting: Sighting, function: str) -> Callable[..., Any] | None:
        """What runs and records the call, unless the op does not cover it after all."""
        named, recording = sighting.named, self.recording
        if any(not isinstance(x, Tensor) or x.is_nested or x.is_complex() for x in named.values()):
            return None
        if (seen := recording.see(sighting, function)) is None:
            return None

        def observe(run: Callable[[], Any]) -> Any:
            listener = Listener({n: named.get(n) for n in sighting.spec.differentiable})
            result = run()
            if gradients := recording.observe(sighting, seen, result):
                y = result[0] if isinstance(result, tuple) else result
                declare_accuracy(recording, sighting.op, y)
                listener.listen(y, gradients)
            return result

        return observe


def _translate(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sighting | None:
    try:
        translator = _TRANSLATORS.get(function) if kwargs.get("out") is None else None
        return translator(*args, **kwargs) if translator else None
    except (TypeError, AttributeError, IndexError):  # another overload, or torch's to refuse
        return None


def _outer_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if function is torch.nn.functional.cross_entropy:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        reduction, smoothing = given.get("reduction", "mean"), given.get("label_smoothing", 0)
        soft = given["target"].is_floating_point()
        return loss_form(reduction, smoothing, given.get("weight") is not None, soft)
    return "dropout" if "dropout" in getattr(function, "__name__", "") else ""
