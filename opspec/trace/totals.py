"""The gradients of whole values: parameters, inputs and outputs, over every backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opspec.spec.dtypes import Array, round_to, widen
from opspec.trace.calls import Node
from opspec.trace.writer import Spool

Listener = Callable[[Any], None]


class Autodiff:
    """What a recorder asks of its framework's eager autodiff. This one follows nothing."""

    def is_trained(self, tensor: Any) -> bool:
        """Whether it wants a gradient, even while autodiff is switched off."""
        return False

    def has_history(self, tensor: Any) -> bool:
        """Whether its gradient goes on to other tensors."""
        return self.is_trained(tensor) and not tensor.is_leaf

    def made_by(self, tensor: Any) -> str | None:
        """The name of the function that made it, if that brings its own backward."""
        return None

    def on_total(self, tensor: Any, listener: Listener) -> None:
        """Report its gradient in each backward pass."""

    def on_arrival(self, tensor: Any, listener: Listener, *, used_before: bool) -> None:
        """Report each term of its gradient that comes from what is computed from now on."""


class Totals:
    """`read` gives None for a tensor that comes too late."""

    def __init__(self, autodiff: Autodiff, spool: Spool, read: Callable[[Any], Array | None]):
        self.autodiff, self._spool, self._read = autodiff, spool, read
        # For each tensor that the model holds, its latest node. An optimiser's step makes another.
        self._holders: dict[int, Node] = {}

    def of_parameter(self, tensor: Any, node: Node) -> None:
        key = id(tensor)
        if node.followed and key not in self._holders:
            self.autodiff.on_total(tensor, lambda grad: self._add(self._holders[key], grad))
        if node.followed:
            self._holders[key] = node

    def of_value(self, tensor: Any, node: Node) -> None:
        if node.followed:
            self.autodiff.on_total(tensor, partial(self._add, node))

    def of_output(self, tensor: Any, node: Node, *, used_before: bool) -> None:
        if node.followed:
            self.autodiff.on_arrival(tensor, partial(self._add, node), used_before=used_before)

    def _add(self, node: Node, tensor: Any) -> None:
        like = node.outputs["y"]
        if tensor is None or (grad := self._read(tensor)) is None:
            return
        grad = grad.reshape(like.shape)
        if node.grad is not None:
            with np.errstate(all="ignore"):
                grad = widen(self._spool.load(node.grad)) + widen(grad)
        same_type = grad.dtype.name == like.dtype
        node.grad = self._spool.add(grad if same_type else round_to(grad, like.dtype))
