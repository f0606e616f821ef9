"""`opspec export`"""

from pathlib import Path
from typing import Annotated

import typer

from opspec_conformance.cli import selecting
from opspec_conformance.cli.common import console, plain
from opspec_conformance.cli.progress import Progress


def export(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    op: selecting.Op = None,
    dtype: selecting.Dtype = None,
    stratum: selecting.Stratum = None,
    case: selecting.Case = None,
    seed: selecting.Seed = 0,
    quick: selecting.Quick = False,
    shapes: selecting.Shapes = None,
) -> None:
    """Write cases as files, for a backend that is not in Python. The dtype defaults to float32."""
    from opspec.files import InputError
    from opspec_conformance.cases.plan import Selection, plan
    from opspec_conformance.cases.traced import read_shapes
    from opspec_conformance.check.export import export as export_cases

    filters = op or (), dtype or (), stratum or (), case or ()
    selection = Selection(*filters, seed, quick=quick, traced=read_shapes(shapes or (), op or ()))
    sketches = plan(selection, dtype or ("float32",), graphs=False)
    # A file cannot say that a tensor is the same object as before, or is no variable to `vjp`.
    sketches = [sketch for sketch in sketches if not sketch.updated and sketch.wanted is None]
    if not sketches:
        raise InputError("no case matches these filters")
    with Progress() as progress:
        export_cases(folder, sketches, progress.begin("export", len(sketches)))
    console.print(plain(f"Wrote {len(sketches)} cases. Start at {folder / 'manifest.json'}."))
