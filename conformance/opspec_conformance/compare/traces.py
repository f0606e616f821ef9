"""Audit one trace or compare two, by the method that their contents allow."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from opspec.trace.reader import TraceFile
from opspec.trace.writer import Trace
from opspec_conformance.causes.catalogue import acceptable
from opspec_conformance.compare.aligned.two_traces import compare_traces
from opspec_conformance.compare.audit import Auditor, audit_report
from opspec_conformance.compare.replayed.report import compare_graphs
from opspec_conformance.compare.report import as_lines
from opspec_conformance.compare.results import CompareReport
from opspec_conformance.compare.side import Side

Source = Trace | str | os.PathLike[str]


def assert_traces_agree(a: Source, b: Source, accept: Sequence[str] = ()) -> None:
    """Assert that two models differ only by rounding: `opspec compare`, in this process.

    Each is a trace or the path of one. One may also be the path of an ONNX model, or of another
    runtime's results as .npz, .npy or .safetensors. `accept` has the ids of causes that are no
    fault. Raises `AssertionError` with the report for a difference, and if it is undecided.
    """
    __tracebackhide__ = True
    report = report_on([a, b], Auditor(accept=acceptable(accept)))
    if report.verdict:
        lines = [line for line, _ in as_lines(report)]
        sides = len(report.sides)
        raise AssertionError("\n".join([*lines[sides + 1 :], "", *lines[:sides]]))


def report_on(sources: Sequence[Source], auditor: Auditor) -> CompareReport:
    with ExitStack() as stack:
        sides = [_opened(label, x, stack) for label, x in zip("AB", sources, strict=False)]
        if len(sides) == 1:
            return audit_report(sides[0], auditor)
        a, b = sides
        return (compare_graphs if a.is_graph and b.is_graph else compare_traces)(a, b, auditor)


def _opened(label: str, source: Source, stack: ExitStack) -> Side:
    if not isinstance(source, Trace):
        return Side(label, stack.enter_context(TraceFile(Path(source))))
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opspec-")), label)
    source.save(path)
    trace = stack.enter_context(TraceFile(path))
    trace.path = Path("the trace")
    return Side(label, trace)
