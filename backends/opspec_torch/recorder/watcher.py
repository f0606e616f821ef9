"""Record an unmodified torch model for `opspec compare`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from opspec.adapter_kit.bindings import translators
from opspec.adapter_kit.layers import abn_arguments
from opspec.ops import OPS
from opspec.trace import Trace
from opspec.trace.calls import INPUT, OUTPUT, Summary, loss_form
from opspec.trace.on_ops import watch_ops
from opspec.trace.recording import Gradients, Recording, Sighting, replaced
from opspec.trace.tensors import to_array
from opspec_torch.backend.adapter import BINDINGS
from opspec_torch.layers import functions

_TRANSLATORS = translators(BINDINGS)

# An autograd node, and which of its inputs.
Edge = tuple[Any, int]


@contextmanager
def record(model: torch.nn.Module) -> Iterator[Trace]:
    """Record each call of a spec op in the block, and its gradients if backward runs there too.

    Calls are named after the layers of `model`. Afterwards, `trace.save(path)` writes the file.
    """
    _check_model(model)
    recording = Recording(Summary(f"torch {torch.__version__}", outside={}), to_array)
    paths = {id(module): path for path, module in model.named_modules()}

    def enter(module: torch.nn.Module, args: Any) -> None:
        if id(module) in paths and recording.listening:
            recording.layers.append(paths[id(module)])
            if module is model:
                recording.boundary(INPUT, args)

    def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
        if id(module) in paths and recording.listening and recording.layers:
            if module is model:
                recording.boundary(OUTPUT, result)
            recording.layers.pop()

    with ExitStack() as stack:
        stack.callback(setattr, recording, "open", False)
        # Global hooks leave the model itself untouched, so it can be copied or saved meanwhile.
        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(register_module_forward_hook(leave, always_call=True))
        stack.enter_context(watch_ops(recording, lambda backend: backend.framework == "torch"))
        watcher = stack.enter_context(_Watcher(recording))
        for owner, name, wrap in (
            (functions, "activated", watcher.abn),
            (torch.overrides, "has_torch_function", watcher.unnoticed),
        ):
            stack.enter_context(replaced(owner, name, partial(wrap, getattr(owner, name))))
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
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        run = partial(func, *args, **kwargs)
        if not self.recording.listening:
            return run()
        sighting = _translate(func, args, kwargs)
        if sighting is None:
            with self.recording.paused():
                result, gradients = run(), None
        else:
            result, gradients = self._observe(sighting, run)
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        ours = self.recording.layers or func is torch.nn.functional.cross_entropy
        outside = gradients is None and ours and isinstance(first, torch.Tensor)
        # A lone integer is bookkeeping, such as a norm layer's count of batches.
        outside = outside and (first.ndim > 0 or first.is_floating_point())
        if outside and (name := _outside_name(func, args, kwargs)):
            self.recording.note(name)
        return result

    def abn(self, original: Callable[..., Any], x: torch.Tensor, *rest: Any, **options: Any) -> Any:
        """Our in-place layers call their kernels directly. A shard's statistics are not its own."""
        run = partial(original, x, *rest, **options)
        tensors, attrs = abn_arguments(x, rest, "NCHW")
        if not self.recording.listening or (options.get("group") is not None and attrs["training"]):
            return run()
        with self.recording.paused():
            return self._observe(Sighting("inplace_abn", tuple(tensors), attrs), run)[0]

    def unnoticed(self, has_torch_function: Callable[[Any], bool], tensors: Any) -> bool:
        """Attention layers ask this, and would leave their fused kernels if they saw a mode."""
        if torch.overrides._get_current_function_mode() is not self:
            return has_torch_function(tensors)
        with torch.overrides._pop_mode_temporarily():
            return has_torch_function(tensors)

    def _observe(self, sighting: Sighting, run: Callable[[], Any]) -> tuple[Any, Gradients | None]:
        op, x = OPS[sighting.op].taking(len(sighting.tensors)), sighting.tensors[0]
        named = dict(zip(op.inputs, sighting.tensors, strict=True))
        # Read before the call: one that works in place moves its input on in the graph.
        edges = {name: _edge(named[name]) for name in op.differentiable}
        first_node = torch._C._autograd._get_sequence_nr()
        result, gradients = self.recording.observe(sighting, run)
        y = result[0] if isinstance(result, tuple) else result
        if gradients is None:
            return result, None
        if x.is_cuda and _allows_tf32(op.name):
            self.recording.declare("tf32")
        if x.is_cuda and op.name == "conv2d":
            self.recording.declare("winograd")
        # Writing into a view rewrites its base's history, where this call has no node of its own.
        own_node = y.grad_fn is not None and y.grad_fn._sequence_nr() >= first_node
        if own_node and not (y is x and x._is_view()):
            _watch_incoming(y, y.grad_fn, gradients)
            _watch_gradients(y.grad_fn, edges, first_node, gradients)
        return result, gradients


