"""Listen to one call's gradients. A hook on an input would hear all of its consumers."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from opspec.runtime.frameworks import is_followed
from opspec.trace.calls import LOSS
from opspec.trace.recording import Gradients, Sighting


def watch_op(sighting: Sighting, y: Tensor, gradients: Gradients) -> None:
    """On the call's own nodes, whose order of inputs the sighting knows."""
    op = sighting.spec

    def listen(node: Any, slots: tuple[str, ...]) -> None:
        def hook(outgoing: Any, incoming: Any) -> Any:
            for name, grad in zip(slots, outgoing, strict=False):
                if name in op.differentiable:
                    gradients.outgoing(name, grad)
            return outgoing

        if node is not None:
            node._register_post_hook(hook)

    if op.name == "concat":  # Paddle refuses the list that a hook on its node would return
        return
    # A node's hook comes too late for this: many kernels overwrite the incoming gradient.
    y.register_hook(gradients.incoming)
    names, node = sighting.order or op.inputs, y.grad_fn
    if op.name == LOSS:  # the mean is a kernel of its own
        node = node.next_functions[0]
    elif "bias" in names and node.name() == "AddGradNode":  # and so is adding a bias
        listen(node, ("", "bias"))
        node = node.next_functions[0]
    listen(node, names)


def overheard(tensor: Tensor, listener: Callable[[Tensor], None]) -> Tensor:
    """The same elements at the same strides, for one call to take."""
    if not is_followed(tensor) or not tensor.is_floating_point():
        return tensor
    with paddle.amp.auto_cast(enable=False):
        own = tensor.transpose(list(range(tensor.ndim))) if tensor.ndim else tensor.clone()
    own.register_hook(listener)
    return own
