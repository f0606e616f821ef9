"""Programs that use what the released docs show."""

import runpy
import shutil
import sys

import numpy as np
import paddle
import pytest

import opspec
from support.commands import run
from support.released import SAMPLES, calls, values

EXAMPLES = (
    "readme",
    "backends",
    "comparing",
    "cuda",
    "judging",
    "layers",
    "native",
    "ops",
    "resnet",
)


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(SAMPLES / "examples" / f"{page}.py"))


@pytest.mark.parametrize("op", calls())
def test_expect_takes_each_op(op):
    from opspec.expected import expect
    from opspec.ops import OPS

    def echo(self, *tensors, **attrs):
        full.update(attrs)
        return getattr(opspec, op)(*tensors, **attrs)

    # `expect` takes the attributes as a backend gets them.
    full, (tensors, attrs) = {}, calls()[op]
    backend = type("Echo", (opspec.Backend,), {"name": "echo", "dtypes": ("float32",), op: echo})
    result = getattr(opspec.load(backend), op)(*tensors, **attrs)
    y = result[0] if isinstance(result, tuple) else result
    expected = expect(OPS[op], list(tensors), full)["y"]
    assert op in list(OPS)
    assert (expected.dtype, expected.value.shape) == ("float32", np.shape(y))
    assert np.all(abs(y - expected.value) <= expected.bound)
    assert np.max(expected.share_of_bound(y)) <= 1 < np.min(expected.share_of_bound(y + 1))


def test_the_torch_package_stands_in_for_inplace_abn(monkeypatch):
    import opspec_torch.functions

    monkeypatch.setitem(sys.modules, "inplace_abn", opspec_torch)
    monkeypatch.setitem(sys.modules, "inplace_abn.functions", opspec_torch.functions)
    from inplace_abn import InPlaceABN
    from inplace_abn.functions import inplace_abn, inplace_abn_sync

    assert InPlaceABN is opspec_torch.InPlaceABN
    assert inplace_abn is opspec_torch.inplace_abn
    assert inplace_abn_sync is opspec_torch.inplace_abn_sync


def test_a_paddle_program_leaves_the_batch_size_open():
    ops, traced = opspec.load("paddle"), []
    graph = ops.backend.compile(lambda x: traced.append(x.shape) or ops.relu(x), batched=(0,))
    for x in (values(2, 3), values(5, 3)):
        np.testing.assert_array_equal(graph(paddle.to_tensor(x)).numpy(), np.maximum(x, 0))
    assert traced == [[-1, 3]]


def test_the_pytest_marker(samples):
    (samples / "test_mine.py").write_text(
        "import pytest\n"
        "@pytest.mark.opspec('kinked.py:Kinked', ops=['hswish'], dtypes=['float32'],\n"
        "                    strata=['values'], known='known.txt')\n"
        "def test_conformance(opspec_case):\n"
        "    opspec_case.check()\n"
    )
    program = (sys.executable, "-m", "pytest")
    result = run("test_mine.py", "-q", "--opspec-seed", 1, cwd=samples, program=program)
    assert result.returncode == 0, result.stdout
    assert "passed" in result.stdout
    assert "xfailed" in result.stdout


def test_a_saved_script_fails_until_the_fault_is_mended(samples):
    shutil.copy(samples / "saved" / "kinked_hswish_1.py", samples / "script.py")
    result = run("script.py", cwd=samples, program=[sys.executable])
    assert result.returncode == 1
    assert result.stderr.startswith("grad_x[")
    backend = samples / "kinked.py"
    backend.write_text(backend.read_text().replace("x > 3", "x >= 3"))
    result = run("script.py", cwd=samples, program=[sys.executable])
    assert (result.returncode, result.stdout) == (0, "conforms\n"), result.stderr
