"""Listen to the gradients of parameters, inputs and outputs."""

import weakref
from contextlib import ExitStack
from typing import Any

from paddle import Tensor

from opspec.trace.totals import Autodiff, Listener
from opspec_paddle.recorder.gradients import overheard


class PaddleAutodiff(Autodiff):
    def __init__(self) -> None:
        self._hooks = ExitStack()
        # The outputs that the model has also used itself, so that a hook would hear too much.
        self._outputs: dict[int, tuple[object, Listener]] = {}

    def close(self) -> None:
        self._hooks.close()
        self._outputs.clear()

    def is_trained(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and not tensor.stop_gradient

    def made_by(self, tensor: Tensor) -> str | None:
        node = tensor.grad_fn if self.is_trained(tensor) else None
        name = "" if node is None else str(node.name())
        return name.removeprefix("GradNodePyLayer_") if "PyLayer" in name else None

    def on_total(self, tensor: Tensor, listener: Listener) -> None:
        hook = tensor.register_hook(listener)
        if tensor.is_leaf:  # any other hook goes with the graph
            self._hooks.callback(hook.remove)

    def on_arrival(self, tensor: Tensor, listener: Listener, *, used_before: bool) -> None:
        if used_before or tensor.is_leaf:
            key, outputs = id(tensor), self._outputs
            outputs[key] = weakref.ref(tensor, lambda _: outputs.pop(key, None)), listener
        else:
            self.on_total(tensor, listener)

    def taken(self, value: Any) -> Any:
        """An argument of a later call, with a stand-in for each of those outputs."""
        if self._outputs and type(value) in (list, tuple):
            return type(value)(map(self.taken, value))
        found = self._outputs.get(id(value))
        return overheard(value, found[1]) if found else value
