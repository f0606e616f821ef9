"""opspec for PyTorch. Each name is imported on first use, as most users need only a few."""

import importlib
from typing import TYPE_CHECKING

_MODULE_OF = {
    "Backend": "backend.base",
    "install_as_inplace_abn": "layers.drop_in",
    "to_batch_norm": "layers.convert",
    "to_inplace_abn": "layers.convert",
    "assert_modes_agree": "backend.equivalence",
    "inplace_abn": "layers.functions",
    "inplace_abn_sync": "layers.functions",
    "ABN": "layers",
    "BatchNorm2d": "layers",
    "HSwish": "layers",
    "InPlaceABN": "layers",
    "InPlaceABNSync": "layers",
    "record": "recorder.watcher",
    "active_group": "layers.sync",
    "set_active_group": "layers.sync",
}
__all__ = list(_MODULE_OF)

if TYPE_CHECKING:
    from opspec_torch.backend.base import Backend as Backend
    from opspec_torch.backend.equivalence import assert_modes_agree as assert_modes_agree
    from opspec_torch.layers import ABN as ABN
    from opspec_torch.layers import BatchNorm2d as BatchNorm2d
    from opspec_torch.layers import HSwish as HSwish
    from opspec_torch.layers import InPlaceABN as InPlaceABN
    from opspec_torch.layers import InPlaceABNSync as InPlaceABNSync
    from opspec_torch.layers.convert import to_batch_norm as to_batch_norm
    from opspec_torch.layers.convert import to_inplace_abn as to_inplace_abn
    from opspec_torch.layers.drop_in import install_as_inplace_abn as install_as_inplace_abn
    from opspec_torch.layers.functions import inplace_abn as inplace_abn
    from opspec_torch.layers.functions import inplace_abn_sync as inplace_abn_sync
    from opspec_torch.layers.sync import active_group as active_group
    from opspec_torch.layers.sync import set_active_group as set_active_group
    from opspec_torch.recorder.watcher import record as record
else:

    def __getattr__(name):
        if name in ("abn", "functions", "group"):  # for those who alias this as `inplace_abn`
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
