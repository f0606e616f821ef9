"""Hold another implementation's arrays against the propagated bound of a recorded run."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from opspec.graph.judging import Judged, judge
from opspec.graph.replay import Graph
from opspec.graph.spelling import cast
from opspec.graph.symbols import Symbol, apply, in_order
from opspec.spec.dtypes import FLOATS, INTEGERS, Array
from opspec.spec.inputs import Input, Role
from opspec.spec.op import Op, TensorInfo
from opspec.trace.calls import CONSTANT, KINDS, OPAQUE, RANDOM, Link
from opspec.trace.program import Program

K = TypeVar("K", bound=Hashable)
# A constant with no more significant bits, such as 0.5 or 6, is taken to be meant exactly.
_SHORT_BITS = 4


class Bounded(Generic[K]):
    """The `results` of a program, and the `gradients` of some of its values, by any keys.

    The graph goes on from the given array at each of `cuts`, so that errors do not pile up.
    With a `half` type, any float32 value may be held in it. This changes the program's symbols.
    `blind` has the tensors that depend on something which the graph cannot follow, and its name.
    Their bound leaves that out, so it can prove a result right, but never wrong.
    """

    def __init__(
        self,
        program: Program,
        results: Mapping[K, Symbol],
        gradients: Mapping[K, Symbol] | None = None,
        cuts: Mapping[Symbol, Array] | None = None,
        *,
        same_draws: bool = False,
        half: str | None = None,
    ) -> None:
        self._program, self._cuts = program, cuts or {}
        self.results = {key: _narrowed(_unquantised(x) or x, half) for key, x in results.items()}
        self.gradients = dict(gradients or {})
        _bound_statistics(program)
        _stop_unfollowed(program)
        for call in program.links if half else ():
            call.inputs = tuple(x and _narrowed(x, half) for x in call.inputs)
        forward, backward = _blind_spots(program, self._cuts, same_draws)
        self.blind = {key: forward[x] for key, x in results.items() if x in forward}
        self.blind |= {key: backward[x] for key, x in self.gradients.items() if x in backward}

    def judge(
        self,
        sides: Sequence[Mapping[K, Array]],
        grads: Mapping[K, Array] | None = None,
        accuracy: Sequence[str] = (),
    ) -> list[dict[K, Judged]]:
        """The tensors that each side has. `grads` are the incoming gradients, by result."""
        program, results, grads = self._program, list(self.results.values()), grads or {}
        wanted = list(dict.fromkeys(self.gradients.values())) if grads else []
        reached = in_order([*results, *wanted], self._cuts.__contains__)
        arrays: dict[Symbol, Any] = {
            x: self._cuts[x] if x in self._cuts else program.recorded(x)
            for x in reached
            if x in self._cuts or not x.op
        }
        inexact = [
            x
            for x in (*arrays, *(results if self._cuts else ()))
            if x.dtype in FLOATS and (x in self._cuts or x.op or _is_rounded(program, x, arrays[x]))
        ]
        graph = Graph(results, arrays, [grads.get(key) for key in self.results], wanted, inexact)
        by_symbol = {x: key for key, x in self.gradients.items()}
        keys = [*self.results, *(by_symbol[x] for x in graph.wanted)]
        found = judge(graph, [[side.get(key) for key in keys] for side in sides], accuracy)
        return [{key: x for key, x in zip(keys, side, strict=True) if x} for side in found]


def _narrowed(x: Symbol, half: str | None) -> Symbol:
    return cast(cast(x, half), x.dtype) if half and x.dtype == "float32" else x


def _unquantised(x: Symbol) -> Symbol | None:
    """Integers that are rounded floats, as those floats: one in doubt is then off by little."""
    if not x.op or x.dtype not in INTEGERS or len(x.inputs) != 1 or not (source := x.inputs[0]):
        return None
    if x.op.name == "cast":
        return source if _is_whole(source) else None
    inner = _unquantised(source) if x.op.name in ("reshape", "view", "transpose") else None
    return inner and replace(x, info=TensorInfo(x.shape, inner.dtype), inputs=(inner,))


def _is_whole(x: Symbol) -> bool:
    """Rounded, and then clipped to the integer type's range."""
    name, source = x.op.name if x.op else "", next(filter(None, x.inputs), None)
    return name == "round" or (name == "clip" and source is not None and _is_whole(source))


