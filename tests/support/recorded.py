"""Check a recording: each call against its bound, and the whole graph against the real run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from opspec.expected import is_gradient
from opspec.graph.replay import Graph, Replay
from opspec.spec.dtypes import widen
from opspec.trace.calls import INPUT, OUTPUT, PARAMETER
from opspec.trace.program import Program
from opspec.trace.reader import TraceFile
from opspec_conformance.engine.assess import Assessor


@contextmanager
def opened(trace) -> Iterator[TraceFile]:
    with tempfile.TemporaryDirectory() as folder:
        trace.save(Path(folder, "t.trace"))
        with TraceFile(Path(folder, "t.trace")) as file:
            yield file


def nodes_of(trace, kind):
    """Each node of a kind by its name."""
    return {node.name: node for node in trace._nodes if node.op == kind}


def gradient_of(trace, node):
    return None if node.grad is None else trace._spool.load(node.grad)


def outcomes(file, diagnose=True):
    for node in file.nodes:
        if node.is_call:
            names = [name for name in node.outputs if node.grad or not is_gradient(name)]
            actual = {name: file.load(node.outputs[name]) for name in names}
            yield node, Assessor(file.call(node)).assess(actual, file.summary.accuracy, diagnose)


class _AsFollowed(Replay):
    def __init__(self, graph, program):
        super().__init__(graph)
        self._program = program

    def gradient(self, symbol, total):
        return total if self._program.node(symbol).followed else np.zeros(symbol.shape)


def replay_gaps(file):
    """How far each output and total gradient is from a float64 replay, as a share of its size.

    A gradient that should be 0 is only noise, so each is held to a share of the largest.
    """
    program = Program(file.nodes, file.load)
    outputs = program.of_kind(OUTPUT)
    leaves = {x: program.recorded(x) for x in program.links if x.op is None}
    grads = [node.grad and widen(file.load(node.grad)) for node in outputs]
    trained = (
        program.of_kind(PARAMETER) | program.of_kind(INPUT)
        if any(node.grad for node in outputs)
        else {}
    )
    trained = {node: x for node, x in trained.items() if node.followed and not node.feeds}
    graph = Graph(list(outputs.values()), leaves, grads, list(trained.values()))
    found = _AsFollowed(graph, program).run()
    gaps = {
        f"output {node.name}": _gap(y, file.load(node.outputs["y"]))
        for node, y in zip(outputs, found.results, strict=True)
    }
    floor = max((_size(grad) for grad in found.gradients.values()), default=0) / 100
    for node, x in trained.items():
        recorded = file.load(node.grad) if node.grad else np.zeros(x.shape)
        gaps[f"gradient of {node.name}"] = _gap(found.gradients[x], recorded, floor)
    return gaps


def _size(array):
    return np.abs(array[np.isfinite(array)]).max(initial=0)


def _gap(exact, recorded, floor=0):
    exact, recorded = np.asarray(exact, np.float64), np.asarray(recorded, np.float64)
    with np.errstate(all="ignore"):
        same = (exact == recorded) | (np.isnan(exact) & np.isnan(recorded))
        gap = np.where(same, 0, np.abs(exact - recorded)).max(initial=0)
    return np.nan_to_num(gap / max(_size(exact), floor, 1e-30), nan=np.inf)
