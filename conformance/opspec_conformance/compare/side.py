"""One trace as a graph: its calls' names, and which call feeds which."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import takewhile

from opspec.files import InputError
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.inputs import Role
from opspec.trace.calls import CONSTANT, INPUT, LOSS, OUTPUT, PARAMETER, Node, Stored
from opspec.trace.reader import TraceFile

_SAMPLE, _SAMPLED = 1 << 13, 1 << 17


def _with_role(call: Node, role: Role) -> dict[str, Stored]:
    if call.op not in OPS:
        return {}
    return {name: x for name, x in call.inputs.items() if call.spec.input[name].role is role}


def flowing(call: Node) -> dict[str, Stored]:
    """The inputs that flow through the model. An op with no activation looks up its indices."""
    if call.op == OUTPUT:
        return call.outputs
    return _with_role(call, Role.ACTIVATION) or _with_role(call, Role.INDEX)


def held(call: Node) -> list[str]:
    """The names of the other inputs, present or not."""
    names = call.spec.inputs if call.op in OPS else ()
    return [name for name in names if name not in flowing(call)]


def weight_of(call: Node) -> Stored | None:
    """The op's first parameter, if the call has it."""
    names = call.spec.parameters if call.op in OPS else ()
    return call.inputs.get(names[0]) if names else None


def is_weighted(call: Node) -> bool:
    return weight_of(call) is not None


def keeps_state(call: Node) -> bool:
    return bool(_with_role(call, Role.STATE))


@dataclass
class Route:
    """How a tensor reached a call: from `origin`, through calls that the other side lacks."""

    origin: Node | None
    unpaired: list[Node]
    through_outside: bool


