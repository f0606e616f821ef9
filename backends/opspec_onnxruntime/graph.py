"""A small ONNX graph, built node by node together with the arrays that feed it."""

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from opspec import Unsupported
from opspec.spec.dtypes import Array

# From this opset on, ceil mode drops a last window that starts past the input, as the spec does.
OPSET = 22
_IR_VERSION = 10


class Graph:
    """Its methods take and return the names of values."""

    def __init__(self) -> None:
        self.feeds: dict[str, Array] = {}
        self._constants: list[TensorProto] = []
        self._nodes: list[NodeProto] = []

    def input(self, array: Array) -> str:
        name = f"input{len(self.feeds)}"
        self.feeds[name] = np.array(array, order="C")  # a copy, as a kernel may update it in place
        return name

    def constant(self, array: Array | None) -> str:
        """As a model holds its weights. Many kernels are chosen only for constant ones."""
        if array is None:
            return ""
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(array, order="C"), name))
        return name

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.outputs_of(1, op_type, *inputs, **attributes)[0]

    def outputs_of(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        names = [f"{op_type}{len(self._nodes)}_{index}" for index in range(count)]
        given = list(inputs)
        while not given[-1]:
            given.pop()
        self._nodes.append(helper.make_node(op_type, given, names, **attributes))
        return names

    def cast(self, value: str, old: np.dtype[Any], new: np.dtype[Any]) -> str:
        if old == new:
            return value
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(new))

    def model(self, outputs: dict[str, np.dtype[Any]]) -> ModelProto:
        def described(name: str, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> Any:
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(dtype), shape
            )

        graph = helper.make_graph(
            self._nodes,
            "call",
            [described(name, array.dtype, array.shape) for name, array in self.feeds.items()],
            [described(name, dtype, None) for name, dtype in outputs.items()],
            self._constants,
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def attribute(value: float, x: Array) -> float:
    """ONNX holds a floating attribute in float32, whose rounding a float64 result would show."""
    if x.dtype == np.float64 and float(np.float32(value)) != value:
        raise Unsupported("an ONNX attribute cannot hold a float64 value")
    return float(value)
