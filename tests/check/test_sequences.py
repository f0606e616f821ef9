"""Gradient subsets, chains, updates in place, damage next door and repeats."""

import itertools
import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import opspec
from opspec.files import InputError
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import FLOATS
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.cases.views import VIEWS, lay_out
from opspec_conformance.check.chains import without_bystanders
from opspec_conformance.check.script import script
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.guards import Guarded
from opspec_conformance.formats.casefile import load_call, save_call
from opspec_conformance.formats.tensorfile import read_tensors, write_tensors
from opspec_conformance.workers.target import Profile, Target
from support import sequential
from support.commands import run
from support.faulty_sequences import racing
from support.plain import Plain
from support.power import FAULTS, catches


def outcomes(backend, strata, ops=(), dtypes=FLOATS):
    sketches = plan(Selection(ops, dtypes, strata), FLOATS, hasattr(backend, "compile"))
    return [(sketch, Assessor(sketch.build()).attempt(backend)) for sketch in sketches]


def case(name):
    return plan(Selection(cases=[name]), FLOATS)[0].build()


@pytest.mark.parametrize(
    ("backend", "stratum", "ops"),
    [
        (sequential.Fusing, "chains", ()),
        (sequential.WideBetweenStages, "chains", ["conv2d"]),
        (sequential.Tracing, "subsets", ["linear", "batch_norm"]),
        (sequential.Caching, "updates", ["linear"]),
    ],
)
def test_a_correct_compiler_vjp_or_cache_passes(backend, stratum, ops):
    found = outcomes(backend(), [stratum], ops)
    assert found and [(s.id, o.message) for s, o in found if o.status != "pass"] == []


def test_another_order_of_summation_in_each_run_passes():
    call = replace(case("softmax/float32/sizes/plain-ragged"), runs=8)
    backend, first, second = sequential.Shuffling(), {}, {}
    assert Assessor(call).attempt(backend, results=first).status == "pass"
    Assessor(call).attempt(backend, results=second)
    assert first["y"].tobytes() != second["y"].tobytes()


def test_an_update_that_cannot_be_made_is_not_counted_as_checked():
    found = outcomes(sequential.Boxed(), ["updates"], ["linear"], ["float32"])
    statuses = {(s.reuse == "recycled", o.status, o.inapplicable) for s, o in found}
    assert statuses == {(True, "pass", False), (False, "unsupported", True)}


def test_a_chain_with_a_missing_op_is_unsupported():
    backend = type("NoPad", (sequential.Fusing,), {"pad": None})()
    outcome = Assessor(case("conv2d/float32/chains/pad+conv2d-mode2")).attempt(backend)
    assert (outcome.status, outcome.message) == ("unsupported", "no pad method")


def test_an_op_that_is_wrong_alone_is_not_laid_on_the_chain_or_its_owner():
    class Doubling(sequential.Fusing):
        def relu(self, x):
            y = super().relu(x)
            return y if isinstance(y, sequential.Node) else y + y

    found = outcomes(Doubling(), ["chains"], ["add", "relu"], ["float32"])
    bad = [(sketch, outcome) for sketch, outcome in found if outcome.is_bad]
    assert {outcome.culprit for sketch, outcome in bad if sketch.chain} == {"relu"}
    assert not any("chain" in outcome.title or "shape" in outcome.title for _, outcome in bad)
    assert {s.op for s, outcome in without_bystanders(found, ()) if outcome.is_bad} == {"relu"}
    only_evidence = [(sketch, outcome) for sketch, outcome in bad if sketch.chain]
    assert without_bystanders(only_evidence, ()) == only_evidence


def test_a_fault_that_comes_and_goes_is_not_laid_on_the_update():
    backend = type("Racing", (Plain,), racing("relu", 1))()
    vars(backend)["calls"] = itertools.count(2)  # so that the judged call is the fourth
    outcome = Assessor(case("relu/float32/updates/plain-x")).attempt(backend)
    assert outcome.is_bad and "update" not in outcome.title


def test_an_earlier_calls_exception_is_placed_in_its_own_pass():
    backend = type("Broken", (Plain,), {"relu_grad": lambda *_: 1 / 0})()
    outcome = Assessor(case("relu/float32/state/plain-values")).attempt(backend)
    assert "raised in the backward pass of an earlier call" in outcome.message
    assert outcome.stopped_in_backward


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("view", [None, *VIEWS])
def test_guards_do_not_show(view, dtype):
    x = np.broadcast_to(np.arange(24).reshape(2, 3, 4), (2, 2, 3, 4)).astype(dtype)
    plain, guarded = lay_out(x, view), Guarded(x, view)
    seen = guarded.array
    assert (seen == x).all() and seen.strides == plain.strides
    assert (seen.flags.writeable, seen.flags.aligned) == (plain.flags.writeable, True)
    assert seen.base.size == (x.size if plain.base is None else plain.base.size)
    assert seen.ctypes.data % 16 == plain.ctypes.data % 16
    if seen.flags.writeable:
        seen[...] = 0
    assert guarded.damage() is None


