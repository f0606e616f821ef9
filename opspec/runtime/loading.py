"""Find a backend by its registered name, its module or its file."""

import importlib
import importlib.util
import os
import sys
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from opspec.errors import BackendError, one_line, unknown_name
from opspec.runtime.backend import Backend
from opspec.runtime.backend_files import import_file
from opspec.runtime.frameworks import FRAMEWORKS
from opspec.runtime.frontend import Ops
from opspec.spec.dtypes import FLOATS
from opspec.spec.rounding import ACCURACIES


def _extras() -> dict[str, str]:
    """The extra that installs each module. Each of our own frameworks has one of its name."""
    points = entry_points(group=FRAMEWORKS.group)
    ours = {one.name: one.name for one in points if one.dist and one.dist.name == "opspec"}
    return ours | dict.fromkeys(("onnx", "onnxruntime"), "onnxruntime")


def registered() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="opspec.backends")}


def load(
    backend: str | Backend | type[Backend], *, device: str | None = None, tf32: bool = False
) -> Ops:
    """The ops of a backend: a name, "package.module:Class", "path/file.py:Class" or the class.

    `device` is any name that the backend knows, such as "cuda:1". On CUDA, TF32 is off
    unless `tf32` asks for it.
    """
    try:
        return _load(backend, device, tf32)
    except SystemExit as stop:
        raise BackendError(
            f"backend {backend!r} called sys.exit({stop.code!r}) while it loaded"
        ) from stop


def _load(backend: str | Backend | type[Backend], device: str | None, tf32: bool) -> Ops:
    found = _find(backend) if isinstance(backend, str) else backend
    if isinstance(found, type) and issubclass(found, Backend):
        try:
            found = found()
        except Exception as error:
            raise BackendError(f"cannot build backend {backend!r}: {one_line(error)}") from error
    if not isinstance(found, Backend):
        raise BackendError(f"{backend!r} is not a subclass of opspec.Backend")
    _check_declarations(found)
    if tf32 and "tf32" not in found.accuracy:
        found.accuracy = (*found.accuracy, "tf32")
    if device is not None:
        found.use_device(device)
    return Ops(found)


def _find(name: str) -> Any:
    where, colon, attribute = name.rpartition(":")
    if not colon:
        if name.endswith(".py"):
            raise BackendError(f"name the class too, as in {name}:MyBackend")
        if name not in registered():
            raise BackendError(unknown_name("backend", name, registered()))
    try:
        if not colon:
            return registered()[name].load()
        module = import_code(where)
    except BackendError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _extras():
            raise BackendError(
                f"backend {name!r} needs {error.name}, which is not installed: "
                f"pip install 'opspec[{_extras()[error.name]}]'"
            ) from error
        raise BackendError(f"cannot import backend {name!r}: {one_line(error)}") from error
    if not hasattr(module, attribute):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        raise BackendError(f"{where}: {unknown_name('class', attribute, classes)}")
    return getattr(module, attribute)


def import_code(where: str) -> ModuleType:
    """A user's module, by its name or its file."""
    return _import_file(Path(where)) if where.endswith(".py") else _import_module(where)


def _import_module(name: str) -> ModuleType:
    # A console script, unlike `python -m`, does not search the current folder.
    if importlib.util.find_spec(name.partition(".")[0]) is None and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise BackendError(f"no such backend file: {path}")
    return import_file(path, ("numpy", "ml_dtypes", *_extras()))


def _check_declarations(backend: Backend) -> None:
    owner = type(backend).__name__
    if not isinstance(getattr(backend, "name", None), str) or not backend.name:
        raise BackendError(f'{owner} needs a name, as in name = "mine"')
    for attribute, known in (("dtypes", FLOATS), ("accuracy", ACCURACIES)):
        values = getattr(backend, attribute, None)
        if not isinstance(values, (tuple, list, set, frozenset)):
            raise BackendError(f"{owner}.{attribute} must be a tuple, as in {known[-2:-1]}")
        for value in values:
            if not isinstance(value, str) or value not in known:
                raise BackendError(
                    f"{owner}.{attribute}: {unknown_name('name', str(value), known)}"
                )
