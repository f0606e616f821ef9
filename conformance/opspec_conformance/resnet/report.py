"""A report for the terminal, and as a page."""

import shlex
from textwrap import indent

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opspec_conformance.reporting import pages
from opspec_conformance.reporting.accepted import accepted_layers
from opspec_conformance.reporting.text import counted, plain
from opspec_conformance.resnet import plots
from opspec_conformance.resnet.network import Network
from opspec_conformance.resnet.results import Comparison, ResNetReport

_COLUMNS = ("backend", "mode", "against", "checks", "tensors", "error/bound", "result")
_STYLES = {"pass": "green", "fail": "bold red", "unsupported": "yellow"}
_VERDICTS = {"pass": "Conforms.", "fail": "Does not conform.", "unsupported": "Nothing to check."}
_OTHERS_SHOWN = 4


def _row(pair: Comparison) -> list[str]:
    share = "" if pair.worst_share is None else f"{pair.worst_share:.3g}"
    checks = ", ".join(pair.checks)
    status = pair.status.replace("unsupported", "undecided" if pair.undecided else "not checked")
    return [pair.backend, pair.mode, pair.against, checks, f"{pair.tensors:,}", share, status]


def _details(pair: Comparison) -> list[str]:
    lines = []
    if pair.faults:
        first, *others = pair.faults
        lines += [f"first fault: {first.where}", f"{first.check}: {first.detail}"]
        if first.cause:
            lines.append(
                f"likely cause: {first.cause}" + f" [{first.cause_id}]" * bool(first.cause_id)
            )
        if first.case:
            lines.append(f"replay: {shlex.join(['opspec', 'replay', first.case, pair.backend])}")
        if others:
            names = [fault.layer or fault.check for fault in others[:_OTHERS_SHOWN]]
            more = ", ..." * (len(others) > _OTHERS_SHOWN)
            lines.append(f"{counted(len(others), 'later fault')}: {', '.join(names)}{more}")
    lines += accepted_layers(pair.accepted)
    if pair.not_checked:
        lines.append(f"not checked: {'; '.join(pair.not_checked)}")
    return lines + pair.notes


def _verdict(report: ResNetReport) -> str:
    accepted = f" Accepted: {', '.join(report.accepted)}." if report.accepted else ""
    verdict = _VERDICTS[report.status]
    if report.status != "fail" and (report.interrupted or report.undecided):
        verdict = "Incomplete (interrupted)." if report.interrupted else "Undecided."
    return verdict + accepted


def _summary(report: ResNetReport) -> list[str]:
    lines = []
    for training in report.trainings:
        if training.losses:
            first, last = training.losses[0], training.losses[-1]
            later = f", {last:.6g} at the last" * (len(training.losses) > 1)
            lines.append(f"{training.backend}: loss {first:.6g} at the first step{later}")
        lines += [f"  top five for {name}: {top}" for name, top in training.top_five.items()]
    if proved := [f"{p.backend} {p.mode}" for p in report.comparisons if p.graph_proved]:
        lines.append(f"proved to run as a graph: {', '.join(proved)}")
    lines += [f"baseline, {one.backend}: {one.verdict}: {one.detail}" for one in report.baseline]
    return lines + report.notes


def print_report(report: ResNetReport, console: Console) -> None:
    console.print(report.settings.describe())
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in _COLUMNS:
        table.add_column(column, overflow="fold")
    for pair in report.comparisons:
        table.add_row(*(Text(plain(cell)) for cell in _row(pair)), style=_STYLES[pair.status])
    # A log file has no right margin to fold at.
    wide = console if console.is_terminal else Console(file=console.file, width=200)
    wide.print(table)
    for pair in report.comparisons:
        if lines := _details(pair):
            console.print(plain(pair.title), style=_STYLES[pair.status])
            console.print(indent("".join(f"{plain(line)}\n" for line in lines), "  "))
    for line in _summary(report):
        console.print(plain(line))
    console.print(_verdict(report), style=_STYLES[report.status])


def html(report: ResNetReport) -> str:
    layers = Network(report.settings).layers
    sections = [
        {
            "pair": pair,
            "row": _row(pair),
            "details": _details(pair),
            "errors": plots.error_plot(pair, layers) if pair.shares else None,
            "drift": plots.drift_plot(pair) if any(map(any, pair.drift.values())) else None,
        }
        for pair in report.comparisons
    ]
    return pages.render(
        "resnet.html",
        report=report,
        verdict=_verdict(report),
        columns=_COLUMNS,
        summary=_summary(report),
        sections=sections,
    )
