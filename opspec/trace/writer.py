"""Collect a trace on disk while the model runs, and save it."""

import hashlib
import json
import os
import tempfile
import threading
import weakref
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from opspec.files import atomic_path
from opspec.spec.dtypes import Array, numpy_dtype
from opspec.spec.op import public_attrs
from opspec.trace.calls import FORMAT, INDEX, Link, Node, Stored, Summary

_CHUNK = 1 << 24


class Spool:
    """Tensors in a temporary file, each distinct one once."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="opspec-trace-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[str | None, tuple[int, int]] = {}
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

    def load(self, stored: Stored) -> Array:
        """Mapped and not read, as a caller may want one row of it."""
        start, size = self._places[stored.id]
        if size == 0:
            return np.empty(stored.shape, numpy_dtype(stored.dtype))
        with self._lock:
            self._file.flush()
            data = np.memmap(self._file, np.uint8, "r", start, (size,))
        return np.asarray(data).view(numpy_dtype(stored.dtype)).reshape(stored.shape)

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
    """The graph recorded so far. Its tensors wait in a temporary file, not in memory."""

    def __init__(self, summary: Summary, nodes: list[Node], spool: Spool) -> None:
        self._summary, self._nodes, self._spool = summary, nodes, spool

    def __repr__(self) -> str:
        count = sum(node.is_call for node in self._nodes)
        return f"<opspec trace of {count} calls on {self._summary.producer}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file that `opspec compare` reads. A failure leaves `path` as it was."""
        numbers = {node: number for number, node in enumerate(self._nodes)}
        nodes = [_entry(node, numbers) for node in self._nodes]
        index = {"format": FORMAT, **vars(self._summary), "nodes": nodes}
        tensors = {
            stored.id: stored
            for node in reversed(self._nodes)
            for stored in (*node.outputs.values(), node.grad)
            if stored is not None and stored.id is not None
        }
        with atomic_path(Path(path)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr(INDEX, json.dumps(index, separators=(",", ":")))
            for stored in reversed(tensors.values()):
                self._spool.copy_into(archive, stored)


def _entry(node: Node, numbers: dict[Node, int]) -> dict[str, Any]:
    def links(named: dict[str, Link]) -> dict[str, tuple[int, str]]:
        return {name: (numbers[link.node], link.output) for name, link in named.items()}

    optional = {
        **{
            key: getattr(node, key) for key in ("source", "function", "name", "followed", "derived")
        },
        "attrs": public_attrs(node.attrs),
        "inputs": links(node.feeds),
        "arguments": links(node.arguments),
        "grad": node.grad and vars(node.grad),
    }
    outputs = {name: vars(stored) for name, stored in node.outputs.items()}
    given = {key: value for key, value in optional.items() if value}
    return {"op": node.op, "layer": node.layer, "outputs": outputs, **given}


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
