"""Our JSON documents: strict on the way out, and checked for their version on the way in."""

import json
import math
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from opspec.files import InputError

MAX_BYTES = 512 << 20
NON_FINITE = ("nan", "inf", "-inf")


def jsonable(value: Any) -> Any:
    """`value` with dataclasses as objects, and NaN and the infinities as strings."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def restore_number(value: Any) -> Any:
    return float(value) if isinstance(value, str) and value in NON_FINITE else value


def dumps(document: Any, indent: int | None = None) -> str:
    return json.dumps(jsonable(document), indent=indent, allow_nan=False)


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with or without a byte-order mark."""
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    if path.stat().st_size > limit:
        raise InputError(f"{path}: larger than the limit of {limit >> 20} MiB")
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error


def parse(text: str, source: Path, kind: str, newest: int) -> dict[str, Any]:
    """A document of `kind` in a format that this version reads."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid JSON: {error}") from error
    if not isinstance(document, dict) or document.get("kind") != kind:
        raise InputError(f'{source}: not an opspec {kind}, which has "kind": "{kind}"')
    version = document.get("format")
    if type(version) is not int or version < 1:
        raise InputError(f"{source}: format: should be a whole number from 1")
    if version > newest:
        raise InputError(
            f"{source}: has format {version!r}, and this opspec reads up to format {newest}; "
            "upgrade opspec"
        )
    return document
