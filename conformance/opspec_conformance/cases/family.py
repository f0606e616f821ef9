"""How one op's cases are described."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from opspec.ops import OPS
from opspec.spec.dtypes import Array
from opspec.spec.op import Attrs
from opspec_conformance.causes.theory import Theory

Settings = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
# The levels of one condition, by name. A function is given the settings of the conditions before.
Levels = dict[str, Settings | Callable[[Settings], Settings]]

LAYOUTS = ("NCHW", "NHWC")
BY_LAYOUT: Levels = {layout.lower(): {"layout": layout} for layout in LAYOUTS}


def each(name: str, *values: object) -> Levels:
    """A condition with a level for each of these values of one setting."""
    return {f"{name}={value}": {name: value} for value in values}


class Family:
    """The space of one op's calls. The strata, the shrinker and the reports need nothing more."""

    op: str
    # Each axis that can grow, at an ordinary size. Heights and widths always differ.
    sizes: ClassVar[dict[str, int]]
    # The sizes that stay small while another axis is long. Those not named are 1.
    small: ClassVar[dict[str, int]] = {}
    # Sizes at which blocked kernels have a body and a tail, and at which they have no tail.
    ragged: ClassVar[dict[str, int]]
    aligned: ClassVar[dict[str, int]]
    # The least aligned sizes at which the packed and blocked paths of real layers have started.
    blocked: ClassVar[dict[str, int]] = {}
    # Sizes with about a million elements, where kernels split the work between threads.
    bulk: ClassVar[dict[str, int]]
    # Sizes with thousands of results in many short rows or channels, whose roundings average out.
    plentiful: ClassVar[dict[str, int]] = {}
    # Limits for axes on which a correct algorithm may cost the square of the length.
    longest: ClassVar[dict[str, int]] = {}
    # The values of each other setting, the plainest first.
    options: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Settings that tend to take code paths of their own. Every stratum visits each.
    variants: ClassVar[dict[str, Settings]] = {"plain": {}}
    # Settings that a general stratum would reach only by luck.
    corners: ClassVar[dict[str, Settings]] = {}
    # Further axes, which only some ranks have. They keep these sizes unless a case names them.
    inner_sizes: ClassVar[dict[str, int]] = {}
    # Layers of real networks, by name.
    layers: ClassVar[dict[str, Settings]] = {}
    # Further layers, which run once, and in the main dtype alone.
    other_layers: ClassVar[dict[str, Settings]] = {}
    # The options in each combination of which each axis is made long.
    forms: ClassVar[tuple[str, ...]] = ("layout", "rank")
    # What kernels branch on, the plainest level first. Every three levels meet in some case.
    conditions: ClassVar[dict[str, Levels]] = {}
    # The conditions whose whole product is run.
    crossed: ClassVar[tuple[str, ...]] = ()
    # Whether the op is a sum of products, which a library may hand to a narrower multiplier.
    multiplies: bool = False
    kinks: tuple[float, ...] = (0.0,)
    # Whether small integers give exact results, which makes them the sharpest filling.
    exact: bool = False
    # The known ways to get the op wrong, besides those in the package `causes`.
    theories: ClassVar[tuple[Theory, ...]] = ()

    @property
    def defaults(self) -> Settings:
        return self.all_sizes | {name: values[0] for name, values in self.options.items()}

    @property
    def all_sizes(self) -> dict[str, int]:
        return self.sizes | self.inner_sizes

    @property
    def long_axes(self) -> tuple[str, ...]:
        """The settings that are long in real models."""
        return tuple(self.sizes)

    @property
    def layouts(self) -> dict[str, Settings]:
        """The settings of each layout by name, or one nameless entry for an op that has none."""
        names = self.options.get("layout", ())
        return {name.lower(): {"layout": name} for name in names} or {"": {}}

    @property
    def sides(self) -> list[Settings]:
        """The main ways in which the op walks through memory."""
        return list(self.layouts.values())

    @property
    def sharpest_fills(self) -> dict[str, str]:
        return {"*": "integers"} if self.exact else {}

    @property
    def telling_fills(self) -> dict[str, str]:
        """Values on which any stretch that is dropped from a long axis shows."""
        first = OPS[self.op].differentiable[0]
        return self.sharpest_fills or {"*": "normal", first: "spiked", "grad": "spiked"}

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        """The shape of each input that is present, and the public attributes."""
        raise NotImplementedError

    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        return dtype

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        """Make filled inputs valid, in place."""

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        """Value cases that need several tensors to agree: (label, settings, fills)."""
        return iter(())

    def aimed_at_rounding(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        """Further cases at the `plentiful` sizes, in the form of `aimed`."""
        return iter(())
