"""Record an unmodified Paddle model for `opspec compare`."""

import inspect
from collections.abc import Callable, Iterable, Iterator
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
from opspec.trace.passes import Passes
from opspec.trace.recording import Recording, Seen, Sighting, replaced
from opspec.trace.tensors import to_array
from opspec.trace.values import Weight
from opspec_paddle.backend.adapter import BINDINGS
from opspec_paddle.ops.classifier import seen_cross_entropy
from opspec_paddle.recorder.autodiff import PaddleAutodiff
from opspec_paddle.recorder.gradients import watch_op
from opspec_paddle.recorder.imported import imported_kernels
from opspec_paddle.recorder.lowered import KERNELS, Lowered, tensors_in

# These methods go straight to C++, past `_C_ops`.
_METHODS: tuple[str, ...] = (
    "clone",
    "detach",
    "detach_",
    "contiguous",
    "copy_",
    "_copy_to",
    "_getitem_dygraph",
)
_METHODS += ("_setitem_dygraph", *(name for name in KERNELS if name.startswith("__")))
# The activations that a layer's `act` argument runs as older kernels.
_LEGACY = {name: name for name in ("relu", "relu6", "sigmoid", "tanh", "silu", "swish")}
_LEGACY["hard_swish"] = "hardswish"
_CUSTOM = "_run_custom_op"
_INTO_PYTHON = {"numpy": "numpy", "_getitem_from_offset": "item"}


@contextmanager
def record(model: paddle.nn.Layer) -> Iterator[Trace]:
    """Record all that the model computes in the block, and the gradients if backward runs there.

    Calls are named after the layers of `model`. Afterwards, `trace.save(path)` writes the file.
    """
    _check_model(model)
    autodiff = PaddleAutodiff()
    recording = Recording(Summary(f"paddle {paddle.__version__}", outside={}), to_array, autodiff)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        recording.values.weights.setdefault(id(tensor), Weight(tensor, name))
    passes = Passes(recording, dict(model.named_sublayers(include_self=True)))
    with ExitStack() as stack:
        stack.callback(setattr, recording, "open", False)
        stack.callback(autodiff.close)
        stack.enter_context(_all_replaced(_Watcher(recording, passes, autodiff).wrappers()))
        stack.enter_context(passes.followed(paddle.nn.Layer, "__call__"))
        stack.enter_context(watch_ops(recording, lambda backend: backend.framework == "paddle"))
        yield recording.trace


