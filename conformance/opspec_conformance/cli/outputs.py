"""A command's files: which it may write, checked before the run, and writing them after it."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import typer

from opspec_conformance.cli.common import errors, plain
from opspec_conformance.engine.signals import carry_on, interrupt, on_signals

# Where to write, if anywhere, and what makes the text.
Output = tuple[Path | None, Callable[[], str]]


class Saved(NamedTuple):
    """A folder in which the command chooses its files' names, and a regex that matches those."""

    folder: Path | None
    names: str


def check_writable(
    *outputs: Path | None, reads: Iterable[Path | str | None] = (), saves: Saved | None = None
) -> None:
    """Refuse an output that cannot be written, or would replace an input or another output."""
    from opspec.files import InputError

    # A device or a pipe takes any number of reports, and loses nothing by it.
    paths = [path for path in outputs if path is not None and not _is_stream(path)]
    taken = {identity(Path(path)): f"the input {path}" for path in reads if path}
    for path in paths:
        real = _real(path)
        if real.is_dir():
            raise InputError(f"{path}: is a folder; name a file")
        check_folder(real.parent, path)
        if identity(path) in taken:
            why = f"would overwrite {taken[identity(path)]}"
        elif real.suffix == ".py" and real.exists():
            why = "would overwrite Python source, which a backend may import"
        elif any(real in _real(other).parents for other in paths):
            why = "is also the folder of another output"
        else:
            taken[identity(path)] = f"the output {path}"
            continue
        raise InputError(f"{path}: {why}; each output needs a file of its own")
    if saves and saves.folder:
        for path in _saved_paths(saves.folder, saves.names, paths):
            if identity(path) in taken:
                raise InputError(
                    f"{saves.folder}: saving here could overwrite {taken[identity(path)]}; "
                    "each output needs a file of its own"
                )


def check_folder(folder: Path | None, output: Path | None = None) -> None:
    """Refuse a folder that can be neither written in nor made."""
    from opspec.files import InputError

    if folder is not None:
        nearest = next(path for path in (_real(folder), *_real(folder).parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{output or folder}: cannot write in {nearest}")


def backend_files(specs: Iterable[str | None]) -> Iterator[Path]:
    """The files behind `file.py:Class`, and behind `module:Class` in the current folder."""
    for spec in specs:
        if where := (spec or "").rpartition(":")[0]:
            file = where if where.endswith(".py") else f"{where.replace('.', '/')}.py"
            yield Path(os.path.expanduser(file))


def identity(path: Path) -> Hashable:
    """Equal for all the names of one file: other spellings, symbolic links and hard links."""
    real = _real(path)
    try:
        status = real.stat()
    except OSError:
        return os.path.normcase(real)
    return status.st_dev, status.st_ino


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def _saved_paths(folder: Path, names: str, outputs: Iterable[Path]) -> Iterator[Path]:
    """What saving could replace: its folders, and each file that has one of its names."""
    folder = _real(folder)
    yield from (folder, *folder.parents)
    present = os.listdir(folder) if folder.is_dir() else []
    for name in (*present, *(_real(path).name for path in outputs)):
        if re.fullmatch(names, name):
            yield folder / name


def conclude(verdict: int, show: Callable[[], None], *outputs: Output) -> NoReturn:
    """Write every report that can be written, then print, and exit with the verdict.

    A pass with a report unwritten exits with 2. A fault exits with 1 whatever else went wrong.
    """
    from opspec.files import write_text

    problems = []
    with on_signals(carry_on):
        for path, render in outputs:
            try:
                if path is not None:
                    write_text(path, render())
            except Exception as error:
                problems.append(f"{path} was not written: {_reason(error)}")
    with suppress(KeyboardInterrupt), on_signals(interrupt):
        try:
            show()
        except Exception as error:
            problems.append(f"the report was not printed: {_reason(error)}")
        for problem in problems:
            errors.print(plain(f"opspec: {problem}"))
    raise typer.Exit(verdict or 2 * bool(problems))


def _reason(error: Exception) -> str:
    # An OSError's own text names our temporary file.
    return error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
