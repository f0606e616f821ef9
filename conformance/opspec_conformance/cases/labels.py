"""Settings as part of a case id."""

from opspec_conformance.cases.family import Settings

_SAFE = str.maketrans({"(": "", ")": "", " ": "", ",": "x"})


def label_of(settings: Settings) -> str:
    """In characters that are safe in shells and glob patterns."""
    return ",".join(f"{key}={str(value).translate(_SAFE)}" for key, value in settings.items())
