"""`--shapes`: the distinct calls of a user's trace as cases, with fresh values."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opspec.files import InputError
from opspec.ops import OPS
from opspec.spec.dtypes import FLOATS, Array, summing_dtype
from opspec.spec.op import Attrs, TensorInfo, public_attrs
from opspec.trace.calls import Node
from opspec.trace.reader import TraceFile
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.family import Family, Settings, Shapes
from opspec_conformance.cases.sketch import Sketch

STRATUM = "shapes"
# Over a call's inputs and its result. The reference needs about 100 bytes for each.
MOST_ELEMENTS = 1 << 24
MOST_CALLS = 2000


class TracedCall(Family):
    """The family of one call. Its axes of equal length are one size, so that it can shrink."""

    def __init__(self, node: Node, indices: dict[str, Array]) -> None:
        self.op, self._attrs, self._indices = node.op, public_attrs(node.attrs), indices
        self._infos = {name: stored.info for name, stored in node.inputs.items()}
        self.dtype = node.spec.working_dtype(list(map(self._infos.get, node.spec.inputs)))
        self._usual = FAMILIES[self.op] if self.op in FAMILIES else None  # noqa: SIM401
        if self._usual:
            self.exact, self.multiplies = self._usual.exact, self._usual.multiplies
        # Recorded indices fit only the recorded shapes.
        lengths = [] if indices else [n for info in self._infos.values() for n in info.shape]
        self._sizes = {f"axes of {length}": length for length in lengths if length > 1}

    @property
    def all_sizes(self) -> dict[str, int]:
        return self._sizes

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shapes: Shapes = {
            name: tuple(_length(s, length) for length in info.shape)
            for name, info in self._infos.items()
        }
        return shapes, self._attrs

    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        recorded = self._infos[name].dtype
        if recorded not in FLOATS:
            return recorded
        return dtype if recorded == self.dtype else summing_dtype(dtype)

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        if self._usual:
            self._usual.adjust(arrays, self._usual.defaults)
        arrays |= self._indices


@dataclass(frozen=True)
class TracedSketch(Sketch):
    traced: TracedCall = field(kw_only=True, repr=False)

    @property
    def family(self) -> Family:
        return self.traced

    @property
    def shape_key(self) -> tuple[object, ...]:
        return *super().shape_key, self.label.removesuffix("-rounded")


def read_shapes(paths: Sequence[Path], ops: Sequence[str] = ()) -> tuple[Sketch, ...]:
    """A case for each distinct call of these ops, or of any, in its recorded dtype."""
    found: dict[str, Sketch] = {}
    for path in paths:
        if path.suffix.lower() == ".onnx":
            raise InputError(f"{path}: ONNX models cannot be read yet; give --shapes a trace")
        with TraceFile(path) as trace:
            nodes = [x for x in trace.nodes if x.is_call and x.op in OPS and not x.arguments]
            if not nodes:
                raise InputError(f"{path} holds no call of an op, and so no shapes")
            distinct = {_form(node): node for node in nodes if not ops or node.op in ops}
            if len(distinct) > MOST_CALLS:
                raise InputError(
                    f"{path} holds {len(distinct):,} distinct calls, over the limit of "
                    f"{MOST_CALLS:,}; narrow the run with --op"
                )
            for node in distinct.values():
                found |= {case.id: case for case in _cases(trace, node)}
    return tuple(found.values())


def _length(s: Settings, recorded: int) -> int:
    return int(s.get(f"axes of {recorded}", recorded))


def _form(node: Node) -> str:
    infos = sorted((name, *stored.info) for name, stored in node.inputs.items())
    return repr((node.op, infos, sorted(public_attrs(node.attrs).items())))


def _cases(trace: TraceFile, node: Node) -> Iterator[Sketch]:
    shape = _text(next(iter(node.inputs.values())).info)
    label = f"{shape}-{zlib.crc32(_form(node).encode()):08x}"
    plain = TracedSketch(node.op, STRATUM, label, traced=TracedCall(node, {}))
    plain = replace(plain, dtype=plain.traced.dtype, fills=plain.family.sharpest_fills, runs=2)
    if plain.elements > MOST_ELEMENTS:
        raise InputError(
            f"{trace.path}: {node.op} on {shape} has {plain.elements:,} elements in its inputs and "
            f"result, over the limit of {MOST_ELEMENTS:,}; record a smaller batch, or leave the op "
            "out with --op"
        )
    if names := set(node.spec.indices) & node.inputs.keys():
        recorded = trace.call(node).named
        plain = replace(plain, traced=TracedCall(node, {name: recorded[name] for name in names}))
    yield plain
    if plain.family.multiplies:
        yield replace(plain, label=f"{label}-rounded", fills={})


def _text(info: TensorInfo) -> str:
    return "x".join(map(str, info.shape)) or "scalar"


def in_dtypes(cases: Sequence[Sketch], dtypes: Sequence[str], each: bool) -> Iterator[Sketch]:
    """In `each` of the dtypes, or else in the recorded one, or failing that in the first."""
    for case in cases:
        own = [case.dtype] if case.dtype in dtypes else dtypes[:1]
        yield from (replace(case, dtype=dtype) for dtype in (dtypes if each else own))
