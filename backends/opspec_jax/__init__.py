"""opspec for JAX. Each name is imported on first use, as most users need only a few."""

import importlib
from typing import TYPE_CHECKING

_MODULE_OF = {
    "Backend": "backend.base",
    "assert_modes_agree": "backend.equivalence",
    "batch_norm": "layers.functions",
    "hswish": "layers.functions",
    "inplace_abn": "layers.functions",
    "record": "recorder.record",
}
__all__ = list(_MODULE_OF)

if TYPE_CHECKING:
    from opspec_jax.backend.base import Backend as Backend
    from opspec_jax.backend.equivalence import assert_modes_agree as assert_modes_agree
    from opspec_jax.layers.functions import batch_norm as batch_norm
    from opspec_jax.layers.functions import hswish as hswish
    from opspec_jax.layers.functions import inplace_abn as inplace_abn
    from opspec_jax.recorder.record import record as record
else:

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
