"""What a layer must know of activation checkpointing.

A checkpoint runs a part of the model, the segment, twice: once in forward, and again in backward
from the same inputs. Any tensor may be one of those inputs, through a view or a closure, so inside
a segment a layer overwrites nothing unless its caller has no other way to get the result.
"""

import dis
import functools
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from opspec.adapter_kit.layers import calling_frames
from opspec.runtime.frameworks import untraced

# The version of each block of memory just after a layer in a segment overwrote it.
_overwritten: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def __getattr__(name: str) -> bool:
    """`IN_SEGMENT`. As an attribute, `torch.compile` reads it again before it reuses a graph."""
    if name != "IN_SEGMENT":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return in_segment()


def in_segment() -> bool:
    """Whether the running code is a segment, in its first run or its second."""
    is_inference = torch.is_inference_mode_enabled()
    # Every library's reentrant form is an `autograd.Function`, whose forward turns this off.
    in_function = not torch._C._is_fwd_grad_enabled() and not is_inference
    if in_function or _in_backward() or recomputes_saved_tensors():
        return True
    may_be_hidden = is_inference or _saving_hooks() is not None
    return may_be_hidden and any(frame.f_globals is vars(checkpoint) for frame in calling_frames())


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _saving_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def recomputes_saved_tensors() -> bool:
    """Whether this is a non-reentrant segment, where torch does not notice changes in place."""
    hooks = _saving_hooks()
    return hooks is not None and getattr(hooks[1], "__module__", None) == checkpoint.__name__


def result_is_dropped() -> bool:
    """Whether the layer was called as a statement, for what it writes to its input."""
    return _drops_result(
        (frame.f_globals, _instruction_after(frame.f_code, frame.f_lasti))
        for frame in calling_frames()
    )


@functools.lru_cache(1024)
def _instruction_after(code: CodeType, offset: int) -> str:
    return next((step.opname for step in dis.get_instructions(code) if step.offset > offset), "")


def _drops_result(callers: Iterable[tuple[dict[str, Any], str]]) -> bool:
    """From each caller's globals and next instruction, innermost first."""
    for names, instruction in callers:
        if names is vars(checkpoint):
            return False
        passes_it_on = str(names.get("__name__")).startswith(("opspec_", "opspec.", "torch."))
        if not passes_it_on and instruction != "RETURN_VALUE":
            return instruction == "POP_TOP"
    return False


@untraced
def traced_call_may_overwrite(graph_is_in_segment: bool) -> bool:
    """The same rule for the code that `torch.compile` is reading, which may hold a checkpoint."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph = InstructionTranslator.current_tx().output
    enclosing = (str(tracer.source_target) for tracer in graph.tracers)
    if not graph_is_in_segment and not any("checkpoint" in name for name in enclosing):
        return True
    frame: Any = graph.current_tx
    callers = []
    while frame is not None:
        callers.append((frame.f_globals, frame.next_instruction.opname))
        frame = frame.parent
    return _drops_result(callers)


def note_overwritten(x: Tensor) -> None:
    if not x.is_inference():  # which has no version, and cannot be saved for backward
        _overwritten[x.untyped_storage()] = x._version


def check_intact(x: Tensor) -> None:
    """Refuse to run a segment again on what its first run overwrote."""
    version = _overwritten.get(x.untyped_storage())
    if version is not None and version == x._version and _in_backward():
        raise RuntimeError(
            "inplace_abn overwrote a tensor from outside a checkpointed segment, which backward "
            "needs; use the result of the call, as in `x = abn(x)`, and the input is left alone"
        )


def uninterrupted(function: Callable[..., Tensor], *arguments: Any, **named: Any) -> Tensor:
    """Call a layer's function to its end, so that it updates its statistics as stock layers do.

    A non-reentrant checkpoint ends the second run with an exception, once the last tensor is saved.
    """
    if torch.compiler.is_compiling() or not recomputes_saved_tensors():
        return function(*arguments, **named)
    (pack, unpack), stops = _saving_hooks(), []

    def pack_and_go_on(tensor: Tensor) -> Any:
        try:
            return pack(tensor)
        except checkpoint._StopRecomputationError as stop:
            stops.append(stop)
            return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack_and_go_on, unpack):
        result = function(*arguments, **named)
    if stops:
        raise stops.pop()
    return result
