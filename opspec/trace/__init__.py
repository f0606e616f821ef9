"""Traces: the graph of what a model computed, with its data. docs/formats.md has the file."""

from opspec.trace.on_ops import record
from opspec.trace.writer import Trace

__all__ = ["Trace", "record"]
