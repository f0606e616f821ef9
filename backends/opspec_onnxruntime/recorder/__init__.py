"""`opspec_onnxruntime.record`: run an ONNX model node by node, and write it as a trace."""
