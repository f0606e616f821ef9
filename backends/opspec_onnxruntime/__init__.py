"""The `onnxruntime` backend: each call as an ONNX graph, forward only."""

import os

# Its builds report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
