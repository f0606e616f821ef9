"""`opspec merge` joins what belongs together, and nothing else."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from opspec_conformance.check.report import CheckReport, Options, Result, Subject
from opspec_conformance.engine.outcome import Status


@pytest.fixture(autouse=True)
def empty_folder(here, monkeypatch):
    (here / "empty").mkdir()
    monkeypatch.chdir("empty")


def store(name, shard=(1, 1), status=Status.PASS, backend="mine", op="relu", tf32=False, **options):
    subject = Subject(backend, accuracy=["tf32"] * tf32, vacuous=1)
    result = Result(backend, op, f"{op}/{shard}", status, share=0.5)
    report = CheckReport(0, [shard], False, [subject], [result], options=Options(**options))
    Path(name).write_text(report.to_json())


def everything():
    return sorted(Path().glob("*.json"))


def merged():
    return json.loads(Path("all.json").read_text())


def another(default):
    if isinstance(default, bool):
        return not default
    if isinstance(default, (int, float)):
        return default + 1
    return ["other"] if isinstance(default, (list, tuple)) else "other"


@pytest.mark.parametrize("option", [field.name for field in fields(Options)])
def test_shards_must_agree_in_every_option(opspec, option):
    store("1.json", (1, 2))
    store("2.json", (2, 2), **{option: another(getattr(Options(), option))})
    done = opspec("merge", *everything())
    assert (done.code, f"2.json was made with {option} " in done.err) == (2, True)


def test_check_records_its_filters(opspec):
    for index, stratum in ((1, "attrs"), (2, "memory")):
        flags = f"--shard={index}/2", f"--stratum={stratum}", f"--json={index}.json"
        assert opspec("check", "numpy", "--op=relu", "--dtype=float32", *flags).code == 0
    assert "made with strata ['memory']" in opspec("merge", *everything()).err


@pytest.mark.parametrize(
    ("shards", "words"),
    [
        ([(1, 2), (1, 2), (2, 2)], "are both shard 1/2"),
        ([(1, 2), (2, 3)], "one of 3"),
        ([(1, 2), (2, 2), (1, 1)], "one of 1"),
        ([(1, 2**62)], "shard 2/"),
    ],
)
def test_shards_must_make_one_whole(opspec, shards, words):
    for number, shard in enumerate(shards):
        store(f"{number}.json", shard)
    done = opspec("merge", *everything())
    assert (done.code, words in done.err) == (2, True)


def test_shards_must_be_judged_alike(opspec):
    store("1.json", (1, 2))
    store("2.json", (2, 2), tf32=True)
    assert "tf32" in opspec("merge", *everything()).err


def test_shards_in_format_1_are_counted_once_too(opspec):
    for name in ("shard1.json", "shard2.json"):
        shutil.copy(f"../{name}", name)
    assert "do not record their filters" in opspec("merge", *everything()).out
    shutil.copy("shard1.json", "copy.json")
    assert "are both shard 1/2" in opspec("merge", *everything()).err


def test_whole_runs_join_whatever_their_filters(opspec):
    store("1.json", (1, 2), ops=["relu", "pad"])
    store("2.json", (2, 2), ops=["pad", "relu"])
    store("3.json", op="add", ops=["add"])
    store("4.json", backend="other", dtypes=["float16"])
    assert opspec("merge", *everything(), "./1.json", "--json=all.json").code == 0
    assert len(merged()["results"]) == 4
    assert [subject["vacuous"] for subject in merged()["backends"]] == [3, 1]


def test_a_failure_outweighs_a_pass_and_a_pass_outweighs_unsupported(opspec):
    store("1.json")
    store("2.json", status=Status.UNSUPPORTED)
    assert opspec("merge", *everything()).code == 0
    store("0.json", status=Status.FAIL)
    assert opspec("merge", *everything()).code == 1


@pytest.mark.parametrize("output", ["--json=all.json", "--json=second.out", "--html=all.html"])
def test_an_earlier_merge_is_left_out(opspec, output):
    store("1.json", (1, 2))
    store("2.json", (2, 2), Status.FAIL)
    first, stored = opspec("merge", *everything(), "--json=all.json"), merged()
    again = opspec("merge", *everything(), output)
    assert (again.code, again.out, merged()) == (1, first.out, stored)
    assert "left out all.json" in again.err
    store("2.json", (2, 2))
    assert opspec("merge", *everything(), output).code == 0
    Path("2.json").unlink()
    done = opspec("merge", *everything(), output)
    assert (done.code, "shard 2/2 of mine" in done.err) == (2, True)


def test_merges_can_be_merged_but_not_overwritten_with_less(opspec):
    store("1.json", status=Status.FAIL)
    store("2.json", backend="other")
    opspec("merge", "1.json", "--json=all.json")
    assert opspec("merge", "all.json", "2.json", "--json=both.json").code == 1
    before = merged()
    done = opspec("merge", "all.json", "2.json", "--json=all.json")
    assert (done.code, "alone holds relu on mine" in done.err, merged()) == (2, True, before)
    assert "repeat a part" in opspec("merge", "both.json", "1.json").err
