"""The trace file: replaying it, reporting on it, and refusing a bad one."""

import io
import json
import pickle
import subprocess
import sys
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch

import opspec
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.trace.writer import Spool
from opspec_conformance.compare.screening import screened
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.judge import expected_for
from support.comparing import images, save_trace

FAULTY = """
import numpy as np, opspec

class Leaky(opspec.Backend):
    name, dtypes = "leaky", ("float32",)

    def relu(self, x):
        return np.maximum(x, x / 1000)

class Idle(opspec.Backend):
    name, dtypes = "idle", ("float32",)
"""


@pytest.fixture
def trace(tmp_path):
    ops = opspec.load("numpy")
    with opspec.record(ops) as recorded:
        ops.relu(ops.conv2d(images(2, 3, 5, 5), images(4, 3, 2, 2, seed=1), padding="same"))
    recorded.save(tmp_path / "good.trace")
    return tmp_path / "good.trace"


def rewritten(path, change_index=None, change_tensor=None):
    buffer = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name == "trace.json" and change_index:
                change_index(index := json.loads(data))
                data = json.dumps(index)
            elif name != "trace.json" and change_tensor:
                np.save(stream := io.BytesIO(), change_tensor(np.load(io.BytesIO(data))))
                data = stream.getvalue()
            target.writestr(name, data)
    return buffer.getvalue()


def checkpoint(_):
    torch.save({"weight": torch.ones(2)}, buffer := io.BytesIO())
    return buffer.getvalue()


def flipped_byte(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"\x93NUMPY") + 200] ^= 1
    return bytes(data)


def in_index(change):
    return lambda path: rewritten(path, change)


def conv(index):
    return next(node for node in index["nodes"] if node["op"] == "conv2d")


BAD = {
    "is empty": lambda path: b"",
    "is truncated": lambda path: path.read_bytes()[:-100],
    "is a pickle": lambda path: pickle.dumps([1]),
    "is a pickled checkpoint": checkpoint,
    "holds pickled objects": lambda path: rewritten(path, None, lambda x: x.astype(object)),
    "is not an opspec trace": lambda path: b"layer,value\n",
    "Bad CRC": flipped_byte,
    "does not match the index": lambda path: rewritten(path, None, lambda x: x[:1]),
    "trace format 3, newer": in_index(lambda index: index.update(format=3, nodes=None)),
    "over the limit of 2 GiB": in_index(
        lambda index: index["nodes"][-1]["outputs"]["y"].update(shape=[1 << 40])
    ),
    "damaged index": in_index(lambda index: conv(index).pop("outputs")),
    "invalid call": in_index(lambda index: conv(index)["attrs"].update(stride=0)),
    "'conv9d', unknown here": in_index(lambda index: conv(index).update(op="conv9d")),
    "nothing to check": in_index(lambda index: index["nodes"].clear()),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(cause, trace, compare, tmp_path):
    (bad := tmp_path / "bad.trace").write_bytes(BAD[cause](trace))
    for result in (compare(bad), compare(trace, bad)):
        assert (result.code, result.report) == (2, None)
        assert cause in result.text and "bad.trace" in result.text


def test_fortran_ordered_and_big_endian_tensors_read_correctly(trace, compare, tmp_path):
    data = rewritten(trace, None, lambda x: np.asfortranarray(x.astype(">f4")))
    (tmp_path / "other").write_bytes(data)
    result = compare(tmp_path / "other")
    assert result.code == 0
    assert result.report["rows"] == compare(trace).report["rows"]


def test_a_failed_save_leaves_the_old_file(trace, monkeypatch):
    def disk_full(*_):
        raise OSError("disk full")

    before, ops = trace.read_bytes(), opspec.load("numpy")
    with opspec.record(ops) as recorded:
        ops.relu(images(3))
    monkeypatch.setattr(Spool, "copy_into", disk_full)
    with pytest.raises(OSError, match="disk full"):
        recorded.save(trace)
    assert trace.read_bytes() == before
    assert list(trace.parent.iterdir()) == [trace]


def test_replay_judges_another_backend(trace, compare, tmp_path):
    (file := tmp_path / "faulty.py").write_text(FAULTY)
    assert compare(trace, "--on", "torch").code == 0
    result = compare(trace, "--on", f"{file}:Leaky")
    assert (result.code, result.found) == (1, [("kernel", "relu #1")])
    assert "1 call unsupported by leaky" in result.text
    assert compare(trace, "--on", f"{file}:Idle").code == 2


def test_wrong_usage_is_exit_2(trace, compare):
    before = trace.read_bytes()
    for arguments in ([trace, trace], [trace, "--on=numpy"], ["--attr=eps=1"], ["--html", trace]):
        assert compare(trace, *arguments).code == 2
    assert trace.read_bytes() == before


def test_comparing_imports_no_framework(trace):
    script = (
        "import sys\n"
        "sys.modules.update(torch=None, paddle=None, jax=None)\n"
        "from opspec_conformance.cli import main\n"
        "main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "compare", trace, trace], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Nothing but rounding" in done.stdout


def test_the_page_plots_each_layer_and_keeps_names_as_text(compare, tmp_path):
    name = "<b>[red]\x1b[2J"
    for file, slope in (("a", 0.1), ("b", 0.2)):
        layers = OrderedDict({"first": torch.nn.Sigmoid(), name: torch.nn.LeakyReLU(slope)})
        layers.move_to_end("first")
        save_trace(torch.nn.Sequential(layers), images(9), tmp_path / file)
    result = compare(tmp_path / "a", tmp_path / "b", "--html", tmp_path / "page.html")
    assert "<b>[red]\\x1b[2J: slope 0.1 against 0.2" in result.text
    page = (tmp_path / "page.html").read_text()
    assert "<b>" not in page and "&lt;b&gt;[red]" in page
    first_plot = page[page.index("<svg") : page.index("</svg>")]
    assert first_plot.count("<circle") == len(result.report["rows"]) == 3


@pytest.mark.parametrize("name", ["conv2d", "batch_norm", "relu"])
def test_the_quick_pass_of_a_large_call_admits_no_more_than_the_full_one(name):
    x = images(2, 32, 48, 48)
    others = {"conv2d": [images(32, 32, 1, 1)], "batch_norm": [images(32), images(32)], "relu": []}
    attrs = {"training": True} if name == "batch_norm" else {}
    op = OPS[name]
    tensors, attrs = op.arguments(x, *others[name], **attrs)
    call = Call.of(op, *tensors, grad=images(*x.shape, seed=1), **attrs)
    expected = expected_for(call)
    right = {key: item.value.astype(np.float32) for key, item in expected.items()}
    assert screened(call, right, ()).share >= Assessor(call).assess(right).share
    for key, item in expected.items():
        wrong = right[key].copy()
        wrong.flat[-1] = item.value.flat[-1] + 2 * item.bound.flat[-1] + 1e-6
        assert screened(call, right | {key: wrong}, ()) is None
