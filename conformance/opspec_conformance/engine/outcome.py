"""What came of one call. Every report is drawn from these."""

import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum

from opspec.expected import is_gradient
from opspec.spec.dtypes import Array
from opspec_conformance.causes.cause import Cause, undecided_between
from opspec_conformance.engine.ulps import Ulps


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"  # a wrong result, or a broken contract
    ERROR = "error"  # an exception
    CRASH = "crash"
    TIMEOUT = "timeout"
    ACCEPTED = "accepted"  # right but for causes that the user accepts
    KNOWN = "known"  # a bad one, which a known-failures file excuses
    UNSUPPORTED = "unsupported"
    VACUOUS = "vacuous"  # within a bound that nearly any answer would meet


BAD = (Status.FAIL, Status.ERROR, Status.CRASH, Status.TIMEOUT)


class Verdict(IntEnum):
    """A command's answer, and its exit code."""

    CONFORMS = 0
    FAULT = 1
    UNDECIDED = 2

    @staticmethod
    def of(statuses: Iterable[Status]) -> "Verdict":
        seen = set(statuses)
        if seen.intersection(BAD):
            return Verdict.FAULT
        judged = seen & {Status.PASS, Status.ACCEPTED, Status.KNOWN}
        return Verdict.CONFORMS if judged else Verdict.UNDECIDED


class Kind(StrEnum):
    """How a tensor is wrong."""

    VALUE = "value"
    NAN = "nan"
    SHAPE = "shape"
    DTYPE = "dtype"
    MISSING = "missing"
    EXTRA = "extra"
    # Each element is within its bound, and the tensor fails as a whole.
    BIAS = "bias"
    NOISE = "noise"
    TRUNCATION = "truncation"


@dataclass(frozen=True)
class Finding:
    """How one output or gradient compares, told by its worst element."""

    tensor: str
    share: float  # of the bound; above 1 is a fault
    kind: Kind = Kind.VALUE
    note: str = ""
    position: tuple[int, ...] = ()
    expected: float = 0.0
    actual: float = 0.0
    bound: float = 0.0
    wrong: int = 0
    size: int = 0
    informative: bool = True
    ulps: Ulps = field(default_factory=Ulps)
    accepted: bool = False  # if so, it was judged against what the accepted causes predict

    @property
    def ok(self) -> bool:
        return self.share <= 1

    @property
    def has_values(self) -> bool:
        return self.kind in (Kind.VALUE, Kind.NAN)

    @property
    def is_of_the_whole(self) -> bool:
        return self.kind in (Kind.BIAS, Kind.NOISE, Kind.TRUNCATION)

    @property
    def status(self) -> Status:
        if not self.ok:
            return Status.FAIL
        if self.accepted:
            return Status.ACCEPTED
        return Status.PASS if self.informative else Status.VACUOUS

    def describe(self) -> str:
        if not self.has_values:
            return f"{self.tensor}: {self.note}"
        place = f"{self.tensor}{list(self.position)}" if self.position else self.tensor
        digits = 9 if abs(self.actual - self.expected) > 1e-8 * abs(self.expected) else 17
        bound = f"bound {self.bound:.2g}" if self.bound else "must be exact"
        text = (
            f"{place}: expected {self.expected:.{digits}g}, got {self.actual:.{digits}g}, {bound}"
        )
        return text if self.ok else f"{text} ({self.wrong} of {self.size} wrong)"


@dataclass(frozen=True)
class ErrorMap:
    """Where a tensor's errors lie: a digit for each block, from 0 (within the bound) to 3."""

    tensor: str
    shape: list[int]
    rows: list[str]


@dataclass(frozen=True)
class Outcome:
    status: Status
    message: str = ""
    symptom: str = ""  # what went wrong, without the particulars: equal for like failures
    cause: Cause | None = None
    findings: tuple[Finding, ...] = ()  # one for each tensor that was judged
    stopped_in_backward: bool = False  # whether the backward pass raised or broke the contract
    error_map: ErrorMap | None = None
    digest: bytes = b""  # of a pass's results, where another backend may give the same
    gap: float = 0.0  # the largest wrong error, over the largest right value of its tensor
    raised: str = ""  # the class of the exception
    stack: str = ""  # the backend's part of its traceback
    output: str = ""  # what the backend printed during a failure, where a worker caught it
    victim: str | None = None  # the later case that shows the damage which this one did
    inapplicable: bool = False  # unsupported, for want of something that no backend has to offer
    culprit: str | None = None  # of a chain: the op that is wrong alone
    rivals: tuple[Cause, ...] = ()  # causes that fit equally, so that none is named
    accepted: tuple[Cause, ...] = ()  # those that some tensor needed, even if another is wrong
    # A failure's tensors, where its cause is to be found in another process.
    results: Mapping[str, Array | None] | None = field(default=None, compare=False, repr=False)

    @property
    def is_bad(self) -> bool:
        return self.status in BAD

    @property
    def title(self) -> str:
        return str(self.cause or self.symptom)

    @property
    def full_message(self) -> str:
        printed = textwrap.indent(self.output, "  | ")
        return f"{self.message}\nthe backend printed:\n{printed}" if printed else self.message

    @property
    def diagnosis(self) -> str:
        return undecided_between(self.rivals) if self.rivals else str(self.cause or "")

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if not finding.ok)

    @property
    def share(self) -> float:
        """The largest share of a bound that was used."""
        return max((finding.share for finding in self.findings), default=0.0)

    @property
    def ulps(self) -> Ulps | None:
        judged = [finding.ulps for finding in self.findings if finding.size]
        return Ulps.together(judged) if judged else None

    @property
    def gradients(self) -> bool:
        """Whether they were judged too."""
        return any(is_gradient(finding.tensor) for finding in self.findings)

    @property
    def fails_backward(self) -> bool:
        return self.stopped_in_backward or any(is_gradient(f.tensor) for f in self.faults)

    @property
    def fails_only_backward(self) -> bool:
        return self.fails_backward and all(is_gradient(f.tensor) for f in self.faults)
