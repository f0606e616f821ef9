"""A recorded program as it would be without its casts to a wider type."""

from opspec.graph.behaviour import holds
from opspec.graph.spelling import cast
from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import FLOATS, FORMATS
from opspec.spec.op import TensorInfo
from opspec.trace.calls import INPUT
from opspec.trace.program import Program


def upcast_type(program: Program) -> str | None:
    """The inputs' coarsest type, if some call widens a value of it."""
    dtypes = {x.dtype for x in program.of_kind(INPUT).values() if x.dtype in FLOATS}
    dtype = max(dtypes, key=lambda name: FORMATS[name].u, default=None)
    return dtype if dtype and any(_widens(x, dtype) for x in program.links) else None


def drop_upcasts(program: Program, dtype: str) -> None:
    """Each call that goes on from a value of `dtype` now computes in it.

    What depends on no such value, as a table of angles, keeps its type until such a call reads it.
    """
    for call in program.links:
        if _widens(call, dtype):
            call.info = TensorInfo(call.shape, dtype)
            call.inputs = tuple(
                cast(x, dtype) if x and x.ndim and _is_wider(x, dtype) else x for x in call.inputs
            )
            if "dtype" in call.attrs:
                call.attrs = call.attrs | {"dtype": dtype}


def _widens(call: Symbol, dtype: str) -> bool:
    return _is_wider(call, dtype) and any(x and x.dtype == dtype for x in call.inputs)


def _is_wider(x: Symbol, dtype: str) -> bool:
    return x.dtype in FLOATS and x.dtype != dtype and holds(x.dtype, dtype)
