"""Which GPUs can run the CUDA kernels. Asking starts the driver, so never ask at import."""

import functools
import warnings

from opspec.runtime.frameworks import untraced
from opspec_native.library import compiled


@functools.cache
def obstacle(index: int) -> str:
    """Why this GPU cannot run the kernels, or "" if it can."""
    return str(compiled().cuda_obstacle(index))


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"on this GPU, opspec's layers will use the framework's own ops: {reason}", stacklevel=2
    )


@untraced
def usable_or_warn(index: int) -> bool:
    """For the layers, which can do without the kernels."""
    if reason := obstacle(index):
        _warn_once(reason)
    return not reason
