"""Spell a node out: by our rule for it, or by the body that ONNX defines it with."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, helper

from opspec.files import InputError
from opspec.graph.spelling import NotSpelled, cast
from opspec.graph.symbols import Symbol, constant
from opspec.runtime.frameworks import READABLE
from opspec.spec.dtypes import Array
from opspec_onnxruntime.recorder import nodes
from opspec_onnxruntime.recorder.model_file import ModelFile, domain_of
from opspec_onnxruntime.recorder.nodes.call import attributes_of
from opspec_onnxruntime.recorder.sessions import Sessions

_ELEMENTS = {
    f"value_{kind}{plural}": dtype
    for kind, dtype in (("float", "float32"), ("int", "int64"), ("string", "object"))
    for plural in ("", "s")
}


def constant_of(node: NodeProto, file: ModelFile, x: Any) -> Array | None:
    """The result of a node that reads no element of a tensor. `x` is its first input."""
    kind = "" if domain_of(node) else node.op_type
    if kind not in ("Constant", "ConstantOfShape", "Shape", "Size"):
        return None
    attrs = attributes_of(node)
    if kind == "Shape":
        return np.array(x.shape[attrs.get("start") : attrs.get("end")], np.int64)
    if kind == "Size":
        return np.array(x.size, np.int64)
    if kind == "ConstantOfShape":
        fill = file.array(attrs["value"]).reshape(()) if attrs else np.float32(0)
        return np.full(x.tolist(), fill)
    for key, value in attrs.items():
        if isinstance(value, (onnx.TensorProto, onnx.SparseTensorProto)):
            return file.array(value)
        if value is not None and key in _ELEMENTS:
            return np.array(value, _ELEMENTS[key])
    raise InputError(f"{file.path} is damaged: the constant {node.name!r} has no value")


def spell(
    node: NodeProto,
    symbols: Mapping[str, Symbol],
    arrays: Mapping[str, Any],
    results: list[Any],
    file: ModelFile,
    sessions: Sessions,
    opsets: Mapping[str, int] | None = None,
) -> list[Symbol | None]:
    """A symbol for each of the first results, or None. Raises `NotSpelled` or `SpecError`."""
    opsets = opsets or file.opsets
    named = [y for y in results if y is not None]
    if not all(isinstance(y, np.ndarray) and y.dtype.name in READABLE for y in named):
        raise NotSpelled
    if nodes.has_rule(node):
        return nodes.by_rule(node, symbols, arrays, results, opsets.get("", 1))
    body = _body(node, arrays, opsets)
    opsets = {**opsets, **{domain_of(x): x.version for x in body.opset_import}}
    given = {inner: outer for inner, outer in zip(body.input, node.input, strict=False) if outer}
    values = {inner: arrays[outer] for inner, outer in given.items()}
    spelled = {inner: symbols[outer] for inner, outer in given.items()}
    for step in (_bound(step, node, set(body.input) - set(given), opsets) for step in body.node):
        known = constant_of(step, file, values.get(step.input[0]) if step.input else None)
        if known is not None:
            values[step.output[0]] = known
            continue
        taken = {name: values[name] for name in step.input if name}
        try:
            found = sessions.run_node(step, taken, (), opsets)
        except InputError as error:
            raise NotSpelled from error
        values |= dict(zip(step.output, found, strict=True))
        if step.op_type.startswith("Random"):
            raise NotSpelled
        if not spelled.keys().isdisjoint(taken):
            inputs = {name: spelled.get(name) or constant(x) for name, x in taken.items()}
            inner = spell(step, inputs, taken, found, file, sessions, opsets)
            for name, symbol, y in zip_longest(step.output, inner[: len(found)], found):
                if name and symbol is None:
                    raise NotSpelled
                spelled |= {name: cast(symbol, y.dtype.name)} if name and symbol else {}
    return [spelled.get(name) for name in body.output]


def _schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(domain_of(node), 1), domain_of(node))
    except onnx.defs.SchemaError as error:
        raise NotSpelled from error


def _body(node: NodeProto, arrays: Mapping[str, Any], opsets: Mapping[str, int]) -> FunctionProto:
    schema = _schema(node, opsets)
    if schema.has_context_dependent_function:
        types = [
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            if (x := arrays.get(name)) is not None
            else onnx.TypeProto()
            for name in node.input
        ]
        text = schema.get_context_dependent_function_with_opset_version(
            min(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    elif schema.has_function:
        text = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        raise NotSpelled
    if not text:
        raise NotSpelled
    body: FunctionProto = FunctionProto.FromString(text)
    return body


def _bound(
    step: NodeProto, node: NodeProto, absent: set[str], opsets: Mapping[str, int]
) -> NodeProto:
    """A node of a body, with the attributes of the call, and without the inputs that it lacks."""
    inputs = ["" if name in absent else name for name in step.input]
    bound = helper.make_node(step.op_type, inputs, step.output, domain=step.domain)
    for attribute in step.attribute:
        source, key = attribute, attribute.ref_attr_name
        if key:
            default = _schema(node, opsets).attributes[key].default_value
            source = next((given for given in node.attribute if given.name == key), default)
        if source.type == AttributeProto.GRAPH:
            raise NotSpelled
        if source.type != AttributeProto.UNDEFINED:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound
