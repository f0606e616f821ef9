"""resize's other conventions."""

from functools import partial

from opspec.ops._resampling import COORDINATES, ROUNDINGS
from opspec.spec.call import Call
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import Theory, rewrite

# These two differ from half_pixel only in corners, so they would fit wherever it does.
_VARIANTS = ("pytorch_half_pixel", "half_pixel_symmetric")


def _changed(name: str, value: str, call: Call) -> Call | None:
    if value in _VARIANTS and call.attrs[name] != "half_pixel":
        return None
    return call.with_attrs(**{name: value})


def _taken_as(name: str, value: str) -> Theory:
    cause = Cause(f"resize-{value.replace('_', '-')}", f"{name} is taken as {value}", True)
    return rewrite(cause, partial(_changed, name, value))


BY_OP = {
    "resize": (
        *(_taken_as("coordinates", value) for value in COORDINATES),
        *(_taken_as("rounding", value) for value in ROUNDINGS if value != "floor"),
    )
}
