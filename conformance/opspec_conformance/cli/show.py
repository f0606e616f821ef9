"""`opspec show`"""

from typing import Annotated

import typer

from opspec_conformance.cli.common import console


def show(
    op: Annotated[str | None, typer.Argument(help="Leave out to list the ops.")] = None,
) -> None:
    """Print the semantics and rules of an op or a primitive."""
    from opspec.ops import OPS
    from opspec.primitives import PRIMITIVES, find
    from opspec_conformance.reporting import manual

    if op is None:
        console.print("\n".join(map(manual.call_form, OPS.values())))
        console.print(f"\nPrimitives, the small steps of a recorded model: {', '.join(PRIMITIVES)}")
    else:
        console.print(manual.description(find(op)), end="")
        if op in PRIMITIVES:
            console.print(f"\n{op} is a primitive: traces hold it, and no backend implements it.")
