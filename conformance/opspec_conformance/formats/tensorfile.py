"""safetensors files as NumPy arrays, bfloat16 included."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from opspec.files import InputError, atomic_path
from opspec.spec.dtypes import Array, numpy_dtype

MAX_BYTES = 4 << 30

_DTYPES = {"BF16": "bfloat16", "BOOL": "bool"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


def read_tensors(path: str | Path) -> tuple[dict[str, Array], dict[str, str]]:
    """A file's tensors and its metadata."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 30} GiB")
    data = path.read_bytes()
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        pickled = data.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))
        why = "a pickle or an archive, which is never opened" if pickled else str(error)
        raise InputError(f"{path}: not a whole safetensors file: {why}") from error
    tensors = {}
    for name, entry in sorted(entries, key=lambda item: item[0]):
        if entry["dtype"] not in _DTYPES:
            raise InputError(f"{path}: tensor {name!r} has the unsupported dtype {entry['dtype']}")
        dtype = numpy_dtype(_DTYPES[entry["dtype"]])
        tensors[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return tensors, header.get("__metadata__") or {}


def write_tensors(
    path: str | Path, tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    with atomic_path(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(dense, dict(metadata) if metadata else None))
