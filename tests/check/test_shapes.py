"""The strata about shapes, `--quick` and `--shapes`."""

import json
import re

import numpy as np
import pytest

from opspec.files import InputError
from opspec.spec import integers
from opspec.spec.call import Call
from opspec.spec.dtypes import FLOATS
from opspec.spec.rounding import Precision
from opspec_conformance.cases import traced
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.judge import expected_for
from support.commands import ROOT, run
from support.coverage import table_row

TRACE = ROOT / "tests/release/d5b9391/torch.trace"
TINY = f"{ROOT}/examples/tiny_backend.py:Tiny"


@pytest.mark.parametrize("op", FAMILIES)
def test_the_published_coverage_is_true(op):
    assert table_row(op) in (ROOT / "docs/shapes.md").read_text().splitlines()


@pytest.mark.parametrize("op", FAMILIES)
def test_each_layer_runs_in_each_layout_and_dtype(op):
    family = FAMILIES[op]
    found = {(s.dtype, s.label) for s in plan(Selection([op], strata=["models"]), FLOATS)}
    labels = [f"{name}-{layout}".rstrip("-") for name in family.layers for layout in family.layouts]
    assert labels and found >= {(dtype, label) for dtype in FLOATS for label in labels}


@pytest.mark.parametrize("op", FAMILIES)
def test_each_long_axis_has_every_remainder(op):
    sketches = plan(Selection([op], strata=["axes"]), ["float32"])
    for name in FAMILIES[op].long_axes:
        lengths = {sketch.settings[name] for sketch in sketches if name in sketch.settings}
        assert {length % 32 for length in lengths if length >= 256} == set(range(32))


@pytest.mark.parametrize("accuracy", [(), ("tf32",), ("winograd",), ("rounds-once",)])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", ["conv2d/{}/sizes/nhwc-ragged", "linear/{}/sizes/plain-ragged"])
def test_the_short_cut_for_integers_changes_no_value_or_bound(monkeypatch, case, dtype, accuracy):
    call = plan(Selection(cases=[case.format(dtype)]), FLOATS)[0].build()
    short = expected_for(call, accuracy=accuracy)
    monkeypatch.setattr(integers, "are_exact", lambda *_: False)
    for name, long in expected_for(call, accuracy=accuracy).items():
        np.testing.assert_array_equal(short[name].value, long.value)
        np.testing.assert_array_equal(short[name].bound, long.bound)


@pytest.mark.parametrize(("count", "value"), [(17, 1024.0), (1, 1025.0), (1, 0.5), (1, np.nan)])
def test_sums_that_may_round_take_no_short_cut(count, value):
    operand = np.array([1.0, value])
    assert not integers.are_exact(Precision("float32"), count, operand, operand)


def test_quick_is_a_part_of_the_plan_with_every_view_and_fill():
    whole, quick = (plan(Selection(["linear"], quick=quick), FLOATS) for quick in (False, True))

    def traits(sketches):
        return {pair for s in sketches for pair in (*s.views.items(), *s.plants.items())}

    assert {s.id for s in quick} < {s.id for s in whole}
    assert len(quick) < len(whole) / 4
    assert traits(quick) == traits(whole)
    assert {s.dtype for s in quick} == set(FLOATS)


def test_quick_keeps_the_cases_that_are_built_for_one_fault():
    ids = {case.id for case in plan(Selection(["attention", "matmul"], quick=True), FLOATS)}
    assert "attention/float32/values/left-padded-mask" in ids
    assert "matmul/bfloat16/values/shared-stack-matrix" in ids


def test_a_quick_run_is_brief_on_the_named_ops_alone():
    for op, shortens in (("layer_norm", True), ("softmax", False)):
        selections = (Selection([op], quick=True, brief=x) for x in ((), ["layer_norm"]))
        usual, brief = (plan(selection, FLOATS) for selection in selections)
        assert {s.id for s in brief} <= {s.id for s in usual}
        assert (len(brief) < len(usual) / 4) == shortens
        assert {s.dtype for s in brief} == set(FLOATS)


def test_quick_says_so_and_missing_ops_take_one_line():
    result = run("check", TINY, "--quick", "--op", "hswish", "--op", "relu", "--op", "elu")
    assert result.returncode == 0
    assert "Conforms on a quick sample" in result.stdout
    assert [line for line in result.stdout.splitlines() if "elu" in line] == [
        "tiny: unsupported ops: elu, relu"
    ]


def test_traced_calls_are_valid_and_keep_their_shapes_in_any_dtype():
    cases = traced.read_shapes([TRACE, TRACE])
    assert len({case.id for case in cases}) == len(cases) > 3
    for case in plan(Selection(strata=["shapes"], traced=cases), ["bfloat16"]):
        call = case.build()
        Call.of(call.op, *call.inputs, grad=call.grad, **call.public_attrs)
        assert call.dtype == "bfloat16"
        assert case.label.startswith("x".join(map(str, call.inputs[0].shape)))


def test_a_traced_failure_is_shrunk_replayed_and_listed(tmp_path):
    (tmp_path / "b.py").write_text(
        "import opspec\n"
        "class B(opspec.Backend):\n"
        "    name, dtypes = 'b', ('float32',)\n"
        "    def conv2d(self, *tensors, **attrs):\n"
        "        return opspec.load('numpy').conv2d(*tensors, **attrs) + 1\n"
    )
    common = ("check", "b.py:B", "--shapes", TRACE, "--op", "conv2d", "--stratum", "shapes")
    files = ("--json", "r.json", "--write-known", "known.txt", "--save", "saved")
    assert run(*common, *files, cwd=tmp_path).returncode == 1
    group = json.loads((tmp_path / "r.json").read_text())["groups"][0]
    assert group["shared"] == ["the shapes come from the trace"]
    shrunk = re.search(r"x=float32\[(.*?)\]", group["call"])[1].replace(", ", "x")
    assert all(shrunk not in case for case in group["cases"])
    assert list((tmp_path / "saved").glob("*.py"))
    assert run("check", "--failed", "r.json", cwd=tmp_path).returncode == 1
    assert run(*common, "--known", "known.txt", cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(("name", "words"), [("m.onnx", "ONNX"), ("a.trace", "trace")])
def test_a_file_that_is_no_trace_is_refused(tmp_path, name, words):
    (tmp_path / name).write_bytes(b"\x08\x07")
    with pytest.raises(InputError, match=words):
        traced.read_shapes([tmp_path / name])


@pytest.mark.parametrize("limit", ["MOST_ELEMENTS", "MOST_CALLS"])
def test_a_trace_past_a_limit_is_refused(monkeypatch, limit):
    monkeypatch.setattr(traced, limit, 2)
    with pytest.raises(InputError, match="over the limit of 2"):
        traced.read_shapes([TRACE])


def test_an_exponential_that_bottoms_out_in_the_subnormals_is_no_bias():
    call = plan(Selection(cases=["softmax/bfloat16/axes/n=256"]), FLOATS)[0].build()
    x = call.inputs[0].astype(np.float32)
    terms = np.maximum(np.exp(x - x.max(0)), np.float32(5e-39))
    y = (terms / terms.sum(0)).astype(call.inputs[0].dtype)
    assert not Assessor(call).assess({"y": y}, diagnose=False).is_bad
