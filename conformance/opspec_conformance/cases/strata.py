"""The strata: each aims any op's family at one kind of fault."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from opspec.spec.dtypes import FLOATS
from opspec_conformance.cases.axes import axes
from opspec_conformance.cases.crossed import crossed
from opspec_conformance.cases.family import Family, Settings
from opspec_conformance.cases.fills import FILLS
from opspec_conformance.cases.halves import rounding
from opspec_conformance.cases.labels import label_of
from opspec_conformance.cases.models import models
from opspec_conformance.cases.sequences import chains, subsets, updates
from opspec_conformance.cases.sketch import Sketch, generator
from opspec_conformance.cases.views import VIEWS

# Either side of each vector and block width.
_WIDTHS = (3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)
_PARAMETER_FILLS = ("zeros", "sparse", "negative", "tiny", "large")
_INTEGERS = {"*": "integers"}


def _floating(sketch: Sketch) -> list[str]:
    return [name for name, info in (sketch.tensors() or {}).items() if info.dtype in FLOATS]


def attrs(family: Family) -> Iterator[Sketch]:
    """Each attribute value alone, and every pair of values together."""
    base = Sketch(family.op, "attrs", "default", core=True)
    chosen: dict[str, Settings] = {"default": {}} | family.corners
    for name, values in family.options.items():
        chosen |= {label_of({name: value}): {name: value} for value in values[1:]}
    for label, settings in chosen.items():
        yield replace(base, label=label, settings=settings, core=not settings)
        if family.exact:
            yield replace(
                base, label=f"{label}-exact", settings=settings, fills=_INTEGERS, core=False
            )
    for first, second in itertools.combinations(family.options, 2):
        settings = {name: family.options[name][1] for name in (first, second)}
        yield Sketch(family.op, "attrs", label_of(settings), settings, family.sharpest_fills)
    for number, settings in enumerate(_covering(family)):
        fills = family.sharpest_fills if number % 2 else {}
        yield Sketch(family.op, "attrs", f"mix{number}", settings, fills)


def _covering(family: Family) -> Iterator[Settings]:
    """Few settings that between them hold every valid pair of option values."""
    options = family.options
    indexed = [[(name, index) for index in range(len(options[name]))] for name in options]
    missing = {
        pair for two in itertools.combinations(indexed, 2) for pair in itertools.product(*two)
    }
    rng = generator(family.op, "covering")
    while missing and len(options) > 2:
        target = min(missing)
        candidates = []
        for _ in range(24):
            picks = {name: int(rng.integers(len(options[name]))) for name in options} | dict(target)
            candidates.append((missing & set(itertools.combinations(picks.items(), 2)), picks))
        missing.discard(target)
        for covered, picks in sorted(candidates, key=lambda item: -len(item[0])):
            settings = {name: options[name][index] for name, index in picks.items()}
            settings |= {name: size + int(rng.integers(3)) for name, size in family.sizes.items()}
            if Sketch(family.op, "", "", settings).tensors():
                missing -= covered
                yield settings
                break


def memory(family: Family) -> Iterator[Sketch]:
    """Each input and the incoming gradient as each kind of view, alone and all together."""
    for number, (variant, settings) in enumerate(family.variants.items()):
        base = Sketch(family.op, "memory", "", settings, family.sharpest_fills)
        tensors = base.tensors() or {}
        for view in VIEWS:
            label = f"{variant}-{view}"
            yield replace(base, label=label, views=dict.fromkeys(tensors, view), core=number < 2)
            for name, info in tensors.items():
                reorders = view in ("permuted", "planar", "transposed")
                if number < 3 and len(info.shape) > reorders:
                    yield replace(base, label=f"{label}-{name}", views={name: view})
        yield replace(base, label=f"{variant}-broadcast-grad-all", views={"grad": "broadcast"})
        if number < 2 and family.blocked:  # a fast path may take dense, aligned memory for granted
            for view in ("permuted", "offset", "sliced"):
                yield replace(
                    base,
                    label=f"{variant}-blocked-{view}",
                    settings=family.blocked | settings,
                    views=dict.fromkeys(tensors, view),
                    runs=1,
                )


def sizes(family: Family) -> Iterator[Sketch]:
    """Axes of 0 and 1, and either side of each vector width."""
    base = Sketch(family.op, "sizes", "", fills=family.sharpest_fills)
    names = list(family.sizes)
    for number, (variant, settings) in enumerate(family.variants.items()):
        shapes = {"ragged": family.ragged, "aligned": family.aligned, "small": _small(family)}
        shapes |= {f"{name}=0": {name: 0} for name in names}
        if number < 2:
            shapes |= {f"{name}=1": {name: 1} for name in names} | {"ones": dict.fromkeys(names, 1)}
        for label, shape in shapes.items():
            core = label in ("ragged", "aligned", "n=0") and number < 2
            sized = replace(base, label=f"{variant}-{label}", settings=shape | settings, core=core)
            if label == "small" or not shape.keys() <= settings.keys():
                yield sized
            if label in ("ragged", "aligned") and family.exact:
                yield replace(sized, label=f"{sized.label}-rounded", fills={})
    variants = itertools.cycle(family.variants.items())
    # Two axes sweep at once, in opposite directions, which halves the number of shapes.
    for pair in zip(names[::2], [*names[1::2], None], strict=False):
        for widths in zip(_WIDTHS, reversed(_WIDTHS), strict=True):
            variant, settings = next(variants)
            shape = {name: width for name, width in zip(pair, widths, strict=True) if name}
            label = f"{variant}-{label_of(shape)}"
            yield replace(base, label=label, settings=_small(family) | settings | shape)


def _small(family: Family) -> Settings:
    return dict.fromkeys(family.sizes, 1) | family.small


def large(family: Family) -> Iterator[Sketch]:
    """Each axis past 2^8, 2^10 and 2^16 while the others stay tiny, and one bulky call."""
    variants = list(family.variants.items())
    rotation = itertools.cycle(variants)
    spiked = family.telling_fills
    for name in family.sizes:
        picks: list[Any] = [(size, next(rotation), spiked, False) for size in (257, 781, 1025)]
        picks += [(65539, variant, spiked, i == 0) for i, variant in enumerate(variants[:3])]
        # Sums of one sign, which stall or overflow if they are held in a half type.
        picks += [(4099, variant, {"*": "positive"}, True) for variant in variants[:2]]
        for size, (variant, settings), fills, core in picks:
            if size > family.longest.get(name, size):
                continue
            shape = _small(family) | settings | {name: size}
            yield Sketch(family.op, "large", f"{variant}-{name}={size}", shape, fills, core=core)
    yield Sketch(family.op, "large", "bulk", dict(family.bulk), family.sharpest_fills)


def values(family: Family) -> Iterator[Sketch]:
    """Kinks, ties, extremes and non-finite values, in each input and in the incoming gradient."""
    for number, (variant, settings) in enumerate(family.variants.items()):
        base = Sketch(family.op, "values", "", settings)
        for position, name in enumerate(_floating(base)[: None if number < 3 else 1]):
            first = position == 0
            for kind in FILLS if first else _PARAMETER_FILLS:
                label = f"{variant}-{name}-{kind}"
                yield replace(base, label=label, fills={name: kind}, core=first and number < 2)
            places = ("first", "body", "tail", "scattered") if first else ("body", "tail")
            for value, place in itertools.product(("nan", "inf", "-inf"), places):
                if first or value == "nan" or (value, place) == ("inf", "body"):
                    label, plants = f"{variant}-{name}-{value}-{place}", {name: (value, place)}
                    yield replace(base, label=label, plants=plants, core=first and number < 1)
        if number < 2:  # again where a vector kernel has a body and a tail
            wide, name = replace(base, settings=family.ragged | settings), _floating(base)[0]
            for kind in ("kinks", "ties", "huge"):
                yield replace(wide, label=f"{variant}-ragged-{kind}", fills={name: kind})
            for place in ("body", "tail"):
                yield replace(
                    wide, label=f"{variant}-ragged-nan-{place}", plants={name: ("nan", place)}
                )
        if number < 2 and family.blocked and not family.exact:
            yield from _blocked_values(base, variant)
    for label, settings, fills in family.aimed():
        yield Sketch(family.op, "values", label, settings, fills, core=True)


def _blocked_values(base: Sketch, variant: str) -> Iterator[Sketch]:
    """On a fast path, which has its own maximum, variance and comparisons."""
    name = _floating(base)[0]
    base = replace(base, settings=base.family.blocked | base.settings, runs=1)
    for kind in ("kinks", "negative", "offset", "saturating"):
        yield replace(base, label=f"{variant}-blocked-{kind}", fills={name: kind})
    for plant in (("nan", "body"), ("-inf", "scattered")):
        yield replace(base, label=f"{variant}-blocked-{plant[0]}", plants={name: plant})


def state(family: Family) -> Iterator[Sketch]:
    """The same shapes again in one process, with one thing changed."""
    # Equal sizes keep the shapes the same when the layout changes.
    cube = {name: 6 for name in family.sizes if name in ("c", "h", "w")}
    base = Sketch(family.op, "state", "earlier", cube)
    for variant, settings in family.variants.items():
        earlier = replace(base, settings=settings)
        yield replace(earlier, label=f"{variant}-values", before=earlier, core=True)
    views = dict.fromkeys(base.tensors() or {}, "permuted")
    yield replace(base, label="strides", views=views, before=base)
    busy = cube | list(family.variants.values())[-1]
    for name, options in family.options.items():
        for label, around in {"": cube, "busy-": busy}.items():
            plain = replace(base, settings=around | {name: options[0]})
            changed = replace(base, settings=around | {name: options[1]})
            if plain.tensors() and changed.tensors():
                first, second = (changed, plain) if label else (plain, changed)
                yield replace(second, label=f"{label}{name}", before=first)


def graph(family: Family) -> Iterator[Sketch]:
    """Each variant compiled, taking the backend's first two graph modes in turn."""
    variants = list(family.variants.items())
    picks = variants if len(variants) > 1 else variants * 2
    for number, (variant, settings) in enumerate(picks):
        mode = number % 2 + 1
        label = f"{variant}-mode{mode}"
        yield Sketch(family.op, "graph", label, settings, graph=mode, core=number == 0)


def drawn(family: Family, number: int, seed: int) -> Sketch:
    """One case of the endless random stratum, which mixes what the other strata keep apart."""
    rng = generator(family.op, "random", number, seed)

    def pick(options: Any) -> Any:
        return list(options)[rng.integers(len(options))]

    while True:
        settings = {name: pick(options) for name, options in family.options.items()}
        settings |= {name: int(rng.integers(1, size + 4)) for name, size in family.sizes.items()}
        settings[pick(family.sizes)] = pick(_WIDTHS[:15])
        sketch = Sketch(family.op, "random", str(number), settings, core=number == 0)
        if names := _floating(sketch):
            views = {name: pick(VIEWS) for name in names if rng.random() < 0.3}
            fills = {"*": pick(("normal", "integers")), names[0]: pick(FILLS)}
            return replace(sketch, views=views, fills=fills)


STRATA: dict[str, Callable[[Family], Iterator[Sketch]]] = {
    stratum.__name__: stratum
    for stratum in (attrs, memory, sizes, large, values, state, graph, rounding)
} | {stratum.__name__: stratum for stratum in (subsets, updates, chains)}
STRATA |= {stratum.__name__: stratum for stratum in (crossed, axes, models)}
