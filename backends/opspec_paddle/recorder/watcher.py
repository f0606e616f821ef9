"""Record an unmodified Paddle model for `opspec compare`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import paddle

from opspec.adapter_kit.bindings import Translator, translators
from opspec.ops import OPS
from opspec.trace import Trace
from opspec.trace.calls import INPUT, LOSS, OUTPUT, Summary, loss_form
from opspec.trace.on_ops import watch_ops
from opspec.trace.recording import Gradients, Recording, Sighting, replaced
from opspec.trace.tensors import to_array
from opspec_paddle.backend.adapter import BINDINGS
from opspec_paddle.ops.classifier import seen_cross_entropy

# Operators go straight to C++, past `_C_ops`.
_OPERATORS = ("sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "matmul", "getitem")


@contextmanager
def record(model: paddle.nn.Layer) -> Iterator[Trace]:
    """Record each call of a spec op in the block, and its gradients if backward runs there too.

    Calls are named after the layers of `model`. Afterwards, `trace.save(path)` writes the file.
    """
    _check_model(model)
    recording = Recording(Summary(f"paddle {paddle.__version__}", outside={}), to_array)
    watcher = _Watcher(recording, model)
    with ExitStack() as stack:
        stack.callback(setattr, recording, "open", False)
        for owner, name, translator in watcher.targets():
            wrapper = watcher.wrap(getattr(owner, name), name, translator)
            stack.enter_context(replaced(owner, name, wrapper))
        stack.enter_context(replaced(paddle.nn.Layer, "__call__", watcher.layer_call()))
        stack.enter_context(watch_ops(recording, lambda backend: backend.framework == "paddle"))
        yield recording.trace


def _check_model(model: paddle.nn.Layer) -> None:
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"opspec_paddle.record takes a paddle.nn.Layer, not {type(model).__name__}")
    for path, layer in model.named_sublayers(include_self=True):
        static = hasattr(layer.forward, "dygraph_function") or not paddle.in_dynamic_mode()
        if static or isinstance(layer, paddle.jit.TranslatedLayer):
            raise TypeError(
                f"{path or 'the model'} runs as a static graph, which hides its calls: "
                "record the dygraph layer"
            )


class _Watcher:
    def __init__(self, recording: Recording, model: paddle.nn.Layer) -> None:
        self.recording, self.model = recording, model
        self.paths = {id(layer): path for path, layer in model.named_sublayers(include_self=True)}
        self.added_axes: list[int] = []

    def targets(self) -> Iterator[tuple[Any, str, Translator | None]]:
        found = translators(BINDINGS)
        pad3d = found["pad3d"]
        found["pad3d"] = lambda *args: pad3d(self.added_axes, *args)
        for name, value in list(vars(paddle._C_ops).items()):
            if callable(value) and not name.startswith("_"):
                yield paddle._C_ops, name, found.get(name)
        for path, translator in found.items():
            owner, dot, name = path.rpartition(".")
            if dot:
                yield attrgetter(owner)(paddle), name, translator
        for operator in _OPERATORS:
            yield paddle.Tensor, f"__{operator}__", None

    def layer_call(self) -> Callable[..., Any]:
        original, recording = paddle.nn.Layer.__call__, self.recording

        def call(layer: paddle.nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
            if id(layer) not in self.paths or not recording.listening:
                return original(layer, *args, **kwargs)
            recording.layers.append(self.paths[id(layer)])
            try:
                if layer is self.model:
                    recording.boundary(INPUT, args)
                result = original(layer, *args, **kwargs)
                if layer is self.model:
                    recording.boundary(OUTPUT, result)
                return result
            finally:
                recording.layers.pop()

        return call

    def wrap(self, function: Any, name: str, translator: Translator | None) -> Callable[..., Any]:
        recording = self.recording

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            run = partial(function, *args, **kwargs)
            if not recording.listening or not paddle.in_dynamic_mode():
                return run()
            with recording.paused():
                sighting = _translate(translator, args, kwargs)
                result, gradients = recording.observe(sighting, run) if sighting else (run(), None)
            self.added_axes = list(args[1]) if name == "unsqueeze" and _is_list(args[1:2]) else []
            if sighting is not None and gradients is not None:
                y = result[0] if isinstance(result, (tuple, list)) else result
                if sighting.op == "conv2d" and y.place.is_gpu_place():  # cuDNN's defaults
                    recording.declare("tf32")
                    recording.declare("winograd")
                if not y.stop_gradient and paddle.is_grad_enabled():
                    _watch_gradients(sighting, y, gradients)
            elif (recording.layers or name == LOSS) and (
                shown := _outside_name(name, args, kwargs)
            ):
                recording.note(shown)
            return result

        return wrapper


def _is_list(values: tuple[Any, ...]) -> bool:
    return len(values) == 1 and isinstance(values[0], (list, tuple))


def _translate(
    translator: Translator | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Sighting | None:
    try:
        return translator(*args, **kwargs) if translator else None
    except (TypeError, AttributeError, IndexError, ValueError):  # a form that is Paddle's to refuse
        return None


def _watch_gradients(sighting: Sighting, y: paddle.Tensor, gradients: Gradients) -> None:
    """Listen on the call's own nodes. A hook on an input would hear all of its consumers."""
    op = OPS[sighting.op].taking(len(sighting.tensors))

    def listen(node: Any, slots: tuple[str, ...]) -> None:
        def hook(outgoing: Any, incoming: Any) -> Any:
            for name, grad in zip(slots, outgoing, strict=False):
                if name in op.differentiable:
                    gradients.outgoing(name, grad)
            return outgoing

        if node is not None:
            node._register_post_hook(hook)

    # A node's hook comes too late for this: many kernels overwrite the incoming gradient.
    y.register_hook(gradients.incoming)
    names, node = sighting.order or op.inputs, y.grad_fn
    if op.name == LOSS:  # the mean is a kernel of its own
        node = node.next_functions[0]
    elif "bias" in names and node.name() == "AddGradNode":  # and so is adding a bias
        listen(node, ("", "bias"))
        node = node.next_functions[0]
    listen(node, names)


def _outside_name(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """What to call a kernel outside the spec. None for one that changes nothing."""
    if name == LOSS:
        names = inspect.signature(seen_cross_entropy).parameters
        given = dict(zip(names, args, strict=False)) | kwargs
        reduction, smoothing = given.get("reduction", "mean"), given.get("label_smoothing", 0)
        soft = given.get("soft_label", False)
        return loss_form(reduction, smoothing, given.get("weight") is not None, soft)
    if name == "dropout" and len(args) > 4:
        _, _, p, is_test, mode = args[:5]
        if is_test or p == 0:
            return None if p == 0 or mode == "upscale_in_train" else "dropout's downscaling"
    return None if name in ("squeeze", "unsqueeze") else name.strip("_")
