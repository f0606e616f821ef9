"""The exceptions that opspec raises."""

import difflib
from collections.abc import Iterable


class SpecError(ValueError):
    """A call breaks a rule of the spec. The text is the same on every backend."""


class Unsupported(NotImplementedError):
    """A backend cannot run a valid call. Reported as unsupported, never as a pass or a failure."""


class BackendError(LookupError):
    """A backend cannot be found, imported or built."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """One line that refuses `name` and offers the nearest known ones."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.55)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {' or '.join(nearest)}?"
    return f"unknown {kind} {name!r}; choose from {', '.join(names)}"


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def no_device(library: str, device: str, error: Exception) -> BackendError:
    """For a device that a library does not know or have, with the library's own words."""
    kind, colon, _ = device.partition(":")
    named = f"{kind.upper()} device" + (f" {device!r}" if colon else "")
    return BackendError(f"{library} finds no {named} ({one_line(error)[:300]})")
