"""Find a backend's methods that look like ops, but that nothing will ever call."""

import difflib
import inspect
import re

from opspec import Backend
from opspec.ops import OPS

_GRADIENT = re.compile(r"(backward|bwd|gradient|grad|vjp)$")
# How the names of common ops begin or end, with no underscores and no 2d or 6 after them.
_OP_WORDS = re.compile(
    r"(elu|glu|ilu|norm|pool|conv|convolution|softmax|sigmoid|tanh|swish|mish|matmul|loss|pad"
    r"|attention|dropout|embedding|entropy|softplus|softsign|upsample|interpolate|transpose)$"
    r"|^(add|sub|mul|div|exp|log|sqrt|sum|mean|gemm|bmm|dense|concat|reshape|gather|flatten)$"
)


def lookalikes(backend: Backend) -> dict[str, str | None]:
    """Each such method, and the name that was probably meant if one is near."""
    called = [name for op in OPS for name in (op, f"{op}_grad")]
    absent = {_plain(name): name for name in called if not hasattr(backend, name)}
    found: dict[str, str | None] = {}
    for name in _own_methods(backend):
        plain = _plain(name)
        if name in called:
            op = name.removesuffix("_grad")
            found |= {} if hasattr(backend, op) else {name: None}
        elif plain in absent:
            found[name] = absent[plain]
        elif _OP_WORDS.search(re.sub(r"\d+d?", "", _GRADIENT.sub("", plain))):
            found[name] = None  # selu is another op, and no slip for elu
        elif near := difflib.get_close_matches(plain, map(_plain, called), 1, 0.85):
            found[name] = absent.get(near[0])
    return found


def _plain(name: str) -> str:
    return _GRADIENT.sub("grad", name.lower().replace("_", ""))


def _own_methods(backend: Backend) -> list[str]:
    """The public ones, without running a property."""
    public = (name for name in dir(backend) if name[0] != "_" and not hasattr(Backend, name))
    members = {name: inspect.getattr_static(backend, name, None) for name in public}
    return [name for name, one in members.items() if callable(one) or inspect.isroutine(one)]
