"""The `torch-raw` backend."""

from opspec.adapter_kit.adapting import refusing
from opspec_torch.stock import StockTorch


@refusing(RuntimeError, ValueError)
class RawTorchBackend(StockTorch):
    name = "torch-raw"
