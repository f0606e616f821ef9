"""Which value of the graph a tensor holds, while tensors share memory and are written in place."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opspec.graph.spelling import NotSpelled, viewed
from opspec.graph.symbols import Symbol, apply, constant
from opspec.runtime.frameworks import Memory, owner_of
from opspec.spec.dtypes import Array


def memory_of(tensor: Any) -> Memory | None:
    owner = owner_of(tensor)
    return owner.memory(tensor) if owner else None


@dataclass
class _Entry:
    symbol: Symbol
    memory: Memory | None
    writes_seen: int
    keeper: object  # a weak reference, or the tensor itself if it allows none


class Write(NamedTuple):
    place: Memory
    symbol: Symbol
    # Whether autodiff is unaware of it, as under `no_grad`.
    is_silent: bool


class Aliases:
    """`merged(old, new, write)` gives the value of a tensor after a write into its memory."""

    def __init__(self, merged: Callable[[Symbol, Symbol, Write], Symbol]) -> None:
        self._entries: dict[int, _Entry] = {}
        self._writes: dict[int, list[Write]] = defaultdict(list)
        self._merged = merged

    def write(self, tensor: Any, symbol: Symbol, *, is_silent: bool) -> None:
        """The tensors that share its memory change too."""
        if memory := memory_of(tensor):
            self._writes[memory.block].append(Write(memory, symbol, is_silent))

    def assign(self, tensor: Any, symbol: Symbol) -> None:
        memory, key, entries = memory_of(tensor), id(tensor), self._entries
        try:
            keeper: object = weakref.ref(tensor, lambda _: entries.pop(key, None))
        except TypeError:
            keeper = tensor
        entries[key] = _Entry(symbol, memory, len(self._writes_to(memory)), keeper)

    def find(self, tensor: Any) -> Symbol | None:
        entry = self._entries.get(id(tensor))
        if entry is None or (memory := entry.memory) is None:
            return entry.symbol if entry else None
        writes = self._writes_to(memory)
        for write in writes[entry.writes_seen :]:
            if write.symbol.dtype == (old := entry.symbol).dtype:
                new = _after_write(old, memory, write.symbol, write.place)
                entry.symbol = old if new is old else self._merged(old, new, write)
        entry.writes_seen = len(writes)
        return entry.symbol

    def _writes_to(self, memory: Memory | None) -> list[Write]:
        return self._writes.get(memory.block, []) if memory else []


def _after_write(old: Symbol, memory: Memory, written: Symbol, place: Memory) -> Symbol:
    if memory == place:
        return written
    ours, theirs = _span(memory), _span(place)
    if max(ours.start, theirs.start) >= min(ours.stop, theirs.stop):
        return old
    if _is_dense(memory) and _is_dense(place) and ours == theirs:
        return viewed(written, old.shape)
    targets, sources = _overlap(memory, place)
    if not len(targets):
        return old
    values = viewed(written, (-1,))
    if not np.array_equal(sources, np.arange(values.shape[0])):
        values = apply("take", values, constant(sources), axis=0)
    if not np.array_equal(targets, np.arange(math.prod(old.shape))):
        values = apply("put", viewed(old, (-1,)), constant(targets), values, axis=0)
    return viewed(values, old.shape)


def seen_through(symbol: Symbol, memory: Memory, view: Memory) -> Symbol:
    """The value of any view of a tensor, by where their elements lie."""
    targets, sources = _overlap(view, memory)
    if view.block != memory.block or len(np.unique(targets)) < math.prod(view.shape):
        raise NotSpelled
    picks = np.empty(view.shape, np.int64)
    picks.flat[targets] = sources
    return apply("take", viewed(symbol, (-1,)), constant(picks), axis=0)


def _overlap(memory: Memory, place: Memory) -> tuple[Array, Array]:
    """The row-major positions, in each of two tensors, of the elements that they share."""
    span, written = _span(memory), _addresses(place).ravel()
    sources = np.flatnonzero((written >= span.start) & (written < span.stop))
    offsets = written[sources] - span.start
    if _is_dense(memory):
        return offsets, sources
    writer = np.full(len(span), -1)
    writer[offsets] = sources
    sources = writer[_addresses(memory).ravel() - span.start]
    targets = np.flatnonzero(sources >= 0)
    return targets, sources[targets]


def _addresses(memory: Memory) -> Array:
    """Where each element lies in the block."""
    found = np.asarray(memory.offset, np.int64)
    for size, stride in zip(memory.shape, memory.strides, strict=True):
        found = found[..., None] + np.arange(size) * stride
    return found


def _span(memory: Memory) -> range:
    if 0 in memory.shape:
        return range(0)
    reaches = [(n - 1) * stride for n, stride in zip(memory.shape, memory.strides, strict=True)]
    low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    return range(memory.offset + low, memory.offset + high + 1)


def _is_dense(memory: Memory) -> bool:
    """Whether the elements lie in row-major order, with no gaps."""
    return all(
        size == 1 or stride == math.prod(memory.shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(memory.shape, memory.strides, strict=True))
    )
