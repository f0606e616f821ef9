"""Open a trace: check its whole index at once, and read its tensors one at a time."""

import json
import math
from pathlib import Path
from typing import Self

from opspec.errors import SpecError
from opspec.files import InputError
from opspec.spec.call import Call
from opspec.spec.dtypes import Array, numpy_dtype
from opspec.trace import npy
from opspec.trace.calls import FORMAT, INDEX, Node, Stored, Summary
from opspec.trace.index import UnknownOp, read_index, typed
from opspec.trace.spelled import composite_of

MAX_INDEX_BYTES = 64 << 20
_RECENT, _RECENT_BYTES = 16, 192 << 20


class TraceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._archive = npy.open_archive(path, "an opspec trace")
        self._recent: dict[Stored, Array] = {}
        try:
            self.format, self.summary, self.nodes = self._read_index()
        except BaseException:
            self._archive.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def load(self, stored: Stored) -> Array:
        """The latest are kept, as one call's results are the next one's inputs."""
        array = self._recent.pop(stored, None)
        self._recent[stored] = array = self._read(stored) if array is None else array
        while (
            len(self._recent) > _RECENT
            or sum(x.nbytes for x in self._recent.values()) > _RECENT_BYTES
        ):
            del self._recent[next(iter(self._recent))]
        return array

    def _read(self, stored: Stored) -> Array:
        array = npy.read_member(self._archive, stored.member)
        if stored.dtype == "bfloat16" and array.dtype.name == "uint16":
            array = array.view(numpy_dtype("bfloat16"))
        if array.dtype.name != stored.dtype or array.size != math.prod(stored.shape):
            raise InputError(f"{self.path} is damaged: {stored.member} does not match the index")
        return array.reshape(stored.shape)

    def call(self, node: Node) -> Call:
        """A node's call, with its tensors."""
        op, stored, attrs = node.spec, node.inputs, node.attrs
        if node.arguments:
            op, attrs = composite_of(node, self.load), {}
            stored = {name: link.stored for name, link in node.arguments.items()}
        inputs = tuple(self.load(stored[name]) if name in stored else None for name in op.inputs)
        try:
            op.check_contents(inputs, attrs)
        except SpecError as error:
            raise InputError(f"{self.path} holds an invalid call: {error}") from error
        call = Call(op, inputs, attrs)
        # A kernel that gave the wrong shape also got a gradient that the reference cannot take.
        if node.grad is None or node.grad.info != call.results["y"]:
            return call
        return call.with_tensors(grad=self.load(node.grad))

    def _read_index(self) -> tuple[int, Summary, list[Node]]:
        if INDEX not in self._archive.namelist():
            raise InputError(f"{self.path} is not an opspec trace: it holds no {INDEX}")
        if self._archive.getinfo(INDEX).file_size > MAX_INDEX_BYTES:
            limit = MAX_INDEX_BYTES >> 20
            raise InputError(f"{self.path} claims an index over the limit of {limit} MiB")
        with npy.open_member(self._archive, INDEX) as stream:
            text = stream.read(MAX_INDEX_BYTES)
        try:
            index = json.loads(text)
            if typed(index["format"], int) > FORMAT:
                raise InputError(
                    f"{self.path} has trace format {index['format']}, newer than the format "
                    f"{FORMAT} that this opspec reads: upgrade opspec"
                )
            summary, nodes = read_index(index)
            for stored in {x for node in nodes for x in node.tensors}:
                self._check_member(stored)
            return index["format"], summary, nodes
        except UnknownOp as error:
            raise InputError(
                f"{self.path} calls {error.args[0]!r}, unknown here: upgrade opspec, or install "
                "the package that declares it"
            ) from error
        except InputError:
            raise
        except SpecError as error:
            raise InputError(f"{self.path} holds an invalid call: {error}") from error
        except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
            raise InputError(f"{self.path} has a damaged index: {error!r:.200}") from error

    def _check_member(self, stored: Stored) -> None:
        size = math.prod(max(n, 1) for n in stored.shape) * numpy_dtype(stored.dtype).itemsize
        npy.check_size(size, f"{self.path}: {stored.member if stored.id else 'a value'}")
        if stored.id is not None:
            self._archive.getinfo(stored.member)
