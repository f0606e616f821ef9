"""`opspec.declare`: an op from a NumPy function and the names of its axes."""

import json
import sys

import numpy as np
import pytest

import opspec
from opspec.expected import expect
from opspec.ops import OPS
from support import commands
from support.commands import ROOT, run

FILE = ROOT / "tests/support/declared.py"
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    monkeypatch.setattr(OPS, "_loaded", dict(OPS._loaded))


@pytest.mark.slow
def test_a_fault_is_found_shrunk_saved_and_replayed_with_nothing_installed(tmp_path):
    options = ["--op", "capped_glu", "--stratum", "sizes", "--jobs", "1"]
    backends = [f"{FILE}:Right", f"{FILE}:Wrong"]
    result = run("check", *backends, *options, "--json", "r.json", "--save", "saved", cwd=tmp_path)
    assert result.returncode == 1, result.stdout + result.stderr
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert {one["backend"] for one in results if one["status"] == "fail"} == {"wrong"}
    assert "capped_glu(x=float32[1, 18], bias=float32[9], keep=bool[1, 9])" in result.stdout
    case = min((tmp_path / "saved").glob("*.safetensors"))
    assert [run("replay", case, backend).returncode for backend in backends] == [0, 1]
    script = run(case.with_suffix(".py"), program=[sys.executable])
    assert "expected" in script.stderr and "Traceback" not in script.stderr


@pytest.mark.slow
def test_the_example_conforms_with_its_gradients():
    result = run("check", f"{ROOT}/examples/fused_op.py:Fused", "--stratum", "attrs", "--jobs", "1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "gated_norm" in result.stdout and "only forward" not in result.stdout


@pytest.mark.slow
def test_the_pytest_marker_has_its_cases(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        f"import pytest\n@pytest.mark.opspec('{FILE}:Wrong', strata=['sizes'])\n"
        "def test_case(opspec_case):\n    opspec_case.check()\n"
    )
    output = run("-m", "pytest", "-q", cwd=tmp_path, program=[sys.executable]).stdout
    assert "FAILED test_mine.py::test_case[capped_glu/float32/sizes/plain-ragged]" in output
    assert " passed" in output and "plain-aligned" not in output


@pytest.mark.slow
def test_one_entry_point_gives_the_op_and_its_cases(tmp_path, monkeypatch):
    folder = tmp_path / "outside-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: outside\nVersion: 1.0\n")
    entry = "[opspec.ops]\npicked_loss = support.declared:picked_loss"
    (folder / "entry_points.txt").write_text(entry)
    paths = f"{commands.ENVIRONMENT['PYTHONPATH']}:{tmp_path}"
    monkeypatch.setitem(commands.ENVIRONMENT, "PYTHONPATH", paths)
    assert "picked_loss.range" in run("show", "picked_loss").stdout
    result = run("check", "numpy", "--op", "picked_loss", "--quick", "--jobs", "1")
    assert result.returncode == 0, result.stdout + result.stderr


FORMULAS = [
    lambda x, y: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True, ddof=1) * y**2,
    lambda x, y: np.tanh(x @ y.T) @ np.exp(-abs(y)) + (x @ y[0])[:, None],
    lambda x, y: np.einsum("ij,kj->ik", x, y).sum(0) / np.sqrt(x.shape[-1]),
    lambda x, y: np.where((x > 0) & ~(y >= 1), 1 / (2 + y * y), np.clip(x, -0.5, None)),
    lambda x, y: np.stack([x[:, ::-1], y]).swapaxes(0, 1).reshape(len(x), -1)[..., 1:-2],
    lambda x, y: np.concatenate(np.split(x, [1], 1)[::-1], -1).cumsum(1) * np.arange(5.0),
    lambda x, y: (1 - (x < y)) * -3.5 + np.maximum(x, y).max(0) + np.log1p(np.square(y)),
    lambda x, y: (x.astype("float64") * np.arctan2(x, y)).astype(x.dtype)[[2, 0, 0]],
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_reference_means_what_it_does_in_numpy(formula):
    @opspec.declare(x="n w", y="n w")
    def mine(x, y):
        return formula(x, y)

    x, y = RNG.standard_normal((2, 3, 5))
    np.testing.assert_allclose(mine(x, y), formula(x, y), rtol=1e-12)
    grad, step = RNG.standard_normal(formula(x, y).shape), RNG.standard_normal(x.shape) * 1e-6
    slope = np.vdot(formula(x + step, y) - formula(x - step, y), grad) / 2
    found = opspec.load("numpy").gradients("mine", grad, x, y)[0]
    np.testing.assert_allclose(np.vdot(found, step), slope, rtol=1e-6)

    x, y = np.float32(x), np.float32(y)
    expected, single = expect(mine, [x, y], {})["y"], np.float32(formula(x, y))
    assert expected.share_of_bound(single).max() < 1 < expected.share_of_bound(single * 1.001).max()


def test_a_call_that_breaks_the_declared_form_is_refused():
    @opspec.declare(table="rows w", ids="n: rows")
    def looked_up(table, ids, *, scale=2):
        return table[ids] * scale

    table = np.ones((3, 2), np.float32)
    assert opspec.load("numpy").looked_up(table, np.arange(3), scale=3).sum() == 18
    for arguments, rule in [
        ((table[0], np.arange(3)), "inputs"),
        ((table, np.ones(3)), "inputs"),
        ((table, np.arange(4)), "range"),
    ]:
        with pytest.raises(opspec.SpecError, match=rf"\[looked_up.{rule}\]"):
            looked_up(*arguments)


def relu(x):
    return x


def branches(x):
    return x if x.sum() > 0 else -x


def transforms(x):
    return np.fft.fft(x)


def pair(x):
    return x, x


def scaled(x, factor=2):
    return x * factor


@pytest.mark.parametrize(
    ("reference", "described", "words"),
    [
        (relu, {"x": "n"}, "the name 'relu' is in use"),
        (branches, {"x": "n"}, "choose with np.where"),
        (transforms, {"x": "n"}, "cannot use np.fft"),
        (pair, {"x": "n"}, "must return one tensor"),
        (pair, {"x": "n+1"}, "an axis is written as"),
        (pair, {"xs": "n"}, "did you mean x"),
        (scaled, {"x": "n"}, "give the axes of the tensor factor"),
        (scaled, {"x": "n", "factor": "n: m"}, "axis 'm'"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(reference, described, words):
    with pytest.raises((opspec.SpecError, TypeError), match=words):
        opspec.declare(**described)(reference)
