import jax

from opspec.adapter_kit.bindings import Binding

LOG_SOFTMAX = Binding("log_softmax", jax.nn.log_softmax)
