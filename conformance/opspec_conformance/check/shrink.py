"""Make a failing case as small and plain as it can be while it still fails the same way."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from opspec_conformance.cases.links import OWN
from opspec_conformance.cases.sketch import Sketch


def shrink(sketch: Sketch, still_fails: Callable[[Sketch], bool], deadline: float) -> Sketch:
    tried: set[str] = set()
    while True:
        for candidate in _simpler(sketch):
            if time.monotonic() > deadline:
                return sketch
            key = repr(candidate)
            valid = candidate.tensors() and (not candidate.before or candidate.before.tensors())
            if key not in tried and valid:
                tried.add(key)
                if still_fails(candidate):
                    sketch = candidate
                    break
        else:
            return sketch


def _simpler(sketch: Sketch) -> Iterator[Sketch]:
    if sketch.before:
        yield replace(sketch, before=None)
    if sketch.wanted:
        yield replace(sketch, wanted=None)
    for name in sketch.updated:
        yield replace(sketch, updated=tuple(other for other in sketch.updated if other != name))
    for link in (link for link in sketch.chain if link != OWN):
        rest = tuple(other for other in sketch.chain if other != link)
        yield replace(sketch, chain=rest if len(rest) > 1 else ())
    if sketch.graph:
        yield replace(sketch, graph=0)
    for name in sketch.views:
        yield replace(sketch, views={k: v for k, v in sketch.views.items() if k != name})
    if sketch.plants:
        yield replace(sketch, plants={})
    family, settings = sketch.family, sketch.all_settings
    for name, options in family.options.items():
        if repr(settings[name]) != repr(options[0]):
            yield _with(sketch, name, options[0])
    for name in sorted(family.all_sizes, key=lambda name: -settings[name]):
        size = settings[name]
        power = 1 << max(size - 1, 1).bit_length() - 1
        for smaller in sorted({1, 2, size // 2, power // 2 + 1, power, power + 1, size - 1}):
            if 0 < smaller < size:
                yield _with(sketch, name, smaller)
    if sketch.fills.get("*") != "integers":
        yield replace(sketch, fills=sketch.fills | {"*": "integers"})


def _with(sketch: Sketch, name: str, value: object) -> Sketch:
    """The earlier call follows, where it had the same setting, so that the shapes stay equal."""
    before = sketch.before
    if before and before.all_settings[name] == sketch.all_settings[name]:
        before = replace(before, settings=before.settings | {name: value})
    return replace(sketch, settings=sketch.settings | {name: value}, before=before)
