"""Each op's errors in ulp, summed up from a report's results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rich import box
from rich.table import Table
from rich.text import Text

from opspec.ops import main_first
from opspec.spec.dtypes import FORMATS
from opspec_conformance.engine.ulps import Ulps
from opspec_conformance.reporting.text import plain

_MOST_COLUMNS = 4


class Measured(Protocol):
    backend: str
    op: str
    case: str
    ulp: Ulps | None


@dataclass(frozen=True)
class Figures:
    """One op in one dtype on one backend."""

    backend: str
    op: str
    dtype: str
    ulp: Ulps

    @property
    def text(self) -> str:
        style = ".2f" if self.ulp.mean < 1000 else ".3g"
        return f"{self.ulp.largest:.3g} {self.ulp.mean:{style}} {self.ulp.bias:+{style}}"


def figures_of(results: Iterable[Measured]) -> list[Figures]:
    parts: dict[tuple[str, str, str], list[Ulps]] = defaultdict(list)
    for result in results:
        if result.ulp is not None:
            dtype = result.case.partition("/")[2].partition("/")[0]
            parts[result.backend, result.op, dtype].append(result.ulp)
    return [Figures(*key, Ulps.together(parts[key])) for key in sorted(parts)]


def table_of(figures: Sequence[Figures]) -> Table | None:
    """For the terminal. Where the columns would not fit, each backend's coarsest dtype."""
    figures = [one for one in figures if one.ulp.elements and one.dtype in FORMATS]
    columns = sorted({(one.backend, one.dtype) for one in figures}, key=_finest_first)
    if len(columns) > _MOST_COLUMNS:
        columns = list(dict(columns).items())
    cells = {(one.op, one.backend, one.dtype): one.text for one in figures}
    table = Table(
        title="Error in ulp: largest, mean, bias",
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=0,
        min_width=40,
    )
    table.add_column(no_wrap=True)
    for backend, dtype in columns:
        table.add_column(Text(plain(f"{backend}\n{dtype}")), overflow="fold")
    for op in main_first(one.op for one in figures if (one.backend, one.dtype) in columns):
        table.add_row(Text(plain(op)), *(cells.get((op, *column), "-") for column in columns))
    return table if figures else None


def _finest_first(column: tuple[str, str]) -> tuple[str, float]:
    return column[0], FORMATS[column[1]].u