def test_a_large_case_is_made_several_times():
    calls = []
    backend = type("Counting", (Plain,), {"relu": lambda _, x: calls.append(1) or np.maximum(x, 0)})
    call = replace(Call.of(OPS["relu"], np.ones(3, np.float32)), runs=5)
    assert Assessor(call).attempt(backend()).status == "pass"
    assert len(calls) == 5 <= case("relu/float32/large/bulk").runs


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_cache_by_version_passes_only_if_it_dies_with_its_tensor(framework):
    def statuses(key):
        backend, packed = opspec.load(framework).backend, {}

        class Packing(type(backend)):
            def linear(self, x, weight, bias):
                return super().linear(x, packed.setdefault(key(weight), weight.clone()), bias)

        found = {}
        for label in ("weight", "recycled"):
            packed.clear()
            (sketch,) = plan(Selection(cases=[f"linear/float32/updates/plain-{label}"]), FLOATS)
            call = replace(sketch, forward_only=True, updated=("weight",)).build()
            found[label] = Assessor(call).attempt(Packing()).status
        return found

    def version(tensor):
        return tensor._version if framework == "torch" else tensor.inplace_version

    alive = []
    sound = statuses(lambda w: (alive.append(w), id(w), version(w)))
    assert sound == {"weight": "pass", "recycled": "pass"}
    assert statuses(lambda w: (alive.append(w), id(w))) == {"weight": "fail", "recycled": "pass"}
    assert statuses(lambda w: (w.data_ptr(), version(w)))["recycled"] == "fail"


SAVED = [
    "pad-replaces-padding",
    "folds-while-training",
    "graph-keeps-its-batch",
    "bias-gradient-needs-the-weights",
    "statistics-cached-with-the-weight",
    "writable-box-cached",
    "shared-box-cached",
    "cache-outlives-its-tensor",
    "writes-past-the-end",
    "in-place-kernel-fills-gaps",
    "tail-is-read-and-masked",
    "backward-works-in-the-result",
    "output-buffer-reused",
]


@pytest.mark.parametrize("name", SAVED)
def test_a_failure_survives_its_case_file_and_its_script(name, tmp_path, monkeypatch, capsys):
    faulty = FAULTS[name].backend
    call = next(catches(FAULTS[name])).build()
    save_call(call, tmp_path / "case")
    loaded = load_call(tmp_path / "case")
    assert str(loaded) == str(call)
    assert Assessor(loaded).attempt(faulty()).status == "fail"

    def run_script(backend):
        monkeypatch.setattr(sequential, "Saved", backend, raising=False)
        target = Target("support.sequential:Saved")
        exec(script(call, target, Profile.of(backend()), True, tmp_path), {"__name__": __name__})

    with pytest.raises((SystemExit, AssertionError)):
        run_script(faulty)
    run_script(Plain if call.previous else faulty.__base__)
    assert capsys.readouterr().out == "conforms\n"


@pytest.mark.parametrize(
    "change", [{"wanted": ["z"]}, {"previous": ["x"]}, {"runs": 0}, {"stages": [{"op": "relu"}]}]
)
def test_a_damaged_case_file_names_its_key(change, tmp_path):
    save_call(case("add/float32/chains/add+relu-mode2"), tmp_path / "case")
    tensors, metadata = read_tensors(tmp_path / "case")
    edited = json.dumps(json.loads(metadata["opspec"]) | change)
    write_tensors(tmp_path / "edited", tensors, {"opspec": edited})
    with pytest.raises(InputError, match=next(iter(change))):
        load_call(tmp_path / "edited")


RACING = """
import itertools, numpy as np, opspec
class Racing(opspec.Backend):
    name, dtypes, calls = "racing", ("float32",), itertools.count(1)
    def relu(self, x):
        return np.maximum(x, 0) + np.float32(x.size > 40 and next(self.calls) % 4 == 0)
"""


def test_a_race_fails_the_run_and_its_shrunk_script_moves_with_the_backend(tmp_path):
    here = tmp_path / "here"
    here.mkdir()
    (here / "racing.py").write_text(RACING)
    flags = ["--case", "relu/float32/large/bulk", "--save", "saved"]
    result = run("check", "racing.py:Racing", *flags, cwd=here)
    assert result.returncode == 1 and "[intermittent]" in result.stdout
    moved = shutil.move(here, tmp_path / "there")
    (saved,) = (moved / "saved").glob("*.py")
    assert str(tmp_path) not in saved.read_text()
    assert load_call(saved.with_suffix(".safetensors")).inputs[0].size < 100
    assert "expected" in run(saved, program=[sys.executable]).stderr
