"""Whether a model computes the same eagerly and as a graph. Each framework supplies a `Replica`."""

import pickle
import random
import reprlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opspec.adapter_kit.findings import Findings
from opspec.adapter_kit.one_pass import TAPS, OnePass
from opspec.adapter_kit.replica import Arrays, Kind, Label, Pass, Replica
from opspec.spec.distances import same_bits

_MOST_LISTED = 5
# Python numbers that are further apart than this share are suspect.
_FAR_NUMBER = 1 / 16


@dataclass(frozen=True)
class Agreement:
    """How the modes agreed: `check` is "bit for bit" or "float64", over so many `tensors`.

    With "float64", the graph mode is within rounding of the model's exact results. `undecided`
    names the tensors that could not be judged, and `graph_breaks` what ran outside the graph.
    """

    check: str
    steps: int
    tensors: int
    undecided: tuple[str, ...] = ()
    graph_breaks: tuple[str, ...] = ()


class Modes(NamedTuple):
    """What a framework's users call its two modes, and how to get a replica in each."""

    eager: str
    graph: str
    new_eager: Callable[[], Replica]
    new_graph: Callable[[bool], Replica]  # with its layers tapped, or not
    # A half type that the model asks for, and that only the graph mode uses.
    graph_narrows_to: str | None = None


@dataclass
class _Differing:
    """A pass whose bits differ. `open_arrays` are the graph mode's, where `whole` is undecided."""

    step: Pass
    whole: Findings[Label]
    open_arrays: Arrays
    is_blunt: bool
    # The outputs that are Python's own values, which no tap sees.
    numbers: list[Label]
    by_layer: Findings[Label] = field(default_factory=Findings)
    # Where the first fault and the first suspect of `by_layer` were made, in words.
    places: dict[Label, str] = field(default_factory=dict)
    # The graph breaks that the taps caused.
    new_breaks: Sequence[str] = ()

    @property
    def needs_layers(self) -> bool:
        return bool(self.whole.faults or self.whole.undecided or self.is_blunt)

    def settle(self, tapped: Arrays) -> None:
        """A tensor is right if a run in which each layer is right gives the same bits."""
        if any(key.kind in TAPS for key in self.by_layer.undecided):
            return
        for key, array in self.open_arrays.items():
            if key in self.by_layer.shares and key in tapped and same_bits(array, tapped[key]):
                self.whole.shares[key] = self.by_layer.shares[key]
                self.whole.suspected.pop(key, None)
                del self.whole.undecided[key]


@dataclass
class _Comparison:
    equal_tensors: int = 0
    differing: list[_Differing] = field(default_factory=list)
    changing_state: list[str] = field(default_factory=list)
    graph_breaks: Sequence[str] = ()


def assert_agreement(modes: Modes, passes: Sequence[Pass], strict: bool) -> Agreement:
    """Compare bit for bit. If bits differ, the propagated bound tells rounding from a fault."""
    __tracebackhide__ = True
    found, note = _compare(modes, passes), ""
    try:
        _compare_layers(modes, passes, found)
    except Exception as error:  # each compiler has its own ways to refuse a hook
        note = f"its layers could not be watched ({type(error).__name__})"
    for one in found.differing:
        if one.whole.faults or one.by_layer.faults:
            raise AssertionError(_report(modes, found, one, note))
        for judged in (one.by_layer, one.whole):
            for first in judged.suspected:
                headline = f"undecided: {modes.graph} is far from {modes.eager} {one.step.when}"
                where = f"first in {one.places.get(first, first)}: {judged.undecided[first]}"
                raise AssertionError(f"{headline}, {where}")
    if note:
        warnings.warn(f"{modes.graph} was judged only as a whole, as {note}", stacklevel=3)
    reasons = {str(key): x for one in found.differing for key, x in one.whole.undecided.items()}
    return Agreement(
        "float64" if found.differing else "bit for bit",
        len(passes) - passes[0].training,
        found.equal_tensors + sum(len(one.whole.shares) for one in found.differing),
        named_undecided(modes.graph, reasons, strict),
        tuple(found.graph_breaks),
    )


def named_undecided(mode: str, reasons: Mapping[str, str], strict: bool) -> tuple[str, ...]:
    """Warn of these tensors, or with `strict` raise."""
    __tracebackhide__ = True
    lines = [f"{name}: {reason}" for name, reason in reasons.items()]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more"]
    text = "\n  ".join(
        [f"undecided: {mode} gives other bits, which could not be judged in", *lines]
    )
    if reasons and strict:
        raise AssertionError(text)
    if reasons:
        warnings.warn(text, stacklevel=4)
    return tuple(reasons)


def passes_of(batches: Iterable[Any], trains: bool) -> list[Pass]:
    """One for each batch, and after training one in eval mode."""
    pairs = [b if trains or _is_pair(b) else (b, None) for b in batches]
    if not pairs or not all(map(_is_pair, pairs)):
        raise ValueError("batches holds at least one (inputs, target) pair, and nothing else")
    steps = [Pass(f"at step {n}", x, y, n, trains) for n, (x, y) in enumerate(pairs, 1)]
    return steps + [steps[0]._replace(when="in eval mode", seed=0, training=False)] * trains


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, (tuple, list)) and len(batch) == 2


def _run(replica: Replica, step: Pass, probes: Any = None) -> Arrays:
    arrays = replica.forward(step, probes)
    arrays |= replica.loss(step)
    if step.training:
        arrays |= replica.backward({k: x for k, x in arrays.items() if k.kind is Kind.INCOMING})
        arrays |= replica.update()
    return arrays


