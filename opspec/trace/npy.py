"""Read NumPy's .npy arrays, alone or in a zip archive, without trusting what they claim."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from opspec.files import InputError
from opspec.spec.dtypes import Array

MAX_ARRAY_BYTES = 2 << 30
_CHUNK = 1 << 18
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
    (3, 0): np.lib.format.read_array_header_2_0,  # differs only in the names of record fields
}
_MAX_HEADER_BYTES = 10_000


def check_size(size: int, where: str) -> None:
    if size > MAX_ARRAY_BYTES:
        raise InputError(
            f"{where} claims {size:,} bytes, over the limit of {MAX_ARRAY_BYTES >> 30} GiB an array"
        )


def read_array(stream: IO[bytes], length: int, where: str) -> Array:
    """The array in a seekable stream of `length` bytes, in C order and native byte order."""
    start = stream.read(12)
    if not start.startswith(np.lib.format.MAGIC_PREFIX) or len(start) < 12:
        raise InputError(f"{where} {_what_it_is(start, 'a .npy file', np.lib.format.MAGIC_PREFIX)}")
    version = (start[6], start[7])
    if version not in _HEADER_READERS:
        raise InputError(f"{where} has .npy format {start[6]}.{start[7]}, newer than 3.0")
    if int.from_bytes(start[8 : 10 if version == (1, 0) else 12], "little") > _MAX_HEADER_BYTES:
        raise InputError(f"{where} claims a header over the limit of {_MAX_HEADER_BYTES:,} bytes")
    stream.seek(8)
    try:
        shape, fortran_order, dtype = _HEADER_READERS[version](stream)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
        raise InputError(f"{where} has a truncated or damaged header") from error
    if dtype.hasobject:
        raise InputError(f"{where} holds pickled objects, which opspec never loads")
    if dtype.kind not in "fiub":
        hint = "; save bfloat16 as .safetensors" if dtype == np.dtype("V2") else ""
        raise InputError(f"{where} holds {dtype}, not real numbers{hint}")
    if len(shape) > 32 or min(shape, default=0) < 0:
        raise InputError(f"{where} has a damaged header: its shape is {shape}")
    check_size(math.prod(max(size, 1) for size in shape) * dtype.itemsize, where)
    size = math.prod(shape) * dtype.itemsize
    truncated = f"{where} is truncated: its header promises {size:,} bytes of data"
    if size > length - stream.tell():
        raise InputError(truncated)
    data = np.empty(size, np.uint8)
    for offset in range(0, size, _CHUNK):
        part = data[offset : offset + _CHUNK]
        chunk = stream.read(len(part))
        if len(chunk) < len(part):
            raise InputError(truncated)
        part[:] = np.frombuffer(chunk, np.uint8)
    array = data.view(dtype).reshape(shape, order="F" if fortran_order else "C")
    return np.asarray(array, dtype.newbyteorder("="), order="C")


def open_archive(path: Path, kind: str) -> zipfile.ZipFile:
    with path.open("rb") as stream:
        start = stream.read(4)
    if start not in (b"PK\x03\x04", b"PK\x05\x06"):
        raise InputError(f"{path} {_what_it_is(start, kind, b'PK..')}")
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is truncated or damaged: its index is missing") from error
    if any(name.endswith(".pkl") for name in archive.namelist()):
        archive.close()
        raise InputError(f"{path} is a pickled checkpoint, which opspec never loads, not {kind}")
    return archive


@contextmanager
def open_member(archive: zipfile.ZipFile, name: str) -> Iterator[IO[bytes]]:
    try:
        with archive.open(name) as stream:
            yield stream
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, KeyError) as error:
        raise InputError(f"{archive.filename} is damaged: {error}") from error


def read_member(archive: zipfile.ZipFile, name: str) -> Array:
    with open_member(archive, name) as stream:
        return read_array(stream, archive.getinfo(name).file_size, f"{archive.filename}: {name}")


def _what_it_is(start: bytes, kind: str, magic: bytes) -> str:
    if not start:
        return "is empty"
    if start[0] == 0x80:
        return f"is a pickle, which opspec never loads, not {kind}"
    return "is truncated" if start[:2] == magic[: min(len(start), 2)] else f"is not {kind}"
