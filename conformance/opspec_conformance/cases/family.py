"""How one op's cases are described."""

from collections.abc import Iterator
from typing import Any, ClassVar

from opspec.spec.dtypes import Array
from opspec.spec.op import Attrs
from opspec_conformance.causes.cause import Conventions

Settings = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

LAYOUTS = ("NCHW", "NHWC")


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
    kinks: tuple[float, ...] = (0.0,)
    # Whether small integers give exact results, which makes them the sharpest filling.
    exact: bool = False
    # The known ways to get the op wrong, besides those in the package `causes`.
    conventions: ClassVar[Conventions] = {}

    @property
    def defaults(self) -> Settings:
        return self.sizes | {name: values[0] for name, values in self.options.items()}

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
