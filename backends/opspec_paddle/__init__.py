"""opspec for Paddle. Each name is imported on first use, as most users need only a few."""

import importlib
from typing import TYPE_CHECKING

_MODULE_OF = {
    "Backend": "backend.base",
    "assert_modes_agree": "backend.equivalence",
    "inplace_abn": "layers.functions",
    "inplace_abn_sync": "layers.functions",
    "ABN": "layers",
    "BatchNorm2D": "layers",
    "HSwish": "layers",
    "InPlaceABN": "layers",
    "InPlaceABNSync": "layers",
    "record": "recorder.watcher",
}
__all__ = list(_MODULE_OF)

if TYPE_CHECKING:
    from opspec_paddle.backend.base import Backend as Backend
    from opspec_paddle.backend.equivalence import assert_modes_agree as assert_modes_agree
    from opspec_paddle.layers import ABN as ABN
    from opspec_paddle.layers import BatchNorm2D as BatchNorm2D
    from opspec_paddle.layers import HSwish as HSwish
    from opspec_paddle.layers import InPlaceABN as InPlaceABN
    from opspec_paddle.layers import InPlaceABNSync as InPlaceABNSync
    from opspec_paddle.layers.functions import inplace_abn as inplace_abn
    from opspec_paddle.layers.functions import inplace_abn_sync as inplace_abn_sync
    from opspec_paddle.recorder.watcher import record as record
else:

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
