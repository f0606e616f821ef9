"""What a backend's worker does in a run, and the float64 results that pass between workers."""

from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

from opspec import Ops, Unsupported
from opspec.runtime.frameworks import FRAMEWORKS, Framework
from opspec.spec.dtypes import Array
from opspec_conformance.engine.execute import graph_modes
from opspec_conformance.resnet.baseline import Fingerprint
from opspec_conformance.resnet.data import read_dataset
from opspec_conformance.resnet.float64 import Probe
from opspec_conformance.resnet.partial import Completed, trains_alone
from opspec_conformance.resnet.regression import Experiment, Regression
from opspec_conformance.resnet.results import EVAL, Comparison, Step, Training
from opspec_conformance.workers.host import Host
from opspec_conformance.workers.worker import Worker

# The probes that a worker holds: the reference's, which is slow to make, and its backend's own.
REFERENCE, OWN = "reference probe", "own probe"


@dataclass
class Trained:
    """One backend's part of the report."""

    training: Training
    comparisons: list[Comparison]
    fingerprints: dict[str, Fingerprint]
    mode: str  # the first that passed the float64 step, or else the eager one
    passed_float64: bool
    probe: Probe = field(default_factory=dict)  # that mode's, once it is taken from the worker
    # Its results that an accepted cause moves.
    moved: set[tuple[Step, tuple[str, str]]] = field(default_factory=set)


def train(
    experiment: Experiment, data: Path | None, name: str, modes: list[str], rank: bool, host: Host
) -> Trained:
    """`rank` asks for the classes that the first weights rank highest."""
    dataset = read_dataset(data) if data else None
    experiment = replace(experiment, dataset=dataset, begin=host.progress)
    if REFERENCE in host.kept:
        experiment.whole_step.known_reference = host.kept[REFERENCE]
    regression = _regression(experiment, name, host.ops, modes)
    training = Training(name, _versions(host.ops), regression.losses)
    if rank and regression.eager.running:
        training.top_five = _top_five(regression)
    mode, host.kept[OWN] = regression.float64 or (regression.eager.trainer.name, {})
    host.kept[REFERENCE] = experiment.whole_step.known_reference
    prints = {lane.trainer.name: lane.fingerprint for lane in regression.lanes}
    passed = regression.float64 is not None
    return Trained(training, regression.comparisons, prints, mode, passed, moved=regression.moved)


def _regression(experiment: Experiment, name: str, ops: Ops, modes: list[str]) -> Regression:
    """The whole network on the backend if it can, or else each op that it has."""
    op_names = {layer.op for layer in experiment.network.layers}
    regression, notes = None, []
    if trains_alone(ops.backend, op_names):
        try:
            regression = Regression(experiment, ops, name, modes)
            regression.run()
            if borrowed := sorted(op_names & ops.backend.borrowed):
                notes.append(f"borrowed from another implementation: {', '.join(borrowed)}")
        except Unsupported as error:
            regression, notes = None, [f"it cannot run the whole network: {error}"]
    if regression is None:
        regression = Regression(experiment, Ops(Completed(ops.backend)), name, modes)
        regression.run()
        if modes:
            notes.append("each op was compiled by itself, not the network as one graph")
    first = regression.comparisons[0]
    first.notes += notes
    if not graph_modes(ops.backend):
        first.not_checked.append("graph mode (the backend has none)")
    return regression


def _top_five(regression: Regression) -> dict[str, list[int]]:
    batch = regression.experiment.batch(1)
    if not batch.names:
        return {}
    regression.announce(regression.eager, EVAL)
    logits = regression.eager.trainer.evaluate(regression.experiment.state, batch).results[
        "fc", "y"
    ]
    return dict(zip(batch.names, np.argsort(-logits, axis=1)[:, :5].tolist(), strict=True))


def _versions(ops: Ops) -> dict[str, str]:
    framework = ops.backend.framework or "numpy"
    versions = {}
    installed_as = FRAMEWORKS.get(framework, Framework).distributions or (framework,)
    for name in ("opspec", *installed_as):
        for found in metadata.distributions(name=name):
            versions[name] = found.version
    return versions


# A probe is hundreds of megabytes. It moves one array at a time, and only one process holds each.
def give(worker: Worker, name: str, probe: Probe) -> None:
    while item := _take_first(probe):
        worker.call(partial(_store, name, item))


def take(worker: Worker, name: str) -> Probe:
    probe: Probe = {}
    while item := worker.call(partial(_release, name)):
        _put(probe, item)
    return probe


_Item = tuple[Step, tuple[str, str], Array]


def _store(name: str, item: _Item, host: Host) -> None:
    _put(host.kept.setdefault(name, {}), item)


def _release(name: str, host: Host) -> _Item | None:
    return _take_first(host.kept[name])


def _put(probe: Probe, item: _Item) -> None:
    step, key, array = item
    probe.setdefault(step, {})[key] = array


def _take_first(probe: Probe) -> _Item | None:
    for step, results in probe.items():
        if key := next(iter(results), None):
            return step, key, results.pop(key)
    return None
