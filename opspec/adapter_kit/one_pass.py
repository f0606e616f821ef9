"""Judge one pass of a graph mode by the bound that is propagated through the eager pass."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from opspec.adapter_kit.blame import place_of
from opspec.adapter_kit.findings import Findings, Sides, with_spelled_gradients
from opspec.adapter_kit.replica import Arrays, Kind, Label, Pass, Replica
from opspec.graph.judging import Judged
from opspec.graph.symbols import Symbol
from opspec.spec.distances import same_bits
from opspec.spec.dtypes import FORMATS, HALVES
from opspec.spec.op import describe
from opspec.trace.bounded import Bounded
from opspec.trace.calls import INPUT, OUTPUT, PARAMETER, Node
from opspec.trace.program import Program

_ENDS = (Kind.OUTPUT, Kind.BUFFER, Kind.WRITTEN)
_FORWARD = (Kind.TAPPED, *_ENDS)
_BACKWARD = (Kind.TAPPED_GRADIENT, Kind.GRADIENT)
TAPS = (Kind.TAPPED, Kind.TAPPED_GRADIENT)
# Correct modes are about as far from the exact result. This only decides where to look closer.
_FURTHER = 8
# Within this factor, two errors may have one cause. The layers then settle it, or nothing does.
_ALIKE = 4


class OnePass:
    """`before` is an eager replica in the state from which the `graph` arrays were computed.

    With `probes`, each layer is judged on the graph mode's own inputs and incoming gradients, and
    eager mode runs it on those too. With a `half` type, the graph mode may hold any value in it.
    """

    def __init__(
        self, before: Replica, step: Pass, graph: Arrays, probes: Any, half: str | None
    ) -> None:
        self._before, self._step, self._probes, self._half = before, step, probes, half
        self._incoming = {key: x for key, x in graph.items() if key.kind is Kind.INCOMING}
        self._cuts: Arrays = {}
        eager = self._rerun(self._copy())
        given = {key: x for key, x in graph.items() if key.kind in (*_FORWARD, *_BACKWARD)}
        self._odd = _taps_of_one_mode(eager, given)
        if self._odd:
            self._probes = {name: x for name, x in probes.items() if _place(name) not in self._odd}
        self._eager, self._graph = self._common(eager), self._common(given)
        # One mode may give zeros for a gradient that the other never reaches.
        _fill(self._eager, like=self._graph)
        _fill(self._graph, like=self._eager)
        for key, x in self._graph.items():
            if x.dtype.name == half and key in self._eager:
                self._graph[key] = x.astype(self._eager[key].dtype)
        # Whether a fault may hide within the bound of the whole pass.
        self.is_blunt = False
        self._nodes: Sequence[Node] = ()

    def findings(self) -> Findings[Label]:
        if misfits := self._misfits():
            return Findings(faults=misfits)
        if self._probes:
            self._cuts = {key: x for key, x in self._graph.items() if key.kind is Kind.TAPPED}
            eager = self._rerun(self._copy())
            _fill(eager, like=self._eager)
            self._eager = {key: eager[key] for key in self._eager}
        return with_spelled_gradients(lambda spells: [self._attempt(spells)])[0]

    def place_of(self, label: Label) -> str:
        """Where a tensor was made, in words. Call `findings` first."""
        if label.kind not in TAPS:
            return str(label)
        return place_of(label, self._nodes, list(self._probes), self._odd)

    def _attempt(self, spells_gradients: bool) -> Findings[Label]:
        found: Findings[Label] = Findings()
        same = [key for key, x in self._eager.items() if same_bits(x, self._graph[key])]
        found.shares = dict.fromkeys(same, 0.0)
        written = [key.name for key in self._eager if key.kind is Kind.WRITTEN]
        trace = self._copy().record(self._step, self._probes, spells_gradients, written)
        self._program, self._accuracy = Program.of(trace), trace._summary.accuracy
        self._nodes = self._program.nodes
        self.is_blunt = any(x.dtype in HALVES for x in self._program.links) or bool(self._half)
        if len(same) == len(self._eager):
            return found
        blind, (graph, eager) = self._judged(self._graph, self._eager)
        self.is_blunt |= any(_is_further(x, eager[key]) for key, x in graph.items())
        for key in [key for key in self._eager if key not in found.shares]:
            sides = Sides(self._graph[key], self._eager[key], graph.get(key), eager.get(key))
            cause = blind.get(key)
            if not cause and key in graph and self._err_alike(key, graph[key], eager[key]):
                cause = "a kernel that loses as many digits in eager mode"
            found.add(key, sides, lambda: self._wide, cause, key.kind in _BACKWARD)
        return found

    def _err_alike(self, key: Label, graph: Judged, eager: Judged) -> bool:
        """Both modes may call a kernel that is itself outside the bound, as one with a half sum."""
        if not graph.is_wrong or graph.distance > _ALIKE * eager.distance:
            return False
        is_outside = eager.is_wrong or (self._probes is None and _ALIKE * eager.share > 1)
        wide = self._wide.get(key) if is_outside else None
        return is_outside and (wide is None or not replace(eager, actual=wide).is_wrong)

    def _common(self, arrays: Arrays) -> Arrays:
        """A tapped layer gets a copy of its input, so what it writes there is lost."""
        if self._probes is not None:
            arrays = {k: x for k, x in arrays.items() if k.kind is not Kind.WRITTEN}
        return {k: x for k, x in arrays.items() if k.kind not in TAPS or k.name in self._probes}

    @cached_property
    def _wide(self) -> Arrays:
        try:
            return self._rerun(self._copy(in_float64=True))
        except (RuntimeError, TypeError, ValueError):  # the model does not run in float64
            return {}

    def _copy(self, in_float64: bool = False) -> Replica:
        return self._before.eager_copy(tapped=self._probes is not None, in_float64=in_float64)

    def _rerun(self, replica: Replica) -> Arrays:
        arrays, incoming = replica.forward(self._step, self._probes, self._cuts), self._incoming
        if self._cuts:
            sent = {k: x for k, x in self._graph.items() if k.kind is Kind.TAPPED_GRADIENT}
            incoming = incoming | sent
        return arrays | (replica.backward(incoming) if self._step.training else {})

    def _misfits(self) -> dict[Label, list[str]]:
        def form(arrays: Arrays, key: Label) -> str:
            info = describe(arrays.get(key))
            text = f"{info.dtype}{list(info.shape)}" if info else "nothing"
            return f"writes {text} to it" if key.kind is Kind.WRITTEN else f"gives {text}"

        forms = {k: (form(self._graph, k), form(self._eager, k)) for k in self._eager | self._graph}
        return {
            key: [f"the graph {graph}, and eager mode {eager}"]
            for key, (graph, eager) in forms.items()
            if graph != eager
        }

    def _judged(self, *sides: Arrays) -> tuple[dict[Label, str], list[dict[Label, Judged]]]:
        """At each tap, the graph goes on from the first side's values and gradients."""
        program, arrays = self._program, sides[0]
        outputs = {node.name: x for node, x in program.of_kind(OUTPUT).items()}
        ends = [key for key in self._eager if key.kind in _ENDS]
        results = {key: outputs[str(n)] for n, key in enumerate(ends) if str(n) in outputs}
        gradients = {
            Label(Kind.GRADIENT, node.name.removeprefix("model.")): x
            for node, x in program.of_kind(PARAMETER).items()
        }
        grads = {Label(Kind.OUTPUT, key.name): x for key, x in self._incoming.items()}
        cuts = {}
        for name, (before, after) in self._taps().items():
            value, gradient = Label(Kind.TAPPED, name), Label(Kind.TAPPED_GRADIENT, name)
            results[value], gradients[gradient], cuts[after] = before, after, arrays[value]
            grads |= {value: arrays[gradient]} if gradient in arrays else {}
        gradients = {key: x for key, x in gradients.items() if key in arrays}
        bounded = Bounded(program, results, gradients, cuts, same_draws=True, half=self._half)
        return bounded.blind, bounded.judge(sides, grads, self._accuracy)

    def _taps(self) -> Mapping[str, tuple[Symbol, Symbol]]:
        """The value before and after each probe is added."""
        inputs = {node.name: x for node, x in self._program.of_kind(INPUT).items()}
        names = {inputs.get(f"1.{n}"): name for n, name in enumerate(self._probes or ())}
        return {
            names[x.inputs[1]]: (x.inputs[0], x)
            for x in self._program.links
            if len(x.inputs) == 2 and x.inputs[0] and x.inputs[1] and x.inputs[1] in names
        }


def _fill(arrays: Arrays, like: Arrays) -> None:
    lacking = [key for key in like if key.kind in _BACKWARD and key not in arrays]
    arrays |= {key: np.zeros_like(like[key]) for key in lacking}


def _is_further(graph: Judged, eager: Judged) -> bool:
    number = FORMATS.get(graph.expected.dtype)
    return number is not None and graph.distance > _FURTHER * max(eager.distance, number.u)


def _taps_of_one_mode(eager: Arrays, graph: Arrays) -> set[str]:
    """A model may call a layer in one mode, and do its work itself in the other."""
    return {_place(key.name) for key in eager.keys() ^ graph.keys() if key.kind is Kind.TAPPED}


def _place(tap: str) -> str:
    return tap.partition(" (")[0]