def _require_finite(arrays: Arrays, where: str) -> None:
    __tracebackhide__ = True
    for name, value in arrays.items():
        may_be_mask = name.kind in (Kind.OUTPUT, Kind.BUFFER, Kind.WRITTEN)
        if np.isnan(value).any() or (np.isinf(value).any() and not may_be_mask):
            raise AssertionError(f"{name} holds NaN or an infinity {where}")


def _compare(modes: Modes, passes: Sequence[Pass]) -> _Comparison:
    """Once bits differ, each pass starts from the graph mode's state, so that none drifts."""
    __tracebackhide__ = True
    eager, graph, found = modes.new_eager(), modes.new_graph(False), _Comparison()
    for step in passes:
        if found.differing:
            eager.load(graph)
        before, state = eager.eager_copy(), _python_state(eager)
        plain = _run(eager, step)
        after = _python_state(eager)
        found.changing_state += [key for key in state if after.get(key) != state[key]]
        _require_finite(plain, f"{step.when}, in {modes.eager}")
        arrays = _run(graph, step)
        found.graph_breaks = graph.graph_breaks
        if found.differing:  # the two optimisers have had other gradients since
            plain = {
                key: arrays.get(key, x) if key.kind is Kind.UPDATED else x
                for key, x in plain.items()
            }
        is_equal = arrays.keys() == plain.keys()
        is_equal = is_equal and all(same_bits(x, plain[key]) for key, x in arrays.items())
        if is_equal and repr(graph.numbers) == repr(eager.numbers):
            found.equal_tensors += sum(key.kind is not Kind.INCOMING for key in arrays)
            continue
        one = OnePass(before, step, arrays, None, modes.graph_narrows_to)
        judged = one.findings()
        _add_numbers(judged, graph.numbers, eager.numbers, is_equal)
        kept = {key: arrays[key] for key in judged.undecided if key in arrays}
        numbers = [Label(Kind.OUTPUT, name) for name in (*graph.numbers, *eager.numbers)]
        found.differing.append(_Differing(step, judged, kept, one.is_blunt, numbers))
        if judged.faults:
            break
        if not judged.suspected:
            _require_finite(arrays, f"{step.when}, in {modes.graph}")
    return found


def _add_numbers(
    found: Findings[Label], graph: Mapping[str, Any], eager: Mapping[str, Any], is_equal: bool
) -> None:
    """A Python number has no bound. Unless all tensors are equal, even a count may be rounding."""
    for name in {**eager, **graph}:
        key, ours, theirs = Label(Kind.OUTPUT, name), graph.get(name), eager.get(name)
        if repr(ours) == repr(theirs) or key in found.faults:
            continue
        text = f"the graph gives {reprlib.repr(ours)}, and eager mode gives {reprlib.repr(theirs)}"
        one, other = np.asarray(ours), np.asarray(theirs)
        is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
        if not is_alike or one.dtype.kind not in ("fc" if is_equal else "fcbi"):
            found.faults[key] = [text]
            continue
        found.undecided[key] = f"{text}; a Python number has no bound, so return a tensor"
        if not np.allclose(one, other, _FAR_NUMBER, 0, equal_nan=True):
            found.suspected[key] = text


def _compare_layers(modes: Modes, passes: Sequence[Pass], found: _Comparison) -> None:
    """Run the passes again with a tap at each layer, and judge every layer by itself."""
    wanted, breaks = [x for x in found.differing if x.needs_layers], found.graph_breaks
    if not wanted:
        return
    eager, graph = modes.new_eager(), modes.new_graph(True)
    for step in passes:
        eager.load(graph)
        if not (probes := eager.eager_copy(tapped=True).new_probes(step)):
            return
        arrays = _run(graph, step, probes)
        if step is wanted[0].step:
            one = wanted.pop(0)
            watched = OnePass(eager, step, arrays, probes, modes.graph_narrows_to)
            one.by_layer = watched.findings()
            named = [*one.by_layer.faults][:1] + [*one.by_layer.suspected][:1]
            one.places = {key: watched.place_of(key) for key in named}
            one.new_breaks = [x for x in graph.graph_breaks if x not in breaks]
            if one.by_layer.faults:
                return
            one.settle(arrays)
        if not wanted:
            return
        _run(eager, step)


def _python_state(replica: Replica) -> dict[str, Any]:
    """What a model may change as it runs, and a compiler may take for a constant."""
    state: dict[str, Any] = {
        f"the attribute {f'{path}.' * bool(path)}{name}": value
        for path, layer in replica.layers()
        for name, value in vars(layer).items()
        if isinstance(value, (bool, int, float, str)) and name != "training" and value == value
    }
    numpy_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    return state | {"Python's random state": random.getstate(), "NumPy's random state": numpy_state}


def _report(modes: Modes, found: _Comparison, one: _Differing, note: str) -> str:
    whole, by_layer = one.whole.faults, one.by_layer.faults
    first, lines = next(iter((by_layer or whole).items()))
    lines = [*lines]
    if whole and (shown := next(iter(whole))) != first:
        lines.append(f"with no layer watched, it shows in {shown}")
    elif not by_layer and first.kind is not Kind.WRITTEN and first not in one.numbers:
        if one.new_breaks:
            note = f"watching its layers broke the graph, so none is named: {one.new_breaks[0]}"
        lines.append(note or "no single layer is wrong when each is watched, which stops fusion")
    # The graph is built at the first step, from the state of that step.
    state = ", ".join(list(dict.fromkeys(found.changing_state))[:_MOST_LISTED])
    if state and one.step.seed > 1:
        lines.append(f"the model changes {state} as it runs, which a graph may have frozen")
    lines += [f"graph break: {reason}" for reason in found.graph_breaks]
    headline = f"{modes.graph} differs from {modes.eager} {one.step.when}, first in"
    return "\n  ".join(
        [f"{headline} {one.places.get(first, first)}. This is not rounding.", *lines]
    )
