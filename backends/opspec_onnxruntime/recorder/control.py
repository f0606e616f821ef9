"""Branches, loops and sequences. The trace holds the nodes that ran, and no trace of these."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper

from opspec.graph.spelling import joined, split, with_axis, without_axis
from opspec.graph.symbols import Symbol, constant
from opspec.trace.builder import Origin
from opspec.trace.transcript import Transcript
from opspec_onnxruntime.recorder.nodes.call import attributes_of


@dataclass
class Flow:
    node: NodeProto
    read: Callable[[Any], Any]
    run: Callable[[GraphProto, Mapping[str, Any]], list[Any]]
    transcript: Transcript
    origin: Origin

    def attr(self, name: str, default: Any = None) -> Any:
        return attributes_of(self.node).get(name, default)

    def item(self, value: Any) -> Any:
        return self.read(value).item()

    def call(self, name: str, *values: Any) -> list[Any]:
        graph = self.attr(name)
        return self.run(
            graph, {x.name: value for x, value in zip(graph.input, values, strict=False)}
        )

    def moved(self, *symbols: Symbol) -> list[Any]:
        self.transcript.moved(self.origin, symbols)
        return list(symbols)

    def rows(self, value: Any, axis: int) -> list[Any]:
        x = _symbol(value)
        return self.moved(*(without_axis(row, axis) for row in split(x, [1] * x.shape[axis], axis)))

    def stacked(self, values: Sequence[Any], axis: int) -> Any:
        return self.moved(joined([with_axis(_symbol(x), axis) for x in values], axis))[0]

    def collected(self, steps: list[list[Any]], number: int, axis: int = 0) -> Any:
        """One of the outputs, counted from the last, that a loop's body gives at each step."""
        if steps:
            return self.stacked([step[number] for step in steps], axis)
        kind = self.attr("body").output[number].type.tensor_type
        shape = (0, *(size.dim_value for size in kind.shape.dim))
        return np.empty(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type or 1))


def _symbol(value: Any) -> Symbol:
    return value if isinstance(value, Symbol) else constant(value)


def _if(flow: Flow, condition: Any) -> list[Any]:
    return flow.call("then_branch" if flow.item(condition) else "else_branch")


def _loop(flow: Flow, count: Any = None, going: Any = None, *carried: Any) -> list[Any]:
    going, state, steps = np.array(True) if going is None else going, list(carried), []
    for time in itertools.count() if count is None else range(flow.item(count)):
        if not flow.item(going):
            break
        going, *results = flow.call("body", np.array(time, np.int64), going, *state)
        state = results[: len(state)]
        steps.append(results)
    kept = len(flow.attr("body").output) - 1 - len(state)
    return [*state, *(flow.collected(steps, number) for number in range(-kept, 0))]


def _scan(flow: Flow, *inputs: Any) -> list[Any]:
    count = flow.attr("num_scan_inputs")
    state, steps = list(inputs[:-count]), []

    def each(name: str, number: int) -> int:
        return int(dict(enumerate(flow.attr(f"scan_{name}", ()))).get(number, 0))

    rows = [
        flow.rows(x, each("input_axes", n))[:: -1 if each("input_directions", n) else 1]
        for n, x in enumerate(inputs[-count:])
    ]
    for given in zip(*rows, strict=True):
        steps.append(flow.call("body", *state, *given))
        state = steps[-1][: len(state)]
    kept = len(flow.attr("body").output) - len(state)
    return state + [
        flow.collected(
            steps[:: -1 if each("output_directions", n) else 1], n - kept, each("output_axes", n)
        )
        for n in range(kept)
    ]


def _split(flow: Flow, value: Any, sizes: Any = None) -> list[Any]:
    x, axis = _symbol(value), flow.attr("axis", 0)
    if sizes is None and not flow.attr("keepdims", 1):
        return [flow.rows(x, axis)]
    parts, whole = 1 if sizes is None else flow.read(sizes).tolist(), x.shape[axis]
    if isinstance(parts, int):
        parts = [min(parts, whole - start) for start in range(0, whole, parts)]
    return [flow.moved(*split(x, parts, axis))]


def _concat(flow: Flow, items: list[Any]) -> list[Any]:
    if flow.attr("new_axis"):
        return [flow.stacked(items, flow.attr("axis"))]
    return flow.moved(joined(list(map(_symbol, items)), flow.attr("axis")))


def _insert(flow: Flow, items: list[Any], item: Any, place: Any = None) -> list[Any]:
    at = len(items) if place is None else flow.item(place)
    return [[*items[:at], item, *items[at:]]]


def _erase(flow: Flow, items: list[Any], place: Any = None) -> list[Any]:
    at = (-1 if place is None else flow.item(place)) % len(items)
    return [items[:at] + items[at + 1 :]]


HANDLERS: dict[str, Callable[..., list[Any]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concat,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceEmpty": lambda flow: [[]],
    "SequenceConstruct": lambda flow, *items: [list(items)],
    "SequenceAt": lambda flow, items, place: [items[flow.item(place)]],
    "SequenceLength": lambda flow, items: [np.array(len(items), np.int64)],
    "Optional": lambda flow, item=None: [item],
    "OptionalGetElement": lambda flow, item: [item],
    "OptionalHasElement": lambda flow, item=None: [np.array(item is not None)],
}
