"""The `opspec` command. Each subcommand is the function of its name in the module of its name."""

import importlib
import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Annotated, NoReturn

import typer

from opspec_conformance.cli.common import console, errors, plain
from opspec_conformance.cli.streams import Forgiving
from opspec_conformance.engine.signals import interrupt, on_signals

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
_INTERRUPTED = 130  # what typer makes of a KeyboardInterrupt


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
        help="Tell floating-point rounding from real faults in tensor ops, kernels and model "
        "ports. Exit codes: 0 conforms, 1 does not, 2 undecided or wrong usage.",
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
    out, err = Forgiving(sys.stdout or io.StringIO()), Forgiving(sys.stderr or io.StringIO())
    with redirect_stdout(out), redirect_stderr(err):
        code = _exit_code()
        out.flush()
        # A reader that left early has all that it wanted. A full disk has lost the text.
        if out.error and not isinstance(out.error, BrokenPipeError):
            errors.print(f"opspec: the output was not written: {plain(out.error.strerror)}")
            code = code or 2
        err.flush()
    sys.exit(code)


def _exit_code() -> int:
    """0 and 1 are verdicts, so only a command that came to its end gives those."""
    try:
        with on_signals(interrupt):
            build_app()(prog_name="opspec")
    except KeyboardInterrupt:
        errors.print("opspec: interrupted")
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            errors.print("opspec: interrupted")
        elif isinstance(stop.__context__, typer.Exit):
            return stop.__context__.exit_code
        elif stop.code != 2:  # wrong usage, which typer has explained
            errors.print(f"opspec: ended early, by {plain(repr(stop.__context__ or stop))}")
    except Exception as error:
        from opspec import BackendError, SpecError
        from opspec.files import InputError

        if isinstance(error, (InputError, SpecError, BackendError, OSError)):
            errors.print(f"opspec: {plain(error)}")
        else:
            errors.print_exception()
    return 2
