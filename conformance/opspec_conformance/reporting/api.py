"""The reference of the Python API. `python -m` this module prints docs/api.md.

It reads the source and imports no framework, so it also runs where one is missing.
"""

import ast
import copy
import functools
import importlib
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from opspec.ops import OPS

_PACKAGES = {
    "opspec_conformance": "Assertions for your own tests.",
    "opspec": "The ops, and the base class of backends. Each op is a function here too, such as "
    "`opspec.conv2d`: see [the ops](ops.md). [The contract](contract.md) has all that a backend "
    "may define.",
    "opspec_torch": "For PyTorch. [Layers](layers.md) has a guide to the layers.",
    "opspec_paddle": "For Paddle.",
    "opspec_jax": "For JAX.",
    "opspec_onnxruntime": "For ONNX models.",
    "opspec_native": "Settings of the [native kernels](native.md).",
}
_INTRODUCTION = """\
# The Python API

<!-- Generated from the docstrings by `make docs`. -->

Every public name, by package. Signatures leave out the type annotations, which the packages ship.
"""
_WIDTH = 100

Definition = ast.FunctionDef | ast.ClassDef


@functools.cache
def _parsed(module: str) -> ast.Module:
    package, *inside = module.split(".")
    path = Path(str(importlib.import_module(package).__file__)).parent.joinpath(*inside)
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(file.read_text(encoding="utf-8"))


def _find(module: str, name: str) -> tuple[str, Definition] | None:
    """The module that defines a name, and its definition, if both are opspec's own."""
    if module.partition(".")[0] not in _PACKAGES:
        return None
    for node in reversed(_parsed(module).body):  # an overloaded function's last one is the real one
        if isinstance(node, Definition) and node.name == name:
            return module, node
    for found in ast.walk(_parsed(module)):
        if isinstance(found, ast.ImportFrom):
            for alias in found.names:
                if (alias.asname or alias.name) == name:
                    return _find(str(found.module), alias.name)
    return None


def _constructor(module: str, definition: ast.ClassDef) -> ast.FunctionDef | None:
    """The class's own `__init__`, or that of a base class in opspec."""
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            return node
    for base in definition.bases:
        where, parent = _find(module, ast.unparse(base)) or ("", None)
        if isinstance(parent, ast.ClassDef) and (found := _constructor(where, parent)):
            return found
    return None


def _call_form(name: str, function: ast.FunctionDef) -> str:
    arguments = copy.deepcopy(function.args)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"{name}({re.sub(r'^self(, /)?(, |$)', '', ast.unparse(arguments))})"


def _class_form(module: str, definition: ast.ClassDef) -> str:
    if constructor := _constructor(module, definition):
        return f"class {_call_form(definition.name, constructor)}"
    return f"class {definition.name}"


def _members(module: str, definition: ast.ClassDef) -> Iterator[str]:
    """Outside the core, a method with no docstring overrides one that its base class explains."""
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            is_property = "property" in map(ast.unparse, node.decorator_list)
            form = node.name if is_property else _call_form(node.name, node)
            if text := ast.get_docstring(node):
                yield f"- `{form}`: {' '.join(text.split())}"
            elif module.startswith("opspec."):
                yield f"- `{form}`"


def _section(package: str, name: str) -> str:
    if (found := _find(package, name)) is None:
        raise LookupError(f"{package}.{name} is neither a function nor a class")
    module, definition = found
    if isinstance(definition, ast.ClassDef):
        form, members = _class_form(module, definition), "\n".join(_members(module, definition))
    else:
        form, members = _call_form(name, definition), ""
    form = textwrap.fill(form, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
    parts = f"### {package}.{name}", form, ast.get_docstring(definition), members
    return "\n\n".join(filter(None, parts)) + "\n"


def page() -> str:
    parts = [_INTRODUCTION]
    for package, about in _PACKAGES.items():
        names = importlib.import_module(package).__all__
        names = [name for name in names if package != "opspec" or name not in OPS.own]
        parts.append(f"## {package}\n\n{about}\n")
        parts += [_section(package, name) for name in sorted(names, key=str.lower)]
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
