"""What a run found. `ResNetReport.to_json` is the stored form."""

from dataclasses import asdict, dataclass, field
from typing import Any

from opspec_conformance.engine.outcome import Status
from opspec_conformance.resnet.settings import Settings

FORMAT = 1
BIT_FOR_BIT, LOCK_STEP, FLOAT64 = "bit for bit", "lock-step", "float64 step"
REFERENCE = "reference"
EVAL = "eval"

Step = int | str  # a training step from 1, or EVAL


def describe_step(step: Step) -> str:
    return "in eval mode" if step == EVAL else f"at step {step}"


@dataclass
class Fault:
    check: str
    step: Step
    detail: str
    cause: str | None = None
    layer: str | None = None
    op: str | None = None
    tensor: str | None = None
    case: str | None = None  # the file that `opspec replay` takes
    cause_id: str | None = None

    @property
    def where(self) -> str:
        layer = f"{self.layer} ({self.op})" if self.layer else None
        return ", ".join(filter(None, (layer, self.tensor, describe_step(self.step))))


@dataclass
class Comparison:
    """One mode of a backend against another mode, the reference or another backend."""

    backend: str
    mode: str
    against: str
    checks: list[str] = field(default_factory=list)
    tensors: int = 0
    graph_proved: bool = False
    faults: list[Fault] = field(default_factory=list)
    # The worst error over its bound, for each layer's "forward" and "backward" results.
    shares: dict[str, dict[str, float]] = field(default_factory=dict)
    float64_error: float | None = None
    # For each step, the relative distance of the free-running "loss" and "gradients".
    drift: dict[str, list[float]] = field(default_factory=dict)
    not_checked: list[str] = field(default_factory=list)
    # The layers that needed each accepted cause, by its id.
    accepted: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    undecided = False  # no field, and so not stored: the status and a note tell of it

    @property
    def title(self) -> str:
        return f"{self.backend} {self.mode} against {self.against}"

    @property
    def status(self) -> Status:
        if self.faults:
            return Status.FAIL
        return Status.PASS if self.tensors and not self.undecided else Status.UNSUPPORTED

    @property
    def worst_share(self) -> float | None:
        return max((max(both.values()) for both in self.shares.values()), default=None)

    def used(self, check: str, tensors: int) -> None:
        self.tensors += tensors
        if check not in self.checks:
            self.checks.append(check)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass
class Stage:
    """What a backend is about to run, and what was found so far, in case its worker is lost."""

    mode: str
    step: Step
    float64: bool = False
    comparisons: list[Comparison] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.mode} {FLOAT64 if self.float64 else describe_step(self.step)}"


@dataclass
class Training:
    """A backend's eager run, in brief."""

    backend: str
    versions: dict[str, str]
    losses: list[float] = field(default_factory=list)
    # For each image of the first batch, the five classes that loaded weights rank highest.
    top_five: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class BaselineResult:
    backend: str
    verdict: str  # "identical", "rounding" or "fault"
    detail: str


@dataclass
class ResNetReport:
    settings: Settings
    weights: str
    data: str
    trainings: list[Training] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    baseline: list[BaselineResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # These are no fields, and so not stored: the notes tell of both.
    baseline_lost = False
    interrupted = False

    @property
    def accepted(self) -> list[str]:
        return sorted({cause for pair in self.comparisons for cause in pair.accepted})

    @property
    def status(self) -> Status:
        """Unsupported when the run was cut short or undecided, or some backend was not checked."""
        statuses = {(pair.backend, pair.status) for pair in self.comparisons}
        if any(status is Status.FAIL for _, status in statuses):
            return Status.FAIL
        if any(result.verdict == "fault" for result in self.baseline):
            return Status.FAIL
        checked = statuses and all((backend, Status.PASS) in statuses for backend, _ in statuses)
        is_open = self.interrupted or self.undecided
        return Status.PASS if checked and not is_open else Status.UNSUPPORTED

    @property
    def undecided(self) -> bool:
        return any(pair.undecided for pair in self.comparisons)

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"kind": "resnet report", "format": FORMAT, **asdict(self)}
        for entry, pair in zip(document["comparisons"], self.comparisons, strict=True):
            entry |= {"status": pair.status, "worst_share": pair.worst_share}
        return document | {"status": self.status}
