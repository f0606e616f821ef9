import shutil
import sys
from typing import NamedTuple

import pytest

from opspec_conformance.cli import main
from support.released import SAMPLES


class Done(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The current folder, which holds a copy of the files that the first release stored."""
    folder = shutil.copytree(SAMPLES, tmp_path / "here", ignore=shutil.ignore_patterns("models"))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def opspec(here, monkeypatch, capsys):
    """Run a command in this process."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["opspec", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        done = Done(stop.value.code, *capsys.readouterr())
        assert "Traceback" not in done.err, done.err
        return done

    return command
