"""Run a graph node by node, and through every branch and loop in it."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from opspec.errors import SpecError
from opspec.files import InputError
from opspec.graph.spelling import NotSpelled
from opspec.graph.symbols import Symbol, constant
from opspec.runtime.frameworks import READABLE
from opspec.spec.dtypes import FLOATS
from opspec.trace.builder import Origin
from opspec.trace.calls import OPAQUE, PARAMETER, RANDOM
from opspec.trace.transcript import Transcript
from opspec_onnxruntime.recorder import control
from opspec_onnxruntime.recorder.functions import constant_of, spell
from opspec_onnxruntime.recorder.model_file import ModelFile, domain_of, subgraphs, weights_of
from opspec_onnxruntime.recorder.nodes.call import attributes_of
from opspec_onnxruntime.recorder.places import Places, source_of
from opspec_onnxruntime.recorder.sessions import Sessions

# A value is a symbol whose elements the trace holds, an array that no input can change, a list of
# these for a sequence, or what a trace cannot hold.
Scope = MutableMapping[str, Any]

_DRAWS = ("Random", "Bernoulli", "Multinomial")


class Foreign:
    """Such as text or 8-bit floats. `sources` are the last symbols on the way to it."""

    def __init__(self, value: Any, sources: list[Symbol]) -> None:
        self.value, self.sources = value, sources


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in READABLE


class Interpreter:
    def __init__(self, file: ModelFile, sessions: Sessions, transcript: Transcript) -> None:
        self._file, self._sessions, self._transcript = file, sessions, transcript
        self._places = Places(weights_of(file.graph))
        self._weights: dict[str, Any] = {}
        self._parameters: set[Symbol] = set()

    def take_weights(self) -> None:
        self._weights = self._weights_of(self._file.graph)

    def _weights_of(self, graph: GraphProto) -> dict[str, Any]:
        """A floating tensor is a parameter. Single numbers, sizes and indices are constants."""
        found: dict[str, Any] = {}
        for name, tensor in weights_of(graph).items():
            found[name] = array = self._file.array(tensor)
            if array.dtype.name in FLOATS and array.ndim and array.size and name in self._file.used:
                found[name] = self._transcript.leaf(PARAMETER, array, Origin(""), name)
                self._parameters.add(found[name])
        return found

    def run(
        self, graph: GraphProto, given: Mapping[str, Any], outer: Scope | None = None
    ) -> list[Any]:
        weights = self._weights if outer is None else self._weights_of(graph)
        scope = ChainMap[str, Any](dict(given), weights, outer or {})
        for node in _sorted(graph, scope, self._file):
            inputs = [scope[name] if name else None for name in node.input]
            results = self._results(node, inputs, scope)
            scope.update((name, y) for name, y in zip(node.output, results, strict=False) if name)
        return [scope[output.name] for output in graph.output]

    def read(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.read, value))
        if isinstance(value, Foreign):
            return value.value
        return self._transcript.load(value) if isinstance(value, Symbol) else value

    def _results(self, node: NodeProto, inputs: list[Any], scope: Scope) -> list[Any]:
        kind = "" if domain_of(node) else node.op_type
        if kind == "Identity":
            return inputs
        is_old_scan = kind == "Scan" and self._file.opsets[""] < 9  # it has a batch axis
        if kind in control.HANDLERS and not is_old_scan:
            flow = control.Flow(
                node,
                self.read,
                partial(self.run, outer=scope),
                self._transcript,
                self._origin(node),
            )
            return control.HANDLERS[kind](flow, *inputs)
        if (
            known := constant_of(node, self._file, self.read(inputs[0]) if inputs else None)
        ) is not None:
            return [known]
        named = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
        named |= {name: scope[name] for name in _captured(node)}
        fixed = [k for k, x in named.items() if is_tensor(x) or self._is_parameter(x)]
        arrays = {name: self.read(x) for name, x in named.items()}
        results = self._sessions.run_node(node, arrays, fixed, self._file.opsets)
        tensors = [*named.values(), *(y for y in results if y is not None)]
        is_whole = all(is_tensor(x) and x.dtype.name not in FLOATS for x in tensors)
        if is_whole and not node.op_type.startswith(_DRAWS):  # arithmetic on sizes
            return results
        return self._recorded(node, named, arrays, results)

    def _is_parameter(self, value: Any) -> bool:
        return isinstance(value, Symbol) and value in self._parameters

    def _recorded(
        self, node: NodeProto, named: dict[str, Any], arrays: dict[str, Any], results: list[Any]
    ) -> list[Any]:
        origin, found = self._origin(node), dict[int, Any]()
        wanted = [n for n, name in enumerate(node.output) if name and name in self._file.used]
        with suppress(NotSpelled, SpecError):
            if not all(isinstance(x, Symbol) or is_tensor(x) for x in named.values()):
                raise NotSpelled
            symbols = {k: x if isinstance(x, Symbol) else constant(x) for k, x in named.items()}
            spelled = spell(node, symbols, arrays, results, self._file, self._sessions)
            known = {n: y for n, y in enumerate(spelled) if y and n in wanted}
            varied = [x for x in named.values() if isinstance(x, Symbol)]
            arguments = {f"x{n}": x for n, x in enumerate(varied)}
            pairs = self._transcript.computed(
                origin, arguments, [*known.values()], [results[n] for n in known]
            )
            found = {n: symbol for n, (symbol, _) in zip(known, pairs, strict=True)}
        if rest := [n for n in wanted if n not in found]:
            opaque = self._opaque(node, origin, list(named.values()), [results[n] for n in rest])
            found |= dict(zip(rest, opaque, strict=True))
        return [found.get(number) for number in range(len(results))]

    def _opaque(
        self, node: NodeProto, origin: Origin, inputs: list[Any], results: list[Any]
    ) -> list[Any]:
        sources = _symbols(inputs)
        groups = [y if isinstance(y, list) else [y] for y in results]
        tensors = [y for group in groups for y in group if is_tensor(y)]
        if not tensors:
            return [Foreign(y, sources) for y in results]
        kind = RANDOM if node.op_type.startswith(_DRAWS) else OPAQUE
        feeds = {f"x{n}": x for n, x in enumerate(sources if kind == OPAQUE else ())}
        attrs = {key: f"{x!s:.200}" for key, x in attributes_of(node).items()}
        symbols = iter(self._transcript.opaque(origin, feeds, tensors, attrs, kind))
        held = [[next(symbols) if is_tensor(y) else Foreign(y, sources) for y in x] for x in groups]
        return [x if isinstance(y, list) else x[0] for x, y in zip(held, results, strict=True)]

    def _origin(self, node: NodeProto) -> Origin:
        return Origin(self._places.layer(node), source_of(node), node.op_type)


def _symbols(value: Any) -> list[Symbol]:
    if isinstance(value, list):
        return [symbol for item in value for symbol in _symbols(item)]
    if isinstance(value, Foreign):
        return value.sources
    return [value] if isinstance(value, Symbol) else [constant(value)] if is_tensor(value) else []


def _captured(node: NodeProto) -> set[str]:
    """The names that a node's own graphs take from the one around it."""
    names: set[str] = set()
    for graph in subgraphs(node).values():
        own = {*(x.name for x in graph.input), *weights_of(graph)}
        own.update(name for inner in graph.node for name in inner.output)
        taken = {name for inner in graph.node for name in (*inner.input, *_captured(inner))}
        names |= (taken | {y.name for y in graph.output}) - own - {""}
    return names


def _sorted(graph: GraphProto, scope: Scope, file: ModelFile) -> list[NodeProto]:
    """Each node after those that feed it. Some tools do not write them so."""
    ready, order, waiting = {*scope, ""}, [], list(graph.node)
    while waiting:
        later = []
        for node in waiting:
            if ready.issuperset({*node.input, *_captured(node)}):
                order.append(node)
                ready.update(node.output)
            else:
                later.append(node)
        if len(later) == len(waiting):
            raise InputError(f"{file.path} is damaged: nothing makes an input of {later[0].name!r}")
        waiting = later
    return order
