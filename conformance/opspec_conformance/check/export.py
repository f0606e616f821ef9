"""Cases as files, for backends that are not in Python."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from opspec.files import InputError, write_text
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.cases.views import lay_out
from opspec_conformance.engine.judge import expected_for
from opspec_conformance.engine.signals import carry_on, on_signals
from opspec_conformance.formats import casefile, manifest
from opspec_conformance.formats.manifest import ExportedCase, Manifest
from opspec_conformance.formats.tensorfile import write_tensors


def export(folder: Path, sketches: Sequence[Sketch], advance: Callable[[], None]) -> None:
    """Fill the folder whole, or not at all.

    It may be a mount point or someone's working folder, so it is never replaced. The manifest
    comes last, and so no export that was killed looks whole.
    """
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(map(_is_content, folder.iterdir()))):
        raise InputError(f"{folder}: exists already; name a new or empty folder")
    with ExitStack() as undo:
        for path in reversed((folder, *folder.parents)):
            if not path.exists():
                undo.callback(_remove_if_empty, path)
                path.mkdir(exist_ok=True)
        (folder / "cases").mkdir()
        undo.callback(_remove_export, folder)
        cases = []
        for number, sketch in enumerate(sketches):
            cases.append(_export_case(folder / "cases" / f"{number:05}.safetensors", sketch))
            advance()
        write_text(folder / manifest.NAME, Manifest(sketches[0].seed, cases).to_json())
        undo.pop_all()


def _is_content(path: Path) -> bool:
    return path.name != "lost+found"  # which a freshly made file system holds


def _remove_export(folder: Path) -> None:
    with on_signals(carry_on):  # `timeout` sends its signal twice
        (folder / manifest.NAME).unlink(missing_ok=True)
        shutil.rmtree(folder / "cases", ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _export_case(path: Path, sketch: Sketch) -> ExportedCase:
    call = sketch.build()
    header, tensors = casefile.encode(call)
    expected = expected_for(call)
    for name, item in expected.items():
        tensors |= {f"expected.{name}": item.value, f"bound.{name}": item.bound}
    write_tensors(path, tensors)
    views = {name: lay_out(call.tensors[name], view) for name, view in call.views.items()}
    return ExportedCase(
        **vars(header),
        id=sketch.id,
        file=path.name,
        explicit_attrs=call.attrs,
        strides={name: [s // view.itemsize for s in view.strides] for name, view in views.items()},
        outputs={name: item.dtype for name, item in expected.items()},
    )
