"""Reverse-mode differentiation for backends that have gradient methods but no autodiff."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opspec.runtime.backend import Backend
from opspec.runtime.methods import op_forward, op_gradients
from opspec.runtime.trees import tree_map
from opspec.spec.dtypes import FLOATS, Array, widen
from opspec.spec.op import Attrs, Op

_ticks = itertools.count()


class Tracked:
    """A tensor that remembers how it was made. It has the arithmetic that a loss needs."""

    __array_ufunc__ = None  # makes `array * tracked` call our reflected method

    def __init__(
        self,
        backend: Backend,
        value: Any,
        parents: Sequence[Any] = (),
        pull_back: Callable[[Array], Sequence[Any]] = lambda grad: (),
    ) -> None:
        self.backend, self.value, self.parents, self.pull_back = backend, value, parents, pull_back
        self.order = next(_ticks)

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("a NumPy function would lose this tensor's gradient; use ops or + - * / **")

    def numpy(self) -> Array:
        return np.asarray(self.backend.to_numpy(self.value))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.backend.describe(self.value).shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    def _derive(self, value: Any, parents: Sequence[Any], pull_back: Any) -> "Tracked":
        tensor = self.backend.from_numpy(np.asarray(value).astype(self.numpy().dtype))
        return Tracked(self.backend, tensor, parents, pull_back)

    def _operand(self, other: Any) -> Any:
        if isinstance(other, (int, float, np.generic)):
            return float(other)
        return widen(np.asarray(self.backend.to_numpy(untracked(other))))

    def __add__(self, other: Any) -> "Tracked":
        total = widen(self.numpy()) + self._operand(other)
        return self._derive(total, (self, other), lambda grad: (grad, grad))

    def __mul__(self, other: Any) -> "Tracked":
        left, right = widen(self.numpy()), self._operand(other)
        return self._derive(left * right, (self, other), lambda grad: (grad * right, grad * left))

    def __truediv__(self, other: Any) -> "Tracked":
        top, bottom = widen(self.numpy()), self._operand(other)
        return self._derive(
            top / bottom, (self, other), lambda grad: (grad / bottom, -grad * top / bottom**2)
        )

    def __pow__(self, power: float) -> "Tracked":
        base = widen(self.numpy())
        return self._derive(base**power, (self,), lambda g: (g * power * base ** (power - 1),))

    def __neg__(self) -> "Tracked":
        return self * -1

    def __sub__(self, other: Any) -> "Tracked":
        return -(-self).__add__(other)

    def __rsub__(self, other: Any) -> "Tracked":
        return (-self).__add__(other)

    def __rtruediv__(self, other: Any) -> "Tracked":
        return (self**-1).__mul__(other)

    __radd__, __rmul__ = __add__, __mul__

    def sum(self) -> "Tracked":
        return self._reduce(1)

    def mean(self) -> "Tracked":
        return self._reduce(self.numpy().size)

    def _reduce(self, divisor: int) -> "Tracked":
        total = widen(self.numpy()).sum() / divisor
        return self._derive(total, (self,), lambda g: (np.broadcast_to(g / divisor, self.shape),))


def untracked(value: Any) -> Any:
    return value.value if isinstance(value, Tracked) else value


def record(backend: Backend, op: Op, tensors: Sequence[Any], attrs: Attrs) -> Any:
    """Run an op of which some inputs are tracked, and track its first output."""
    values = [untracked(tensor) for tensor in tensors]
    # Gradient methods get the original inputs, so an op that overwrites one runs on a copy.
    arguments = [
        backend.from_numpy(np.array(backend.to_numpy(value))) if name in op.overwrites else value
        for name, value in zip(op.inputs, values, strict=True)
    ]
    y, *others = op.name_outputs(op_forward(backend, op, arguments, attrs)).values()

    def pull_back(grad: Array) -> list[Any]:
        found = op_gradients(backend, op, backend.from_numpy(grad), values, attrs)
        return [None if item is None else backend.to_numpy(item) for item in found]

    if backend.describe(y).dtype not in FLOATS:
        return (y, *others) if others else y
    parents = [tensors[op.inputs.index(name)] for name in op.differentiable]
    tracked = Tracked(backend, y, parents, pull_back)
    return (tracked, *others) if others else tracked


def value_and_grad(backend: Backend, function: Callable[..., Any]) -> Callable[..., Any]:
    """For `function` returning (loss, extras): a function returning ((loss, extras), gradients)."""

    def run(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        tracked = tree_map(lambda tensor: Tracked(backend, tensor), parameters)
        loss, extras = function(tracked, *args, **kwargs)
        totals = _backpropagate(loss) if isinstance(loss, Tracked) else {}

        def gradient(leaf: Tracked) -> Any:
            return backend.from_numpy(totals.get(leaf, np.zeros_like(leaf.numpy())))

        return tree_map(untracked, (loss, extras)), tree_map(gradient, tracked)

    return run


def _backpropagate(loss: Tracked) -> dict[Tracked, Array]:
    """The gradient of each leaf that the loss depends on."""
    pending, done = {loss: np.ones_like(loss.numpy())}, {}
    while pending:
        node = max(pending, key=lambda candidate: candidate.order)
        grad = pending.pop(node)
        if not node.parents:
            done[node] = grad
        for parent, part in zip(node.parents, node.pull_back(grad), strict=True):
            if isinstance(parent, Tracked):
                part = _sum_to(np.asarray(part), parent.numpy())
                pending[parent] = np.asarray(pending[parent] + part) if parent in pending else part
    return done


def _sum_to(grad: Array, like: Array) -> Array:
    """Undo the broadcasting of an arithmetic operand."""
    if grad.shape != like.shape:
        extra = grad.ndim - like.ndim
        spread = [extra + axis for axis, size in enumerate(like.shape) if size == 1]
        grad = widen(grad).sum(axis=(*range(extra), *spread)).reshape(like.shape)
    return grad.astype(like.dtype)
