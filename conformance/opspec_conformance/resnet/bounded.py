"""Judge by a propagated bound, where the inputs of each call were not seen exactly."""

from collections.abc import Iterator, Sequence

import numpy as np

from opspec.expected import gradient_name, is_gradient
from opspec.graph.judging import Judged, judge
from opspec.graph.replay import Graph, op_of
from opspec.graph.symbols import Symbol, apply
from opspec.graph.wording import fault_lines
from opspec.spec.call import Call
from opspec.spec.distances import distance, norm
from opspec.spec.dtypes import Array
from opspec.spec.op import TensorInfo
from opspec.trace.bounded import Statistic
from opspec_conformance.reporting.text import counted
from opspec_conformance.resnet.data import Batch
from opspec_conformance.resnet.health import fault_at
from opspec_conformance.resnet.network import Network, split_name
from opspec_conformance.resnet.results import EVAL, FLOAT64, Comparison, Fault, Step, describe_step
from opspec_conformance.resnet.training import Arrays, Results, State

WIRING = "the wiring or a whole-graph rewrite, first seen here: each op is right when watched"
_ONE_KINK = 1 / 16  # a few flipped ReLUs move a gradient by percents
_SUSPECT = 4
_NEAR = 2.0**-14  # float32 statistics, logits and losses seldom part by more


def bound_faults(
    pair: Comparison,
    network: Network,
    state: State,
    batch: Batch,
    step: Step,
    results: Results,
    accuracy: Sequence[str],
    watched: Results | None = None,
) -> Iterator[Fault]:
    """The first of `results` that is outside its bound. `state` is as the layers get it.

    `watched` has the same results from a pass that lock-step found right.
    """
    if not results:
        return
    graph, keys = _graph(network, state, batch, step != EVAL)
    (found,) = judge(graph, [[results.get(key) for key in keys]], accuracy)
    dtype, vague, doubt = batch.images.dtype.name, 0, None
    for key, judged in zip(keys, found, strict=True):
        if judged is None:
            continue
        if judged.is_wrong:
            detail = f"in {dtype} with nothing watched, {'; '.join(fault_lines(judged))}"
            yield fault_at(network, key, FLOAT64, step, detail, WIRING)
            return
        if watched and doubt is None and _is_suspect(judged, watched[key]):
            doubt = key, judged.distance
        if judged.is_mostly_free or (judged.passes_zeros and not judged.is_nought):
            vague += 1
        else:
            pair.used(FLOAT64, 1)
    if doubt:
        withhold_pass(pair, *doubt, step)
    if vague:
        pair.not_checked.append(
            f"{counted(vague, f'{dtype} result')} {describe_step(step)} with nothing watched, "
            "which rounding may swamp"
        )


def withhold_pass(pair: Comparison, key: tuple[str, str], gap: float, step: Step) -> None:
    if not pair.undecided:
        pair.undecided = True
        pair.note(
            f"undecided: {'.'.join(key)} is off by {gap:.2g} of its norm {describe_step(step)}, "
            "though right when watched. Rounding might do that; "
            "a fault would do it with another --seed too"
        )


def relative_gap(actual: Array, expected: Array) -> float:
    """Their distance, as a share of the expected norm."""
    return distance(actual, expected) / (norm(expected) or 1.0)


def far_apart(real: Results, watched: Results, grossly: bool) -> dict[tuple[str, str], float]:
    """By a rule of thumb, the real results that are far from the watched ones, and how far."""
    gaps = {key: relative_gap(real[key], x) for key, x in watched.items()}
    return {
        key: gap
        for key, gap in gaps.items()
        if gap > (_ONE_KINK if grossly or is_gradient(key[1]) else _NEAR)
    }


def shares_if_unrounded(call: Call, actual: Arrays, accuracy: Sequence[str]) -> dict[str, float]:
    """The tensors that pass, by their share of the bound, if the activations had more digits."""
    symbols = {name: _leaf(array) for name, array in call.named.items()}
    y = Symbol(call.results["y"], call.op, tuple(map(symbols.get, call.op.inputs)), call.attrs)
    results = {"y": y} | {name: _statistic(y, name) for name in call.op.state if name in actual}
    wanted = {gradient_name(n): x for n, x in symbols.items() if gradient_name(n) in actual}
    graph = Graph(
        list(results.values()),
        {symbols[name]: array for name, array in call.named.items()},
        [call.grad if x is y else None for x in results.values()],
        list(wanted.values()),
        inexact=[y, *(symbols[name] for name in call.op.activations)],
    )
    names = [*results, *wanted]
    (found,) = judge(graph, [[actual.get(name) for name in names]], accuracy)
    return {n: x.share for n, x in zip(names, found, strict=True) if x and not x.is_wrong}


def _leaf(array: Array) -> Symbol:
    return Symbol(TensorInfo(array.shape, array.dtype.name))


def _statistic(call: Symbol, name: str) -> Symbol:
    op = op_of(call)
    old, detached = (
        call.inputs[op.inputs.index(name)],
        (x and apply("detach", x) for x in call.inputs),
    )
    assert old is not None
    return Symbol(old.info, Statistic(op, name), tuple(detached), call.attrs)


def _is_suspect(judged: Judged, watched: Array) -> bool:
    """A rule of thumb, which may withhold a pass and never gives a fault."""
    return judged.distance > max(_ONE_KINK, _SUSPECT * Judged(judged.expected, watched).distance)


def _graph(
    network: Network, state: State, batch: Batch, training: bool
) -> tuple[Graph, list[tuple[str, str]]]:
    """The keys name the graph's results and then its gradients, as a step's results do."""
    arrays = state.parameters | state.statistics | {"images": batch.images, "labels": batch.labels}
    symbols = {name: _leaf(x) for name, x in arrays.items()}
    results = {}
    for layer in network.layers:
        inputs = [symbols[name] for name in (*layer.sources, *layer.parameters, *layer.statistics)]
        call = symbols[layer.name] = apply(layer.op, *inputs, **layer.attributes(training))
        for key in map(split_name, layer.statistics * training):
            results[key] = _statistic(call, key[1])
    results |= {(layer, "y"): symbols[layer] for layer in ("fc", "loss")}
    learnt = list(reversed(network.parameters)) if training else []
    grads = [np.ones(()) if key == ("loss", "y") else None for key in results] * training
    given = {symbols[name]: array for name, array in arrays.items()}
    graph = Graph(list(results.values()), given, grads, [symbols[name] for name in learnt])
    gradients = [(layer, gradient_name(tensor)) for layer, tensor in map(split_name, learnt)]
    return graph, [*results, *gradients]
