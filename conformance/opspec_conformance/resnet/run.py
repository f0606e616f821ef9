"""A whole run: gather the inputs, train each backend, and compare backends and baselines."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from opspec import Ops, Unsupported
from opspec.errors import unknown_name
from opspec.files import InputError
from opspec_conformance.engine.execute import graph_modes
from opspec_conformance.engine.outcome import Status
from opspec_conformance.resnet import weights as weight_files
from opspec_conformance.resnet.baseline import (
    Baseline,
    Record,
    digest,
    judge_change,
    read_baseline,
)
from opspec_conformance.resnet.data import read_dataset
from opspec_conformance.resnet.network import Network
from opspec_conformance.resnet.partial import Completed, trains_alone
from opspec_conformance.resnet.regression import Experiment, Regression
from opspec_conformance.resnet.results import Comparison, ResNetReport, Training
from opspec_conformance.resnet.settings import FULL, Settings
from opspec_conformance.resnet.training import first_state

_ON_REQUEST = ("inductor",)
_DISTRIBUTIONS = {"torch": ["torch"], "paddle": ["paddlepaddle", "paddlepaddle-gpu"]}


@dataclass
class Request:
    """The options of `opspec resnet`. `settings` holds only those that the user gave."""

    settings: dict[str, Any] = field(default_factory=dict)
    modes: Sequence[str] = ()
    full: bool = False
    reference: bool | None = None
    weights: str | None = None
    data: Path | None = None
    cases: Path | None = None
    baseline: Path | None = None
    save_baseline: Path | None = None


def run(
    backends: dict[str, Ops],
    request: Request,
    show_progress: Callable[[str, int, int], None] = lambda stage, done, total: None,
) -> ResNetReport:
    old = read_baseline(request.baseline) if request.baseline else None
    modes = _choose_modes(backends, request)
    experiment = prepare(request, old.settings if old else None)
    settings = experiment.settings
    report = ResNetReport(settings, request.weights or "seeded", str(request.data or "seeded"))
    if experiment.dataset and (split := experiment.dataset.split):
        report.notes.append(f"the data is in splits, so only {split} was used")
    if experiment.dataset and (skipped := experiment.dataset.skipped):
        listed = ", ".join(skipped[:5]) + ", ..." * (len(skipped) > 5)
        report.notes.append(f"skipped {len(skipped)} that are not a class's images: {listed}")

    # Decoding every batch now also finds an unreadable image before any training.
    batches = (experiment.batch(step) for step in range(1, settings.steps + 2))
    first = experiment.state.parameters | experiment.state.statistics
    new = Baseline(settings, digest(first.values()) + digest(x for b in batches for x in b[:2]))
    if old and old.inputs != new.inputs:
        raise InputError("the baseline was made from other weights or data; give the same again")
    before = {name: old.record_for(name, len(backends) == 1) for name in backends} if old else {}

    stages, done = sum((settings.steps + 1) * (len(m) + 1) + 1 for m in modes.values()), 0

    def begin(stage: str) -> None:
        nonlocal done
        show_progress(stage, min(done, stages), stages)
        done += 1

    experiment.begin = begin
    anchor: Regression | None = None
    for name, ops in backends.items():
        regression = _train(experiment, name, ops, modes[name])
        training = Training(name, _versions(ops), regression.losses)
        if request.weights and regression.eager.running:
            training.top_five = _top_five(regression)
        report.trainings.append(training)
        report.comparisons += regression.comparisons
        prints = {lane.trainer.name: lane.fingerprint for lane in regression.lanes}
        new.backends[name] = Record(training.versions, training.losses, prints)
        if old:
            change = judge_change(
                before[name], new.backends[name], training, regression.comparisons
            )
            report.baseline.append(change)
        if anchor is not None:
            report.comparisons.append(_across(regression, anchor))
        if anchor is None or (anchor.float64 is None and regression.float64 is not None):
            anchor = regression

    if request.save_baseline and report.status is Status.PASS:
        try:
            new.save(request.save_baseline)
            report.notes.append(f"saved the baseline {request.save_baseline}")
        except OSError as error:
            report.notes.append(f"{request.save_baseline} was not written: {error.strerror}")
            report.baseline_lost = True
    elif request.save_baseline:
        report.notes.append("no baseline was saved, as only a passing run can be one")
    return report


def prepare(request: Request, stored: Settings | None = None) -> Experiment:
    """Settle the settings: the user's, then a baseline's or --full's, then the inputs' own."""
    given: dict[str, Any] = (FULL if request.full else {}) | request.settings
    if stored is not None:
        was = asdict(stored)
        if clashes := [f"--{key} {was[key]}" for key in given if given[key] != was[key]]:
            raise InputError(f"the baseline was made with {' '.join(clashes)}")
        given = was
    Settings(**given)  # refuses a bad option before any download
    dataset = read_dataset(request.data) if request.data else None
    loaded = weight_files.read_weights(request.weights) if request.weights else None
    implied: dict[str, Any] = {"classes": max(dataset.classes, 2)} if dataset else {}
    if loaded is not None:
        implied |= weight_files.implied_settings(loaded)
    settings = Settings(**(implied | given))
    if dataset and dataset.classes > settings.classes:
        raise InputError(f"the data has {dataset.classes} classes, the model {settings.classes}")

    network = Network(settings)
    if loaded is None:
        weights = weight_files.seeded_weights(network, settings.seed)
    else:
        weights = weight_files.fit_weights(loaded, network, f"ResNet-{settings.depth}")
    with_baseline = bool(request.baseline or request.save_baseline)
    if with_baseline and request.reference is False:
        raise InputError("a baseline needs the reference to tell rounding from a fault")
    judged = with_baseline or (not request.full if request.reference is None else request.reference)
    state = first_state(network, weights, settings)
    return Experiment(settings, network, state, dataset, judged, request.cases, with_baseline)


def _choose_modes(backends: dict[str, Ops], request: Request) -> dict[str, list[str]]:
    offered = {name: graph_modes(ops.backend) for name, ops in backends.items()}
    known = {mode for modes in offered.values() for mode in modes} | {"eager"}
    for mode in request.modes:
        if mode not in known:
            raise InputError(unknown_name("mode", mode, known))
    for name, ops in backends.items():
        if "float32" not in ops.backend.dtypes:
            raise InputError(f"the network trains in float32, which {name} does not declare")
    if request.modes:
        return {name: [m for m in modes if m in request.modes] for name, modes in offered.items()}
    return {
        name: [mode for mode in modes if mode not in _ON_REQUEST][: 1 if request.full else None]
        for name, modes in offered.items()
    }


def _train(experiment: Experiment, name: str, ops: Ops, modes: list[str]) -> Regression:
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


def _across(ours: Regression, theirs: Regression) -> Comparison:
    """Two backends' float32 runs drift apart, so only float64 can gate."""
    modes = [one.float64[0] if one.float64 else one.eager.trainer.name for one in (ours, theirs)]
    pair = Comparison(ours.label, modes[0], f"{theirs.label} {modes[1]}")
    losses = zip(ours.losses, theirs.losses, strict=False)
    pair.drift["loss"] = [abs(first - second) / (abs(second) or 1.0) for first, second in losses]
    if ours.float64 and theirs.float64:
        noise = {key: value + theirs.noise[key] for key, value in ours.noise.items()}
        whole = ours.experiment.whole_step
        pair.faults += whole.compare(pair, ours.float64[1], theirs.float64[1], noise)
    else:
        pair.not_checked.append("the float64 step, which each must first pass alone")
    return pair


def _top_five(regression: Regression) -> dict[str, list[int]]:
    batch = regression.experiment.batch(1)
    if not batch.names:
        return {}
    logits = regression.eager.trainer.evaluate(regression.experiment.state, batch).results[
        "fc", "y"
    ]
    return dict(zip(batch.names, np.argsort(-logits, axis=1)[:, :5].tolist(), strict=True))


def _versions(ops: Ops) -> dict[str, str]:
    framework = ops.backend.framework or "numpy"
    versions = {}
    for name in ("opspec", *_DISTRIBUTIONS.get(framework, [framework])):
        for found in metadata.distributions(name=name):
            versions[name] = found.version
    return versions
