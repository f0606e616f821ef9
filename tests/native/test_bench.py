import json

import pytest
from typer import Typer
from typer.testing import CliRunner

from opspec.files import InputError
from opspec_conformance.bench import problems, results, timing
from opspec_conformance.bench.contenders import CONTENDERS
from opspec_conformance.cli import bench as command


def bench(*arguments):
    app = Typer()
    app.command()(command.bench)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def _leave_this_process_alone(monkeypatch):
    monkeypatch.setattr("opspec_conformance.engine.allocator.keep_freed_memory", lambda: None)
    monkeypatch.setattr(timing.os, "environ", dict(timing.os.environ))


def test_every_contender_runs_every_op(tmp_path, monkeypatch):
    small = [*problems._memory_bound(2, 4, 9, 9), problems._conv(2, 4, 9, 9, out=3, kernel=3)]
    monkeypatch.setitem(problems.SUITES, "core", small)
    report, table = tmp_path / "bench.json", tmp_path / "bench.md"
    done = bench(
        "--layout=nchw", "--rounds=1", "--no-compile", "--json", report, "--markdown", table
    )
    assert "GB/s" in done.output
    timed = json.loads(report.read_text())["results"]
    assert [row["problem"] for row in timed] == [problem.label for problem in small]
    assert all(len(row["seconds"]) == len(CONTENDERS) - 1 for row in timed)
    assert table.read_text().count("| NCHW |") == len(small)


def test_a_row_shows_speed_over_each_peer_and_what_is_unsupported():
    seconds = {"torch": 0.006, "torch.compile": 0.001, "torch-native": 0.002, "paddle-native": 0.5}
    row = results.cells(results.Result("pad", "NCHW", seconds, 0.0005), CONTENDERS[:5])
    assert row[2:] == ["0.50", "6.0", "1.0", "2.0 (3.00x, 0.50x)", "unsupported", "500"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op=hswsh"], "did you mean hswish"),
        (["tensorflow"], "unknown framework"),
        (["--threads=100000"], "cannot run on 100000 CPUs"),
        (["torch", "--suite=resnet", "--op=pad"], "hold no pad"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        bench(*arguments)
