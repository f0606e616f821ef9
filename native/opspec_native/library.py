"""Loads the compiled module and applies its settings."""

import functools
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, files
from typing import TYPE_CHECKING, Any

_MODULE = "opspec_native._native"
REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir PATH_TO_OPSPEC"


@functools.cache
def compiled() -> Any:
    """The compiled module. Raises ImportError that says why it is missing and how to get it."""
    try:
        module = importlib.import_module(_MODULE)
    except ImportError as error:
        raise ImportError(
            f"opspec's native kernels are missing: {_why_not_built() or error}. Install GCC or "
            f"Clang, then run `{REINSTALL}`"
        ) from None
    settings: dict[str, Callable[[str], None]] = {
        "OPSPEC_NATIVE_TARGET": lambda value: module.set_target(value.lower()),
        "OPSPEC_NUM_THREADS": lambda value: module.set_thread_count(int(value)),
    }
    for variable, apply in settings.items():
        if value := os.environ.get(variable, "").strip():
            try:
                apply(value)
            except (TypeError, ValueError) as error:
                raise ImportError(f"{variable}={value} is not valid: {error}") from None
    return module


def _why_not_built() -> str | None:
    try:
        notes = [file for file in files("opspec") or () if file.name == "not-built.txt"]
    except PackageNotFoundError:
        return None
    return notes[0].read_text() if notes else None


if TYPE_CHECKING:
    from opspec_native import _native

    native = _native
else:

    def __getattr__(name):
        """`from opspec_native.library import native` loads the module, or explains why not."""
        if name != "native":
            raise AttributeError(name)
        return compiled()


@dataclass(frozen=True)
class Info:
    """The vector target in use, those that this processor runs, the thread count, and CUDA."""

    target: str
    available_targets: tuple[str, ...]
    threads: int
    cuda: str


def info() -> Info:
    """What the kernels use here: the vector instructions, the threads and CUDA."""
    module = compiled()
    targets = tuple(module.available_targets())
    return Info(module.target(), targets, module.thread_count(), module.cuda_status())


def get_num_threads() -> int:
    """How many threads a CPU kernel may use, the caller's included."""
    return int(compiled().thread_count())


def set_num_threads(count: int) -> None:
    """Set that number for the whole process. Results do not depend on it."""
    compiled().set_thread_count(count)