class Side:
    def __init__(self, label: str, trace: TraceFile) -> None:
        self.label, self.trace = label, trace
        # Evenly spaced elements of each large tensor that was read, to spare reading it again.
        self.samples: dict[str | None, Array] = {}
        self.entries = _as_format_1(trace)
        self.calls = [call for call in self.entries if call.op in OPS]
        self.judged = [node for node in trace.nodes if node.is_call]
        if not self.judged:
            why = "; its calls ran inside a compiled graph" if trace.summary.traced else ""
            raise InputError(f"{trace.path} holds no call of a spec op{why}: nothing to check")
        # The calls to align. A reshape keeps its input's id, so the graph passes through it.
        self.steps: list[Node] = []
        self.children: dict[Node | None, list[Node]] = defaultdict(list)
        # For each step: its pass through the model, its op, and its number among that op's calls.
        self.turn: dict[Node, tuple[int, str, int]] = {}
        self._feeders: dict[tuple[Node, str], tuple[Node | None, bool]] = {}
        self._makers: dict[str | None, Node] = {}
        self._guesses: dict[str | None, list[Node | None]] = {}
        self._untaken: list[Node] = []
        self._latest: Node | None = None
        self._names = _names(trace.nodes)
        self._position = {call: number for number, call in enumerate(trace.nodes)}
        self._entry = {call: number for number, call in enumerate(self.entries)}
        self._link()

    def __str__(self) -> str:
        return f"{self.trace.path} ({self.trace.summary.producer})"

    def load(self, stored: Stored) -> Array:
        return self._sampled(stored, self.trace.load(stored))

    def call(self, node: Node) -> Call:
        call = self.trace.call(node)
        if node.grad is not None and call.grad is not None:
            self._sampled(node.grad, call.grad)
        return call

    def _sampled(self, stored: Stored, array: Array) -> Array:
        if array.size > _SAMPLED and stored.id not in self.samples:
            self.samples[stored.id] = array.ravel()[:: array.size // _SAMPLE | 1].copy()
        return array

    @property
    def is_graph(self) -> bool:
        """Whether the trace holds all that ran, and not just the calls of the ops."""
        return self.trace.format > 1 and self.trace.summary.outside is not None

    def name(self, call: Node | None) -> str:
        return "the input" if call is None else self._names[call]

    def position(self, call: Node) -> int:
        return self._position[call]

    def add_output(self, last: Node) -> Node:
        """Treat a call's result as the model's, in a trace that does not say what that is."""
        call = Node(OUTPUT, "", outputs={"y": last.outputs["y"]})
        self._names[call], self._position[call] = "the last result", self._position[last] + 1
        self._entry[call] = self._entry[last] + 1
        self._add_step(call)
        return call

    def route(self, call: Node, name: str, paired: Container[Node]) -> Route:
        origin, outside = self._feeders[call, name]
        unpaired: list[Node] = []
        while origin is not None and origin.op != INPUT and origin not in paired:
            unpaired.insert(0, origin)
            origin, further = self._feeders[origin, next(iter(flowing(origin)))]
            outside |= further
        return Route(origin, unpaired, outside)

    def model_inputs(self, route: Route) -> list[Stored]:
        """The recorded inputs of the model that a route may start from."""
        if route.origin is None or not route.through_outside:
            return [] if route.origin is None else [route.origin.outputs["y"]]
        earlier = reversed(self.entries[: self._entry[route.origin] + 1])
        return [call.outputs["y"] for call in takewhile(lambda call: call.op == INPUT, earlier)]

    def outside_code(self, route: Route, call: Node) -> list[tuple[str, str | None]]:
        """The functions outside the spec that ran just before a call, or before its route."""
        found: list[tuple[str, str | None]] = []
        start = -1 if route.origin is None else self._entry[route.origin]
        for entry in self.entries[start + 1 : self._entry[call] + 1]:
            found += entry.after
        return found

    def descendants(
        self, call: Node | None, paired: Container[Node], depth: int
    ) -> Iterator[tuple[int, Node]]:
        """Calls downstream with their distance, going no further than a paired one."""
        level = [call]
        for distance in range(depth):
            found = list(dict.fromkeys(c for parent in level for c in self.children[parent]))
            yield from ((distance, child) for child in found)
            level = [child for child in found if child not in paired]

    def _link(self) -> None:
        counts: Counter[str] = Counter()
        has_inputs = any(call.op == INPUT for call in self.entries)
        passes = 0
        for call in self.entries:
            ended = self._latest is not None and self._latest.op == LOSS
            if counts and (call.op == INPUT if has_inputs else ended):
                passes, counts = passes + 1, Counter()
                self._latest, self._untaken, self._guesses = None, [], {}
            if call.op == INPUT:
                self._latest = self._makers[call.outputs["y"].id] = call
            elif call.op != "reshape":
                self._add_step(call)
                counts[call.op] += 1
                self.turn[call] = (passes, call.op, counts[call.op])

    def _add_step(self, call: Node) -> None:
        for name, stored in flowing(call).items():
            maker = self._makers.get(stored.id)
            if maker is None and stored.id not in self._guesses:
                # Code outside the spec made it, most likely from the results that no call took.
                guess = [self._latest, *(c for c in self._untaken if c is not self._latest)]
                self._guesses[stored.id], self._untaken = guess, []
            feeders = self._guesses[stored.id] if maker is None else [maker]
            self._untaken = [other for other in self._untaken if other is not maker]
            self._feeders[call, name] = (feeders[0], maker is None)
            for feeder in feeders:
                self.children[None if feeder is None or feeder.op == INPUT else feeder].append(call)
        self.steps.append(call)
        if call.op != OUTPUT:
            self._latest = self._makers[call.outputs["y"].id] = call
            self._untaken.append(call)


def _as_format_1(trace: TraceFile) -> list[Node]:
    """The ops, inputs and outputs. Whatever else ran is noted on the next of those."""
    entries: list[Node] = []
    between: list[tuple[str, str | None]] = []
    for node in trace.nodes:
        if node.op in (INPUT, OUTPUT) or (node.op in OPS and node.is_call and not node.arguments):
            node.after, between = node.after or between, []
            entries.append(node)
        elif node.op not in (PARAMETER, CONSTANT) and node.outputs and node.function:
            note = node.function, node.layer
            between += [note] * (between[-1:] != [note])
    return entries


def _names(nodes: list[Node]) -> dict[Node, str]:
    """A layer's path, with the op where the layer is not simply that op."""
    calls = [node for node in nodes if node.is_call or node.op in (INPUT, OUTPUT)]
    ops: dict[str | None, set[str]] = defaultdict(set)
    for call in calls:
        if call.outputs["y"].dtype in FLOATS:  # a norm also counts its batches
            ops[call.layer].add(call.title)
    parents = {
        layer[:end] for layer in ops if layer for end in range(len(layer)) if layer[end] == "."
    }
    counts: Counter[str] = Counter()
    names = {}
    for call in calls:
        counts[call.title] += 1
        if not call.is_call:
            names[call] = f"the {call.op}"
        elif not call.layer:
            names[call] = f"{call.title} #{counts[call.title]}"
        elif ops[call.layer] != {call.title} or call.layer in parents:
            names[call] = f"{call.layer} [{call.title}]"
        else:
            names[call] = call.layer
    return names
