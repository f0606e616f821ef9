"""Open a trace: check its whole index at once, and read its tensors one at a time."""

import json
import math
from pathlib import Path
from typing import Any, Self, TypeVar

from opspec.errors import SpecError
from opspec.expected import gradient_name
from opspec.files import InputError
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import FLOATS, INTEGERS, Array, numpy_dtype
from opspec.spec.rounding import ACCURACIES
from opspec.trace import npy
from opspec.trace.calls import FORMAT, INDEX, INPUT, OUTPUT, Node, Stored, Summary

MAX_INDEX_BYTES = 64 << 20

T = TypeVar("T")


class TraceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._archive = npy.open_archive(path, "an opspec trace")
        try:
            self.summary, self.calls = self._read_index()
        except BaseException:
            self._archive.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def load(self, stored: Stored) -> Array:
        array = npy.read_member(self._archive, stored.member)
        if stored.dtype == "bfloat16" and array.dtype.name == "uint16":
            array = array.view(numpy_dtype("bfloat16"))
        if array.dtype.name != stored.dtype or array.size != math.prod(stored.shape):
            raise InputError(f"{self.path} is damaged: {stored.member} does not match the index")
        return array.reshape(stored.shape)

    def call(self, node: Node) -> Call:
        """A node's call, with its tensors."""
        op, stored = node.spec, node.inputs
        inputs = tuple(self.load(stored[name]) if name in stored else None for name in op.inputs)
        try:
            op.check_contents(inputs, node.attrs)
        except SpecError as error:
            raise InputError(f"{self.path} holds an invalid call: {error}") from error
        call = Call(op, inputs, node.attrs)
        # A kernel that gave the wrong shape also got a gradient that the reference cannot take.
        if node.grad is None or node.grad.info != call.results["y"]:
            return call
        return call.with_tensors(grad=self.load(node.grad))

    def _read_index(self) -> tuple[Summary, list[Node]]:
        if INDEX not in self._archive.namelist():
            raise InputError(f"{self.path} is not an opspec trace: it holds no {INDEX}")
        if self._archive.getinfo(INDEX).file_size > MAX_INDEX_BYTES:
            limit = MAX_INDEX_BYTES >> 20
            raise InputError(f"{self.path} claims an index over the limit of {limit} MiB")
        with npy.open_member(self._archive, INDEX) as stream:
            text = stream.read(MAX_INDEX_BYTES)
        try:
            index = json.loads(text)
            if _typed(index["format"], int) > FORMAT:
                raise InputError(
                    f"{self.path} has trace format {index['format']}, newer than the format "
                    f"{FORMAT} that this opspec reads: upgrade opspec"
                )
            return _summary(index), [self._node(entry) for entry in _typed(index["calls"], list)]
        except InputError:
            raise
        except SpecError as error:
            raise InputError(f"{self.path} holds an invalid call: {error}") from error
        except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
            raise InputError(f"{self.path} has a damaged index: {error!r:.200}") from error

    def _node(self, entry: dict[str, Any]) -> Node:
        inputs, outputs = (
            {name: self._stored(item) for name, item in _typed(entry[key], dict).items()}
            for key in ("inputs", "outputs")
        )
        call = Node(
            op=_typed(entry["op"], str),
            layer=_layer(entry["layer"]),
            source=_typed(entry["source"], str),
            inputs=inputs,
            outputs=outputs,
            grad=None if entry["grad"] is None else self._stored(entry["grad"]),
            after=[(_typed(name, str), _layer(layer)) for name, layer in entry["after"]],
        )
        if "y" not in outputs:
            raise KeyError("y")
        if call.op in (INPUT, OUTPUT):
            return Node(call.op, call.layer, outputs={"y": outputs["y"]}, after=call.after)
        if call.op not in OPS:
            raise InputError(
                f"{self.path} calls {call.op!r}, unknown here: upgrade opspec, or install the "
                "package that declares it"
            )
        op = OPS[call.op].holding(inputs)
        if not set(op.inputs) - set(op.optional) <= set(inputs) <= set(op.inputs):
            raise ValueError(f"{op.name} with the inputs {list(inputs)}")
        infos = [inputs[name].info if name in inputs else None for name in op.inputs]
        call.attrs = op.check(*infos, **op.completed(infos, entry["attrs"])[1])
        results = op.results(infos, call.attrs)
        gradients = {gradient_name(name) for name in op.differentiable if name in inputs}
        if not set(results) <= set(outputs) <= {*results, *gradients}:
            raise ValueError(f"{op.name} with the outputs {list(outputs)}")
        return call

    def _stored(self, entry: dict[str, Any]) -> Stored:
        shape = tuple(_typed(size, int) for size in entry["shape"])
        stored = Stored(_typed(entry["id"], str), entry["dtype"], shape)
        if stored.dtype not in (*FLOATS, *INTEGERS, "bool") or min(shape, default=0) < 0:
            raise ValueError(f"a tensor of {stored.dtype} and shape {shape}")
        size = math.prod(max(size, 1) for size in shape) * numpy_dtype(stored.dtype).itemsize
        npy.check_size(size, f"{self.path}: {stored.member}")
        self._archive.getinfo(stored.member)
        return stored


def _summary(index: dict[str, Any]) -> Summary:
    accuracy, outside = _typed(index["accuracy"], list), index["outside"]
    if not set(accuracy) <= set(ACCURACIES):
        raise ValueError(f"the accuracy {accuracy}")
    if outside is not None:
        outside = {name: _typed(count, int) for name, count in _typed(outside, dict).items()}
    return Summary(_typed(index["producer"], str), accuracy, outside, _typed(index["traced"], int))


def _layer(value: Any) -> str | None:
    return None if value is None else _typed(value, str)


def _typed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} in place of {kind.__name__}")
    return value
