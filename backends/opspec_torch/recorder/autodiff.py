"""Listen to the gradients of parameters, inputs and outputs, without changing autograd's graph."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from opspec.trace.totals import Autodiff, Listener


class TorchAutodiff(Autodiff):
    def __init__(self) -> None:
        self._hooks = ExitStack()
        # Outputs are marked on autograd's own nodes, which frees both together.
        self._key = object()
        self._earliest = math.inf  # the number of the first node made after an output
        self._leaves: list[Any] = []  # a leaf's node lives only while something holds it

    def close(self) -> None:
        self._hooks.close()
        self._leaves.clear()

    def is_trained(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and tensor.requires_grad

    def made_by(self, tensor: Any) -> str | None:
        node: Any = getattr(tensor, "grad_fn", None)
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        return type(node).__name__ if is_custom else None

    def on_total(self, tensor: Tensor, listener: Listener) -> None:
        self._hooks.callback(tensor.register_hook(partial(_tell, listener)).remove)

    def on_arrival(self, tensor: Tensor, listener: Listener, *, used_before: bool) -> None:
        base, now = tensor._base, torch._C._autograd._get_sequence_nr()
        self._earliest = min(now, self._earliest)
        # Once a view is written to, its gradient goes straight to its base.
        whole = base is not None and base.numel() == tensor.numel() and base.requires_grad
        same = base is not None and whole and base.is_contiguous() and tensor.is_contiguous()
        for x in (tensor, base) if same and base is not None else (tensor,):
            node, slot = _edge(x)
            self._leaves += [node] * x.is_leaf
            marks = node.metadata.setdefault(self._key, {})
            if x is tensor or slot not in marks:
                marks[slot] = now, listener

    @contextmanager
    def arriving(self, roots: Sequence[Any], grads: Sequence[Any]) -> Iterator[None]:
        """For one backward pass. A hook on an output would also hear its uses inside the model."""
        edges = list(map(_edge, roots))
        for (node, slot), grad in zip(edges, grads, strict=False):
            if mark := node.metadata.get(self._key, {}).get(slot):
                _tell(mark[1], grad)
        pending = [node for node, _ in edges]
        visited = set(pending)
        with ExitStack() as hooks:
            for node in pending:
                for place, (source, slot) in enumerate(node.next_functions):
                    if source is None:
                        continue
                    mark = source.metadata.get(self._key, {}).get(slot)
                    if mark and node._sequence_nr() >= mark[0]:
                        hooks.callback(node.register_hook(partial(_pass_on, mark[1], place)).remove)
                    if source not in visited and source._sequence_nr() >= self._earliest:
                        visited.add(source)
                        pending.append(source)
            yield


def _edge(x: Any) -> tuple[Any, int]:
    """The node that takes the gradient of a tensor or an edge, and in which of its slots."""
    return (get_gradient_edge(x) if isinstance(x, Tensor) else x)[:2]


def _tell(listener: Listener, grad: Tensor | None) -> None:
    listener(grad.to_dense() if grad is not None and grad.is_sparse else grad)


def _pass_on(listener: Listener, place: int, outgoing: Any, incoming: Any) -> None:
    _tell(listener, outgoing[place])