def _is_rounded(program: Program, leaf: Symbol, array: Array) -> bool:
    """Whether another implementation may hold more digits of this constant."""
    if program.node(leaf).op != CONSTANT or not array.size or (array != array.flat[0]).any():
        return False
    fraction = np.frexp(float(array.flat[0]))[0] * 2**_SHORT_BITS
    return bool(np.isfinite(fraction) and fraction % 1)


def _stop_unfollowed(program: Program) -> None:
    """No gradient passes a call that the framework's autodiff did not follow."""
    for symbol, link in program.links.items():
        if symbol.op and symbol.dtype in FLOATS and not link.node.followed:
            symbol.inputs = tuple(
                apply("detach", x) if x and _is_followed(program, x) else x for x in symbol.inputs
            )


def _is_followed(program: Program, x: Symbol) -> bool:
    return x.dtype in FLOATS and x in program.links and program.node(x).followed


def _blind_spots(
    program: Program, cuts: Collection[Symbol], same_draws: bool
) -> tuple[dict[Symbol, str], dict[Symbol, str]]:
    """The values, and the gradients, that depend on a function outside the graph."""
    forward: dict[Symbol, str] = {}
    backward: dict[Symbol, str] = {}
    read_out: dict[str | None, str] = {}  # by layer: a float in Python may come back as a constant
    steps = []
    for node in program.nodes:
        feeds = [program.symbols[link] for link in node.feeds.values()]
        made = [x for name in node.outputs if (x := program.symbols.get(Link(node, name)))]
        made = [x for x in made if x not in cuts and x not in feeds]
        cause = next((forward[x] for x in feeds if x in forward), None)
        if node.op == OPAQUE and not node.outputs:
            read_out[node.layer] = node.title
        elif node.op == OPAQUE or (node.op == RANDOM and not same_draws):
            cause = node.title
        elif node.op == CONSTANT and made and made[0].dtype in FLOATS:
            cause = read_out.get(node.layer)
        if cause:
            forward |= dict.fromkeys(made, cause)
        steps.append((feeds, made, cause, node.followed))
    for feeds, made, cause, followed in reversed(steps):
        cause = cause or next((backward[x] for x in made if x in backward), None)
        if cause and made and followed:
            backward |= dict.fromkeys(feeds, cause)
    return forward, backward


def _bound_statistics(program: Program) -> None:
    """An updated statistic is a leaf of the program. Here it becomes a call of its own."""
    for symbol, (node, output) in program.links.items():
        if node.op not in KINDS and output != "y" and not symbol.op:
            call = program.symbols[Link(node)]
            symbol.op, symbol.attrs = Statistic(node.spec, output), call.attrs
            symbol.inputs = tuple(x and apply("detach", x) for x in call.inputs)


class Statistic(Op):
    def __init__(self, op: Op, output: str) -> None:
        self._op, self._output = op, output
        takes = tuple(Input(name, "", Role.ACTIVATION) for name in op.inputs)
        vars(self).update(name=f"{op.name}.{output}", takes=takes)
        super().__init__()

    def forward(self, *arrays: Any, **attrs: Any) -> Any:
        return self._op.name_outputs(self._op.forward(*arrays, **attrs))[self._output]

    def forward_error(self, p: Any, _: Array, *arrays: Any, **attrs: Any) -> Any:
        y = self._op.forward(*arrays, **attrs)[0]
        return self._op.name_outputs(self._op.forward_error(p, y, *arrays, **attrs))[self._output]
