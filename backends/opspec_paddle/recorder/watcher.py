"""Record an unmodified Paddle model for `opspec compare`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import paddle

from opspec.adapter_kit.bindings import Translator, translators
from opspec.runtime.frameworks import is_followed
from opspec.trace import Trace
from opspec.trace.calls import LOSS, Summary, loss_form
from opspec.trace.on_ops import watch_ops
from opspec.trace.recording import Recording, Seen, Sighting, replaced
from opspec.trace.tensors import to_array
from opspec.trace.values import Weight
from opspec_paddle.backend.adapter import BINDINGS
from opspec_paddle.ops.classifier import seen_cross_entropy
from opspec_paddle.recorder.gradients import watch_op
from opspec_paddle.recorder.lowered import KERNELS, Lowered, tensors_in

# These methods go straight to C++, past `_C_ops`.
_METHODS: tuple[str, ...] = (
    "clone",
    "detach",
    "contiguous",
    "copy_",
    "_copy_to",
    "_getitem_dygraph",
)
_METHODS += ("_setitem_dygraph", *(name for name in KERNELS if name.startswith("__")))
_INTO_PYTHON = {"numpy": "numpy", "_getitem_from_offset": "item"}


@contextmanager
def record(model: paddle.nn.Layer) -> Iterator[Trace]:
    """Record all that the model computes in the block, and the gradients if backward runs there.

    Calls are named after the layers of `model`. Afterwards, `trace.save(path)` writes the file.
    """
    _check_model(model)
    recording = Recording(Summary(f"paddle {paddle.__version__}", outside={}), to_array)
    paths = {id(layer): path for path, layer in model.named_sublayers(include_self=True)}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        recording.values.weights[id(tensor)] = Weight(tensor, name, not tensor.stop_gradient)
    with ExitStack() as stack:
        stack.callback(setattr, recording, "open", False)
        for owner, name, wrapper in list(_Watcher(recording).wrappers()):
            stack.enter_context(replaced(owner, name, wrapper))
        call = recording.layer_call(paddle.nn.Layer.__call__, model, paths)
        stack.enter_context(replaced(paddle.nn.Layer, "__call__", call))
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
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.added_axes: list[int] = []
        # What to call the function that is running, where its kernels' names would say less.
        self.function = ""

    def wrappers(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        found = translators(BINDINGS)
        found["pad3d"] = partial(lambda seen, *args: seen(self.added_axes, *args), found["pad3d"])
        for owner in (paddle._C_ops, paddle._legacy_C_ops):
            for name, value in vars(owner).items():
                if callable(value) and not name.startswith("_"):
                    current = owner is paddle._C_ops
                    kernel = name if current else f"legacy {name}"
                    yield owner, name, self._wrap(value, kernel, found.get(kernel))
        for name in _METHODS:
            translator = found.pop(f"Tensor.{name}", None)
            yield paddle.Tensor, name, self._wrap(getattr(paddle.Tensor, name), name, translator)
        for path, translator in found.items():
            module, dot, name = path.rpartition(".")
            if dot:
                owner = attrgetter(module)(paddle)
                yield owner, name, self._wrap(getattr(owner, name), name, translator, False)
        for name, shown in _INTO_PYTHON.items():
            yield paddle.Tensor, name, self._escape(getattr(paddle.Tensor, name), shown)
        for owner, name in (
            (paddle.Tensor, "backward"),
            (paddle.autograd, "backward"),
            (paddle, "grad"),
        ):
            yield owner, name, self.recording.paused()(getattr(owner, name))

    def _escape(self, original: Any, name: str) -> Callable[..., Any]:
        def wrapper(tensor: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
            if self.recording.listening:
                with self.recording.paused():
                    self.recording.escaped(name, tensor)
            return original(tensor, *args, **kwargs)

        return wrapper

    def _wrap(
        self, original: Any, name: str, translator: Translator | None, is_kernel: bool = True
    ) -> Callable[..., Any]:
        recording = self.recording

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            run = partial(original, *args, **kwargs)
            if not recording.listening or not paddle.in_dynamic_mode():
                return run()
            with recording.paused():
                function = self.function or _function_name(name, args, kwargs)
                sighting = _translate(translator, args, kwargs)
                self.added_axes = (
                    list(args[1]) if name == "unsqueeze" and _is_list(args[1:2]) else []
                )
                if sighting and (seen := recording.see(sighting, function)):
                    return self._observe(sighting, seen, run())
                if is_kernel and recording.concerns(tensors_in([*args, *kwargs.values()])):
                    return Lowered(recording, name, function, args, kwargs).record(original)
            with replaced(self, "function", function if name == LOSS else self.function):
                return run()

        return wrapper

    def _observe(self, sighting: Sighting, seen: Seen, result: Any) -> Any:
        if gradients := self.recording.observe(sighting, seen, result):
            y = next(tensors_in(result))
            if sighting.op in ("conv2d", "conv_transpose2d") and y.place.is_gpu_place():
                self.recording.declare("tf32", "winograd", "fft")  # cuDNN's defaults
            if is_followed(y):
                watch_op(sighting, y, gradients)
        return result


def _is_list(values: tuple[Any, ...]) -> bool:
    return len(values) == 1 and isinstance(values[0], (list, tuple))


def _translate(
    translator: Translator | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Sighting | None:
    try:
        return translator(*args, **kwargs) if translator and kwargs.get("out") is None else None
    except (TypeError, AttributeError, IndexError, ValueError):  # Paddle's to refuse
        return None


def _function_name(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if name == LOSS:
        names = inspect.signature(seen_cross_entropy).parameters
        given = dict(zip(names, args, strict=False)) | kwargs
        reduction, smoothing = given.get("reduction", "mean"), given.get("label_smoothing", 0)
        soft = given.get("soft_label", False)
        return loss_form(reduction, smoothing, given.get("weight") is not None, soft)
    return name.strip("_").removesuffix("_dygraph")
