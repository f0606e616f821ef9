"""Compare a trace with the plain arrays of a runtime that cannot be recorded."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opspec.errors import unknown_name
from opspec.files import InputError
from opspec.spec.dtypes import FLOATS, Array
from opspec.trace.calls import INPUT, OUTPUT, Link, Node
from opspec_conformance.compare.audit import Auditor, accepted_calls, share_of
from opspec_conformance.compare.bounded import Held, hold
from opspec_conformance.compare.one_op import read_arrays
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.goals import End, outputs_of
from opspec_conformance.compare.replayed.model import Model
from opspec_conformance.compare.replayed.report import add_audit
from opspec_conformance.compare.results import CompareReport, Difference, Row
from opspec_conformance.compare.side import Side
from opspec_conformance.compare.values import distance, explain, same_weights
from opspec_conformance.reporting.text import counted

SUFFIXES = (".npy", ".npz", ".safetensors")


class _Named(NamedTuple):
    title: str
    key: str
    link: Link
    array: Array


def compare_arrays(side: Side, path: Path, auditor: Auditor, dtype: str | None) -> CompareReport:
    """`dtype` is the type that the runtime computed in, if not that of its arrays."""
    model, label = Model(side), "AB"[side.label == "A"]
    outputs = outputs_of(model)
    named = sorted(_named(side, outputs, path), key=lambda x: side.position(x.link.node))
    outcomes = auditor.audit(side)
    sides = sorted([f"{side.label}: {side}", f"{label}: {path} (arrays)"])
    report, numbers = CompareReport(sides, [], [], [], []), dict[Node, int]()
    fitted = {x.link: array for x in named if (array := _in_layout(side, x)) is not None}
    narrowest = min(
        (x for x in fitted.values() if x.dtype.name in FLOATS),
        key=lambda x: x.itemsize,
        default=None,
    )
    dtype = dtype or (None if narrowest is None else narrowest.dtype.name)
    held = hold(side, fitted, auditor.accuracy, dtype) if fitted else {}
    hint = _hint(side, fitted, held, auditor.accuracy, dtype)

    def add(row: Row) -> None:
        is_first = side.label == "A"
        report.rows.append(
            row if is_first else Row(row.op, row.layers[::-1], row.shares[::-1], row.difference)
        )

    for node in side.trace.nodes:
        if node in outcomes:
            numbers[node] = len(report.rows)
            add(Row(node.title, [side.name(node), None], [share_of(outcomes[node]), None]))
        for x in (x for x in named if x.link.node is node):
            one, recorded = held.get(x.link), side.load(x.link.stored)
            how = explain(
                *(recorded, fitted.get(x.link, x.array))[:: 1 if side.label == "A" else -1]
            )
            if one is None or one.fault:
                message = f"{label}'s array {how}" + (
                    f". Against the bound, {one.fault}{hint}" if one else ""
                )
                report.differences.append(
                    Difference(
                        "result", x.title, message, x.key, [node.source], label, len(report.rows)
                    )
                )
            elif one.doubt:
                report.undecided.append(
                    f"{x.title}: {one.doubt}: give the arrays of some layers too"
                )
            share = one.share if one and not one.doubt else None
            apart = distance(recorded, fitted[x.link]) if one else math.inf
            add(Row(node.title, [x.title, x.key], [None, share], apart))
    add_audit(report, model, outcomes, [end.symbol for end in outputs], auditor, numbers)
    report.checked.append(
        f"{label}: {counted(len(held), 'array')} judged by the bound that is propagated through "
        f"{side.label}'s graph" + f", in {dtype}" * bool(dtype)
    )
    report.unchecked.append(f"{label}: a mistake that moves its arrays less than rounding can")
    given = {x.link.node for x in named}
    missing = [end.title for end in outputs if end.node not in given] + side.trace.summary.unseen
    if missing or not outputs:
        report.undecided.append(
            f"{path} lacks {', '.join(missing) or 'the result'}: give every output"
        )
    return report.in_order().accepting(auditor.accept, accepted_calls(side, outcomes))


def _hint(
    side: Side,
    arrays: Mapping[Link, Array],
    held: Mapping[Link, Held],
    accuracy: Sequence[str],
    dtype: str | None,
) -> str:
    """Runtimes compute in a half type and return float32."""
    distances = [one.distance for one in held.values() if one.fault]
    if not distances or max(distances) > 0.02 or dtype not in ("float32", "float64"):
        return ""
    if any(one.fault or one.doubt for one in hold(side, arrays, accuracy, "float16").values()):
        return ""
    return ". If that runtime computes in float16 or TF32, pass --dtype float16 or --tf32"


def _named(side: Side, outputs: list[End], path: Path) -> Iterator[_Named]:
    """By an output's or a layer's name. The others are the remaining outputs, in order."""
    by_name = {end.node.name: end for end in reversed(outputs) if end.node.name}
    layers, free, others = _layers(side), list(outputs), list[tuple[str, Array]]()
    arrays = read_arrays(path)
    for key, array in ((key or path.stem, array) for key, array in arrays.items()):
        if array.dtype.kind not in "iub" and array.dtype.name not in FLOATS:
            raise InputError(f"{path}: {key} holds {array.dtype}, and not real numbers")
        if (end := by_name.get(key)) and not (key in layers and len(arrays) > len(outputs)):
            free.remove(end)
            yield _Named(end.title, key, Link(end.node), array)
        elif key in layers and None not in arrays:
            yield _Named(key, key, Link(layers[key]), array)
        elif not _is_an_input(side, array) or len(arrays) == 1:
            others.append((key, array))
    if len(others) > len(free):
        extra = next(
            (
                key
                for key, x in others
                if all(x.size != math.prod(end.symbol.shape) for end in free)
            ),
            others[-1][0],
        )
        raise InputError(f"{path}: {unknown_name('output or layer', extra, [*by_name, *layers])}")
    if path.suffix.lower() == ".safetensors":
        _check_is_plain(path, others)
    for key, array in others:
        end = next((end for end in free if math.prod(end.symbol.shape) == array.size), free[0])
        free.remove(end)
        yield _Named(end.title, key, Link(end.node), array)


def _check_is_plain(path: Path, unnamed: list[tuple[str, Array]]) -> None:
    sizes = [array.size for _, array in unnamed]
    if len(set(sizes)) < len(sizes):
        names = ", ".join(key for key, _ in unnamed)
        raise InputError(f"{path} keeps no order, so {names} need the names of the trace's outputs")


def _layers(side: Side) -> dict[str, Node]:
    """The last value of each layer's first run."""
    found: dict[str, Node] = {}
    ended: set[str] = set()
    running: set[str] = set()
    for node in side.judged:
        parts = node.layer.split(".") if node.layer else []
        paths = {".".join(parts[: n + 1]) for n in range(len(parts))}
        ended |= running - paths
        running = paths
        if node.outputs["y"].dtype in FLOATS:
            found |= dict.fromkeys(paths - ended, node)
    return found


def _is_an_input(side: Side, array: Array) -> bool:
    inputs = (node.outputs["y"] for node in side.trace.nodes if node.op == INPUT)
    return any(x.shape == array.shape and same_weights(side.load(x), array) for x in inputs)


def _in_layout(side: Side, named: _Named) -> Array | None:
    """A runtime may drop axes of size 1, or have its channels last. A layer may end in a view."""
    stored, array = named.link.stored, named.array
    if array.size != math.prod(stored.shape):
        return None
    if (stored.dtype in FLOATS) != (array.dtype.name in FLOATS):
        array = array.astype(np.float64 if stored.dtype in FLOATS else np.int64)
    layout, alike = layouts.closest(array, side.load(stored))
    is_layer = named.link.node.op != OUTPUT
    if alike > 0.5 and (
        is_layer
        or (layout.moves_channels(array.shape) and array.ndim > 2 and array.shape != stored.shape)
    ):
        return layout(array)
    usual = layouts.fitting(array.shape, stored.shape)[0]
    return usual(array) if usual.keeps_order or usual.moves_channels(array.shape) else None
