import json
import math

import pytest
from typer import Typer
from typer.testing import CliRunner

from opspec.files import InputError
from opspec_conformance.bench import networks, problems, results, timing, training
from opspec_conformance.bench.contenders import CONTENDERS
from opspec_conformance.cli import bench as command


def bench(*arguments):
    app = Typer()
    app.command()(command.bench)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def _leave_this_process_alone(monkeypatch):
    monkeypatch.setattr(timing.os, "environ", dict(timing.os.environ))


def test_every_contender_runs_every_op(tmp_path, monkeypatch):
    small = [*problems._memory_bound(2, 4, 9, 9), problems.convolution(2, 4, 9, 9, out=3, kernel=3)]
    monkeypatch.setitem(problems.SUITES, "core", small)
    report, table = tmp_path / "bench.json", tmp_path / "bench.md"
    done = bench(
        "--suite=core",
        "--layout=nchw",
        "--rounds=1",
        "--no-compile",
        "--json",
        report,
        "--markdown",
        table,
    )
    assert "GB/s" in done.output
    timed = json.loads(report.read_text())["results"]
    assert [row["problem"] for row in timed] == [problem.label for problem in small]
    assert all(len(row["seconds"]) == len(CONTENDERS) - 1 for row in timed)
    assert table.read_text().count("| NCHW |") == len(small)


def tiny_model(image):
    stem = networks._unit(image, 4, 3, 2, "hswish")
    stem.append(problems.pooling(*networks.output_image(stem)))
    block = networks._unit(networks.output_image(stem), None, 3)
    return [*stem, networks.Sum(block, []), networks.Relu()]


@pytest.mark.parametrize("layout", problems.LAYOUTS)
def test_every_contender_trains_the_same_model(layout):
    problem = networks.Training("tiny", tiny_model, (2, 3, 12, 12), layout)
    steps = [training.make_step(c, problem) for c in CONTENDERS if c.label != "torch.compile"]
    first, *others = [[float(step()) for _ in range(3)] for step in steps]
    assert first[0] > first[1] + 1e-3 > first[2] + 2e-3
    assert others == [pytest.approx(first, abs=1e-4)] * len(others)


def test_the_resnet_has_the_weights_of_resnet_50():
    layers = list(networks.workloads(networks.resnet50((1, 3, 224, 224))))
    weights = sum(math.prod(layer.filters) for layer in layers if layer.op == "conv2d")
    weights += sum(2 * layer.nchw[1] for layer in layers if layer.op == "batch_norm")
    assert weights + 2049 * networks.CLASSES == 25_557_032
    assert layers[-1].nchw == (1, 2048, 7, 7)


def test_a_row_shows_speed_over_each_peer_and_what_is_unsupported():
    seconds = {"torch": 0.006, "torch.compile": 0.001, "torch-native": 0.002, "paddle-native": 0.5}
    row = results.cells(results.Result("pad", "NCHW", seconds, 0.0005), CONTENDERS[:5])
    assert row[2:] == ["0.500", "6.00", "1.00", "2.00 (3.00x, 0.50x)", "unsupported", "500"]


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
