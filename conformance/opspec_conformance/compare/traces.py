"""Compare two traces, by the method that their contents allow."""

from opspec_conformance.compare.aligned.two_traces import compare_traces
from opspec_conformance.compare.audit import Auditor
from opspec_conformance.compare.replayed.report import compare_graphs
from opspec_conformance.compare.results import CompareReport
from opspec_conformance.compare.side import Side


def compare_sides(a: Side, b: Side, auditor: Auditor) -> CompareReport:
    if all(side.is_graph for side in (a, b)):
        return compare_graphs(a, b, auditor)
    return compare_traces(a, b, auditor)
