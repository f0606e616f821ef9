"""The part of recording that is the same for every framework."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from types import FrameType
from typing import Any

import numpy as np

from opspec.errors import SpecError
from opspec.expected import gradient_name
from opspec.ops import OPS
from opspec.runtime.frameworks import FRAMEWORKS
from opspec.spec.call import Call
from opspec.spec.dtypes import FLOATS, FORMATS, Array, round_to
from opspec.spec.inputs import Autocast
from opspec.spec.op import Attrs, Op
from opspec.trace.calls import Node, Summary
from opspec.trace.writer import Spool, Trace

_MAX_NOTES = 16


@dataclass
class Sighting:
    """A framework's call in the spec's terms, before it runs."""

    op: str
    tensors: tuple[Any, ...]
    attrs: Attrs = field(default_factory=dict)
    # Inputs that the framework holds transposed.
    transposed: tuple[str, ...] = ()
    # The shape of the first input, where the framework has given it extra axes of size 1.
    shape: tuple[int, ...] | None = None
    # The inputs' names in the order of the framework's kernel, where that is not the spec's.
    order: tuple[str, ...] = ()


class Gradients:
    """Takes one call's gradients from the first backward pass through it."""

    def __init__(self, recording: "Recording", call: Node, transposed: tuple[str, ...]) -> None:
        self._recording, self._call, self._transposed = recording, call, transposed
        self._passes = 0

    def incoming(self, tensor: Any) -> None:
        self._passes += 1
        if (grad := self._array(tensor)) is not None:
            self._call.grad = self._recording.spool.add(grad.reshape(self._call.outputs["y"].shape))

    def outgoing(self, name: str, tensor: Any) -> None:
        key, like = gradient_name(name), self._call.inputs.get(name)
        if like is None or key in self._call.outputs or (grad := self._array(tensor)) is None:
            return
        # Mixed precision has rounded this gradient again, so it no longer shows the kernel.
        if FORMATS[grad.dtype.name].u > FORMATS[like.dtype].u:
            return
        grad = (grad.T if name in self._transposed else grad).reshape(like.shape)
        self._call.outputs[key] = self._recording.spool.add(round_to(grad, like.dtype))

    def _array(self, tensor: Any) -> Array | None:
        with self._recording.paused():
            wanted = self._recording.open and self._passes <= 1 and tensor is not None
            return self._recording.to_array(tensor) if wanted else None


class Recording:
    """One `record` block. `to_array` gives None for what is no tensor, or has no data yet."""

    def __init__(self, summary: Summary, to_array: Callable[[Any], Array | None]) -> None:
        self.summary, self.to_array, self.spool = summary, to_array, Spool()
        self.calls: list[Node] = []
        self.trace = Trace(summary, self.calls, self.spool)
        self.layers: list[str] = []
        self.layers_by_weight: dict[str, str] = {}
        self.open = True
        self._notes: list[tuple[str, str | None]] = []
        self._thread = threading.get_ident()
        self._local = threading.local()

    @property
    def listening(self) -> bool:
        """False on other threads, and inside a call that is already being recorded."""
        mine = self.open and threading.get_ident() == self._thread
        return mine and not getattr(self._local, "depth", 0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._local.depth = getattr(self._local, "depth", 0) + 1
        try:
            yield
        finally:
            self._local.depth -= 1

    def note(self, function: str) -> None:
        """Count a call of a function outside the spec."""
        if self.summary.outside is not None:
            self.summary.outside[function] = self.summary.outside.get(function, 0) + 1
        if self._notes[-1:] != [(function, self._layer)]:
            self._notes = [*self._notes, (function, self._layer)][-_MAX_NOTES:]

    def declare(self, accuracy: str) -> None:
        """Say that the device may use a less accurate method, which has a bound of its own."""
        if accuracy not in self.summary.accuracy:
            self.summary.accuracy.append(accuracy)

    def boundary(self, kind: str, value: Any) -> None:
        """Record the tensors that enter or leave the model."""
        with self.paused():
            for array in map(self.to_array, _leaves(value)):
                if array is not None:
                    self._append(Node(kind, "", outputs={"y": self.spool.add(array)}))

    def observe(self, sighting: Sighting, run: Callable[[], Any]) -> tuple[Any, Gradients | None]:
        """Run a call and record it. There are no `Gradients` if the spec does not cover it.

        Running statistics come from the result if it is a triple, else from the updated inputs.
        """
        op = OPS[sighting.op].taking(len(sighting.tensors))
        tensors = dict(zip(op.inputs, sighting.tensors, strict=True))
        with self.paused():
            arrays = self._snapshot(tensors, sighting)
            result = run()
            values = list(result) if isinstance(result, (tuple, list)) else [result]
            y = self.to_array(values[0])
            if arrays is None or y is None:
                return result, None
            arrays = _as_computed(op, arrays, y.dtype.name)
            try:
                seen = Call.of(op, *map(arrays.get, op.inputs), **sighting.attrs)
            except SpecError:
                return result, None
            shape = seen.results["y"].shape
            if [size for size in shape if size != 1] == [size for size in y.shape if size != 1]:
                y = y.reshape(shape)
            call = Node(op.name, self._layer, _source(), seen.attrs)
            call.inputs = {name: self.spool.add(array) for name, array in arrays.items()}
            for name in op.parameters[:1]:
                if name in call.inputs:
                    call.layer = self.layers_by_weight.get(call.inputs[name].id, call.layer)
            call.outputs = {"y": self.spool.add(y)}
            if len(values) == len(op.outputs):
                tensors = dict(zip(op.outputs, values, strict=True))
            for name in op.state:
                if name in arrays and (state := self.to_array(tensors[name])) is not None:
                    call.outputs[name] = self.spool.add(state)
        self._append(call)
        return result, Gradients(self, call, sighting.transposed)

    @property
    def _layer(self) -> str | None:
        return self.layers[-1] if self.layers else None

    def _append(self, call: Node) -> None:
        call.after, self._notes = self._notes, []
        self.calls.append(call)

    def _snapshot(self, tensors: dict[str, Any], sighting: Sighting) -> dict[str, Array] | None:
        """Copies of the inputs, which the call may overwrite."""
        arrays: dict[str, Array] = {}
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if (array := self.to_array(tensor)) is None:
                return None
            if sighting.shape is not None and not arrays:
                array = array.reshape(sighting.shape)
            arrays[name] = np.array(array.T if name in sighting.transposed else array, order="C")
        return arrays


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _as_computed(op: Op, arrays: dict[str, Array], dtype: str) -> dict[str, Array]:
    """The inputs after the casts of mixed precision, which show in the result's dtype."""
    cast = dict(arrays)
    narrows = op.autocast in (Autocast.HALF, Autocast.ACTIVATIONS)
    for name in op.activations if op.autocast is Autocast.ACTIVATIONS else op.inputs:
        given = arrays[name].dtype.name if name in arrays else None
        differs = dtype in FLOATS and given in FLOATS and given != dtype
        if differs and (narrows or FORMATS[dtype].u < FORMATS[str(given)].u):
            cast[name] = round_to(arrays[name], dtype)
    return cast


def _leaves(value: Any) -> Iterator[Any]:
    """Mappings go by key, so that two models need not fill theirs in the same order."""
    if is_dataclass(value) and not isinstance(value, (type, Mapping)):
        value = {item.name: getattr(value, item.name) for item in fields(value)}
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _source() -> str:
    """The file and line of the model's code that made the current call."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0].removeprefix("opspec_")
        if package not in ("opspec", "contextlib", *FRAMEWORKS) or ".models." in module:
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
