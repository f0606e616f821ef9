"""`--accuracy`, the errors in ulp, and what `check` makes of a tensor that is wrong as a whole."""

import json
import shlex
import sys

import numpy as np
import pytest

from opspec.expected import Expected
from opspec_conformance.check.figures import Figures
from opspec_conformance.check.report import CheckReport
from opspec_conformance.engine.ulps import Ulps
from support.commands import run

pytestmark = pytest.mark.slow

STEPWISE = "support.stepwise:Stepwise"
NARROW = ("--op", "hswish", "--dtype", "bfloat16", "--stratum", "rounding", "--jobs", 1)


def test_rounds_once_reaches_workers_replays_and_scripts(tmp_path):
    assert run("check", STEPWISE, *NARROW).returncode == 0
    path, flags = tmp_path / "report.json", ("--accuracy", "rounds-once", "--accuracy", "tf32")
    result = run("check", STEPWISE, *NARROW, *flags, "--json", path, "--save", tmp_path)
    assert result.returncode == 1
    assert "judged as rounds-once" in result.stdout
    assert "wider bounds of tf32\n" in result.stdout
    replay = json.loads(path.read_text())["groups"][0]["replay"]
    assert run(*shlex.split(replay)[1:]).returncode == 1
    case = min(tmp_path.glob("*.safetensors"))
    assert run("replay", case, STEPWISE, *flags).returncode == 1
    assert run("replay", case, STEPWISE).returncode == 0
    assert "bound" in run(case.with_suffix(".py"), program=[sys.executable]).stderr


def test_an_unknown_accuracy_is_refused():
    result = run("check", "numpy", "--accuracy", "rounds_once")
    assert (result.returncode, "rounds-once" in result.stderr) == (2, True)


def test_truncation_is_measured_and_reproduced_and_survives_a_merge(tmp_path):
    backend, shards = "support.faulty_halves:Truncating", [tmp_path / f"{i}.json" for i in (1, 2)]
    for index, path in enumerate(shards, 1):
        more = ("--stratum", "attrs", "--shard", f"{index}/2", "--save", tmp_path / str(index))
        run("check", backend, *NARROW, *more, "--json", path)
    merged, page = tmp_path / "merged.json", tmp_path / "merged.html"
    result = run("merge", *shards, "--json", merged, "--html", page)
    assert result.returncode == 1
    (figures,) = json.loads(merged.read_text())["figures"]
    ulp = figures["ulp"]
    assert (figures["op"], figures["dtype"]) == ("hswish", "bfloat16")
    assert ulp == pytest.approx(ulp | {"largest": 1, "mean": 0.45, "bias": -0.45}, abs=0.06)
    assert ulp["elements"] == sum(CheckReport.read(s).figures[0].ulp.elements for s in shards)
    assert f"{ulp['mean']:.2f} {ulp['bias']:+.2f}" in result.stdout
    assert f"<td>{ulp['bias']}</td>" in page.read_text()
    script = min(tmp_path.glob("*/*.py"))
    assert "toward zero" in run(script, program=[sys.executable]).stderr


def test_a_huge_error_takes_no_more_room_than_a_small_one():
    figures = Figures("mine", "relu", "float32", Ulps(2e17, 1.4e16, -1.4e16, 9))
    assert figures.text == "2e+17 1.4e+16 -1.4e+16"


def test_only_elements_whose_ulp_means_something_are_counted():
    ulp = 2.0**-10
    value = np.array([1, -2, 1e-3, 1, 1, np.nan, 0])
    bound = np.array([2 * ulp, 8 * ulp, ulp, np.inf, 0, 0, ulp])
    actual = np.float16([1 + ulp, -2 + 2 * ulp, 2e-3, 50, 1, np.nan, 1e-4])
    assert Ulps.of(Expected(value, bound, "float16"), actual, False) == Ulps(1, 1, 0, 2)
