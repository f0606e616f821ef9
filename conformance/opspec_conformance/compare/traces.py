"""Audit one trace or compare two, by the method that their contents allow."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from opspec.files import InputError
from opspec.trace.reader import TraceFile
from opspec.trace.writer import Trace
from opspec_conformance.causes.catalogue import acceptable
from opspec_conformance.compare.aligned.two_traces import compare_traces
from opspec_conformance.compare.arrays import SUFFIXES, compare_arrays
from opspec_conformance.compare.audit import Auditor, audit_report
from opspec_conformance.compare.onnx_side import judge_optimised, record_like
from opspec_conformance.compare.replayed.report import compare_graphs
from opspec_conformance.compare.report import as_lines
from opspec_conformance.compare.results import CompareReport
from opspec_conformance.compare.side import Side

Source = Trace | str | os.PathLike[str]


def assert_traces_agree(a: Source, b: Source, accept: Sequence[str] = ()) -> None:
    """Assert that two models differ only by rounding: `opspec compare`, in this process.

    Each is a trace or the path of one. One may also be the path of an ONNX model, or of another
    runtime's results as .npz, .npy or .safetensors. `accept` has the ids of causes to
    allow. Raises `AssertionError` with the report for a difference, and if it is undecided.
    """
    __tracebackhide__ = True
    report = report_on([a, b], Auditor(accept=acceptable(accept)))
    if report.verdict:
        lines = [line for line, _ in as_lines(report)]
        sides = len(report.sides)
        raise AssertionError("\n".join([*lines[sides + 1 :], "", *lines[:sides]]))


def report_on(
    sources: Sequence[Source], auditor: Auditor, dtype: str | None = None
) -> CompareReport:
    """`dtype` is the type in which plain arrays were computed."""
    labelled = dict(zip("AB", sources, strict=False))
    paths = {label: Path(x) for label, x in labelled.items() if not isinstance(x, Trace)}
    others = {k: x for k, x in paths.items() if x.suffix.lower() in (".onnx", *SUFFIXES)}
    if len(others) == len(sources):
        first = next(iter(others.values()))
        raise InputError(
            f"{first} is compared with a trace: record the original model, and give both"
        )
    if dtype and not any(path.suffix.lower() in SUFFIXES for path in others.values()):
        raise InputError("--dtype goes with --op, or with a file of arrays")
    with ExitStack() as stack:
        sides = {k: _opened(k, x, stack) for k, x in labelled.items() if k not in others}
        for label, path in others.items():
            (side,) = sides.values()
            if not side.is_graph:
                raise InputError(
                    f"{side.trace.path} holds calls and no graph, so it cannot be compared with "
                    f"{path}: record the model again, with its framework's recorder"
                )
            if path.suffix.lower() in SUFFIXES:
                return compare_arrays(side, path, auditor, dtype)
            sides[label] = _opened(label, record_like(side, path), stack, path)
        if len(sides) == 1:
            report = audit_report(sides["A"], auditor)
        elif all(side.is_graph for side in sides.values()):
            report = compare_graphs(sides["A"], sides["B"], auditor)
        else:
            report = compare_traces(sides["A"], sides["B"], auditor)
        for side in () if auditor.backend else sides.values():
            judge_optimised(side, auditor, report)
        return report.in_order()


def _opened(label: str, source: Source, stack: ExitStack, name: Path = Path("a trace")) -> Side:
    if not isinstance(source, Trace):
        return Side(label, stack.enter_context(TraceFile(Path(source))))
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opspec-")), label)
    source.save(path)
    trace = stack.enter_context(TraceFile(path))
    trace.path = name
    return Side(label, trace)
