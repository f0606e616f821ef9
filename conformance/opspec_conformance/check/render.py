"""A report for the terminal, as HTML and as JUnit XML."""

from collections import Counter
from xml.etree import ElementTree

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opspec_conformance.check.figures import table_of
from opspec_conformance.check.report import CheckReport, Group, Subject
from opspec_conformance.engine.outcome import BAD, Status, Verdict
from opspec_conformance.reporting import pages
from opspec_conformance.reporting.error_map import frame_of
from opspec_conformance.reporting.text import counted, plain

_JUNIT_TAGS = {
    Status.FAIL: "failure",
    Status.KNOWN: "skipped",
    Status.ACCEPTED: "skipped",
    Status.UNSUPPORTED: "skipped",
}


def cell(counts: Counter[Status], subject: Subject, op: str) -> tuple[str, str]:
    """The text of one op on one backend, and whether it is "pass", "fail" or "muted"."""
    if not counts or set(counts) == {Status.UNSUPPORTED}:
        return "unsupported" if counts else "-", "muted"
    order = (*BAD, *(status for status in Status if status not in BAD))
    text = ", ".join(f"{counts[status]} {status}" for status in order if counts[status])
    return text + "*" * (op in subject.borrowed), "fail" if counts.keys() & BAD else "pass"


def show(report: CheckReport, console: Console) -> None:
    for group in report.groups:
        _show_group(group, console)
    if errors := table_of(report.figures):
        console.print(errors, soft_wrap=False)
    table, counts = Table(box=box.SIMPLE_HEAD), report.counts()
    for heading in ("op", *(subject.name for subject in report.backends)):
        table.add_column(Text(plain(heading)), overflow="fold")
    colours = {"pass": "green", "fail": "bold red", "muted": "dim"}
    missing = {subject.name: _missing_ops(report, subject, counts) for subject in report.backends}
    for op in report.ops:
        if all(op in ops for ops in missing.values()):
            continue
        cells = [cell(counts[op, subject.name], subject, op) for subject in report.backends]
        table.add_row(Text(plain(op)), *(Text(text, colours[kind]) for text, kind in cells))
    if table.rows:
        console.print(table, soft_wrap=False)
    for name, ops in missing.items():
        if ops:
            console.print(plain(f"{name}: unsupported ops: {', '.join(ops)}"))
    for line in report.remarks():
        console.print(plain(line))
    console.print(plain(report.headline), style="bold")


def _missing_ops(
    report: CheckReport, subject: Subject, counts: dict[tuple[str, str], Counter[Status]]
) -> list[str]:
    return [op for op in report.ops if set(counts[op, subject.name]) == {Status.UNSUPPORTED}]


def _show_group(group: Group, console: Console) -> None:
    heading = f"{group.status.upper()} {group.backend} {group.op}: {group.title}"
    console.print(plain(f"{heading} ({counted(len(group.cases), 'case')})"), style="bold red")
    lines = [f"they share: {'; '.join(group.shared)}"] if group.shared else []
    lines += [*group.call.splitlines(), *(f"  {line}" for line in group.values)]
    lines += [*group.message.splitlines(), f"replay: {group.replay}"]
    console.print("".join(f"  {plain(line)}\n" for line in lines))


def to_html(report: CheckReport) -> str:
    helpers = {"cell": cell, "frame_of": frame_of}
    return pages.render("check.html", report=report, counts=report.counts(), **helpers)


def to_junit(report: CheckReport) -> str:
    root = ElementTree.Element("testsuites", name="opspec check")
    titles = {(group.backend, case): group.title for group in report.groups for case in group.cases}
    for subject in report.backends:
        suite = ElementTree.SubElement(root, "testsuite", name=plain(subject.name))
        tags: Counter[str] = Counter()
        for result in (result for result in report.results if result.backend == subject.name):
            names = {"classname": plain(f"{subject.name}.{result.op}"), "name": plain(result.case)}
            case = ElementTree.SubElement(suite, "testcase", names)
            if result.status is not Status.PASS:
                tag = _JUNIT_TAGS.get(result.status, "error")
                message = plain(titles.get((subject.name, result.case), result.message))
                detail = ElementTree.SubElement(case, tag, type=result.status, message=message)
                detail.text = plain(result.message)
                tags[tag] += 1
        totals = {"failures": tags["failure"], "errors": tags["error"], "skipped": tags["skipped"]}
        for name, total in ({"tests": len(suite)} | totals).items():
            suite.set(name, str(total))
    if report.verdict is Verdict.UNDECIDED:  # or a reader of this file alone would see no problem
        totals_of_run = {"tests": "1", "failures": "0", "errors": "1", "skipped": "0"}
        suite = ElementTree.SubElement(root, "testsuite", totals_of_run, name="opspec")
        case = ElementTree.SubElement(suite, "testcase", classname="opspec", name="verdict")
        detail = ElementTree.SubElement(
            case, "error", type="undecided", message=plain(report.headline)
        )
        detail.text = plain("\n".join(report.remarks()))
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
