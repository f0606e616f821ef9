"""The verdict on two graphs, from the audit of each and the comparison of both."""

from collections.abc import Mapping, Sequence

from opspec.graph.symbols import Symbol
from opspec.trace.calls import Node
from opspec_conformance.compare.audit import (
    Auditor,
    accepted_calls,
    accuracy_notes,
    coverage,
    kernel_fault,
)
from opspec_conformance.compare.replayed.comparison import Comparison
from opspec_conformance.compare.replayed.findings import NOTE, UNDECIDED, Finding
from opspec_conformance.compare.replayed.goals import THE_LOSS
from opspec_conformance.compare.replayed.harmless import harmless
from opspec_conformance.compare.replayed.model import Model
from opspec_conformance.compare.replayed.table import Table
from opspec_conformance.compare.results import CompareReport, Difference
from opspec_conformance.compare.side import Side
from opspec_conformance.engine.outcome import Outcome
from opspec_conformance.reporting.text import counted


def compare_graphs(a: Side, b: Side, auditor: Auditor) -> CompareReport:
    outcomes = [auditor.audit(side) for side in (a, b)]
    tick = auditor.begin("replaying both graphs", len(a.judged) + len(b.judged))
    comparison = Comparison(Model(a, tick), Model(b, tick), auditor)
    outputs = [(goal, layout) for goal, layout in comparison.goals if goal.a.title != THE_LOSS]
    table = Table(comparison.matcher, outcomes, outputs)
    report = CompareReport([f"{side.label}: {side}" for side in (a, b)], table.rows, [], [], [])
    accepted: list[tuple[str, str]] = []
    for model, found, ends in zip(comparison.models, outcomes, comparison.ends, strict=True):
        add_audit(report, model, found, ends, auditor, table.numbers)
        accepted += accepted_calls(model.side, found)
    for finding in comparison.findings:
        difference = _placed(finding, comparison, table)
        text = str(difference) if difference.layer else difference.message
        if causes := [cause for cause in finding.causes if cause in auditor.accept]:
            accepted.append((causes[0], difference.layer))
        elif finding.kind in (NOTE, UNDECIDED):
            items = report.notes if finding.kind == NOTE else report.undecided
            items += [text] * (text not in items)
        elif difference not in report.differences:
            report.differences.append(difference)
    report.checked += comparison.checked
    report.unchecked += comparison.unchecked
    report.notes += _other_dtypes(comparison)
    return report.in_order().accepting(auditor.accept, accepted)


def add_audit(
    report: CompareReport,
    model: Model,
    outcomes: dict[Node, Outcome],
    ends: Sequence[Symbol],
    auditor: Auditor,
    rows: Mapping[Node, int],
) -> None:
    """One side's kernels. `ends` are the results that a harmless deviation must not move."""
    side, mild = model.side, harmless(model, outcomes, ends, auditor.accuracy_of(model.side))
    report.notes += accuracy_notes(side, auditor)
    judged, missed = coverage(side, outcomes)
    report.checked.append(f"{side.label}: {judged}")
    report.unchecked += [f"{side.label}: {text}" for text in missed]
    where = f"in {side.label} ({side.trace.summary.producer})"
    for title in {node.title for node, one in outcomes.items() if one.is_bad}:
        # The causes that were sought first may all have gone to notes.
        grave = [
            x for x, one in outcomes.items() if one.is_bad and x.title == title and x not in mild
        ]
        outcomes |= {
            x: auditor.diagnosed(side, x) for x in grave[:2] if mild and not outcomes[x].diagnosis
        }
    faults = {
        x: kernel_fault(side, x, one, rows[x], where) for x, one in outcomes.items() if one.is_bad
    }
    report.differences += [fault for node, fault in faults.items() if node not in mild]
    for title in dict.fromkeys(node.title for node in faults if node in mild):
        first, *rest = (node for node in faults if node in mild and node.title == title)
        more = f", as at {counted(len(rest), 'more call')}" if rest else ""
        report.notes.append(
            f"{faults[first]}{more}. That moves no result further than rounding does"
        )
    for node in mild:
        report.rows[rows[node]].shares["AB".index(side.label)] = None
    if side.trace.summary.traced:
        report.undecided.append(f"{side.label} ran in a compiled graph: record it in eager mode")


def _placed(finding: Finding, comparison: Comparison, table: Table) -> Difference:
    places = [
        (n, m, x) for n, (m, x) in enumerate(zip(comparison.models, finding.at, strict=True)) if x
    ]
    names = [model.name(x) for _, model, x in places]
    return Difference(
        finding.kind,
        finding.layer or next(iter(names), ""),
        finding.message,
        names[1] if len(names) > 1 and not finding.layer else None,
        [model.node(x).source for _, model, x in places],
        finding.side,
        table.of_symbol(places[0][0], places[0][2]) if places else 0,
        finding.backward,
    )


def _other_dtypes(comparison: Comparison) -> list[str]:
    pairs = {(match.a.dtype, b.dtype) for b, match in comparison.matcher.matches.items() if b.op}
    mixed = sorted(f"{a} against {b}" for a, b in pairs if a != b and "float" in a and "float" in b)
    text = f"the dtypes differ ({', '.join(mixed)}); each side has the bounds of its own"
    return [text] * bool(mixed)
