"""An `autograd.Function` as plain calls that have the same gradient.

A graph's gradients follow from its calls, and a hand-written one need not be the true derivative:
it may pass straight through a rounding, or be reversed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction


@contextmanager
def spelled_gradients() -> Iterator[None]:
    """`Function.apply` calls its base's, so this reaches an `apply` that was bound earlier too."""
    base: Any = _SingleLevelFunction
    base.apply = classmethod(_apply)
    try:
        yield
    finally:
        del base.apply


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Each result plus a term that is 0, and whose gradient is what `backward` computes."""
    result = super(_SingleLevelFunction, function).apply(*args, **kwargs)
    results = list(result) if isinstance(result, tuple) else [result]
    followed = {n: y for n, y in enumerate(results) if _is_followed(y)}
    if not followed or any(y is x for y in followed.values() for x in args):
        return result
    grads = [
        torch.zeros_like(y, requires_grad=n in followed) if isinstance(y, Tensor) else None
        for n, y in enumerate(results)
    ]
    context: Any = next(iter(followed.values())).grad_fn
    found = context.apply(*grads)
    pairs = zip(found if isinstance(found, tuple) else [found], args, strict=False)
    sent = [(grad, x) for grad, x in pairs if grad is not None and _is_followed(x)]
    if not all(grad.requires_grad for grad, _ in sent):  # autograd cannot follow this backward
        return result
    zeros = [(x - x.detach()).to(grad.dtype).expand_as(grad) for grad, x in sent]
    terms = _transposed([grad for grad, _ in sent], zeros, [grads[n] for n in followed])
    for (number, y), term in zip(followed.items(), terms, strict=True):
        results[number] = y.detach() if term is None else y.detach() + term
    return tuple(results) if isinstance(result, tuple) else results[0]


def _transposed(ys: Sequence[Tensor], grads: Sequence[Tensor], xs: Sequence[Any]) -> Any:
    """By the engine itself, as the recorder does not listen inside `autograd.grad`."""
    if not ys:
        return [None] * len(xs)
    return torch.autograd.Variable._execution_engine.run_backward(
        tuple(ys), tuple(grads), True, True, tuple(xs), True, accumulate_grad=False
    )


def _is_followed(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
