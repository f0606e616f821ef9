"""The trace file keeps the whole graph, format 1 still opens, and a bad file is refused."""

import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import opspec_torch
from opspec.files import InputError
from opspec.trace.reader import TraceFile
from support.recorded import outcomes
from support.released import SAMPLES


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Softplus(), torch.nn.Dropout())
    with opspec_torch.record(model) as trace:
        model(torch.randn(4, 3)).lgamma().sum().backward()
    path = tmp_path_factory.mktemp("trace") / "good.trace"
    trace.save(path)
    return trace, path


def test_a_saved_graph_comes_back_whole(recorded):
    def described(nodes):
        def links(named):
            return {name: (nodes.index(link.node), link.output) for name, link in named.items()}

        return [
            vars(node)
            | {"feeds": links(node.feeds), "arguments": links(node.arguments), "inputs": None}
            for node in nodes
        ]

    trace, path = recorded
    with TraceFile(path) as file:
        assert (file.format, file.summary) == (2, trace._summary)
        assert described(file.nodes) == described(trace._nodes)
        for stored in {x for node in file.nodes for x in node.tensors if x.id}:
            assert file.load(stored).tobytes() == trace._spool.load(stored).tobytes()


def test_format_1_opens_and_passes_its_audit():
    with TraceFile(SAMPLES / "torch.trace") as file:
        judged = [outcome for _, outcome in outcomes(file)]
        assert (file.format, file.summary.unseen) == (1, [])
    assert judged and not any(outcome.is_bad for outcome in judged)


def _with_index(change):
    def damage(data):
        buffer = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(buffer, "w") as target:
            index = json.loads(source.read("trace.json"))
            change(index, next(node for node in index["nodes"] if node["op"] == "linear"))
            target.writestr("trace.json", json.dumps(index))
            for name in set(source.namelist()) - {"trace.json"}:
                target.writestr(name, source.read(name))
        return buffer.getvalue()

    return damage


def _of_kind(index, kind):
    return next(node for node in index["nodes"] if node["op"] == kind)


BAD = [
    ("is empty", lambda data: b""),
    ("is truncated", lambda data: data[: len(data) // 2]),
    ("is a pickle", lambda data: pickle.dumps([1])),
    ("trace format 3, newer", _with_index(lambda index, _: index.update(format=3))),
    ("'conv9d', unknown here", _with_index(lambda _, node: node.update(op="conv9d"))),
    ("invalid call", _with_index(lambda _, node: node["inputs"].update(x=node["inputs"]["bias"]))),
    *(
        ("damaged index", _with_index(change))
        for change in (
            lambda index, _: index.update(format=0),
            lambda index, _: index.update(unseen=[1]),
            lambda index, _: _of_kind(index, "output").pop("inputs"),
            lambda index, _: _of_kind(index, "output")["outputs"]["y"].update(shape=[2, 4]),
            lambda index, _: _of_kind(index, "parameter")["grad"].update(shape=[6]),
            lambda index, _: _of_kind(index, "parameter")["grad"].update(id=None),
            lambda _, node: node["inputs"].update(x=[99, "y"]),
            lambda _, node: node["inputs"].update(x=[-1, "y"]),
            lambda _, node: node["inputs"].update(x=[0, "z"]),
            lambda _, node: node["inputs"].pop("weight"),
            lambda _, node: node["outputs"]["y"].update(id="absent"),
            lambda _, node: node["outputs"]["y"].update(dtype="object"),
            lambda _, node: node.update(followed="yes"),
        )
    ),
]


@pytest.mark.parametrize(("cause", "damage"), BAD)
def test_a_bad_file_is_refused_with_its_cause(cause, damage, recorded, tmp_path):
    (bad := tmp_path / "bad.trace").write_bytes(damage(recorded[1].read_bytes()))
    with pytest.raises(InputError, match=rf"bad\.trace.*{cause}"):
        TraceFile(bad)


def test_a_file_that_is_cut_anywhere_is_refused(recorded, tmp_path):
    data = recorded[1].read_bytes()
    for size in np.linspace(1, len(data) - 1, 50, dtype=int):
        (bad := tmp_path / "bad.trace").write_bytes(data[:size])
        with pytest.raises(InputError, match="truncated"):
            TraceFile(bad)


class Steps(torch.nn.Module):
    def forward(self, x):
        state, kept = x[0], torch.zeros_like(x)
        for number in range(len(x)):
            kept[number] = state = torch.tanh(state + x[number])
        return kept


def test_memory_grows_in_step_with_the_calls():
    def peak(count):
        tracemalloc.start()
        with opspec_torch.record(model := Steps()):
            model(torch.randn(count, 2, requires_grad=True)).sum().backward()
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(2)  # imports
    assert peak(160) < 5 * peak(40)
