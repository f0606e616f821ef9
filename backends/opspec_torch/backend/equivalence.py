"""Check from a test that a user's own `Module` computes the same eagerly and as a graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch._inductor.config

from opspec.adapter_kit.equivalence import Agreement, Modes, assert_agreement, passes_of
from opspec.errors import unknown_name
from opspec_torch.backend import graphs
from opspec_torch.backend.replica import Compiler, TorchReplica

# The values of torch.compile's own `mode`, which all use inductor.
_INDUCTOR_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def assert_modes_agree(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
    loss: Callable[[Any, Any], torch.Tensor] | None,
    batches: Iterable[Any],
    *,
    mode: str | Callable[..., Any] = "aot_eager",
    strict: bool = False,
    **options: Any,
) -> Agreement:
    """Train copies of `model` eagerly and in `mode`, one step for each `(inputs, target)` batch.

    Compares the outputs, buffers and gradients at each step, and then eval mode. With no `loss`,
    only eval mode runs. Raises `AssertionError`, naming the first layer, at a difference that is
    not rounding, at a NaN, and with `strict` at a tensor that cannot be judged.

    `mode` is a name, with `options` for `torch.compile`, or a function that compiles a module.
    A `model` that is compiled already keeps its own settings. The model, the optimiser and the
    random state stay as they were.
    """
    __tracebackhide__ = True
    if optimizer is not None:
        optimised = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if not any(id(p) in optimised and p.requires_grad for p in model.parameters()):
            raise ValueError("the optimizer holds no trainable parameter of this model")
        if loss is None:
            raise ValueError("an optimizer needs a loss; for inference, pass None for both")
    has_own = hasattr(model, "dynamo_ctx") and mode == "aot_eager" and not options
    compiler, user = _compiler(model if has_own else mode, options), (model, optimizer, loss)
    modes = Modes(
        "eager",
        compiler.name,
        lambda: TorchReplica(user),
        lambda tapped: TorchReplica(user, compiler, tapped=tapped),
    )
    # Inductor otherwise draws its own random numbers, and dropout could not agree.
    same_random = torch._inductor.config.patch(fallback_random=True)
    # Past its limit the compiler would run eagerly, and it would reuse a graph that has no taps.
    fresh = torch._dynamo.config.patch(recompile_limit=256, skip_nnmodule_hook_guards=False)
    with torch.random.fork_rng(range(torch.cuda.device_count())), same_random, fresh:
        return assert_agreement(modes, passes_of(batches, trains=loss is not None), strict)


def _compiler(mode: Any, options: dict[str, Any]) -> Compiler:
    if options and (mode == "export" or callable(mode)):
        raise TypeError(f"{', '.join(options)} would go to torch.compile, which this mode skips")
    if hasattr(mode, "dynamo_ctx"):
        return Compiler("torch.compile", lambda entry, _: graphs.apart(entry, mode.dynamo_ctx))
    if callable(mode):
        return Compiler("the compiled model", of_model=mode)
    if mode == "export":
        return Compiler(mode, lambda entry, args: torch.export.export(entry, args).module())
    if mode not in (*graphs.MODES, *_INDUCTOR_MODES):
        raise ValueError(unknown_name("mode", mode, (*graphs.MODES, *_INDUCTOR_MODES)))
    settings = {"mode" if mode in _INDUCTOR_MODES else "backend": mode, "dynamic": False} | options
    compile = torch.compile(**settings)
    name = "torch.compile" if "backend" in options else mode
    return Compiler(name, lambda entry, _: graphs.apart(entry, compile))
