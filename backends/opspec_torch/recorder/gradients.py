"""Listen to one call's gradients on its own nodes of the autograd graph."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from opspec.trace.recording import Gradients

# An autograd node, and which of its inputs.
Edge = tuple[Any, int]


class Listener:
    """Made before the call, as one that works in place moves its input on in the graph."""

    def __init__(self, tensors: Mapping[str, Any], *, has_node: bool = False) -> None:
        """Below autograd, the call `has_node` already."""
        self._tensors = list(tensors.values())
        self._edges = {name: edge for name, x in tensors.items() if (edge := _edge(x))}
        self._first_node = torch._C._autograd._get_sequence_nr() - has_node

    def listen(self, y: torch.Tensor, gradients: Gradients) -> None:
        node = y.grad_fn if self._edges else None
        # Writing into a view rewrites its base's history, where this call has no node of its own.
        into_view = any(y is x for x in self._tensors) and y._is_view()
        if node is not None and node._sequence_nr() >= self._first_node and not into_view:
            _watch_incoming(y, node, gradients)
            self._watch_outgoing(node, gradients)

    def _watch_outgoing(self, root: Any, gradients: Gradients) -> None:
        """A hook on an input would hear all of its consumers."""
        places: dict[str, list[Edge]] = {name: [] for name in self._edges}
        nodes = [root]
        for node in nodes:
            for slot, link in enumerate(node.next_functions):
                names = [name for name, edge in self._edges.items() if _reaches(link, edge)]
                for name in names:
                    places[name].append((node, slot))
                inner = link[0] is not None and not hasattr(link[0], "variable")
                if inner and not names and link[0]._sequence_nr() >= self._first_node:
                    nodes += [] if link[0] in nodes else [link[0]]
        for name, found in places.items():
            twins = [other for other in places if places[other] == found]
            # One node takes a tensor that is passed twice in the order of the arguments.
            if len(found) == len(twins) and (len(found) == 1 or len(nodes) == 1):
                node, slot = found[twins.index(name)]
                node.register_hook(partial(_pass_on, gradients, name, slot))


def _edge(tensor: object) -> Edge | None:
    if not (isinstance(tensor, torch.Tensor) and tensor.requires_grad and torch.is_grad_enabled()):
        return None
    return (tensor, 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _reaches(link: Edge, edge: Edge) -> bool:
    node, slot = link
    if node is None:
        return False
    if node.name() == "ToCopyBackward0" and node is not edge[0]:
        # Autocast shares one cast of a weight between calls, so listen before it.
        return _reaches(node.next_functions[0], edge)
    return getattr(node, "variable", node) is edge[0] and slot == edge[1]


def _watch_incoming(y: torch.Tensor, node: Any, gradients: Gradients) -> None:
    # Once a view is overwritten, part of its gradient goes around this node.
    view, version, slot = y.detach() if y._is_view() else None, y._version, y.output_nr

    def hook(grads: Any) -> None:
        alone = sum(grad is not None for grad in grads) == 1
        intact = view is None or view._version == version
        gradients.incoming(grads[slot] if alone and intact else None)

    node.register_prehook(hook)


def _pass_on(gradients: Gradients, name: str, slot: int, outgoing: Any, incoming: Any) -> None:
    gradients.outgoing(name, outgoing[slot])
