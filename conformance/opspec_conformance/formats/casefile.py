"""A call as one safetensors file, which `opspec replay` runs again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Le

from opspec.files import InputError
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.chain import Chain, checked_stage
from opspec.spec.dtypes import Array
from opspec.spec.op import Op, TensorInfo, describe, public_attrs
from opspec_conformance.cases.views import VIEWS
from opspec_conformance.engine.propagation import CHAINABLE
from opspec_conformance.formats import documents, schema
from opspec_conformance.formats.tensorfile import read_tensors, write_tensors

FORMAT = 2
_KIND = "case"


@dataclass
class Header:
    """All of a call but its tensors. A field that a later format adds needs a default."""

    op: str
    attrs: dict[str, Any]
    views: dict[str, str]
    mode: str | None
    before: "list[Header]"


@dataclass
class StageHeader:
    name: str
    op: str
    inputs: list[str | None]
    attrs: dict[str, Any]


@dataclass
class SavedCase(Header):
    """With what only a backend in Python can be asked to do."""

    stages: list[StageHeader] = field(default_factory=list)
    wanted: list[str] | None = None
    previous: list[str] = field(default_factory=list)
    recycled: bool = False
    runs: Annotated[int, Ge(1), Le(10_000)] = 1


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
    with _blaming(f"{where}op, or stages"):
        stages = header.stages if isinstance(header, SavedCase) else []
        op = _chain(stages, tensors) if stages else OPS.find(header.op).holding(names)
    attrs = {key: documents.restore_number(value) for key, value in header.attrs.items()}
    inputs = [tensors.get(prefix + name) for name in op.inputs]
    with _blaming(f"{where}{'stages, ' * bool(stages)}attrs, or the tensors"):
        call = Call.of(op, *inputs, grad=tensors.get(f"{prefix}grad"), **attrs)
    for name, view in header.views.items():
        if name not in call.tensors or view not in VIEWS:
            raise InputError(f"{where}views: no tensor {name!r} has a view {view!r}")
    before = tuple(
        decode(earlier, tensors, f"{where}before[{number}].", f"{prefix}before{number}.")
        for number, earlier in enumerate(header.before)
    )
    return replace(call, views=header.views, mode=header.mode, before=before)


def _chain(stages: list[StageHeader], tensors: Mapping[str, Array]) -> Op:
    infos = {name: TensorInfo(array.shape, array.dtype.name) for name, array in tensors.items()}
    checked = []
    for stage in stages:
        if stage.op not in CHAINABLE:
            raise ValueError(f"{stage.op!r} cannot be a stage of a chain")
        if stage.name in infos or not {*stage.inputs} <= {*infos, None}:
            raise ValueError(f"the stage {stage.name!r} needs a new name, and inputs that exist")
        op = OPS[stage.op]
        given = {key for key, name in zip(op.inputs, stage.inputs, strict=False) if name}
        if len(stage.inputs) != len(op.inputs) or {*op.inputs} - given - {*op.optional}:
            raise ValueError(f"the inputs of the stage {stage.name!r} are {', '.join(op.inputs)}")
        attrs = {key: documents.restore_number(value) for key, value in stage.attrs.items()}
        checked.append(checked_stage(stage.name, op, stage.inputs, attrs, infos))
    if unused := {s.name for s in stages[:-1]} - {name for s in stages for name in s.inputs}:
        raise ValueError(f"nothing uses the stage {unused.pop()!r}")
    return Chain(checked)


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
    tensors |= {f"previous.{name}": array for name, array in call.previous.items()}
    saved = SavedCase(
        **vars(header),
        stages=[
            StageHeader(stage.name, stage.op.name, list(stage.inputs), public_attrs(stage.attrs))
            for stage in (call.op.stages if isinstance(call.op, Chain) else ())
        ],
        wanted=None if call.wanted is None else list(call.wanted),
        previous=list(call.previous),
        recycled=call.recycled,
        runs=call.runs,
    )
    document = {"kind": _KIND, "format": FORMAT, **vars(saved)}
    write_tensors(path, tensors, {"opspec": documents.dumps(document)})


def load_call(path: str | Path) -> Call:
    tensors, metadata = read_tensors(path)
    document = documents.parse(metadata.get("opspec", "{}"), Path(path), _KIND, FORMAT)
    saved = schema.load(SavedCase, document, Path(path), lambda key: document["format"] == 1)
    call = decode(saved, tensors, f"{path}: ")
    wanted = None if saved.wanted is None else tuple(saved.wanted)
    possible = [name for name in call.op.differentiable if name in call.named]
    if wanted is not None and not (wanted and {*wanted} <= {*possible}):
        raise InputError(f"{path}: wanted: name one or more of {', '.join(possible)}")
    for name in saved.previous:
        earlier = describe(tensors.get(f"previous.{name}"))
        if earlier is None or earlier != describe(call.tensors.get(name)):
            raise InputError(f"{path}: previous: no tensor previous.{name} is like {name}")
    previous = {name: tensors[f"previous.{name}"] for name in saved.previous}
    return replace(call, wanted=wanted, previous=previous, recycled=saved.recycled, runs=saved.runs)
