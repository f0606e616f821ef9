"""Check the user's arrays against the inputs that a model declares."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper

from opspec.files import InputError
from opspec.spec.dtypes import FLOATS, Array, round_to
from opspec.trace.tensors import to_array
from opspec_onnxruntime.recorder.model_file import ModelFile, weights_of


def needed_by(path: Path) -> dict[str, np.dtype[Any] | None]:
    """The inputs that have no stored default, in order."""
    graph = ModelFile(path).graph
    return {x.name: _dtype(x) for x in graph.input if x.name not in weights_of(graph)}


def feeds_for(file: ModelFile, inputs: Any) -> dict[str, Any]:
    """By name and in the model's order. An input with a stored default may be left out."""
    declared, defaults = {x.name: x for x in file.graph.input}, weights_of(file.graph)
    needed = [x for x in declared.values() if x.name not in defaults]
    takes = f"{file.path} takes {', '.join(map(_described, needed)) or 'no inputs'}"
    if not isinstance(inputs, Mapping):
        listed = inputs if isinstance(inputs, (list, tuple)) else [inputs]
        if len(listed) != len(needed):
            raise InputError(f"{takes}, but got {len(listed)} input{'s' * (len(listed) != 1)}")
        inputs = {x.name: array for x, array in zip(needed, listed, strict=True)}
    if missing := [x.name for x in needed if x.name not in inputs]:
        given = ", ".join(map(repr, inputs)) or "none"
        raise InputError(f"{takes}; {missing[0]!r} is missing among the given ones: {given}")
    if unknown := [name for name in inputs if name not in declared]:
        raise InputError(f"{takes}, and has no input {unknown[0]!r}")
    return {name: _fitted(file, x, inputs[name]) for name, x in declared.items() if name in inputs}


def _fitted(file: ModelFile, declared: ValueInfoProto, given: Any) -> Any:
    if not declared.type.HasField("tensor_type"):
        kind = str(declared.type.WhichOneof("value")).removesuffix("_type")
        raise InputError(f"{file.path}: its input {declared.name!r} is a {kind}, not a tensor")
    array = np.asarray(given) if (read := to_array(given)) is None else read
    kind, dtype = declared.type.tensor_type, _dtype(declared)
    mismatch = InputError(
        f"{file.path} takes {_described(declared)}, but got {array.dtype.name}{list(array.shape)}"
    )
    sizes = [x.dim_value if x.HasField("dim_value") else -1 for x in kind.shape.dim]
    pairs = zip(sizes, array.shape, strict=False)
    fits = len(sizes) == array.ndim and all(size < 0 or size == got for size, got in pairs)
    if dtype is None or (kind.HasField("shape") and not fits):
        raise mismatch
    if (converted := _converted(array, dtype)) is None:
        raise mismatch
    return converted


def _converted(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """None if that would do more than round."""
    if array.dtype == dtype or (dtype.kind == "O" and array.dtype.kind == "U"):
        return array.astype(dtype, copy=False)
    if array.dtype.name in FLOATS and dtype.name in FLOATS:
        return round_to(array, dtype.name)
    if array.dtype.kind in "iub" and dtype.kind in "iub" and (array.astype(dtype) == array).all():
        return array.astype(dtype)
    return None


def _dtype(declared: ValueInfoProto) -> np.dtype[Any] | None:
    element = declared.type.tensor_type.elem_type
    known = element in helper.get_all_tensor_dtypes()
    return helper.tensor_dtype_to_np_dtype(element) if known else None


def _described(declared: ValueInfoProto) -> str:
    kind, dtype = declared.type.tensor_type, _dtype(declared)
    sizes = [
        str(x.dim_value) if x.HasField("dim_value") else x.dim_param or "?" for x in kind.shape.dim
    ]
    shape = f"[{', '.join(sizes)}]" if kind.HasField("shape") else ""
    return f"{declared.name!r} as {dtype.name if dtype else 'an unknown type'}{shape}"
