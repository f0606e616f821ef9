"""Run a whole model on onnxruntime, or one of its nodes.

A session for each node keeps memory small, and gives each kernel exactly the values that the trace
shows. In a whole graph onnxruntime carries float32 between float16 nodes that it has no kernel for.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnx import NodeProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper

from opspec.errors import one_line
from opspec.files import InputError
from opspec.spec.dtypes import round_to
from opspec_onnxruntime.provider import FATAL_ONLY, Provider, to_array, to_value
from opspec_onnxruntime.recorder.model_file import ModelFile, domain_of

_LARGEST_EMBEDDED = 16 << 20  # bytes; a weight in the node's model is copied several times
_FIRST_IR_WITH_PLAIN_WEIGHTS = 4


class NoKernels(Exception):
    """onnxruntime cannot load this bfloat16 model."""


class Sessions:
    def __init__(self, file: ModelFile, provider: Provider) -> None:
        self._file, self._provider = file, provider
        self.widened = 0

    def run_whole(self, feeds: Mapping[str, Any]) -> list[Any]:
        """With every optimisation, as a deployed model runs."""
        path, graph = self._file.path, self._file.graph
        try:
            session = self._session(str(path), optimises=True)
        except Exception as error:  # onnxruntime's own classes have no common base
            types = {x.data_type for x in graph.initializer}
            types |= {x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info)}
            lacks = "NOT_IMPLEMENTED" in str(error) or "bfloat16" in str(error)
            if lacks and TensorProto.BFLOAT16 in types:
                raise NoKernels(
                    f"onnxruntime cannot load {path} on {self._provider.name}, for want of "
                    "bfloat16 kernels: such nodes are run in float32 and rounded, and there is no "
                    "optimised session to judge"
                ) from error
            raise InputError(f"onnxruntime cannot load {path}: {_reason(error)}") from error
        try:
            return _run(session, feeds)
        except Exception as error:
            raise InputError(f"{path} fails on these inputs: {_reason(error)}") from error

    def run_node(
        self,
        node: NodeProto,
        arrays: Mapping[str, Any],
        fixed: Collection[str],
        opsets: Mapping[str, int],
    ) -> list[Any]:
        """A result for each output, and None for one without a name. `fixed` are the weights."""
        try:
            try:
                found = self._run_node(node, arrays, fixed, opsets)
            except Exception:
                if not any(map(_is_bfloat16, arrays.values())):
                    raise
                _check_types(node, arrays, opsets)
                found = self._run_widened(node, arrays, fixed, opsets)
        except Exception as error:
            where = f"the node {node.name!r} ({node.op_type})"
            raise InputError(f"{self._file.path}: {where} fails: {_reason(error)}") from error
        results = iter(found)
        return [next(results) if name else None for name in node.output]

    def _run_widened(self, node: NodeProto, arrays: Mapping[str, Any], *rest: Any) -> list[Any]:
        """As onnxruntime itself runs a float16 node that it has no kernel for."""
        wide = {k: x.astype(np.float32) if _is_bfloat16(x) else x for k, x in arrays.items()}
        found = self._run_node(node, wide, *rest)
        self.widened += 1
        narrows = [getattr(y, "dtype", None) == np.float32 for y in found]
        return [round_to(y, "bfloat16") if it else y for y, it in zip(found, narrows, strict=True)]

    def _run_node(
        self,
        node: NodeProto,
        arrays: Mapping[str, Any],
        fixed: Collection[str],
        opsets: Mapping[str, int],
    ) -> list[Any]:
        # Many kernels are chosen only for a weight that the model holds.
        weights = {name for name in fixed if arrays[name].nbytes <= _LARGEST_EMBEDDED}
        feeds = {name: x for name, x in arrays.items() if name not in weights}
        graph = helper.make_graph(
            [node],
            "node",
            [_declared(name, x) for name, x in feeds.items()],
            [ValueInfoProto(name=name) for name in node.output if name],
            [numpy_helper.from_array(arrays[name], name) for name in weights],
        )
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
            ir_version=max(self._file.model.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS),
        )
        return _run(self._session(model.SerializeToString(), optimises=False), feeds)

    def _session(self, model: str | bytes, *, optimises: bool) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = FATAL_ONLY
        if not optimises:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            settings.intra_op_num_threads = 1  # a pool would be started for each node
        providers = [(self._provider.name, self._provider.options)]
        return onnxruntime.InferenceSession(model, settings, providers, enable_fallback=False)


def _run(session: Any, feeds: Mapping[str, Any]) -> list[Any]:
    """Numbers cross as bytes, since onnxruntime does not know NumPy's bfloat16."""
    kinds = [x.type for x in (*session.get_inputs(), *session.get_outputs())]
    if any(not kind.startswith("tensor(") or "string" in kind for kind in kinds):
        return list(session.run(None, dict(feeds)))
    arrays = {name: np.array(x, order="C") for name, x in feeds.items()}  # a kernel may write
    results = session.run_with_ort_values(None, {name: to_value(x) for name, x in arrays.items()})
    return list(map(to_array, results))


def _declared(name: str, value: Any) -> ValueInfoProto:
    first: Sequence[Any] = value[:1] if isinstance(value, list) else [value]
    element = helper.np_dtype_to_tensor_dtype(first[0].dtype) if first else TensorProto.FLOAT
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, element, value.shape)


def _check_types(node: NodeProto, arrays: Mapping[str, Any], opsets: Mapping[str, int]) -> None:
    """Exporters mix float32 into bfloat16 nodes, which widening would hide and no runtime takes."""
    formal = defs.get_schema(node.op_type, opsets[domain_of(node)], domain_of(node)).inputs
    first: dict[str, str] = {}
    for number, name in enumerate(node.input):
        kind = formal[min(number, len(formal) - 1)].type_str
        if name and arrays[first.setdefault(kind, name)].dtype != arrays[name].dtype:
            shown = (f"{x!r} is {arrays[x].dtype.name}" for x in (first[kind], name))
            raise ValueError(f"it is not valid ONNX, as {' and '.join(shown)}")


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name == "bfloat16"


def _reason(error: Exception) -> str:
    """Without its status code, and the place in onnxruntime's own source."""
    text = re.sub(
        r".*?\[ONNXRuntimeError\] : \d+ : \w+ : ", "", one_line(error).removeprefix("ValueError: ")
    )
    text = re.sub(r"^Load model from .*? failed:", "", text)
    return re.sub(r"\S+\.(h|cc):\d+ .*?\)( const)? (?=[A-Z])", "", text)
