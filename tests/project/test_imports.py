"""Imports run one way."""

import ast
import re
import sys

import pytest

from support.commands import ROOT, run

FRAMEWORKS = {"torch", "paddle", "jax", "jaxlib"}
ADAPTERS = {"opspec_torch", "opspec_paddle", "opspec_jax"}
FORBIDDEN = {
    "native/opspec_native": FRAMEWORKS | ADAPTERS | {"opspec_conformance"},
    "conformance/opspec_conformance": FRAMEWORKS | ADAPTERS | {"opspec_native"},
    "backends/opspec_onnxruntime": FRAMEWORKS | ADAPTERS | {"opspec_conformance"},
    **{
        f"backends/opspec_{name}": (FRAMEWORKS | ADAPTERS | {"opspec_conformance"})
        - {name, f"opspec_{name}"}
        for name in ("torch", "paddle", "jax")
    },
}


def imported(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def test_the_core_needs_only_numpy_and_ml_dtypes():
    assert set(imported("opspec")) - sys.stdlib_module_names == {"opspec", "numpy", "ml_dtypes"}


def test_the_cores_code_names_no_framework():
    """Its comments and docstrings may, and so does ONNX's name for one of resize's conventions."""
    for file in (ROOT / "opspec").rglob("*.py"):
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        code = ast.unparse(tree).replace("pytorch_half_pixel", "")
        assert not re.findall("torch|paddle|jax", code, re.I), file


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_no_import_runs_backwards(folder):
    assert not set(imported(folder)) & FORBIDDEN[folder]


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import opspec, numpy; opspec.relu(numpy.ones(1))", FRAMEWORKS | ADAPTERS),
        (
            "from opspec_conformance.cli import build_app; build_app()",
            FRAMEWORKS | {"numpy", "pydantic_core"},
        ),
    ],
)
def test_start_up_stays_light(code, absent):
    result = run("-c", f"{code}; import sys; print(*sys.modules)", program=[sys.executable])
    assert result.returncode == 0, result.stderr
    assert not absent & set(result.stdout.split())


def test_a_missing_framework_names_its_extra():
    code = "import sys, opspec; sys.modules['paddle'] = None; opspec.load('paddle-native')"
    assert "pip install 'opspec[paddle]'" in run("-c", code, program=[sys.executable]).stderr
