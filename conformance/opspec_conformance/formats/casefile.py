"""A call as one safetensors file, which `opspec replay` runs again."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opspec.files import InputError
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import Array
from opspec_conformance.cases.views import VIEWS
from opspec_conformance.formats import documents
from opspec_conformance.formats.tensorfile import read_tensors, write_tensors

FORMAT = 1
_KIND = "case"


def encode(call: Call, prefix: str = "") -> tuple[dict[str, Any], dict[str, Array]]:
    """A call as a JSON object and the tensors that go with it."""
    tensors = {prefix + name: array for name, array in call.tensors.items()}
    before = []
    for number, earlier in enumerate(call.before):
        fields, arrays = encode(earlier, f"{prefix}before{number}.")
        before.append(fields)
        tensors |= arrays
    fields = {"op": call.op.name, "attrs": call.public_attrs, "views": dict(call.views)}
    return fields | {"mode": call.mode, "before": before}, tensors


def decode(fields: Mapping[str, Any], tensors: Mapping[str, Array], prefix: str = "") -> Call:
    op = OPS.find(fields["op"]).holding(
        {key.removeprefix(prefix) for key in tensors if key.startswith(prefix)}
    )
    attrs = {key: documents.restore_number(value) for key, value in fields["attrs"].items()}
    inputs = [tensors.get(prefix + name) for name in op.inputs]
    call = Call.of(op, *inputs, grad=tensors.get(f"{prefix}grad"), **attrs)
    if unknown := set(fields["views"].values()) - set(VIEWS):
        raise ValueError(f"unknown view {unknown.pop()!r}")
    before = tuple(
        decode(earlier, tensors, f"{prefix}before{number}.")
        for number, earlier in enumerate(fields["before"])
    )
    return replace(call, views=fields["views"], mode=fields["mode"], before=before)


def save_call(call: Call, path: str | Path, actual: Mapping[str, Any] | None = None) -> None:
    """Save a call, and beside it what a backend computed, as `actual.<name>`."""
    fields, tensors = encode(call)
    tensors |= {
        f"actual.{key}": value for key, value in (actual or {}).items() if value is not None
    }
    document = {"kind": _KIND, "format": FORMAT, **fields}
    write_tensors(path, tensors, {"opspec": documents.dumps(document)})


def load_call(path: str | Path) -> Call:
    tensors, metadata = read_tensors(path)
    fields = documents.parse(metadata.get("opspec", "{}"), Path(path), _KIND, FORMAT)
    try:
        return decode(fields, tensors)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: not a valid case: {error}") from error
