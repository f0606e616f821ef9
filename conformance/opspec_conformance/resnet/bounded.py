"""Hold a pass that nothing watched against the bound propagated through the network's graph."""

from collections.abc import Iterator, Sequence

import numpy as np

from opspec.expected import gradient_name
from opspec.graph.judging import Judged, judge
from opspec.graph.replay import Graph
from opspec.graph.symbols import Symbol, apply
from opspec.graph.wording import fault_lines
from opspec.ops import OPS
from opspec.spec.dtypes import Array
from opspec.spec.op import TensorInfo
from opspec.trace.bounded import Statistic
from opspec_conformance.reporting.text import counted
from opspec_conformance.resnet.data import Batch
from opspec_conformance.resnet.health import fault_at
from opspec_conformance.resnet.network import Network, split_name
from opspec_conformance.resnet.results import EVAL, FLOAT64, Comparison, Fault, Step, describe_step
from opspec_conformance.resnet.training import Results, State

WIRING = (
    "the wiring or a whole-graph rewrite, at or before this layer: each op is right when watched"
)
_ONE_KINK = 1 / 16  # a few flipped ReLUs move a gradient by percents
_SUSPECT = 4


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
    dtype, vague = batch.images.dtype.name, 0
    for key, judged in zip(keys, found, strict=True):
        if judged is None:
            continue
        if judged.is_wrong:
            detail = f"in {dtype} with nothing watched, {'; '.join(fault_lines(judged))}"
            yield fault_at(network, key, FLOAT64, step, detail, WIRING)
            return
        if judged.is_mostly_free or (judged.passes_zeros and not judged.is_nought):
            vague += 1
            if watched and not pair.undecided and _is_suspect(judged, watched[key]):
                pair.undecided = True
                pair.note(
                    f"undecided: {'.'.join(key)} is off by {judged.distance:.2g} of its norm "
                    f"{describe_step(step)}, and far less when watched. Rounding might do that; "
                    "a fault would do it with another --seed too"
                )
        else:
            pair.used(FLOAT64, 1)
    if vague:
        pair.not_checked.append(
            f"{counted(vague, f'{dtype} result')} {describe_step(step)} with nothing watched, "
            "which rounding may swamp"
        )


def _is_suspect(judged: Judged, watched: Array) -> bool:
    """A rule of thumb, which may withhold a pass and never gives a fault."""
    return judged.distance > max(_ONE_KINK, _SUSPECT * Judged(judged.expected, watched).distance)


def _graph(
    network: Network, state: State, batch: Batch, training: bool
) -> tuple[Graph, list[tuple[str, str]]]:
    """The keys name the graph's results and then its gradients, as a step's results do."""
    arrays = state.parameters | state.statistics | {"images": batch.images, "labels": batch.labels}
    symbols = {name: Symbol(TensorInfo(x.shape, x.dtype.name)) for name, x in arrays.items()}
    results = {}
    for layer in network.layers:
        inputs = [symbols[name] for name in (*layer.sources, *layer.parameters, *layer.statistics)]
        call = symbols[layer.name] = apply(layer.op, *inputs, **layer.attributes(training))
        op = OPS[layer.op]
        for output, name in zip(op.state * training, layer.statistics, strict=False):
            detached = tuple(x and apply("detach", x) for x in call.inputs)
            statistic = Symbol(symbols[name].info, Statistic(op, output), detached, call.attrs)
            results[split_name(name)] = statistic
    results |= {(layer, "y"): symbols[layer] for layer in ("fc", "loss")}
    learnt = list(reversed(network.parameters)) if training else []
    grads = [np.ones(()) if key == ("loss", "y") else None for key in results] * training
    given = {symbols[name]: array for name, array in arrays.items()}
    graph = Graph(list(results.values()), given, grads, [symbols[name] for name in learnt])
    gradients = [(layer, gradient_name(tensor)) for layer, tensor in map(split_name, learnt)]
    return graph, [*results, *gradients]
