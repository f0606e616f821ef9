"""Each op's stock call and corrections. Every `Binding` in this folder is found."""

from opspec.adapter_kit.bindings import Missing

RECORDER = Missing("JAX models have no recorder yet; `opspec.record` sees calls of our ops")
