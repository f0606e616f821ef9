"""The `opspec` command. Each subcommand is the function of its name in the module of its name."""

import importlib
import sys
from typing import Annotated, NoReturn

import typer

from opspec_conformance.cli.common import console, errors, plain

_COMMANDS = (
    "check",
    "resnet",
    "compare",
    "bench",
    "replay",
    "merge",
    "export",
    "verify",
    "show",
    "doctor",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        console.print(f"opspec {version('opspec')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None: ...


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Is this difference rounding, or a fault, and where? "
        "Exit codes: 0 conforms, 1 does not, 2 wrong usage or nothing checked.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for name in _COMMANDS:
        app.command(name)(getattr(importlib.import_module(f"{__name__}.{name}"), name))
    return app


def main() -> NoReturn:
    try:
        build_app()(prog_name="opspec")
    except Exception as error:
        from opspec import BackendError, SpecError
        from opspec.files import InputError

        if isinstance(error, (InputError, SpecError, BackendError, OSError)):
            errors.print(f"opspec: {plain(error)}")
        else:
            errors.print_exception()
        # Never 1, which would say that something was checked and found wrong.
        sys.exit(2)
    sys.exit(0)
