"""Collect a trace on disk while the model runs, and save it."""

import hashlib
import json
import os
import tempfile
import threading
import weakref
import zipfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from opspec.files import atomic_path
from opspec.spec.dtypes import Array
from opspec.spec.op import public_attrs
from opspec.trace.calls import FORMAT, INDEX, Node, Stored, Summary

_CHUNK = 1 << 24


class Spool:
    """Tensors in a temporary file, each distinct one once."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="opspec-trace-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()  # gradients arrive on the framework's own threads

    @staticmethod
    def identify(array: Array) -> Stored:
        digest = hashlib.sha256(array.dtype.name.encode())
        digest.update(_bytes_of(array))
        return Stored(digest.hexdigest()[:32], array.dtype.name, array.shape)

    def add(self, array: Array) -> Stored:
        array = np.asarray(array, order="C")
        stored = self.identify(array)
        with self._lock:
            if stored.id not in self._places:
                start = self._file.seek(0, os.SEEK_END)
                self._file.write(_bytes_of(array))
                self._places[stored.id] = (start, array.nbytes)
        return stored

    def copy_into(self, archive: zipfile.ZipFile, stored: Stored) -> None:
        start, size = self._places[stored.id]
        # .npy has no bfloat16, so its bits are stored.
        dtype = np.dtype("uint16" if stored.dtype == "bfloat16" else stored.dtype)
        header = {"descr": dtype.str, "fortran_order": False, "shape": stored.shape}
        with self._lock, archive.open(stored.member, "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            self._file.seek(start)
            for offset in range(0, size, _CHUNK):
                member.write(self._file.read(min(_CHUNK, size - offset)))


class Trace:
    """The calls recorded so far. Their tensors wait in a temporary file, not in memory."""

    def __init__(self, summary: Summary, calls: list[Node], spool: Spool) -> None:
        self._summary, self._calls, self._spool = summary, calls, spool

    def __repr__(self) -> str:
        count = sum(bool(call.inputs) for call in self._calls)
        return f"<opspec trace of {count} calls on {self._summary.producer}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that `opspec compare` reads. A failure leaves `path` as it was."""
        calls = [asdict(replace(call, attrs=public_attrs(call.attrs))) for call in self._calls]
        index = {"format": FORMAT, **vars(self._summary), "calls": calls}
        tensors = {
            stored.id: stored
            for call in reversed(self._calls)
            for stored in (*call.inputs.values(), *call.outputs.values(), call.grad)
            if stored is not None
        }
        with atomic_path(Path(path)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr(INDEX, json.dumps(index))
            for stored in reversed(tensors.values()):
                self._spool.copy_into(archive, stored)


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
