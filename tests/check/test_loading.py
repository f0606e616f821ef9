"""A backend's file gets the modules beside it, and the libraries that are installed."""

import importlib
import sys

import numpy as np
import pytest

import opspec
from opspec.runtime import backend_files
from support.commands import run

RIGHT = "import numpy as np\ndef relu(x): return np.maximum(x, 0)\n"
WRONG = "def relu(x): return abs(x)\n"
# Each way to reach `my_ops`: at the top of the file, and inside the method.
IMPORTS = {
    "import": ("import my_ops", "pass"),
    "late": ("", "import my_ops"),
    "late from": (
        "import types",
        "from my_ops import relu; my_ops = types.SimpleNamespace(relu=relu)",
    ),
    "by name": ("import importlib", "my_ops = importlib.import_module('my_ops')"),
    "through a sibling": ("import helper", "my_ops = helper.my_ops()"),
}
HELPER = "def my_ops():\n    import my_ops\n    return my_ops\n"


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    """What a test imports from its files is forgotten afterwards."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(backend_files, "_folders", {})
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__spec__", "")):
            del sys.modules[name]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def backend(folder, files, top="import my_ops", late="pass", file="mine.py"):
    source = (
        f"import opspec\n{top}\nclass Mine(opspec.Backend):\n    name = 'mine'\n"
        f"    dtypes = ('float32',)\n    def relu(self, x):\n        {late}\n"
        "        return my_ops.relu(x)\n"
    )
    write(folder, {file: source, **files})
    return f"{folder / file}:Mine"


def relu_of_minus_one(ops):
    return float(ops.relu(np.float32([-1]))[0])


def install(tmp_path, files):
    write(tmp_path / "site", files)
    sys.path.insert(0, str(tmp_path / "site"))


@pytest.mark.parametrize("way", IMPORTS)
@pytest.mark.parametrize("imported_before", [False, True])
def test_a_sibling_wins_over_an_installed_package(tmp_path, way, imported_before):
    install(tmp_path, {"my_ops/__init__.py": WRONG})
    if imported_before:
        importlib.import_module("my_ops")
    files = {"my_ops.py": RIGHT, "helper.py": HELPER}
    assert relu_of_minus_one(opspec.load(backend(tmp_path / "a", files, *IMPORTS[way]))) == 0
    assert importlib.import_module("my_ops").relu(-1) == 1  # others still get the package


@pytest.mark.parametrize("way", IMPORTS)
@pytest.mark.parametrize("run_first", [False, True])
def test_two_backends_each_get_their_own_sibling(tmp_path, way, run_first):
    def load(name, text):
        files = {"my_ops.py": text, "helper.py": HELPER}
        return opspec.load(backend(tmp_path / name, files, *IMPORTS[way]))

    right = load("a", RIGHT)
    if run_first:
        assert relu_of_minus_one(right) == 0
    wrong = load("b", WRONG)
    assert [relu_of_minus_one(ops) for ops in (wrong, right)] == [1, 0]


@pytest.mark.parametrize("init", [{"my_ops/__init__.py": "from . import front"}, {}])
def test_two_backends_each_get_their_own_package(tmp_path, init):
    front = "def relu(x):\n    import my_ops.inner\n    return my_ops.inner.relu(x)\n"
    loaded = []
    for name, text in (("a", RIGHT), ("b", WRONG)):
        files = {**init, "my_ops/front.py": front, "my_ops/inner.py": text}
        loaded.append(opspec.load(backend(tmp_path / name, files, "import my_ops.front as my_ops")))
    assert [relu_of_minus_one(ops) for ops in loaded] == [0, 1]


@pytest.mark.parametrize("late", [False, True])
def test_a_name_that_cannot_be_kept_apart_is_refused(tmp_path, late):
    top = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/src')\n"
    way = (top, "import my_ops") if late else (top + "import my_ops",)
    first = opspec.load(backend(tmp_path / "a", {"src/my_ops.py": RIGHT}, *way))
    with pytest.raises((opspec.BackendError, ImportError), match="another backend's"):
        opspec.load(backend(tmp_path / "b", {"src/my_ops.py": WRONG}, *way))
        relu_of_minus_one(first)


def test_the_caller_shares_a_sibling_whose_name_is_free(tmp_path):
    ops = opspec.load(backend(tmp_path, {"my_ops.py": RIGHT}))
    importlib.import_module("my_ops").relu = abs
    assert relu_of_minus_one(ops) == 1


@pytest.mark.parametrize("init", [{"fastlib/__init__.py": ""}, {}], ids=["package", "namespace"])
@pytest.mark.parametrize("file", ["fastlib.py", "other.py"])
def test_a_file_named_after_a_library_does_not_hide_it(tmp_path, init, file):
    install(tmp_path, {**init, "fastlib/core.py": RIGHT})
    top = "import fastlib.core as my_ops"
    backend(tmp_path / "a", {}, top, file="fastlib.py")
    spec = backend(tmp_path / "a", {}, top, file=file)
    sys.path.insert(0, str(tmp_path / "a"))  # as under pytest, or `python -m` in that folder
    assert relu_of_minus_one(opspec.load(spec)) == 0


def test_a_missing_library_is_named_though_the_file_has_its_name(tmp_path):
    with pytest.raises(opspec.BackendError, match="No module named 'fastlib'"):
        opspec.load(backend(tmp_path, {}, "import fastlib.core", file="fastlib.py"))


def test_python_m_in_the_folder_of_a_file_named_numpy(tmp_path):
    backend(tmp_path, {"my_ops.py": RIGHT}, file="numpy.py")
    result = run(
        "check", "numpy.py:Mine", "--op=relu", "--stratum=values", "--jobs=1", cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "source",
    [
        "sys.exit('no licence')",
        "class Mine(Base):\n    def __init__(self): sys.exit('no licence')",
        "class Mine(Base):\n    def use_device(self, device): sys.exit('no licence')",
    ],
)
def test_an_exit_while_loading_is_an_error_with_its_text(tmp_path, source):
    base = "import sys\nfrom opspec.runtime.reference import NumpyBackend as Base\n"
    write(tmp_path, {"mine.py": base + source})
    with pytest.raises(opspec.BackendError, match="no licence"):
        opspec.load(f"{tmp_path}/mine.py:Mine", device="cpu")


def test_the_marker_finds_its_files_beside_the_test_or_from_the_working_folder(tmp_path):
    def test(file, known=None):
        return (
            "import pytest\n"
            f"@pytest.mark.opspec('{file}:Mine', strata=['values'], known={known!r})\n"
            "def test_it(opspec_case):\n    opspec_case.check()\n"
        )

    known = "format 1\nrelu/*  # takes the absolute value\n"
    backend(tmp_path / "a", {"my_ops.py": RIGHT, "test_a.py": test("mine.py")})
    backend(
        tmp_path / "b",
        {"my_ops.py": WRONG, "known.txt": known, "test_b.py": test("mine.py", "known.txt")},
    )
    write(tmp_path, {"c/test_c.py": test("b/mine.py", "b/known.txt"), "mine.py": "1 / 0"})
    result = run("-m", "pytest", "-pno:cacheprovider", cwd=tmp_path, program=[sys.executable])
    assert result.returncode == 0, result.stdout
    marks = {line[0]: line for line in result.stdout.splitlines() if "/test_" in line}
    assert ["x" in marks[name] for name in "abc"] == [False, True, True]
