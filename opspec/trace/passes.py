"""Follow a model's layers, and record what enters and leaves each pass through it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from opspec.runtime.frameworks import framework_of, is_followed
from opspec.trace.builder import Origin
from opspec.trace.calls import CONSTANT, INPUT, OUTPUT, Node
from opspec.trace.containers import Leaf, leaves_of, may_hide_tensors
from opspec.trace.recording import Recording, replaced

_NO_RESULT = "the model's result"


class Passes:
    """A pass is a call, from outside, of the model, of one of its layers, or of a method of these.

    `layers` has each layer by its path, and the model under "".
    """

    def __init__(self, recording: Recording, layers: Mapping[str, object]) -> None:
        self._recording, self._layers = recording, layers
        self._paths = {id(layer): path for path, layer in layers.items()}
        self._first_node = 0
        # What the model last returned to one of its own methods, such as a training step.
        self._inner_result: Any = None
        self._has_outputs = False

    @contextmanager
    def followed(self, base: type, call: str) -> Iterator[None]:
        """`base` is the class of all layers, and `call` its method that runs one.

        Only classes are changed, so the model can be copied or saved meanwhile.
        """
        kinds = {kind for layer in self._layers.values() for kind in type(layer).__mro__}
        with ExitStack() as stack:
            stack.enter_context(replaced(base, call, self._layer_call(getattr(base, call))))
            for kind in kinds - set(base.__mro__):
                for name, method in list(vars(kind).items()):
                    own = name in ("forward", "__call__") or not hasattr(base, name)
                    special = name.startswith("__") and name != "__call__"
                    if own and not special and isinstance(method, FunctionType):
                        stack.enter_context(replaced(kind, name, self._method_call(method)))
            yield

    def before_backward(self) -> None:
        """A method that runs backward itself has the result of its `forward` as its output."""
        if self._recording.layers and self._inner_result is not None:
            self._leave(self._inner_result)

    def _layer_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(layer: object, /, *args: Any, **kwargs: Any) -> Any:
            layers, path = self._recording.layers, self._paths.get(id(layer))
            if path is None or not self._recording.listening:
                return original(layer, *args, **kwargs)
            if not layers:
                return self._run_pass(original, layer, args, kwargs, always=True)
            layers.append(path)
            try:
                result = original(layer, *args, **kwargs)
            finally:
                layers.pop()
            self._inner_result = self._inner_result if path else result
            return result

        return call

    def _method_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(layer: object, /, *args: Any, **kwargs: Any) -> Any:
            recording = self._recording
            if recording.layers or id(layer) not in self._paths or not recording.listening:
                return original(layer, *args, **kwargs)
            return self._run_pass(original, layer, args, kwargs, always=False)

        return call

    def _run_pass(
        self, original: Callable[..., Any], layer: object, args: Any, kwargs: Any, *, always: bool
    ) -> Any:
        """A method that computes nothing, as one that returns a setting, is not `always` a pass."""
        recording = self._recording
        recording.begin_pass()
        self._first_node, self._has_outputs = len(recording.graph.nodes), False
        recording.layers.append(self._paths[id(layer)])
        try:
            self._enter(args)
            self._enter(kwargs)
            result = original(layer, *args, **kwargs)
            if (always or self._nodes) and not self._has_outputs:
                self._leave(result)
            if not self._has_outputs and (always or any(node.is_call for node in self._nodes)):
                recording.summary.add_unseen(_NO_RESULT)
            return result
        finally:
            self._inner_result = None
            recording.layers.pop()

    @property
    def _nodes(self) -> list[Node]:
        return self._recording.graph.nodes[self._first_node :]

    def _enter(self, arguments: Any) -> None:
        recording, values = self._recording, self._recording.values
        with recording.paused():
            # By key, so that two models need not be given theirs in the same order.
            for name, tensor, in_object in leaves_of(arguments, by_key=True):
                array = recording.to_array(tensor)
                if array is None or (in_object and _is_foreign(tensor)):
                    continue
                if id(tensor) in values.weights:
                    continue
                feeds = {"x": x} if values.varies(tensor) and (x := values.passed(tensor)) else {}
                node = recording.graph.add(INPUT, self._origin(tensor), feeds)
                node.name = name
                values.assign(tensor, recording.graph.output(node, "y", array))
                values.totals.of_value(tensor, node)

    def _leave(self, result: Any) -> None:
        recording, self._inner_result = self._recording, None
        with recording.paused():
            found = [(leaf.value, self._output(leaf)) for leaf in leaves_of(result)]
            outputs = {id(tensor): (tensor, node) for tensor, node in found[::-1] if node}
            self._has_outputs |= bool(outputs)
            takers: dict[Any, int] = {}
            for node in self._nodes:
                for link in node.feeds.values():
                    takers[link] = takers.get(link, 0) + 1
            for tensor, node in outputs.values():  # a tensor that is returned twice counts once
                used = takers[node.feeds["x"]] > 1
                recording.values.totals.of_output(tensor, node, used_before=used)

    def _output(self, leaf: Leaf) -> Node | None:
        recording, (name, value, in_object) = self._recording, leaf
        graph, array = recording.graph, recording.to_array(value)
        if in_object and _is_foreign(value) and not recording.escapes:
            return None
        symbol = None if array is None else recording.values.passed(value)
        if symbol is None or array is None:
            if self._may_be_a_result(leaf):
                recording.summary.add_unseen(name or _NO_RESULT)
            return None
        if _is_foreign(value) and recording.escapes and graph.place(symbol).node.op == CONSTANT:
            recording.summary.add_unseen(name or _NO_RESULT)
            return None
        node = graph.add(OUTPUT, self._origin(value), {"x": symbol})
        node.name = name
        graph.output(node, "y", array)
        return node

    def _may_be_a_result(self, leaf: Leaf) -> bool:
        """A number may be made of what the model has read into Python."""
        value, escapes = leaf.value, self._recording.escapes
        if isinstance(value, float):
            return any("float" in dtype for dtype in escapes)
        if leaf.in_object:
            return framework_of(value) is not None and not _is_foreign(value)
        if isinstance(value, (int, str)):
            return bool(escapes if isinstance(value, bool) else escapes - {"bool"})
        return framework_of(value) is not None or may_hide_tensors(value)

    def _origin(self, tensor: Any) -> Origin:
        return Origin(self._recording.layers[0], followed=is_followed(tensor))


def _is_foreign(value: Any) -> bool:
    return framework_of(value) == "numpy"
