"""opspec for onnxruntime: a backend that runs each call as a graph, and `record` for a model."""

import os
from typing import TYPE_CHECKING

# Its builds report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["record"]

if TYPE_CHECKING:
    from opspec_onnxruntime.recorder.record import record as record
else:

    def __getattr__(name):
        if name != "record":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from opspec_onnxruntime.recorder.record import record

        return record
