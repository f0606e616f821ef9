"""The `paddle-raw` backend."""

from opspec.adapter_kit.adapting import refusing
from opspec_paddle.stock import StockPaddle


@refusing(RuntimeError, ValueError, TypeError, AssertionError)
class RawPaddleBackend(StockPaddle):
    name = "paddle-raw"
