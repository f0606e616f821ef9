"""The inside of a worker process: load one backend, then run the cases that arrive."""

import faulthandler
import fcntl
import gc
import multiprocessing
import os
import re
import resource
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

import opspec
from opspec.ops import OPS
from opspec.runtime.methods import offers
from opspec.spec.call import Call
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.execute import graph_modes
from opspec_conformance.engine.outcome import Outcome, Status

# Naming a cause tries dozens of conventions, so a run does it only where it is cheap and useful.
_DIAGNOSED_SIZE = 5000
_DIAGNOSED_MISSES = 6


@dataclass(frozen=True)
class Target:
    """A backend as the user named it."""

    spec: str
    device: str | None = None
    tf32: bool = False

    @property
    def flags(self) -> list[str]:
        return [*(["--device", self.device] if self.device else []), *["--tf32"] * self.tf32]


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


def serve(target: Target, channel: Connection, lifeline: Connection, log: str) -> None:
    _isolate(lifeline, log)
    try:
        backend = opspec.load(target.spec, device=target.device, tf32=target.tf32).backend
        profile = Profile.of(backend)
    except opspec.BackendError as error:
        channel.send(str(error))
        return
    channel.send(profile)
    gc.freeze()  # a framework loads a million objects, which every full collection would walk
    misses: Counter[tuple[str, str]] = Counter()
    while True:
        try:
            case, thorough, passes = channel.recv()
        except EOFError:
            return
        if isinstance(case, Call):
            channel.send(Assessor(case).attempt(backend))
        else:
            channel.send(_run(backend, profile, case, thorough, passes, misses))


def _run(
    backend: opspec.Backend,
    profile: Profile,
    sketch: Sketch,
    thorough: bool,
    passes: Sequence[Outcome] | None,
    misses: Counter[tuple[str, str]],
) -> Outcome:
    call, key = sketch.build(profile.graph_modes), (sketch.op, sketch.stratum)
    small = max(array.size for array in call.tensors.values()) <= _DIAGNOSED_SIZE
    diagnose = thorough or (small and misses[key] < _DIAGNOSED_MISSES)
    outcome = Assessor(call, passes).attempt(backend, diagnose)
    if outcome.status is Status.FAIL and diagnose:
        misses[key] = 0 if outcome.cause else misses[key] + 1
    return outcome if thorough else replace(outcome, error_map=None)


def _isolate(lifeline: Connection, log: str) -> None:
    """Take a process group and a log of our own, and die with the parent."""
    os.setpgid(0, 0)
    # When the parent's end closes, the kernel sends the group SIGIO, even in the midst of a hang.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    multiprocessing.set_start_method(None, force=True)  # the backend gets the usual default
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable(all_threads=False)
