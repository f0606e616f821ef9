"""A call as one safetensors file, which `opspec replay` runs again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opspec.files import InputError
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import Array
from opspec_conformance.cases.views import VIEWS
from opspec_conformance.formats import documents, schema
from opspec_conformance.formats.tensorfile import read_tensors, write_tensors

FORMAT = 1
_KIND = "case"


@dataclass
class Header:
    """All of a call but its tensors. A field that a later format adds needs a default."""

    op: str
    attrs: dict[str, Any]
    views: dict[str, str]
    mode: str | None
    before: "list[Header]"


def encode(call: Call, prefix: str = "") -> tuple[Header, dict[str, Array]]:
    """A call as its header and the tensors that go with it."""
    tensors = {prefix + name: array for name, array in call.tensors.items()}
    before = []
    for number, earlier in enumerate(call.before):
        header, arrays = encode(earlier, f"{prefix}before{number}.")
        before.append(header)
        tensors |= arrays
    return Header(call.op.name, call.public_attrs, dict(call.views), call.mode, before), tensors


def decode(header: Header, tensors: Mapping[str, Array], where: str, prefix: str = "") -> Call:
    """`where` starts an error's text, and the header's key follows it."""
    names = {key.removeprefix(prefix) for key in tensors if key.startswith(prefix)}
    with _blaming(f"{where}op"):
        op = OPS.find(header.op).holding(names)
    attrs = {key: documents.restore_number(value) for key, value in header.attrs.items()}
    inputs = [tensors.get(prefix + name) for name in op.inputs]
    with _blaming(f"{where}attrs, or the tensors"):
        call = Call.of(op, *inputs, grad=tensors.get(f"{prefix}grad"), **attrs)
    for name, view in header.views.items():
        if name not in call.tensors or view not in VIEWS:
            raise InputError(f"{where}views: no tensor {name!r} has a view {view!r}")
    before = tuple(
        decode(earlier, tensors, f"{where}before[{number}].", f"{prefix}before{number}.")
        for number, earlier in enumerate(header.before)
    )
    return replace(call, views=header.views, mode=header.mode, before=before)


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: {error}") from error


def save_call(call: Call, path: str | Path, actual: Mapping[str, Any] | None = None) -> None:
    """Save a call, and beside it what a backend computed, as `actual.<name>`."""
    header, tensors = encode(call)
    tensors |= {
        f"actual.{key}": value for key, value in (actual or {}).items() if value is not None
    }
    document = {"kind": _KIND, "format": FORMAT, **vars(header)}
    write_tensors(path, tensors, {"opspec": documents.dumps(document)})


def load_call(path: str | Path) -> Call:
    tensors, metadata = read_tensors(path)
    document = documents.parse(metadata.get("opspec", "{}"), Path(path), _KIND, FORMAT)
    header = schema.load(Header, document, Path(path), may_lack=lambda key: True)
    return decode(header, tensors, f"{path}: ")
