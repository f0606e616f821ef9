"""One op spec for PyTorch, Paddle and JAX. Importing it imports no framework.

`make docs` writes the types of these names into __init__.pyi, for editors.
"""

from opspec.declaring.op import declare
from opspec.errors import BackendError, SpecError, Unsupported
from opspec.ops import OPS as _OPS
from opspec.runtime.backend import Backend
from opspec.runtime.dispatch import op_function as _op_function
from opspec.runtime.frontend import Ops
from opspec.runtime.loading import load
from opspec.trace import record

__all__ = ["Backend", "BackendError", "Ops", "SpecError", "Unsupported"]
__all__ += ["declare", "load", "record"]
__all__ += _OPS.own
globals().update({name: _op_function(op) for name, op in _OPS.own.items()})


def __getattr__(name: str) -> object:
    """Another package's op."""
    if name.startswith("_") or name not in _OPS:
        raise AttributeError(f"module 'opspec' has no attribute {name!r}")
    return globals().setdefault(name, _op_function(_OPS[name]))
