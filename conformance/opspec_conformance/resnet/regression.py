"""Train one backend in its modes side by side, with the strongest check that each pair allows."""

import itertools
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from opspec import BackendError, Ops, Unsupported
from opspec.runtime.trees import leaves
from opspec.spec.distances import distance, norm, same_bits
from opspec.spec.dtypes import round_to
from opspec_conformance.engine.execute import RanEagerly
from opspec_conformance.engine.outcome import Status
from opspec_conformance.formats.casefile import save_call
from opspec_conformance.resnet import health, results
from opspec_conformance.resnet.baseline import Fingerprint
from opspec_conformance.resnet.bounded import WIRING, bound_faults, far_apart, withhold_pass
from opspec_conformance.resnet.data import Batch, Dataset, make_batch
from opspec_conformance.resnet.float64 import Probe, WholeStep, agree
from opspec_conformance.resnet.lockstep import Found, LockStep, likely_cause
from opspec_conformance.resnet.network import Network, forward
from opspec_conformance.resnet.partial import Completed
from opspec_conformance.resnet.results import BIT_FOR_BIT, EVAL, Comparison, Fault, Stage, Step
from opspec_conformance.resnet.settings import Settings
from opspec_conformance.resnet.training import Results, State, Stepped, Trainer

# Modes that promise eager's kernels, so that other bits need an explanation.
_SAME_KERNELS = ("static", "to_static", "aot_eager", "export")
_LATER_STEPS = "later steps with nothing watched, where they are near the watched ones"


@dataclass
class Experiment:
    """What all the backends of a run share."""

    settings: Settings
    network: Network
    state: State
    dataset: Dataset | None = None
    against_reference: bool = True
    cases: Path | None = None
    fingerprints: bool = False  # only a baseline needs them
    accept: Sequence[str] = ()
    begin: Callable[[Stage], None] | None = None

    def batch(self, step: Step) -> Batch:
        number = step if isinstance(step, int) else self.settings.steps + 1
        batch = make_batch(self.dataset, self.settings, number)
        return batch._replace(images=round_to(batch.images, self.settings.activation_dtype))

    @cached_property
    def whole_step(self) -> WholeStep:
        return WholeStep(self.network, self.settings, self.state, self.batch(1))


@dataclass
class _Lane:
    """One mode's free-running training."""

    trainer: Trainer
    pair: Comparison
    state: State
    identical: bool  # to the eager lane, so far
    running: bool = True
    unchanged_by_watching: bool = True
    fingerprint: Fingerprint = field(default_factory=Fingerprint)


