"""`opspec show`"""

from typing import Annotated

import typer

from opspec_conformance.cli.common import console


def show(
    op: Annotated[str | None, typer.Argument(help="Leave out to list the ops.")] = None,
) -> None:
    """Print an op's semantics and rules."""
    from opspec.ops import OPS
    from opspec_conformance.reporting import manual

    if op is None:
        console.print("\n".join(map(manual.call_form, OPS.values())))
    else:
        console.print(manual.description(OPS.find(op)), end="")
