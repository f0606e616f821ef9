"""The `jax-raw` backend."""

from opspec.adapter_kit.adapting import refusing
from opspec_jax.stock import StockJax


@refusing(NotImplementedError, ValueError, TypeError)
class RawJaxBackend(StockJax):
    name = "jax-raw"
