"""A backend as the user named it, and what it says of itself once loaded."""

import re
from dataclasses import dataclass

import opspec
from opspec.ops import OPS
from opspec.runtime.methods import offers
from opspec_conformance.engine.execute import graph_modes


@dataclass(frozen=True)
class Target:
    """A backend and the options that decide its results. Each job in its worker sees them."""

    spec: str
    device: str | None = None
    tf32: bool = False
    accuracy: tuple[str, ...] = ()  # added to what the backend declares

    @property
    def flags(self) -> list[str]:
        flags = [*(["--device", self.device] if self.device else []), *["--tf32"] * self.tf32]
        return flags + [word for name in self.accuracy for word in ("--accuracy", name)]

    @property
    def allows_tf32(self) -> bool:
        return self.tf32 or "tf32" in self.accuracy

    def load(self) -> opspec.Ops:
        ops = opspec.load(self.spec, device=self.device, tf32=self.allows_tf32)
        if added := [name for name in self.accuracy if name not in ops.backend.accuracy]:
            ops.backend.accuracy = (*ops.backend.accuracy, *added)
        return ops


@dataclass(frozen=True)
class Profile:
    """What a loaded backend says of itself."""

    name: str
    dtypes: tuple[str, ...]
    device: str
    accuracy: tuple[str, ...]
    ops: tuple[str, ...]
    borrowed: tuple[str, ...]
    graph_modes: tuple[str, ...]  # ("graph",) for a `compile` with no named modes
    compiles_shapes: bool
    environment: dict[str, str]
    misspelt: dict[str, str]  # methods that are never called, and the names they resemble

    @staticmethod
    def of(backend: opspec.Backend) -> "Profile":
        return Profile(
            backend.name,
            tuple(backend.dtypes),
            str(backend.device),
            tuple(backend.accuracy),
            tuple(op for op in OPS if offers(backend, op)),
            tuple(sorted(backend.borrowed)),
            graph_modes(backend),
            bool(backend.compiles_shapes),
            {str(key): str(value) for key, value in backend.environment().items()},
            _misspelt(backend),
        )


def _misspelt(backend: opspec.Backend) -> dict[str, str]:
    def plain(name: str) -> str:
        return re.sub(r"(backward|bwd|gradient|vjp)$", "grad", name.lower().replace("_", ""))

    methods = [name for op in OPS for name in (op, f"{op}_grad")]
    absent = {plain(name): name for name in methods if not hasattr(backend, name)}
    public = (name for name in dir(backend) if not name.startswith("_"))
    return {name: absent[plain(name)] for name in public if plain(name) in absent}
