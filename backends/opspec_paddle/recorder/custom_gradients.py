"""An elementwise `PyLayer` as plain calls that have the same gradient.

The recorder cannot listen inside Paddle's autodiff, so it cannot transpose a `backward`. One that
works element by element is its own transpose.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer, PyLayerContext


@contextmanager
def spelled_gradients() -> Iterator[None]:
    PyLayer.apply = classmethod(_apply)
    try:
        yield
    finally:
        del PyLayer.apply


def _apply(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """The result plus terms that are 0, and whose gradient is what `backward` computes."""
    context = PyLayerContext()
    with paddle.no_grad():
        y = layer.forward(context, *args, **kwargs)
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    followed = {n: x for n, x in enumerate(tensors) if not x.stop_gradient}
    if not followed or not paddle.is_grad_enabled():
        return y
    if not isinstance(y, Tensor) or any(x.shape != y.shape for x in followed.values()):
        raise NotImplementedError(f"{layer.__name__} is not elementwise")
    y = y.detach()
    for number, x in followed.items():
        found = layer.backward(context, x - x.detach())
        term = found[number] if isinstance(found, (tuple, list)) else found
        y = y if term is None else y + term
    return y
