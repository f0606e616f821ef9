"""Check a recording: each call against its bound, and the whole graph against the real run."""

import tempfile
import traceback
from collections import Counter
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

# Far above float32's rounding in a small model, and far below a wrong or missing step.
_REPLAY_GAP = 1e-3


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


def outcomes(file, accept=(), diagnose=True):
    for node in file.nodes:
        if node.is_call:
            names = [name for name in node.outputs if node.grad or not is_gradient(name)]
            actual = {name: file.load(node.outputs[name]) for name in names}
            yield (
                node,
                Assessor(file.call(node), accept=accept).assess(
                    actual, file.summary.accuracy, diagnose
                ),
            )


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
    # Where values tie, a kernel may pick other indices than the reference does.
    picks = [x for x, link in program.links.items() if link.node.is_call and "int" in x.dtype]
    leaves |= {x: program.recorded(x) for x in picks}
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


def assert_followed(trace, *, audits=True, replays=True):
    """Nothing is opaque or unseen, each call is within its bound, and the graph is the real one."""
    with opened(trace) as file:
        assert (file.summary.outside, file.summary.unseen) == ({}, [])
        for node, outcome in outcomes(file) if audits else ():
            assert not outcome.is_bad, f"{node}: {outcome.message}"
        for name, gap in replay_gaps(file).items() if replays else ():
            assert gap < _REPLAY_GAP, name


class Tally:
    """What a sweep over many small recordings has found."""

    def __init__(self):
        self.counts, self.outside, self.problems = Counter(), set(), {}
        self._sample = ""

    def __str__(self):
        return ", ".join(f"{count} {what}" for what, count in self.counts.items())

    @contextmanager
    def trying(self, sample):
        self._sample = sample
        try:
            yield
        except Exception:
            self._note("raised", " ".join(traceback.format_exc(-2).split())[-300:])

    def add(self, trace, replays=True):
        with opened(trace) as file:
            self.outside |= {*file.summary.outside, *file.summary.unseen}
            is_whole = not (file.summary.outside or file.summary.unseen)
            self.counts["spelled out" if is_whole else "opaque"] += 1
            for node, outcome in outcomes(file, accept=["narrow-sums"]):
                if outcome.is_bad:
                    self._note("outside a bound", f"{node.title}: {outcome.message[:150]}")
            for name, gap in replay_gaps(file).items() if replays and is_whole else ():
                if gap > _REPLAY_GAP:
                    self._note("replayed otherwise", f"{name} by {gap:.2g}")

    def report(self, name, part):
        self.counts += part.counts
        if part.outside:
            print(f"{name}: {part}: {sorted(part.outside)}", flush=True)
        for kind, text in part.problems.items():
            print(f"{name}: {part.counts[kind]} {kind.upper()}: {text}", flush=True)

    def _note(self, kind, text):
        self.counts[kind] += 1
        self.problems.setdefault(kind, f"{text} in {self._sample[:220]}")


def _size(array):
    return np.abs(array[np.isfinite(array)]).max(initial=0)


def _gap(exact, recorded, floor=0):
    exact, recorded = np.asarray(exact, np.float64), np.asarray(recorded, np.float64)
    with np.errstate(all="ignore"):
        same = (exact == recorded) | (np.isnan(exact) & np.isnan(recorded))
        gap = np.where(same, 0, np.abs(exact - recorded)).max(initial=0)
    return np.nan_to_num(gap / max(_size(exact), floor, 1e-30), nan=np.inf)