class Regression:
    def __init__(self, experiment: Experiment, ops: Ops, label: str, modes: Iterable[str]) -> None:
        self.experiment, self.label = experiment, label
        self.losses: list[float] = []
        # The first mode that passed the float64 step, and its results.
        self.float64: tuple[str, Probe] | None = None
        self.moved: set[tuple[Step, tuple[str, str]]] = set()  # of those, by an accepted cause
        self.lanes: list[_Lane] = []
        for mode in (None, *modes):
            trainer = Trainer(ops, experiment.network, experiment.settings, mode)
            against = self.lanes[0].trainer.name if mode else results.REFERENCE
            pair = Comparison(label, trainer.name, against)
            self.lanes.append(_Lane(trainer, pair, experiment.state, identical=bool(mode)))
        self.eager = self.lanes[0]
        # Only lock-step tells a backend's own results from those of its stand-in.
        alone = len(self.lanes) == 1 or isinstance(ops.backend, Completed)
        self._judge_eager = experiment.against_reference or alone

    @property
    def comparisons(self) -> list[Comparison]:
        shown = self._judge_eager or self.eager.pair.faults
        return [lane.pair for lane in self.lanes[0 if shown else 1 :]]

    def run(self) -> None:
        """Raises Unsupported if the eager mode cannot run the network."""
        self.announce(self.eager, 1)
        with self._guard(self.eager, 1):
            self._fail(self.eager, health.initial_faults(self.eager.trainer, self.eager.state))
        for step in (*range(1, self.experiment.settings.steps + 1), EVAL):
            if self.eager.running:
                self._advance(step)
            if self._judge_eager and self.eager.pair.status is Status.UNSUPPORTED:
                del self.lanes[1:]  # none of the network's ops is the backend's own
                return
        for lane in self.lanes:
            self.announce(lane, 1, float64=True)
            if self.eager.running and self._needs_float64(lane):
                with self._guard(lane, 1):
                    self._check_whole_step(lane)
            lane.pair.graph_proved = lane.trainer.graph_proved
            if lane.running and not self.eager.running and lane is not self.eager:
                lane.pair.not_checked.append(f"the steps after {self.eager.trainer.name} stopped")

    def announce(self, lane: _Lane, step: Step, float64: bool = False) -> None:
        if self.experiment.begin:
            stage = Stage(lane.trainer.name, step, float64, self.comparisons, self.losses)
            self.experiment.begin(stage)

    def _needs_float64(self, lane: _Lane) -> bool:
        def open_question(one: _Lane) -> bool:
            clean = one.pair.tensors > 0 and not one.pair.faults
            return one.running and clean and not one.identical

        if lane is not self.eager:
            return open_question(lane)
        # Lock-step has then seen eager's real step whole, and op by op JAX compiles for long.
        covered = lane.unchanged_by_watching and any(map(open_question, self.lanes[1:]))
        return self._judge_eager and open_question(lane) and not covered

    def _advance(self, step: Step) -> None:
        batch, eager = self.experiment.batch(step), None
        for lane in self.lanes:
            self.announce(lane, step)
            if not (lane.running and self.eager.running):
                continue
            with self._guard(lane, step):
                stepped = self._run(lane.trainer, lane.state, batch, step)
                if self.experiment.fingerprints:
                    lane.fingerprint.add(step, stepped.results)
                if eager is None:
                    eager = stepped
                    self._check(lane, stepped, batch, step, self._judge_eager)
                    if step != EVAL:
                        self.losses.append(float(stepped.results["loss", "y"]))
                else:
                    self._compare(lane, stepped, eager, batch, step)
                lane.state = eager.state if lane.identical else stepped.state

    def _run(self, trainer: Trainer, state: State, batch: Batch, step: Step) -> Stepped:
        if isinstance(step, int):
            return trainer.step(state, batch, self.experiment.settings.rate(step))
        return trainer.evaluate(state, batch)

    def _check(self, lane: _Lane, stepped: Stepped, batch: Batch, step: Step, lock: bool) -> None:
        """Judge one mode by itself. Lock-step goes first, as it names the op."""
        faults = list(health.non_finite_faults(self.experiment.network, stepped, step))
        if faults:
            lane.running = False
        elif isinstance(step, int):
            faults = list(health.update_faults(lane.trainer, lane.state, stepped, step))
        # Two modes could agree on a gradient that never arrives, so the reference must see it.
        stalled = not all(gradient.any() for gradient in stepped.gradients.values())
        if not lane.pair.faults:
            if lock or stalled or not lane.running:
                watched = LockStep(lane.trainer, lane.state, batch, step, self.experiment.accept)
                self._lock_step(lane, watched)
                if not watched.reproduces(stepped):
                    if not (lane.pair.faults or faults):
                        self._check_unwatched(lane, stepped, watched)
                    lane.unchanged_by_watching = False
            self._fail(lane, faults)

    def _compare(
        self, lane: _Lane, stepped: Stepped, eager: Stepped, batch: Batch, step: Step
    ) -> None:
        pair, differing = lane.pair, None
        if step != EVAL:
            _record_drift(pair, stepped, eager)
        if lane.identical:
            differing = _first_difference(stepped, eager)
            if differing is None:
                pair.used(BIT_FOR_BIT, len(stepped.results))
                return
            lane.identical = False
            pair.checks = [check for check in pair.checks if check != BIT_FOR_BIT]
            pair.note(
                f"the bits first differ {results.describe_step(step)}, by {'.'.join(differing)}"
            )
        self._check(lane, stepped, batch, step, lock=True)
        if differing and not pair.faults and self._unexplained(lane, stepped, eager, batch, step):
            detail = f"differs from {pair.against}, though the two agree bit for bit when watched"
            network = self.experiment.network
            self._fail(
                lane, [health.fault_at(network, differing, BIT_FOR_BIT, step, detail, WIRING)]
            )

    def _unexplained(
        self, lane: _Lane, stepped: Stepped, eager: Stepped, batch: Batch, step: Step
    ) -> bool:
        """Whether two modes differ although they repeat exactly and run the same kernels."""
        if lane.trainer.mode not in _SAME_KERNELS or lane.trainer.ops.backend.device != "cpu":
            return False
        for one, seen in ((lane, stepped), (self.eager, eager)):
            if _first_difference(self._run(one.trainer, lane.state, batch, step), seen):
                lane.pair.note(f"{one.trainer.name} gives other bits each time that it runs")
                return False
        traces = [one.trainer.watch(lane.state, batch, step != EVAL) for one in (lane, self.eager)]
        return all(
            same_bits(first[name], second[name])
            for first, second in zip(*traces, strict=True)
            for name in first
        )

    def _lock_step(self, lane: _Lane, watched: LockStep) -> None:
        found = watched.judge(lane.pair)
        if found and found[0].call is not None:
            self._explain(lane, found[0])
        self._fail(lane, [item.fault for item in found])

    def _explain(self, lane: _Lane, found: Found) -> None:
        """Give the first fault its cause and its case."""
        fault, trainer = found.fault, lane.trainer
        cause = likely_cause(found, trainer.ops.backend.accuracy, self.experiment.accept)
        fault.cause, fault.cause_id = (
            (cause, None) if isinstance(cause, str) else (cause.text, cause.id)
        )
        if trainer.mode and self._judge_eager and not self.eager.pair.faults:
            fault.cause += f"; only in {trainer.mode} mode"
        if self.experiment.cases is not None and found.call is not None:
            stem = re.sub(r"[^\w.-]+", "_", f"{self.label}-{trainer.name}-{fault.layer}")
            path = self.experiment.cases / f"resnet-{stem}.safetensors"
            try:
                save_call(replace(found.call, mode=trainer.mode), path, found.actual)
                fault.case = str(path)
            except OSError as error:
                lane.pair.note(f"the case could not be saved: {error}")

    def _check_unwatched(self, lane: _Lane, stepped: Stepped, watched: LockStep) -> None:
        """Lock-step has passed, but on other bits than the real pass gave."""
        pair, trainer = lane.pair, lane.trainer
        self._fail(lane, watched.loss_faults(stepped))
        if pair.faults:
            return
        # The bound is costly, and each step runs the same program.
        is_later = watched.training and not lane.unchanged_by_watching
        if is_later and not far_apart(stepped.results, watched.results, grossly=False):
            if _LATER_STEPS not in pair.not_checked:
                pair.not_checked.append(_LATER_STEPS)
            return
        if moved := watched.moved:
            pair.not_checked.append(
                f"what an accepted cause moves {results.describe_step(watched.step)}, "
                "with nothing watched"
            )
            for key, gap in far_apart(stepped.results, moved, grossly=True).items():
                withhold_pass(pair, key, gap, watched.step)
        own = {key: value for key, value in stepped.results.items() if key not in moved}
        inputs = trainer.held(watched.state, watched.batch), watched.batch, watched.step
        accuracy = trainer.ops.backend.accuracy
        self._fail(
            lane, bound_faults(pair, trainer.network, *inputs, own, accuracy, watched.results)
        )

    def _watch_in_float64(self, lane: _Lane) -> dict[Step, Results]:
        """Lock-step names the op at fault, or tells what the accepted causes move."""
        inputs, moved = self.experiment.whole_step.inputs(), {}
        for step in (1, EVAL):
            if not lane.pair.faults:
                watched = LockStep(lane.trainer, *inputs, step, self.experiment.accept)
                self._lock_step(lane, watched)
                moved[step] = watched.moved
        return moved

    def _check_whole_step(self, lane: _Lane) -> None:
        whole, trainer, pair = self.experiment.whole_step, lane.trainer, lane.pair
        if lane is not self.eager and self.eager.pair.faults:
            pair.not_checked.append(f"the float64 step, as {pair.against} is itself at fault")
            return
        if "float64" not in trainer.ops.backend.dtypes:
            pair.not_checked.append("the float64 step, as the backend does not declare float64")
            return
        probe, update_faults = whole.probe(trainer)
        moved = {} if agree(probe, whole.reference) else self._watch_in_float64(lane)
        expected = {step: exact | moved.get(step, {}) for step, exact in whole.reference.items()}
        if not pair.faults:
            faults = whole.faults(pair, probe, expected, trainer.ops.backend.accuracy)
            self._fail(lane, list(itertools.islice(faults, 1)) or update_faults)
        if not pair.faults and self.float64 is None:
            self.float64 = trainer.name, probe
            self.moved = {(step, key) for step in moved for key in moved[step]}

    def _fail(self, lane: _Lane, faults: Iterable[Fault]) -> None:
        lane.pair.faults.extend(faults)

    @contextmanager
    def _guard(self, lane: _Lane, step: Step) -> Iterator[None]:
        """Turn a backend's exception into a fault of the layer that was running."""
        try:
            yield
        except Unsupported as error:
            if lane is self.eager and not self.losses:
                raise
            lane.running = False
            lane.pair.not_checked.append(f"the rest, {results.describe_step(step)}: {error}")
        except (BackendError, MemoryError):
            raise  # these say nothing of whether the backend conforms
        except (Exception, SystemExit) as error:
            lane.running = False
            text = " ".join(f"{type(error).__name__}: {error}".split())[:500]
            check = "graph mode" if isinstance(error, RanEagerly) else "error"
            fault = Fault(check, step, text)
            for frame, _ in traceback.walk_tb(error.__traceback__):
                if frame.f_code is forward.__code__ and "layer" in frame.f_locals:
                    fault.layer, fault.op = frame.f_locals["layer"][:2]
            self._fail(lane, [fault])


def _first_difference(first: Stepped, second: Stepped) -> tuple[str, str] | None:
    pairs = first.results.items()
    return next((key for key, value in pairs if not same_bits(value, second.results[key])), None)


def _record_drift(pair: Comparison, stepped: Stepped, eager: Stepped) -> None:
    losses = [{"loss": one.results["loss", "y"]} for one in (stepped, eager)]
    compared = {"loss": losses, "gradients": [stepped.gradients, eager.gradients]}
    for kind, (ours, theirs) in compared.items():
        gap = norm(np.array([distance(ours[name], theirs[name]) for name in theirs]))
        size = norm(np.array([norm(array) for array in leaves(theirs)])) if gap else 1.0
        pair.drift.setdefault(kind, []).append(gap / (size or 1.0))
