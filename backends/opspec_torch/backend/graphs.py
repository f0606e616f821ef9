"""torch's graph modes. None of them falls back to eager execution."""

import types
from collections.abc import Callable
from typing import Any

import torch

from opspec.adapter_kit.flat_call import FlatCall

MODES = ("aot_eager", "export", "inductor")


def apart(function: Callable[..., Any], compile: Callable[..., Any]) -> Any:
    """`function` under `compile`, with no graph that another function has left."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # The compiler keeps a few graphs for each code object, and closures share theirs.
    own = types.FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
    return compile(own)


def compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    graph = apart(function, torch.compile(fullgraph=True, dynamic=False, backend=backend))

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch._dynamo.config.patch(recompile_limit=256):
                return graph(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException:
            function(*args, **kwargs)  # raises a broken rule as itself, not in the compiler's words
            raise

    return run


def exported(function: Callable[..., Any]) -> Callable[..., Any]:
    programs: dict[Any, tuple[FlatCall, torch.nn.Module]] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(function, args, kwargs)
        key = (call.key(), *((t.shape, t.stride(), t.dtype, t.device) for t in call.tensors))
        if key not in programs:
            programs[key] = call, _export(call)
        traced, module = programs[key]
        return traced.result(module(*call.tensors))

    return run


def _export(call: FlatCall) -> torch.nn.Module:
    from torch.fx.experimental.proxy_tensor import make_fx

    # torch.export cannot follow autograd, so the backward ops are unrolled first.
    examples = tuple(tensor.detach() for tensor in call.tensors)
    unroll = make_fx(lambda *ts: call(*ts), tracing_mode="fake", _allow_non_fake_inputs=True)
    unrolled = unroll(*examples)

    class Program(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.unrolled = unrolled

        def forward(self, *tensors: torch.Tensor) -> Any:
            return self.unrolled(*tensors)

    return torch.export.export(Program(), examples).module()
