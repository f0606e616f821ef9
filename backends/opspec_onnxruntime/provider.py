"""Run a graph on one execution provider, and on no other."""

import ctypes
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from opspec import BackendError, Unsupported
from opspec.errors import one_line
from opspec.spec.dtypes import Array
from opspec_onnxruntime.graph import Graph

CPU = "CPUExecutionProvider"
FATAL_ONLY = 4  # its errors also arrive as exceptions


@dataclass(frozen=True)
class Provider:
    name: str = CPU
    options: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def named(device: str, tf32: bool) -> "Provider":
        """For "cuda", "cuda:1" or "CUDAExecutionProvider", in any case."""
        given, colon, index = device.partition(":")
        available = {_short(name): name for name in onnxruntime.get_available_providers()}
        if (name := available.get(_short(given))) is None:
            raise BackendError(
                f"this onnxruntime has no execution provider {given!r}; "
                f"it has {', '.join(available)}"
            )
        if colon and (name == CPU or not index.isdecimal()):
            raise BackendError(f"{device!r} names no device of {name}")
        options = {"device_id": index} if colon else {}
        if name == "CUDAExecutionProvider":
            options["use_tf32"] = str(int(tf32))
        provider = Provider(name, options)
        provider._check_starts()
        return provider

    def run(self, graph: Graph, outputs: dict[str, np.dtype[Any]]) -> list[Array]:
        try:
            session = self._session(graph, outputs)
        except NoKernel as error:
            raise Unsupported(f"onnxruntime has no kernel: {error}") from error
        # It hands a node that the provider declines to the CPU provider, and says nothing.
        used = {part.ep_name for part in session.get_provider_graph_assignment_info()}
        if self.name != CPU and used != {self.name}:
            raise Unsupported(f"{self.name} does not take every node of this call")
        # NumPy arrays cross as bytes, since onnxruntime does not know NumPy's bfloat16.
        feeds = {name: to_value(array) for name, array in graph.feeds.items()}
        return list(map(to_array, session.run_with_ort_values(list(outputs), feeds)))

    def _check_starts(self) -> None:
        """A provider is listed even if its driver is missing, and is then left out quietly."""
        graph, x = Graph(), np.zeros(1, np.float32)
        try:
            session = self._session(graph, {graph.node("Relu", graph.input(x)): x.dtype})
        except Exception as error:
            raise BackendError(f"{self.name} does not start: {one_line(error)}") from error
        if self.name not in session.get_providers():
            raise BackendError(f"{self.name} does not start; are its libraries installed?")

    def _session(self, graph: Graph, outputs: dict[str, np.dtype[Any]]) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1  # a pool would be started for each call
        settings.log_severity_level = FATAL_ONLY
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        model = graph.model(outputs).SerializeToString()
        return onnxruntime.InferenceSession(
            model, settings, [(self.name, self.options)], enable_fallback=False
        )


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def to_value(array: Array) -> Any:
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)


def to_array(value: Any) -> Array:
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
