"""ONNX's operators, spelled out in the spec's ops and primitives."""

from collections.abc import Mapping
from typing import Any

from onnx import NodeProto

from opspec.graph.spelling import NotSpelled
from opspec.graph.symbols import Symbol
from opspec_onnxruntime.recorder.model_file import domain_of
from opspec_onnxruntime.recorder.nodes import arithmetic, fused, layers, moves, recurrent
from opspec_onnxruntime.recorder.nodes.call import Call

RULES = arithmetic.RULES | moves.RULES | layers.RULES | recurrent.RULES | fused.RULES


def _key(node: NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}".removeprefix(".")


def has_rule(node: NodeProto) -> bool:
    return _key(node) in RULES


def by_rule(
    node: NodeProto,
    symbols: Mapping[str, Symbol],
    arrays: Mapping[str, Any],
    results: list[Any],
    opset: int,
) -> list[Symbol | None]:
    call = Call(node, symbols, arrays, results, opset)
    found = RULES[_key(node)](call)
    if call.unread:  # an attribute that the rule does not know may change the function
        raise NotSpelled
    return [found] if isinstance(found, Symbol) else list(found)
