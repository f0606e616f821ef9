"""The options for living with failures, which `check` and `verify` share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opspec_conformance.cli.outputs import Output
from opspec_conformance.cli.selecting import finish

if TYPE_CHECKING:
    from opspec_conformance.check.failed import Failed
    from opspec_conformance.check.report import CheckReport
    from opspec_conformance.check.write_known import Checked

Known = Annotated[
    Path | None,
    typer.Option("--known", metavar="FILE", help="Allow the failures that this file lists."),
]
WriteKnown = Annotated[
    Path | None,
    typer.Option("--write-known", metavar="FILE", help="List this run's failures, for --known."),
]
Require = Annotated[
    bool, typer.Option("--require", help="Fail on a case that is unsupported or has no output.")
]
FAILED_HELP = "Run only what failed in this JSON report."

# A report never chooses what is written, and `Failed` has the cases.
_NOT_INHERITED = ("json", "html", "junit", "save", "write_known", "failed", "debug", "case")
_FILTERS = ("op", "dtype", "stratum", "shard")


def read_failed(context: typer.Context, path: Path | None) -> "Failed | None":
    from opspec_conformance.check.failed import Failed
    from opspec_conformance.check.report import CheckReport

    if path is None:
        return None
    if __name__ not in context.meta:
        context.meta[__name__] = Failed.of(CheckReport.read(path))
    failed: Failed = context.meta[__name__]
    return failed


def finish_if_nothing_failed(
    failed: "Failed | None", json: Path | None, html: Path | None, junit: Path | None
) -> None:
    """The earlier report is then this run's too, so that no older file is taken for it."""
    if failed is not None and not failed.cases:
        note = "Nothing failed in the earlier report, so nothing was run. Its verdict stands."
        failed.report.notes.append(note)
        finish(failed.report, json, html, junit)


def inherit_options(context: typer.Context, path: Path | None) -> Path | None:
    """Make the backends and options of a report's replays this command's defaults."""
    from opspec.files import InputError

    if (failed := read_failed(context, path)) is None:
        return path
    usual = context.command.make_context("check", []).params
    defaults: dict[str, Any] = {"seed": failed.report.seed}
    for command in failed.commands:
        for name, value in context.command.make_context("check", list(command)).params.items():
            if name in _NOT_INHERITED or value == usual[name]:
                continue
            if isinstance(value, (list, tuple)):
                defaults[name] = list(dict.fromkeys([*defaults.get(name, ()), *value]))
            elif defaults.setdefault(name, value) != value and name != "shard":
                raise InputError(f"{path}: its runs differ in --{name}; give each run's own report")
    if failed.report.merged:
        defaults = {name: value for name, value in defaults.items() if name not in _FILTERS}
    context.default_map = defaults
    return path


def known_output(path: Path | None, checked: "Sequence[Checked]", report: "CheckReport") -> Output:
    from opspec_conformance.check.write_known import known_text

    if path is not None and report.interrupted:  # a part of the list must not replace the whole
        report.notes.append(f"{path} was not written, as the run was interrupted")
        path = None
    return path, lambda: known_text(checked, report)
