"""The ops' types for editors and mypy, drawn from their declarations. `python -m` writes them."""

import ast
import inspect
import textwrap
from pathlib import Path

import opspec
from opspec.ops import OPS
from opspec.spec.op import Op

_NOTE = "# Generated from opspec/ops/ by `make docs`."


def _method(op: Op) -> str:
    definition = ast.parse(textwrap.dedent(inspect.getsource(op.arguments))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    parameters = ast.unparse(definition.args).replace("self, ", "self, /, ", 1)
    # With the exact type, every caller would have to rule out None for state that it passed.
    returns = f"tuple[TensorT{', Any' * len(op.state)}]" if op.state else "TensorT"
    manual = textwrap.indent(f'"""{op.manual}\n"""', " " * 8)
    return f"    def {op.name}({parameters}) -> {returns}:\n{manual}\n"


def stubs() -> dict[Path, str]:
    folder = Path(opspec.__file__).parent
    others = [name for name in opspec.__all__ if name not in OPS.own]
    package = [
        _NOTE,
        *(f"from {getattr(opspec, name).__module__} import {name} as {name}" for name in others),
        f"\n__all__ = {opspec.__all__!r}\n\n_ops: Ops",
        *(f"{name} = _ops.{name}" for name in OPS.own),
        "",
    ]
    methods = [
        _NOTE,
        "from collections.abc import Callable, Sequence\nfrom typing import Any\n",
        "from opspec.spec.argument_types import *\nfrom opspec.spec.op import Op\n",
        "def as_op(op: Op, function: Callable[..., Any]) -> Callable[..., Any]: ...\n",
        "class OpMethods:",
        *map(_method, OPS.own.values()),
    ]
    return {
        folder / "__init__.pyi": "\n".join(package),
        folder / "runtime" / "op_methods.pyi": "\n".join(methods),
    }


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text, encoding="utf-8")
