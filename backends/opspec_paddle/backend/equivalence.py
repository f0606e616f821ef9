"""Check from a test that a user's own `Layer` computes the same in dygraph and as a graph."""

from collections.abc import Callable, Iterable
from typing import Any

import paddle

from opspec import Unsupported
from opspec.adapter_kit.equivalence import Agreement, Modes, assert_agreement, passes_of
from opspec.runtime.trees import leaves
from opspec_paddle.backend.replica import Compiler, PaddleReplica


def assert_modes_agree(
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer | None,
    loss: Callable[[Any, Any], paddle.Tensor] | None,
    batches: Iterable[Any],
    *,
    mode: Callable[[paddle.nn.Layer], Any] | None = None,
    strict: bool = False,
    **options: Any,
) -> Agreement:
    """Train copies of `model` in dygraph and under `to_static`, a step for each `(inputs, target)`.

    Every step compares the outputs, buffers and gradients; eval mode comes last. With no `loss`,
    only eval mode runs. A NaN, or a difference that is not rounding, raises `AssertionError` with
    the first layer's name. With `strict`, so does a tensor that cannot be judged.

    `options` go to `to_static`, unless `mode` is a function that compiles a layer. The model, the
    optimiser and the random state stay as they were.
    """
    __tracebackhide__ = True
    if not paddle.in_dynamic_mode():
        raise ValueError("call assert_modes_agree in dygraph: paddle.disable_static() first")
    if optimizer is not None:
        optimised = {id(leaf) for leaf in leaves(optimizer._parameter_list)}
        if not any(id(p) in optimised and not p.stop_gradient for p in model.parameters()):
            raise ValueError("the optimizer holds no trainable parameter of this model")
        if loss is None:
            raise ValueError("an optimizer needs a loss; for inference, pass None for both")
    if mode is not None and (options or not callable(mode)):
        raise TypeError("mode is a function that compiles a layer, and takes no options")
    user, passes = (model, optimizer, loss), passes_of(batches, trains=loss is not None)
    random = {device: paddle.get_rng_state(device) for device in {"cpu", paddle.get_device()}}
    try:
        half = PaddleReplica(user).autocast_on_cpu(passes[0])
        if half == "bfloat16" and not paddle.base.core.supports_bfloat16():
            raise Unsupported(
                "the model asks auto_cast for bfloat16, and Paddle's graph would end the process "
                "on this processor, which lacks AVX-512. Use another machine, or turn auto_cast off"
            )
        compiler = Compiler(options, mode, autocasts=half is not None)
        modes = Modes(
            "dygraph",
            "the compiled model" if mode else "to_static",
            lambda: PaddleReplica(user),
            lambda tapped: PaddleReplica(user, compiler, tapped=tapped),
            graph_narrows_to=half,
        )
        return assert_agreement(modes, passes, strict)
    finally:
        for device, state in random.items():
            paddle.set_rng_state(state, device)
