"""The strata in which a call's circumstances are the point. docs/sequences.md describes them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from opspec.ops import OPS
from opspec_conformance.cases.family import Family, Settings
from opspec_conformance.cases.links import OWN
from opspec_conformance.cases.sketch import Reuse, Sketch


def _sharpest(family: Family) -> dict[str, str]:
    return {"*": "integers"} if family.exact else {}


def subsets(family: Family) -> Iterator[Sketch]:
    """Each subset of the gradients, without the others."""
    first = next(iter(family.variants.values()))
    shapes = family.variants | {"aligned": first | family.aligned, "ragged": first | family.ragged}
    for variant, settings in list(family.variants.items())[: 4 if family.blocked else 0]:
        shapes[f"{variant}-blocked"] = family.blocked | settings
    for number, (variant, settings) in enumerate(shapes.items()):
        base = Sketch(family.op, "subsets", "", settings, _sharpest(family), runs=1)
        tensors = base.tensors() or {}
        names = [name for name in OPS[family.op].holding(tensors).differentiable if name in tensors]
        sizes = sorted({1, len(names) - 1}) if len(names) > 1 and "grad" in tensors else ()
        for wanted in (some for size in sizes for some in itertools.combinations(names, size)):
            label = f"{variant}-{'+'.join(wanted)}"
            yield replace(base, label=label, wanted=wanted, core=number == 0 and len(wanted) == 1)
            if number == 0 and wanted == (names[-1],):
                yield replace(base, label=f"{label}-mode2", wanted=wanted, graph=2)


def updates(family: Family) -> Iterator[Sketch]:
    """The same tensors again after a write in place, and new ones where old ones lay."""
    for number, (variant, settings) in enumerate(family.variants.items()):
        base = Sketch(family.op, "updates", "", settings)
        tensors = base.tensors() or {}
        op = OPS[family.op].holding(tensors)
        every = tuple(name for name in tensors if name not in op.overwrites)
        learnt = tuple(name for name in every if name in (*op.parameters, *op.state))
        yield replace(base, label=f"{variant}-all", updated=every, core=number == 0)
        yield replace(base, label=f"{variant}-recycled", updated=every, reuse=Reuse.RECYCLED)
        for name in every:
            yield replace(base, label=f"{variant}-{name}", updated=(name,))
        # Packing and folding pay, and so are cached, only from some size on.
        wide = replace(base, settings=family.aligned | settings, updated=learnt or every)
        yield replace(wide, label=f"{variant}-aligned")
        yield replace(wide, label=f"{variant}-aligned-one-element", reuse=Reuse.ONE_ELEMENT)
        if learnt and family.blocked:
            packed = replace(wide, settings=family.blocked | settings, fills=_sharpest(family))
            yield replace(packed, label=f"{variant}-blocked", runs=1)
        if number == 0:
            bulk = replace(wide, settings=dict(family.bulk), fills=_sharpest(family))
            yield replace(bulk, label="bulk", forward_only=True, runs=1)
        # A compiler may take weights, and statistics that no call changes, for constants.
        if learnt and (number == 0 or variant == "eval"):
            label = f"{variant}-mode1"
            yield replace(base, label=label, updated=learnt, graph=1, forward_only=True)


class _Chain(NamedTuple):
    links: str
    variant: str = ""
    settings: Settings = {}  # noqa: RUF012
    gradients: bool = False
    fills: dict[str, str] = {}  # noqa: RUF012


_EXACT = {"*": "integers"}
_NEGATIVE = {"x": "negative"}  # so that zeros of the padding win
_SAME = {"kh": 3, "kw": 3, "padding": 1, "c": 4, "out": 4}
_ALIGNED = {"c": 16, "out": 16, "h": 8, "w": 8, "kh": 3, "kw": 3, "padding": 1}
_BLOCKED = _ALIGNED | {"c": 64, "out": 64}

# A chain belongs to the op that the others are fused into, and a few to their other ops as well.
_CHAINS: dict[str, tuple[_Chain, ...]] = {
    "conv2d": (
        _Chain("pad *", gradients=True, fills=_EXACT),
        _Chain("pad *", "nhwc", fills=_EXACT),
        _Chain("endpad * relu", "depthwise", {"stride": 2, "padding": 0}, fills=_EXACT),
        _Chain("pad *", "grouped", fills=_EXACT),
        _Chain("evenpad *", "3x3", fills=_EXACT),
        _Chain("valuepad *", fills=_EXACT),
        _Chain("reflectpad *", fills=_EXACT),
        _Chain("crop *", "pointwise", fills=_EXACT),
        _Chain("* evalnorm relu", gradients=True),
        _Chain("* evalnorm hswish", "depthwise"),
        _Chain("* evalnorm leaky", "nhwc"),
        _Chain("* barenorm", "grouped"),
        _Chain("* evalnorm residual relu", "3x3", _ALIGNED),
        _Chain("* trainnorm relu", gradients=True),
        _Chain("* trainnorm hswish", "nhwc", {"bias": False}),
        _Chain("* relu evalnorm", "pointwise"),
        _Chain("* evalnorm fork"),
        _Chain("* skip relu", "", _SAME, gradients=True, fills=_EXACT),
        _Chain("* relu onto", "nhwc", fills=_EXACT),
        _Chain("* hswish"),
        _Chain("* leaky"),
        _Chain("* elu"),
        _Chain("* sigmoid", fills={"x": "ties"}),
        # A backend with two ops can run no longer chain.
        _Chain("* relu", "3x3", _BLOCKED | {"bias": True}, fills=_EXACT),
        _Chain("* residual", fills=_EXACT),
        _Chain("* evalnorm", "nhwc", _BLOCKED | {"stride": 2}),
        _Chain("pad *", "nhwc", _BLOCKED | {"stride": 2, "padding": 0}, fills=_EXACT),
    ),
    "max_pool2d": (
        _Chain("pad *", gradients=True, fills=_NEGATIVE),
        _Chain("endpad *", "nhwc", fills=_NEGATIVE),
        _Chain("valuepad *", "ceil"),
        _Chain("reflectpad *", "resnet"),
        _Chain("channelpad *", fills=_NEGATIVE),
        _Chain("evalnorm relu *", "resnet"),
    ),
    "avg_pool2d": (
        _Chain("pad *", gradients=True),
        _Chain("pad *", "exclusive"),
        _Chain("endpad *", "nhwc", {"count_include_pad": False}),
        _Chain("valuepad *", "ceil"),
    ),
    "pad": (
        _Chain("* conv", settings={"value": 0.0}, fills=_EXACT),
        _Chain("* maxpool", settings={"value": 0.0}, fills=_NEGATIVE),
        _Chain("* avgpool", settings={"value": 0.0}),
        _Chain("reflectpad *", "reflect"),
    ),
    "batch_norm": (
        _Chain("conv * relu", "eval", {"eps": 0.5}),
        _Chain("conv * relu"),
        _Chain("* conv", "eval"),
        _Chain("* residual relu", gradients=True),
        _Chain("* hswish", "eval-nhwc"),
        _Chain("* relu", "eval", gradients=True),
        _Chain("* relu", "nhwc"),
        _Chain("* residual", "eval"),
    ),
    "inplace_abn": (_Chain("conv *"), _Chain("conv *", "eval", {"eps": 0.5})),
    "linear": (
        _Chain("* relu", gradients=True, fills=_EXACT),
        _Chain("* evalnorm hswish"),
        _Chain("* onto", "rank3", fills=_EXACT),
    ),
    "add": (_Chain("* relu", gradients=True),),
}


def chains(family: Family) -> Iterator[Sketch]:
    """Ops that compilers fuse, as one graph, and one compiled function on a second shape."""
    # Most take the second graph mode, which on torch compiles four times as fast as the first.
    for number, chain in enumerate(_CHAINS.get(family.op, ())):
        links, mode = tuple(chain.links.split()), 1 if number % 4 == 1 else 2
        text = "+".join(family.op if link == OWN else link for link in links)
        yield Sketch(
            family.op,
            "chains",
            "-".join(filter(None, (text, chain.variant, f"mode{mode}"))),
            family.variants.get(chain.variant, {}) | chain.settings,
            chain.fills,
            graph=mode,
            chain=links,
            forward_only=not chain.gradients,
            core=number == 0 or chain.links == "* evalnorm relu",
        )
    # An axis that a parameter shares is fixed in a model, so only the others change.
    settings = next(iter(family.variants.values()))
    base = Sketch(family.op, "chains", "", settings, _sharpest(family), forward_only=True)
    batch = list(family.sizes)[:1]
    image = [name for name in ("h", "w") if name in family.sizes and name not in batch]
    for label, axes in (("second-batch", batch), ("second-size", image)):
        grown = settings | {name: base.all_settings[name] + 3 for name in axes}
        first, second = (grown, settings) if axes is batch else (settings, grown)
        mode = 1 if axes is batch and OPS[family.op].parameters else 2
        earlier = replace(base, label="earlier", settings=first, graph=mode)
        fixed = [family.arrange(family.defaults | one)[1] for one in (first, second)]
        if axes and earlier.tensors() and fixed[0] == fixed[1]:
            yield replace(earlier, label=label, settings=second, before=earlier)
