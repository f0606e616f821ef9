"""The manifest of exported cases."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import MinLen

from opspec.files import InputError
from opspec_conformance.formats import casefile, documents, schema

FORMAT = 1
NAME = "manifest.json"
_KIND = "case export"


@dataclass(kw_only=True)
class ExportedCase(casefile.Header):
    id: str
    file: str
    explicit_attrs: dict[str, Any]
    strides: dict[str, list[int]]
    outputs: Annotated[dict[str, str], MinLen(1)]


@dataclass
class Manifest:
    seed: int
    cases: Annotated[list[ExportedCase], MinLen(1)]

    def to_json(self) -> str:
        return documents.dumps({"kind": _KIND, "format": FORMAT, **vars(self)}, 1)

    @staticmethod
    def read(path: Path) -> "Manifest":
        document = documents.parse(documents.read_text(path), path, _KIND, FORMAT)
        manifest = schema.load(Manifest, document, path, may_lack=lambda key: True)
        seen = set()
        for number, case in enumerate(manifest.cases):
            where = f"{path}: cases[{number}]"
            if not case.id.startswith(f"{case.op}/"):
                raise InputError(f"{where}.id: {case.id!r} is no case of the op {case.op!r}")
            for key, value in (("id", case.id), ("file", Path(case.file).name)):
                if (key, value) in seen:
                    raise InputError(f"{where}.{key}: {value!r} is listed twice")
                seen.add((key, value))
        return manifest
