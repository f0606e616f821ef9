"""Each key of each stored document, edited by hand: one line names it, or nothing is the worse."""

import copy
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from opspec.files import InputError
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.check import render
from opspec_conformance.check.merge import merge
from opspec_conformance.check.report import CheckReport, Subject
from opspec_conformance.check.verify import verify
from opspec_conformance.engine.outcome import Verdict
from opspec_conformance.formats.casefile import load_call, save_call
from opspec_conformance.formats.tensorfile import read_tensors, write_tensors
from opspec_conformance.resnet.baseline import judge_change, read_baseline
from opspec_conformance.resnet.results import Training

GONE = object()
VALUES = (GONE, None, "odd", -1, 1e300, 10**30, True, [], [[]], {})


def keys(value, path=()):
    """Of a list or a long table, the first and the last entry stand for the rest."""
    own = []
    if isinstance(value, (dict, list)):
        own = list(value if isinstance(value, dict) else range(len(value)))
        own = own if isinstance(value, dict) and len(own) < 30 else {*own[:1], *own[-1:]}
    for key in own:
        yield (*path, key)
        yield from keys(value[key], (*path, key))


def edited(document, path, value):
    parent = document = copy.deepcopy(document)
    for key in path[:-1]:
        parent = parent[key]
    if value is GONE:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return document


def refusals(document, use):
    """Give `use` every edit as text, and return those that it refused."""
    use(json.dumps(document))
    refused = {}
    for path in keys(document):
        for value in VALUES:
            try:
                use(json.dumps(edited(document, path, value)))
            except InputError as error:
                refused[path, repr(value)] = text = str(error)
                assert "\n" not in text
                assert any(key in text for key in path if isinstance(key, str)), (path, text)
            except BaseException as error:
                error.add_note(f"after {path} = {value!r}")
                raise
    return refused


def read(name):
    return json.loads(Path(name).read_text())


def write(name, text):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text))
    return Path(name)


def test_a_check_report(opspec):
    cases = [f"--case=hswish/float32/values/plain-x-{name}" for name in ("constant", "kinks")]
    opspec("check", "kinked.py:Kinked", *cases, "--json=one.json")
    opspec("merge", "one.json", "--json=all.json")

    def use(text):
        path = write("edited.json", text)
        report = merge({path: CheckReport.read(path)})
        assert report.verdict is Verdict.FAULT
        render.to_html(report)
        render.show(report, Console(file=io.StringIO()))
        ElementTree.fromstring(render.to_junit(report))
        CheckReport.read(write("again.json", report.to_json()))

    document = read("all.json")
    del document["figures"]  # worked out anew from the results
    refused = refusals(document, use)
    assert refused[("results", 1, "status"), "'odd'"].startswith("edited.json: results[1].status: ")
    for key in document:
        assert key in refused[(key,), repr(GONE)]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("interrupted",), GONE),
        (("interrupted",), "no"),
        (("backends", 0, "not_run"), GONE),
        (("backends", 0, "not_run"), -1),
        (("results", 0, "share"), 1.5),
        (("results", 0, "share"), "nan"),
        (("results", 0, "status"), "vacuous"),
        (("results", 0, "status"), "PASS"),
        (("shards",), [[3, 2]]),
    ],
)
def test_no_default_hides_an_edit(here, version, path, value):
    stored = Path("shard1.json")
    document = read(stored) if version == 1 else json.loads(CheckReport.read(stored).to_json())
    with pytest.raises(InputError, match=path[-1]):
        CheckReport.read(write("edited.json", edited(document, path, value)))


def test_a_report_in_format_1_opens_whole(here):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        if isinstance(old, list):
            return all(holds(*pair) for pair in zip(new, old, strict=True))
        return new == old

    for name in ("shard1.json", "shard2.json"):
        new = json.loads(CheckReport.read(Path(name)).to_json())
        assert holds(new, read(name) | {"format": 2, "options": None, "merged": []})


def test_a_manifest(here):
    file = "exported/outputs/00000.safetensors"
    right, _ = read_tensors(file)
    write_tensors(file, right | {"grad_x": right["grad_x"] + 1})

    def use(text):
        write("exported/manifest.json", text)
        report, _ = verify(Path("exported"), Path("exported/outputs"), Subject("mine"))
        assert report.verdict is not Verdict.CONFORMS
        render.to_junit(report)
        CheckReport.read(write("report.json", report.to_json()))

    refused = refusals(read("exported/manifest.json"), use)
    assert "cases[0].outputs" in refused[("cases", 0, "outputs"), "{}"]
    assert "cases[0].outputs" in refused[("cases", 0, "outputs", "grad_x"), repr(GONE)]


def test_a_saved_case(here):
    tensors, metadata = read_tensors("exported/cases/00000.safetensors")
    (case,) = read("exported/manifest.json")["cases"]
    header = {key: case[key] for key in ("op", "attrs", "mode", "before")} | {"views": {}}
    tensors |= {f"before0.{name}": array for name, array in tensors.items()}

    def use(text):
        write_tensors("case.safetensors", tensors, metadata | {"opspec": text})
        str(load_call("case.safetensors"))

    refused = refusals({"kind": "case", "format": 1, **header, "before": [header]}, use)
    assert "before[0].op" in refused[("before", 0, "op"), "'odd'"]


def test_a_saved_chain(here):
    first, *_ = plan(Selection(ops=["conv2d"], strata=["chains"]), ["float32"])
    save_call(first.build(("graph",)), "case.safetensors")
    tensors, metadata = read_tensors("case.safetensors")

    def use(text):
        write_tensors("case.safetensors", tensors, {"opspec": text})
        str(load_call("case.safetensors"))

    assert (("stages",), repr(GONE)) in refusals(json.loads(metadata["opspec"]), use)


def test_a_baseline(here):
    (record,) = read_baseline(Path("baseline.json")).backends.values()

    def use(text):
        baseline = read_baseline(write("edited.json", text))
        baseline.settings.describe()
        old = baseline.record_for("paddle", True)
        if judge_change(old, record, Training("paddle", {}), []).verdict == "identical":
            assert all(old.modes[mode].steps == record.modes[mode].steps for mode in old.modes)

    refused = refusals(read("baseline.json"), use)
    assert "settings.lr" in refused[("settings", "lr"), repr(GONE)]


def test_the_command_prints_the_one_line(opspec):
    write("shard1.json", edited(read("shard1.json"), ("groups", 0, "cases"), None))
    done = opspec("merge", "shard1.json", "shard2.json")
    assert (done.code, done.err.count("\n")) == (2, 1)
    assert done.err.startswith("opspec: shard1.json: groups[0].cases: ")
