"""The `axes` stratum: a long axis together with a layout, a rank, a remainder or another axis."""

import itertools
import math
import zlib
from collections.abc import Iterator

from opspec_conformance.cases.family import Family, Settings
from opspec_conformance.cases.labels import label_of
from opspec_conformance.cases.sketch import Sketch

# Over all of a case's tensors.
_LIGHT_ELEMENTS, _MOST_ELEMENTS = 300_000, 1_200_000
_VECTOR = 32
# A whole number of the widest tile, of each narrower width alone, and one either side.
_REMAINDER_CLASSES = (0, 32, 16, 8, 4, 2, 1, 255)
_PAIRS = ((256, 256), (259, 261), (1056, 32), (35, 1029))
_MATRIX, _IMAGE = (1024, 1024), (520, 515)
_ONE_PIXEL = ((1024, 64), (2051, 19), (65544, 2))


def axes(family: Family) -> Iterator[Sketch]:
    seen = set()
    parts = (_in_each_form, _remainders, _pairs, _beside_aligned, _one_pixel)
    for sketch in itertools.chain.from_iterable(part(family) for part in parts):
        # Forms can coincide, as the layouts do at rank 2.
        if (key := repr(sketch.described[:2])) not in seen:
            seen.add(key)
            yield sketch


def _in_each_form(family: Family) -> Iterator[Sketch]:
    """Each axis in each layout and rank: aligned, ragged, and past 2^16."""
    choices = [
        [(name, value) for value in family.options[name]]
        for name in family.forms
        if name in family.options
    ]
    for number, form in enumerate(map(dict, itertools.product(*choices))):
        for name in (*family.long_axes, *family.inner_sizes):
            yield from _case(family, {name: 2048}, form, core=number == 0)
            yield from _case(family, {name: 1283}, form)
            outer = {key: form[key] for key in family.forms[:2] if key in form}
            yield from _case(family, {name: 65573}, outer)


def _remainders(family: Family) -> Iterator[Sketch]:
    """Each class of remainder in each layout past 2^12, and every remainder from 2^8 to 2^11."""
    for name in family.long_axes:
        for remainder, side in itertools.product(_REMAINDER_CLASSES, family.layouts.values()):
            start = min(4096, family.longest.get(name, 8192) // 512 * 256)
            yield from _case(family, {name: start + remainder}, side)
        for remainder in range(_VECTOR):
            # The steps of 3 and 7 are prime to each width, so every class meets every band.
            start = (256, 512, 1024)[remainder % 3] + _VECTOR * (remainder % 7)
            yield from _case(family, {name: start + remainder}, {})


def _pairs(family: Family) -> Iterator[Sketch]:
    """Each two axes long together, on each side. The costliest sizes take the sides in turn."""
    turns = itertools.cycle(family.sides)
    few = len(family.long_axes) <= 3
    for names in itertools.combinations(family.long_axes, 2):
        picks = [
            *itertools.product(_PAIRS, family.sides),
            (_MATRIX if few else _IMAGE, next(turns)),
        ]
        for sizes, side in picks:
            yield from _case(family, dict(zip(names, sizes, strict=True)), side)


def _beside_aligned(family: Family) -> Iterator[Sketch]:
    """Each long axis with each two others at a vector's width, where a blocked path starts."""
    for name, length in itertools.product(family.long_axes, (288, 277)):
        others = [other for other in family.long_axes if other != name]
        for pair in itertools.combinations(others, min(len(others), 2)):
            sizes = {name: length} | dict.fromkeys(pair, 8)
            side = family.sides[zlib.crc32(label_of(sizes).encode()) // 8 % len(family.sides)]
            yield from _case(family, sizes, side)


def _one_pixel(family: Family) -> Iterator[Sketch]:
    """A large batch of 1x1 planes, as after global pooling."""
    if {"n", "c", "h", "w"} <= family.sizes.keys():
        for (batch, channels), side in itertools.product(_ONE_PIXEL, family.sides):
            kernel = {name: 1 for name in ("kh", "kw") if name in family.sizes}
            plane = {"n": batch, "c": channels, "h": 1, "w": 1}
            rank = {"rank": 4} if "rank" in family.options else {}
            yield from _case(family, plane, side | kernel | rank, core=batch == 1024)


def _case(family: Family, sizes: Settings, form: Settings, core: bool = False) -> Iterator[Sketch]:
    """A case with these sizes, unless no variant has such axes at a bearable cost."""
    if any(size > family.longest.get(name, size) for name, size in sizes.items()):
        return
    label, volume = label_of(sizes | form), math.prod(sizes.values())
    filler = dict.fromkeys(family.all_sizes, 1) | family.small
    if "layout" in family.options and "c" in filler and len(sizes) != 2:
        filler["c"] = 2  # with one channel, both layouts are the same memory
    if "layout" in family.options and "n" in filler and volume >= 1 << 16:
        filler["n"] = 1
    # By hash, as turns would fall in line with the order of the forms.
    variants = list(family.variants.values())
    first = zlib.crc32(label.encode()) % len(variants)
    costly, runs = [], 2 if volume >= 1 << 15 and len(sizes) > 1 else 1
    for variant in (*variants[first:], *variants[:first], *family.sides):
        settings = filler | variant | form | sizes
        sketch = Sketch(
            family.op, "axes", label, settings, family.telling_fills, core=core, runs=runs
        )
        shapes = [info.shape for info in (sketch.tensors() or {}).values()]
        lengths = [length for shape in shapes for length in shape]
        if all(any(length % size == 0 for length in lengths) for size in sizes.values()):
            elements = sum(map(math.prod, shapes))
            if elements <= _LIGHT_ELEMENTS:
                yield sketch
                return
            costly.append((elements, sketch))
    if costly:
        elements, sketch = min(costly, key=lambda pair: pair[0])
        if elements <= max(_MOST_ELEMENTS, 4 * volume):
            yield sketch
