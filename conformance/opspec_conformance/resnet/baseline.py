"""A small record of a passing run, to tell later whether a change is rounding or a fault."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from annotated_types import MinLen

from opspec.files import InputError, write_text
from opspec.spec.dtypes import Array
from opspec_conformance.formats import documents, schema
from opspec_conformance.resnet.results import (
    BaselineResult,
    Comparison,
    Step,
    Training,
    describe_step,
)
from opspec_conformance.resnet.settings import Settings
from opspec_conformance.resnet.training import Results

KIND, FORMAT = "resnet baseline", 2
MAX_BYTES = 16 << 20


def digest(arrays: Iterable[Array]) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        bits = array.view(f"u{array.itemsize}")  # bfloat16 has no buffer of its own
        hashed.update(np.ascontiguousarray(bits, bits.dtype.newbyteorder("<")).data)
    return hashed.hexdigest()[:12]


@dataclass
class Fingerprint:
    """Digests of one mode's results: one for each step, and for the first step's tensors."""

    steps: Annotated[dict[str, str], MinLen(1)] = field(default_factory=dict)
    first_step: dict[str, str] = field(default_factory=dict)

    def add(self, step: Step, results: Results) -> None:
        each = {".".join(key): digest([value]) for key, value in results.items()}
        self.steps[str(step)] = hashlib.sha256("".join(each.values()).encode()).hexdigest()[:12]
        if step == 1:
            updated = (".weight", ".bias", "_velocity")
            self.first_step = {key: x for key, x in each.items() if not key.endswith(updated)}

    def first_change(self, old: "Fingerprint") -> str | None:
        for name, value in self.first_step.items():
            if old.first_step.get(name) != value:
                return f"at step 1, by {name}"
        steps = old.steps | self.steps
        changed = (step for step in steps if self.steps.get(step) != old.steps.get(step))
        return next(map(describe_step, changed), None)


@dataclass
class Record:
    """One backend's entry."""

    versions: dict[str, str]
    losses: Annotated[list[float], MinLen(1)]
    modes: Annotated[dict[str, Fingerprint], MinLen(1)]


@dataclass
class Baseline:
    settings: Settings
    inputs: str  # a digest of the first weights and of every batch
    backends: Annotated[dict[str, Record], MinLen(1)] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        document: dict[str, Any] = {"kind": KIND, "format": FORMAT} | asdict(self)
        if self.settings.dtype == "float32":  # which an earlier opspec can read too
            document["format"] = 1
            del document["settings"]["dtype"]
        write_text(path, documents.dumps(document, indent=1) + "\n")

    def record_for(self, backend: str, alone: bool) -> Record:
        """The entry of that name. A lone backend also matches a lone entry of another name."""
        if backend in self.backends:
            return self.backends[backend]
        if alone and len(self.backends) == 1:
            return next(iter(self.backends.values()))
        raise InputError(f"the baseline has no {backend}; it has {', '.join(self.backends)}")


def read_baseline(path: Path) -> Baseline:
    document = documents.parse(documents.read_text(path, MAX_BYTES), path, KIND, FORMAT)
    is_float32 = document["format"] == 1  # that format names no dtype
    if document["format"] == 1 and isinstance(document.get("settings"), dict):
        document["settings"]["dtype"] = "float32"
    return schema.load(Baseline, document, path, lambda key: is_float32 and key == "dtype")


def judge_change(
    old: Record, new: Record, training: Training, pairs: list[Comparison]
) -> BaselineResult:
    """A baseline passed the reference's checks, so if this run does too the change is rounding."""
    failed = [f"{pair.mode} is wrong: {pair.faults[0].where}" for pair in pairs if pair.faults]
    if not new.modes:  # its worker was lost
        return BaselineResult(training.backend, "fault", failed[0])
    # Eager modes come first, and are compared whatever their frameworks call them.
    (eager, now), *graphs = new.modes.items()
    shared = {eager: (now, next(iter(old.modes.values())))}
    shared |= {mode: (one, old.modes[mode]) for mode, one in graphs if mode in old.modes}
    changes = {mode: one.first_change(before) for mode, (one, before) in shared.items()}
    changed = [f"{mode} changed {where}" for mode, where in changes.items() if where]
    facts = changed[:1] or [f"{', '.join(shared)} gave the same bits as in the baseline"]
    if changed and new.losses:
        facts.append(f"the first loss went from {old.losses[0]:.9g} to {new.losses[0]:.9g}")
    facts += [
        f"{name} went from {old.versions[name]} to {version}"
        for name, version in new.versions.items()
        if old.versions.get(name, version) != version
    ]
    if failed:
        verdict = "fault"
        facts.insert(0, failed[0])
    elif changed:
        verdict = "rounding"
        facts.append("every op that was checked is within its bound")
    else:
        verdict = "identical"
    return BaselineResult(training.backend, verdict, "; ".join(facts))
