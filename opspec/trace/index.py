"""The nodes of a trace's index, in any format. A damaged one raises the error that it causes."""

from typing import Any, TypeVar

from opspec.expected import gradient_name, is_gradient
from opspec.primitives import SPEC
from opspec.spec.dtypes import FLOATS, INTEGERS
from opspec.spec.rounding import ACCURACIES
from opspec.trace.calls import (
    CONSTANT,
    INPUT,
    KINDS,
    OPAQUE,
    OUTPUT,
    PARAMETER,
    RANDOM,
    Link,
    Node,
    Stored,
    Summary,
)

T = TypeVar("T")


class UnknownOp(Exception):
    pass


def read_index(index: dict[str, Any]) -> tuple[Summary, list[Node]]:
    nodes: list[Node] = []
    if index["format"] < 1:
        raise ValueError(f"the format {index['format']}")
    for entry in typed(index["calls" if index["format"] == 1 else "nodes"], list):
        node = Node(typed(entry["op"], str), _layer(entry["layer"]))
        node.source = typed(entry.get("source", ""), str)
        node.outputs = _tensors(entry["outputs"])
        node.grad = None if entry.get("grad") is None else _stored(entry["grad"])
        if index["format"] == 1:
            node.inputs = _tensors(entry["inputs"])
            node.after = [(typed(name, str), _layer(layer)) for name, layer in entry["after"]]
        else:
            _link(node, entry, nodes)
            _check_ends(node)
        _check(node, typed(entry.get("attrs", {}), dict))
        nodes.append(node)
    return _summary(index), nodes


def _link(node: Node, entry: dict[str, Any], earlier: list[Node]) -> None:
    def links(key: str) -> dict[str, Link]:
        named = typed(entry.get(key, {}), dict)
        if any(typed(number, int) < 0 or is_gradient(output) for number, output in named.values()):
            raise ValueError(f"the {key} {named}")
        return {name: Link(earlier[number], output) for name, (number, output) in named.items()}

    node.feeds, node.arguments = links("inputs"), links("arguments")
    node.inputs = {name: link.stored for name, link in node.feeds.items()}
    node.function, node.name = (typed(entry.get(key, ""), str) for key in ("function", "name"))
    node.followed, node.derived = (
        typed(entry.get(key, False), bool) for key in ("followed", "derived")
    )


def _check_ends(node: Node) -> None:
    """An output or a linked input is its feed, and a whole value's gradient is of its kind."""
    if node.op not in (INPUT, OUTPUT, PARAMETER, CONSTANT):
        return
    y, fed = node.outputs["y"], node.op == OUTPUT or node.feeds
    if fed and node.inputs["x"].info != y.info:
        raise ValueError(f"{node.op} that is not like its feed")
    if node.grad and (node.grad.id is None or node.grad.shape != y.shape):
        raise ValueError(f"{node.op} with a gradient that is not like it")


def _check(node: Node, attrs: dict[str, Any]) -> None:
    """Also gives an op's attributes their one form."""
    if node.op not in (OPAQUE, RANDOM) and "y" not in node.outputs:
        raise KeyError("y")
    if node.op in KINDS:
        if any(stored.id is None for stored in node.outputs.values()):
            raise ValueError(f"{node.op} with no elements")
        node.attrs = attrs
        return
    if node.op not in SPEC:
        raise UnknownOp(node.op)
    op, inputs = SPEC[node.op].holding(node.inputs), node.inputs
    if not set(op.inputs) - set(op.optional) <= set(inputs) <= set(op.inputs):
        raise ValueError(f"{op.name} with the inputs {list(inputs)}")
    infos = [inputs[name].info if name in inputs else None for name in op.inputs]
    node.attrs = op.check(*infos, **op.completed(infos, attrs)[1])
    results = op.results(infos, node.attrs)
    given = {name: link.stored for name, link in node.arguments.items()} or inputs
    gradients = map(gradient_name, node.arguments or set(op.differentiable) & set(inputs))
    if not set(node.outputs) <= {*results, *gradients}:
        raise ValueError(f"{op.name} with the outputs {list(node.outputs)}")
    needed = [*given.values(), *node.outputs.values(), node.grad]
    if node.is_call and any(stored and stored.id is None for stored in needed):
        raise ValueError(f"{op.name} with a tensor that has no elements")


def _tensors(entries: Any) -> dict[str, Stored]:
    return {name: _stored(entry) for name, entry in typed(entries, dict).items()}


def _stored(entry: dict[str, Any]) -> Stored:
    shape = tuple(typed(size, int) for size in entry["shape"])
    stored = Stored(None if entry["id"] is None else typed(entry["id"], str), entry["dtype"], shape)
    if stored.dtype not in (*FLOATS, *INTEGERS, "bool") or min(shape, default=0) < 0:
        raise ValueError(f"a tensor of {stored.dtype} and shape {shape}")
    return stored


def _summary(index: dict[str, Any]) -> Summary:
    accuracy, outside = typed(index["accuracy"], list), index["outside"]
    if not set(accuracy) <= set(ACCURACIES):
        raise ValueError(f"the accuracy {accuracy}")
    if outside is not None:
        outside = {name: typed(count, int) for name, count in typed(outside, dict).items()}
    unseen = [typed(name, str) for name in typed(index.get("unseen", []), list)]
    producer, traced = typed(index["producer"], str), typed(index["traced"], int)
    return Summary(producer, accuracy, outside, traced, unseen)


def _layer(value: Any) -> str | None:
    return None if value is None else typed(value, str)


def typed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} in place of {kind.__name__}")
    return value
