"""A report as text, JSON and HTML."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from opspec.trace.calls import OUTPUT
from opspec_conformance.compare.results import KINDS, CompareReport, Difference
from opspec_conformance.formats import documents
from opspec_conformance.reporting import pages
from opspec_conformance.reporting.text import counted

FORMAT = 2
_SHOWN = 8
_LABELS = 6
_WIDTH, _HEIGHT, _LEFT, _TOP = 900, 200, 56, 12


def headline(report: CompareReport) -> str:
    if report.differences:
        return f"First difference: {KINDS[report.differences[0].kind]}"
    if report.undecided:
        return f"Undecided: {report.undecided[0]}"
    if report.largest_share is None:
        return "Nothing was checked."
    share, place = report.largest_share
    used = f"{share:.0%} of its bound, at {place}" if share >= 0.005 else "under 1% of its bound"
    besides = f" and the accepted {', '.join(report.accepted)}" if report.accepted else ""
    return f"Nothing but rounding{besides}. The largest error is {used}."


def grouped(report: CompareReport) -> list[tuple[Difference, str]]:
    """The differences, each with a clause for the later layers where the same one recurs."""
    groups: dict[tuple[str, str], list[Difference]] = {}
    for difference in report.differences:
        groups.setdefault((difference.kind, difference.message), []).append(difference)
    return [
        (first, f"; the same at {counted(len(rest), 'more call')}" if rest else "")
        for first, *rest in groups.values()
    ]


def final_difference(report: CompareReport) -> str | None:
    # The model's output says more than a loss, which is one number.
    measured = [(row.op, row.difference) for row in report.rows if row.difference is not None]
    apart = sorted(x for op, x in measured if op == OUTPUT) or [x for _, x in measured]
    if not apart:
        return None
    if math.isinf(apart[-1]):
        return "The last results differ in shape, or in their non-finite values."
    return f"The last results differ by {apart[-1]:.2g} (relative L2)."


def as_lines(report: CompareReport) -> Iterator[tuple[str, str]]:
    """Each line of the terminal's report, with its style."""
    yield from ((side, "dim") for side in report.sides)
    yield "", ""
    yield headline(report), "bold red" if report.verdict else "bold green"
    groups = [f"{difference}{more}" for difference, more in grouped(report)]
    if groups:
        yield f"  {groups[0]}", "bold"
        if sources := list(dict.fromkeys(filter(None, report.differences[0].sources))):
            yield f"  called from {' and '.join(sources)}", "dim"
    if (final := final_difference(report)) is not None:
        yield final, ""
    sections = {
        "Later differences": groups[1:],
        "Also undecided": report.undecided[not groups :],
        "Notes": report.notes,
        "Checked": report.checked,
        "Not checked": report.unchecked or ["nothing that the trace shows"],
    }
    for title, items in sections.items():
        if items:
            shown = items[:_SHOWN] if title not in ("Checked", "Not checked") else items
            yield f"\n{title}", "bold"
            yield from ((f"  {item}", "") for item in shown)
            if len(shown) < len(items):
                yield f"  and {len(items) - len(shown):,} more, in --html or --json", "dim"


def as_json(report: CompareReport) -> str:
    share = report.largest_share
    outcome = "undecided" if report.verdict else "rounding"
    outcome = report.differences[0].kind if report.differences else outcome
    head = {"kind": "comparison", "format": FORMAT, "verdict": outcome}
    return documents.dumps(head | {"largest_share": share and share[0]} | asdict(report), 1) + "\n"


@dataclass
class _Plot:
    """Values by row, on a logarithmic axis. Zero sits on the floor and infinity on the ceiling."""

    title: str
    series: dict[str, list[float | None]]
    limit: float | None = None

    def __post_init__(self) -> None:
        values = [value for series in self.series.values() for value in series] + [self.limit]
        powers = [math.log10(value) for value in values if value and math.isfinite(value)] or [0]
        self.high = math.floor(max(powers)) + 1
        self.low = max(math.floor(min(powers)) - 1, self.high - 20)
        self.count = len(next(iter(self.series.values())))

    def x(self, row: int) -> float:
        return round(_LEFT + (_WIDTH - _LEFT) * (row + 0.5) / self.count, 1)

    def y(self, value: float) -> float:
        power = min(max(math.log10(value), self.low), self.high) if value > 0 else self.low
        return round(_TOP + _HEIGHT * (self.high - power) / (self.high - self.low), 1)

    def ticks(self) -> list[tuple[float, str]]:
        step = math.ceil((self.high - self.low) / 8)
        powers = range(self.high, self.low + step - 1, -step)
        labels = {p: f"{10.0**p:g}" if abs(p) < 4 else f"1e{p}" for p in powers}
        return [(self.y(0), "0")] + [(self.y(10.0**p), label) for p, label in labels.items()]

    def labelled_rows(self) -> list[int]:
        return sorted({int((label + 0.5) * self.count / _LABELS) for label in range(_LABELS)})

    def points(self, name: str) -> list[dict[str, Any]]:
        return [
            {"row": row, "value": value, "x": self.x(row), "y": self.y(value)}
            for row, value in enumerate(self.series[name])
            if value is not None
        ]


def as_html(report: CompareReport) -> str:
    rows, plots = report.rows, []
    if len(report.sides) > 1:
        series = {"results": [row.difference for row in rows]}
        if any(row.gradient_difference is not None for row in rows):
            series["incoming gradients"] = [row.gradient_difference for row in rows]
        plots.append(_Plot("Relative difference between A and B, by layer", series))
    shares = {"AB"[side]: [row.shares[side] for row in rows] for side in range(len(report.sides))}
    plots.append(_Plot("Each call's largest error over its bound; above 1 is a fault", shares, 1.0))
    return pages.render(
        "compare.html",
        report=report,
        verdict=headline(report),
        groups=grouped(report),
        final=final_difference(report),
        plots=plots,
        marked={difference.row for difference in report.differences},
        frame={"width": _WIDTH, "left": _LEFT, "top": _TOP, "bottom": _TOP + _HEIGHT},
    )
