"""A whole run: gather the inputs, train each backend in its worker, and compare the results."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from opspec.errors import unknown_name
from opspec.files import InputError
from opspec_conformance.causes.catalogue import unused
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.resnet import jobs
from opspec_conformance.resnet import weights as weight_files
from opspec_conformance.resnet.baseline import (
    Baseline,
    Record,
    digest,
    judge_change,
    read_baseline,
)
from opspec_conformance.resnet.data import read_dataset
from opspec_conformance.resnet.float64 import Probe, record_gaps
from opspec_conformance.resnet.network import Network
from opspec_conformance.resnet.regression import Experiment
from opspec_conformance.resnet.results import (
    FLOAT64,
    REFERENCE,
    Comparison,
    Fault,
    ResNetReport,
    Stage,
    Training,
)
from opspec_conformance.resnet.settings import FULL, Settings
from opspec_conformance.resnet.training import first_state
from opspec_conformance.workers.target import Profile
from opspec_conformance.workers.worker import Lost, Worker

_ON_REQUEST = ("inductor",)
# Compiling a ResNet-50 op by op and as six graphs takes minutes.
_DEPTH_IF_COMPILED = 18

ShowProgress = Callable[[str, int, int], None]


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
    accept: Sequence[str] = ()


def run(
    backends: Mapping[str, Worker],
    request: Request,
    show_progress: ShowProgress = lambda stage, done, total: None,
) -> ResNetReport:
    old = read_baseline(request.baseline) if request.baseline else None
    profiles = {name: worker.start() for name, worker in backends.items()}
    modes = _choose_modes(profiles, request)
    is_open = not (old or request.full or request.weights or "depth" in request.settings)
    if shallow := is_open and all(profile.compiles_shapes for profile in profiles.values()):
        request = replace(request, settings=request.settings | {"depth": _DEPTH_IF_COMPILED})
    experiment = prepare(request, old.settings if old else None)
    settings = experiment.settings
    for name, profile in profiles.items():
        for dtype in {"float32", settings.activation_dtype} - {*profile.dtypes}:
            raise InputError(f"the network trains in {dtype}, which {name} does not declare")
    report = ResNetReport(settings, request.weights or "seeded", str(request.data or "seeded"))
    if shallow:
        report.notes.append(
            f"the depth is {settings.depth}, as each shape needs a compilation; "
            "--depth 50 takes minutes"
        )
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

    anchor: jobs.Trained | None = None
    latest: dict[str, Stage] = {}
    try:
        for trained in _train_each(backends, modes, experiment, request, show_progress, latest):
            training, name = trained.training, trained.training.backend
            report.trainings.append(training)
            report.comparisons += trained.comparisons
            new.backends[name] = Record(training.versions, training.losses, trained.fingerprints)
            if old:
                change = judge_change(
                    before[name], new.backends[name], training, trained.comparisons
                )
                report.baseline.append(change)
            if anchor is not None:
                report.comparisons.append(_across(trained, anchor))
            if anchor is None or (trained.passed_float64 and not anchor.passed_float64):
                anchor = trained
            else:
                trained.probe.clear()
    except KeyboardInterrupt:
        _interrupt(report, latest)

    report.notes += unused(request.accept, report.accepted)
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
    return Experiment(
        settings, network, state, dataset, judged, request.cases, with_baseline, request.accept
    )


def _choose_modes(profiles: dict[str, Profile], request: Request) -> dict[str, list[str]]:
    offered = {name: profile.graph_modes for name, profile in profiles.items()}
    known = {mode for modes in offered.values() for mode in modes} | {"eager"}
    for mode in request.modes:
        if mode not in known:
            raise InputError(unknown_name("mode", mode, known))
    if request.modes:
        return {name: [m for m in modes if m in request.modes] for name, modes in offered.items()}
    return {
        name: [mode for mode in modes if mode not in _ON_REQUEST][: 1 if request.full else None]
        for name, modes in offered.items()
    }


def _train_each(
    workers: Mapping[str, Worker],
    modes: dict[str, list[str]],
    experiment: Experiment,
    request: Request,
    show_progress: ShowProgress,
    latest: dict[str, Stage],
) -> Iterator[jobs.Trained]:
    """One at a time, so that each has every core, and its memory is free before the next."""
    total = sum((experiment.settings.steps + 2) * (len(m) + 1) + 1 for m in modes.values())
    done = itertools.count()

    def begin(name: str, stage: Stage) -> None:
        latest[name] = stage
        show_progress(f"{name}: {stage}", min(next(done), total), total)

    sent = replace(experiment, dataset=None)  # a worker opens the data itself
    reference: Probe = {}
    for index, (name, worker) in enumerate(workers.items(), 1):
        job = partial(jobs.train, sent, request.data, name, modes[name], bool(request.weights))
        try:
            jobs.give(worker, jobs.REFERENCE, reference)
            trained = worker.call(job, partial(begin, name))
            if len(workers) > 1:
                trained.probe = jobs.take(worker, jobs.OWN)
            if index < len(workers):
                reference = jobs.take(worker, jobs.REFERENCE)
        except Lost as lost:
            trained, reference = _lost(name, lost.outcome, latest.get(name)), {}
        worker.close()
        yield trained


def _interrupt(report: ResNetReport, latest: dict[str, Stage]) -> None:
    """Keep what the running backend had shown at its latest stage."""
    report.interrupted = True
    report.notes.append("the run was interrupted")
    for name in latest.keys() - {training.backend for training in report.trainings}:
        report.trainings.append(Training(name, {}, latest[name].losses))
        for pair in latest[name].comparisons:
            pair.not_checked.append("the rest, as the run was interrupted")
            report.comparisons.append(pair)


def _lost(name: str, outcome: Outcome, stage: Stage | None) -> jobs.Trained:
    """What was found until the worker was lost, and the loss as a fault of the running mode."""
    stage = stage or Stage("eager", 1)
    pairs = stage.comparisons
    if all(pair.mode != stage.mode for pair in pairs):
        pairs.insert(0, Comparison(name, stage.mode, REFERENCE))
    for pair in pairs:
        pair.not_checked.append("the rest, as the worker was lost")
        if pair.mode == stage.mode:
            pair.faults.append(Fault(outcome.status.value, stage.step, outcome.message))
    return jobs.Trained(Training(name, {}, stage.losses), pairs, {}, stage.mode, False)


def _across(ours: jobs.Trained, theirs: jobs.Trained) -> Comparison:
    """Two backends that each match the reference in float64 agree. This measures how nearly."""
    pair = Comparison(ours.training.backend, ours.mode, f"{theirs.training.backend} {theirs.mode}")
    losses = zip(ours.training.losses, theirs.training.losses, strict=False)
    pair.drift["loss"] = [abs(first - second) / (abs(second) or 1.0) for first, second in losses]
    if ours.passed_float64 and theirs.passed_float64:
        moved = ours.moved | theirs.moved
        shared = {
            step: {key: value for key, value in results.items() if (step, key) not in moved}
            for step, results in ours.probe.items()
        }
        pair.used(FLOAT64, len(record_gaps(pair, shared, theirs.probe)))
        if moved:
            pair.not_checked.append(f"{len(moved):,} results that an accepted cause moves")
    else:
        pair.not_checked.append("the float64 step, which each must first pass alone")
    return pair