def _translate(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sighting | None:
    try:
        translator = _TRANSLATORS.get(function)
        return translator(*args, **kwargs) if translator else None
    except (TypeError, AttributeError, IndexError):  # another overload, or torch's to refuse
        return None


def _allows_tf32(op: str) -> bool:
    backends: Any = torch.backends
    settings = {"conv2d": backends.cudnn.conv, "linear": backends.cuda.matmul}
    return op in settings and settings[op].fp32_precision == "tf32"


def _edge(tensor: object) -> Edge | None:
    if not (isinstance(tensor, torch.Tensor) and tensor.requires_grad and torch.is_grad_enabled()):
        return None
    return (tensor, 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _reaches(link: Edge, edge: Edge | None) -> bool:
    node, slot = link
    if edge is None or node is None:
        return False
    if node.name() == "ToCopyBackward0" and node is not edge[0]:
        # Autocast shares one cast of a weight between calls, so listen before it.
        return _reaches(node.next_functions[0], edge)
    return getattr(node, "variable", node) is edge[0] and slot == edge[1]


def _watch_incoming(y: torch.Tensor, node: Any, gradients: Gradients) -> None:
    # Once a view is overwritten, part of its gradient goes around this node.
    view, version = y.detach() if y._is_view() else None, y._version

    def hook(grads: Any) -> None:
        gradients.incoming(grads[0] if view is None or view._version == version else None)

    node.register_prehook(hook)


def _watch_gradients(
    root: Any, edges: dict[str, Edge | None], first_node: int, gradients: Gradients
) -> None:
    """Listen on the call's own nodes. A hook on an input would hear all of its consumers."""
    places: dict[str, list[Edge]] = {name: [] for name in edges}
    nodes = [root]
    for node in nodes:
        for slot, link in enumerate(node.next_functions):
            names = [name for name, edge in edges.items() if _reaches(link, edge)]
            for name in names:
                places[name].append((node, slot))
            inner = link[0] is not None and not hasattr(link[0], "variable")
            if inner and not names and link[0]._sequence_nr() >= first_node:
                nodes += [] if link[0] in nodes else [link[0]]
    for name, found in places.items():
        if len(found) == 1:
            node, slot = found[0]
            node.register_hook(partial(_pass_on, gradients, name, slot))


def _pass_on(gradients: Gradients, name: str, slot: int, outgoing: Any, incoming: Any) -> None:
    gradients.outgoing(name, outgoing[slot])


def _outside_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """What to call a function outside the spec. None for a dropout that is switched off."""
    name = getattr(function, "__name__", "function").strip("_")
    if function is torch.nn.functional.cross_entropy:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        reduction, smoothing = given.get("reduction", "mean"), given.get("label_smoothing", 0)
        soft = given["target"].is_floating_point()
        return loss_form(reduction, smoothing, given.get("weight") is not None, soft)
    if "dropout" in name:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        active = given.get("p", 0.5) > 0 and given.get("training", given.get("train", True))
        return "dropout" if active else None
    return None if name in ("get", "detach", "contiguous") else name
