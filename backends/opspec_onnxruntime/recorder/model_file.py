"""Read an ONNX file. Weights that lie beside it are read one at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from opspec.errors import one_line
from opspec.files import InputError
from opspec.spec.dtypes import Array

_DAMAGE = (onnx.checker.ValidationError, ValueError, TypeError, LookupError, OSError, RuntimeError)


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, _parse(path)
        if self.model.functions:
            try:
                self.model = onnx.inliner.inline_local_functions(self.model)
            except _DAMAGE as error:
                raise InputError(f"{path} has a damaged function: {one_line(error)}") from error
        self.graph = self.model.graph
        self.opsets = {domain_of(x): x.version for x in self.model.opset_import}
        graphs = list(_graphs(self.graph))
        self.used = {name for graph in graphs for node in graph.node for name in node.input}
        self.used |= {output.name for graph in graphs for output in graph.output}
        names = [name for graph in graphs for name in weights_of(graph)]
        names += [node.name for graph in graphs for node in graph.node]
        if not all(isinstance(name, str) for name in (*names, *self.used)):
            raise InputError(f"{path} is damaged: a name in it is not text")

    def array(self, tensor: Any) -> Array:
        """The elements of a tensor, dense or sparse."""
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = self.array(tensor.values), self.array(tensor.indices)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.flat[
                places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)
            ] = values
            return dense
        try:
            if uses_external_data(tensor):
                beside = self.path.parent / ExternalDataInfo(tensor).location
                if not beside.exists():
                    raise InputError(f"{self.path} keeps its weights in {beside}, which is missing")
                tensor = TensorProto.FromString(tensor.SerializeToString())  # it would keep them
            return numpy_helper.to_array(tensor, str(self.path.parent))
        except InputError:
            raise
        except _DAMAGE as error:
            message = f"the weight {tensor.name!r} cannot be read: {one_line(error)}"
            raise InputError(f"{self.path}: {message}") from error


def domain_of(item: Any) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def weights_of(graph: GraphProto) -> dict[str, Any]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {tensor.name: tensor for tensor in graph.initializer} | sparse


def subgraphs(node: NodeProto) -> dict[str, GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node).values():
            yield from _graphs(inner)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    if not data:
        raise InputError(f"{path} is empty")
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model: run git lfs pull")
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeError) as error:
        raise InputError(f"{path} is not an ONNX model, or is truncated or damaged") from error
    if not model.graph.output or not model.opset_import:
        raise InputError(
            f"{path} is not an ONNX model, or is truncated: it lacks a graph or an opset"
        )
    return model
