"""What a run trains, and for how long."""

import math
from dataclasses import dataclass

from opspec.errors import unknown_name
from opspec.files import InputError

DEPTHS = (18, 34, 50, 101, 152)
VARIANTS = ("classic", "all-ops")
OPTIMIZERS = ("sgd", "momentum")
DTYPES = ("float32", "bfloat16", "mixed")
FULL = {"depth": 50, "batch": 8, "size": 224, "steps": 10}

MAX_PIXELS = 64 * 224 * 224
MAX_CLASSES = 100_000
MAX_WIDTH = 128
_LEAST = {"width": 1, "classes": 2, "batch": 1, "size": 8, "steps": 1, "seed": 0}
_TOTAL_STRIDE = 32


@dataclass(frozen=True)
class Settings:
    depth: int = 50
    width: int = 64
    variant: str = "classic"
    classes: int = 102
    batch: int = 4
    size: int = 64
    steps: int = 2
    optimizer: str = "sgd"
    lr: float = 0.01
    seed: int = 0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.depth not in DEPTHS:
            raise InputError(f"--depth is one of {', '.join(map(str, DEPTHS))}; got {self.depth}")
        for name, known in (("variant", VARIANTS), ("optimizer", OPTIMIZERS), ("dtype", DTYPES)):
            if getattr(self, name) not in known:
                raise InputError(unknown_name(name, str(getattr(self, name)), known))
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise InputError(f"--{name} is a whole number, at least {least}; got {value}")
        if not 0 < self.lr < math.inf:
            raise InputError(f"--lr is a finite number above 0; got {self.lr}")
        for name, most in (("classes", MAX_CLASSES), ("width", MAX_WIDTH)):
            if getattr(self, name) > most:
                raise InputError(f"the limit of --{name} is {most:,}; got {getattr(self, name):,}")
        if self.batch * self.size**2 > MAX_PIXELS:
            raise InputError(
                f"--batch {self.batch} at --size {self.size} is past the limit of {MAX_PIXELS:,} "
                "pixels a batch (64 images at 224)"
            )
        if self.batch == 1 and self.size <= _TOTAL_STRIDE:
            raise InputError(
                f"--batch 1 at --size {self.size} leaves the last batch norms one value a channel; "
                f"use --batch 2 or a size above {_TOTAL_STRIDE}"
            )

    @property
    def activation_dtype(self) -> str:
        return "bfloat16" if self.dtype == "mixed" else self.dtype

    @property
    def parameter_dtype(self) -> str:
        return "float32" if self.dtype == "mixed" else self.dtype

    @property
    def momentum(self) -> float:
        return 0.9 if self.optimizer == "momentum" else 0.0

    @property
    def weight_decay(self) -> float:
        return 1e-4 if self.optimizer == "momentum" else 0.0

    def rate(self, step: int) -> float:
        """The learning rate of a step, from 1. With momentum it falls tenfold after each third."""
        drops = 3 * (step - 1) // self.steps if self.optimizer == "momentum" else 0
        return self.lr * 0.1**drops

    def describe(self) -> str:
        variant = "" if self.variant == "classic" else f" ({self.variant})"
        variant += "" if self.width == 64 else f" of width {self.width}"
        variant += {"float32": "", "mixed": " in mixed precision"}.get(
            self.dtype, f" in {self.dtype}"
        )
        return (
            f"ResNet-{self.depth}{variant}, {self.classes} classes, batch {self.batch}, "
            f"{self.size}x{self.size}, {self.steps} step{'s' * (self.steps != 1)} of "
            f"{self.optimizer} at {self.lr:g}, seed {self.seed}"
        )