@contextmanager
def _all_replaced(wrappers: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """As `replaced`, which is too slow for thousands."""
    changes = [(owner, name, getattr(owner, name), new) for owner, name, new in wrappers]
    try:
        for owner, name, _, new in changes:
            setattr(owner, name, new)
        yield
    finally:
        for owner, name, original, _ in changes:
            setattr(owner, name, original)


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
    def __init__(self, recording: Recording, passes: Passes, autodiff: PaddleAutodiff) -> None:
        self.recording, self.passes, self.autodiff = recording, passes, autodiff
        self.added_axes: list[int] = []
        # What to call the function that is running, where its kernels' names would say less.
        self.function = ""

    def wrappers(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        found = translators(BINDINGS)
        del found["concat"]  # a hook on its node cannot hand a list of gradients back
        found["pad3d"] = partial(lambda seen, *args: seen(self.added_axes, *args), found["pad3d"])
        for module, name, kernel in imported_kernels():
            yield module, name, self._wrap(getattr(module, name), kernel, found.get(kernel))
        # A recurrent layer's `coalesce_tensor` only moves its weights into one block.
        for owner in (paddle._C_ops, paddle._legacy_C_ops):
            for name, value in vars(owner).items():
                if callable(value) and name[0] != "_" and name != "coalesce_tensor":
                    current = owner is paddle._C_ops
                    kernel = name if current else _LEGACY.get(name, f"legacy {name}")
                    yield owner, name, self._wrap(value, kernel, found.get(kernel))
        yield paddle._C_ops, _CUSTOM, self._wrap(getattr(paddle._C_ops, _CUSTOM), _CUSTOM, None)
        for name in _METHODS:
            translator = found.pop(f"Tensor.{name}", None)
            wrapper = self._wrap(getattr(paddle.Tensor, name), name, translator)
            yield paddle.Tensor, name, _as_method(wrapper)
        for path, translator in found.items():
            module, dot, name = path.rpartition(".")
            if dot:
                owner = attrgetter(module)(paddle)
                yield owner, name, self._wrap(getattr(owner, name), name, translator, False)
        for name, shown in _INTO_PYTHON.items():
            yield paddle.Tensor, name, self._escape(getattr(paddle.Tensor, name), shown)
        engine = paddle.base.core.eager
        for name in ("run_backward", "run_partial_grad"):
            yield engine, name, partial(self._backward, getattr(engine, name))

    def _backward(self, original: Any, roots: Any, *rest: Any) -> Any:
        """Every backward pass comes here. One that returns its gradients is an opaque function."""
        recording = self.recording
        if not recording.listening:
            return original(roots, *rest)
        self.passes.before_backward()
        with recording.paused():
            with paddle.enable_grad():
                taken = self.autodiff.taken(roots)
            found = original(taken, *rest)
            results = list(tensors_in(found))
            if results and (recording.layers or not all(x.stop_gradient for x in results)):
                named = {f"x{n}": x for n, x in enumerate(tensors_in(roots))}
                Seen(recording, "grad", named).opaque(results)
        return found

    def _escape(self, original: Any, name: str) -> Callable[..., Any]:
        def wrapper(tensor: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
            if self.recording.listening:
                with self.recording.paused():
                    self.recording.escaped(name, tensor)
            return original(tensor, *args, **kwargs)

        return wrapper

    def _wrap(
        self, function: Any, name: str, translator: Translator | None, is_kernel: bool = True
    ) -> Callable[..., Any]:
        """No closure: thousands of those would set off a full garbage collection."""
        return partial(self._call, function, name, translator, is_kernel)

    def _call(
        self,
        function: Any,
        name: str,
        translator: Translator | None,
        is_kernel: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        recording = self.recording
        if not recording.listening or not paddle.in_dynamic_mode():
            return function(*args, **kwargs)
        original = partial(self._run, function, name)
        with recording.paused():
            shown = self.function or _function_name(name, args, kwargs)
            sighting = _translate(translator, args, kwargs)
            self.added_axes = list(args[1]) if name == "unsqueeze" and _is_list(args[1:2]) else []
            if sighting and (seen := recording.see(sighting, shown)):
                return self._observe(sighting, seen, original(*args, **kwargs))
            if is_kernel and recording.concerns(tensors_in([*args, *kwargs.values()])):
                lowered = Lowered(recording, name, shown, args, kwargs)
                return lowered.record(original, self.autodiff.taken)
        with replaced(self, "function", shown if name == LOSS else self.function):
            return function(*args, **kwargs)

    def _run(self, function: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """With a stand-in for each output whose arriving gradient is listened to."""
        taken = self.autodiff.taken
        in_place = (name.endswith("_") and not name.endswith("__")) or name == "_setitem_dygraph"
        own = [x if in_place and not at else taken(x) for at, x in enumerate(args)]
        return function(*own, **{key: taken(x) for key, x in kwargs.items()})

    def _observe(self, sighting: Sighting, seen: Seen, result: Any) -> Any:
        if gradients := self.recording.observe(sighting, seen, result):
            y = next(tensors_in(result))
            if sighting.op in ("conv2d", "conv_transpose2d") and y.place.is_gpu_place():
                self.recording.declare("tf32", "winograd", "fft")  # cuDNN's defaults
            if is_followed(y):
                watch_op(sighting, y, gradients)
        return result


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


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
    if name == _CUSTOM:
        return str(args[0])
    return name.strip("_").removesuffix("_dygraph")
