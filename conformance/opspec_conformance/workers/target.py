"""A backend as the user named it, and what it says of itself once loaded."""

from dataclasses import dataclass

import opspec
from opspec.declaring.homes import homes
from opspec.ops import OPS
from opspec.runtime.methods import has_gradient, offers
from opspec_conformance.engine.execute import graph_modes
from opspec_conformance.workers.lookalikes import lookalikes


@dataclass(frozen=True)
class Target:
    """A backend and the options that decide its results. Each job in its worker sees them."""

    spec: str
    device: str | None = None
    tf32: bool = False
    accuracy: tuple[str, ...] = ()  # added to what the backend declares
    accept: tuple[str, ...] = ()  # the ids of causes that are no fault

    @property
    def flags(self) -> list[str]:
        flags = [*(["--device", self.device] if self.device else []), *["--tf32"] * self.tf32]
        flags += [word for cause in self.accept for word in ("--accept", cause)]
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
    has_gradients: bool
    lookalikes: dict[str, str | None]  # methods that are never called, and what was meant
    has_vjp: bool = False
    gradient_methods: tuple[str, ...] = ()  # the ops that have a `_grad`
    homes: tuple[str, ...] = ()  # the modules or files that call `opspec.declare`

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
            any(has_gradient(backend, OPS[op]) for op in OPS if offers(backend, op)),
            lookalikes(backend),
            has_vjp=offers(backend, "vjp"),
            gradient_methods=tuple(op for op in OPS if offers(backend, f"{op}_grad")),
            homes=homes(),
        )
