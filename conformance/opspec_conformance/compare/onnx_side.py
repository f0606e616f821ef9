"""An ONNX model as one side: run on the other side's inputs, and judged when optimised too."""

from pathlib import Path

import numpy as np

from opspec.files import InputError
from opspec.graph.replay import replay
from opspec.spec.distances import same_bits
from opspec.spec.dtypes import FLOATS, Array, widen
from opspec.trace.calls import INPUT, OUTPUT, Link, Node
from opspec.trace.program import Program
from opspec.trace.writer import Trace
from opspec_conformance.compare.audit import Auditor
from opspec_conformance.compare.bounded import hold
from opspec_conformance.compare.results import CompareReport, Difference
from opspec_conformance.compare.side import Side
from opspec_conformance.compare.values import distance
from opspec_conformance.reporting.text import counted

_OPTIMISED = "optimised"
_AS_NEAR = 3


def record_like(side: Side, path: Path) -> Trace:
    try:
        from opspec_onnxruntime.recorder.feeds import needed_by
        from opspec_onnxruntime.recorder.record import record
    except ImportError as error:
        raise InputError(f"{path} needs {error.name}: pip install onnx onnxruntime") from error
    return record(path, _assigned(side, needed_by(path), path))


def _assigned(side: Side, needed: dict[str, np.dtype | None], path: Path) -> dict[str, Array]:
    """By name, and the rest in order among those of the same kind."""
    inputs = _first_inputs(side)
    found = {node.name: node for node in inputs if node.name in needed}
    for is_floating in (True, False):
        names = [k for k, x in needed.items() if k not in found and _is_floating(x) == is_floating]
        free = [
            x
            for x in inputs
            if x not in found.values() and (x.outputs["y"].dtype in FLOATS) == is_floating
        ]
        # A trace has keyword arguments in no order.
        keywords = [x for x in free if not x.name.partition(".")[0].isdigit()]
        if names and (len(free) != len(names) or len(keywords) > 1):
            given = ", ".join(f"{x.name} ({x.outputs['y'].dtype})" for x in inputs) or "none"
            raise InputError(
                f"{path} takes {', '.join(needed)}, and {side.trace.path} has the inputs {given}: "
                "record the model with just these, in their order or by these names"
            )
        found |= dict(zip(names, free, strict=False))
    return {name: side.load(node.outputs["y"]) for name, node in found.items()}


def _is_floating(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.name in FLOATS


def _first_inputs(side: Side) -> list[Node]:
    found = []
    for node in side.trace.nodes:
        if node.op == OUTPUT:
            break
        found += [node] * (node.op == INPUT)
    return found


def judge_optimised(side: Side, auditor: Auditor, report: CompareReport) -> None:
    """Showing each node's values turns fusion off, so the usual session is judged apart."""
    nodes = [node for node in side.trace.nodes if node.op == OUTPUT and _OPTIMISED in node.outputs]
    arrays = {Link(node): side.load(node.outputs[_OPTIMISED]) for node in nodes}
    others = {x: array for x, array in arrays.items() if not same_bits(array, side.load(x.stored))}
    fitting = {x: array for x, array in others.items() if array.shape == x.stored.shape}
    for link in _as_near_as_plain(side, fitting) if fitting else ():
        del others[link], fitting[link]
    held = hold(side, fitting, auditor.accuracy_of(side)) if fitting else {}
    session = f"the optimised session of {side.label}"
    for link in others:
        title, one = f"output {link.node.name}", held.get(link)
        if one is None or one.fault:
            message = (
                f"{session} is outside its bound: {one.fault if one else 'it has another shape'}"
            )
            report.differences.append(
                Difference("kernel", title, message, side=side.label, row=len(report.rows) - 1)
            )
        elif one.doubt:
            report.undecided.append(f"{title} of {session}: {one.doubt}")
    if arrays:
        report.checked.append(f"{counted(len(arrays), 'output')} of {session} judged")


def _as_near_as_plain(side: Side, arrays: dict[Link, Array]) -> set[Link]:
    """Those no further from the exact result than the judged run is, which takes one replay."""
    program = Program(side.trace.nodes, side.load)
    leaves = {
        x: array for x in program.links if not x.op and (array := program.recorded(x)) is not None
    }
    try:
        exact = replay([program.symbols[link] for link in arrays], leaves).results
    except ValueError:  # a selection has another count in float64
        return set()
    near = set()
    for (link, array), value in zip(arrays.items(), exact, strict=True):
        both = [widen(x) for x in (array, side.load(link.stored))]
        with np.errstate(all="ignore"):
            worst = (
                [np.abs(x - value).max(initial=0) for x in both]
                if value.dtype.kind == "f"
                else [1, 0]
            )
        is_near = distance(both[0], value) <= _AS_NEAR * distance(both[1], value)
        near |= {link} if is_near and worst[0] <= _AS_NEAR * worst[1] else set()
    return near
