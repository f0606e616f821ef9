"""Judge each layer of a watched pass against the reference, on that layer's own actual inputs."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opspec.expected import gradient_name, is_gradient
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, HALVES, Array, widen
from opspec_conformance.causes.cause import Cause
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.cores import usable_cores
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.resnet.bounded import shares_if_unrounded
from opspec_conformance.resnet.data import Batch
from opspec_conformance.resnet.network import Layer, split_name, tap_name
from opspec_conformance.resnet.partial import Completed
from opspec_conformance.resnet.results import EVAL, LOCK_STEP, Comparison, Fault, Step
from opspec_conformance.resnet.training import Arrays, Results, State, Stepped, Trainer, Watched

# Layers are judged side by side. Each takes a few dozen float64 copies of its tensors.
_MOST_THREADS = 4


class Found(NamedTuple):
    """A fault, with the single call that shows it if there is one."""

    fault: Fault
    call: Call | None = None
    actual: Arrays | None = None


@dataclass
class LockStep:
    trainer: Trainer
    state: State
    batch: Batch
    step: Step
    accept: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.accepted: set[tuple[str, str]] = set()  # as (op, tensor)
        self.training = self.step != EVAL
        self.trace: Watched = self.trainer.watch(self.state, self.batch, self.training)
        held = self.trainer.held(self.state, self.batch)
        self._values = held.parameters | held.statistics | self.trace.outputs
        self._values |= {"images": self.batch.images, "labels": self.batch.labels}

    def judge(self, pair: Comparison) -> list[Found]:
        """Record each layer's share of its bound. The faults come in the order they happened."""
        forward: list[Found] = []
        backward: list[Found] = []
        for layer, call, actual, outcome in self._outcomes(pair):
            if outcome.status is Status.VACUOUS:
                pair.note(f"the bound of {layer.name} is too wide to prove anything")
            else:
                pair.used(LOCK_STEP, len(outcome.findings))
            shares = pair.shares.setdefault(layer.name, {})
            for finding in outcome.findings:
                side = "backward" if is_gradient(finding.tensor) else "forward"
                shares[side] = max(shares.get(side, 0.0), float(finding.share))
            self.accepted |= {(layer.op, f.tensor) for f in outcome.findings if f.accepted}
            for cause in outcome.accepted:
                if layer.name not in pair.accepted.setdefault(cause.id, []):
                    pair.accepted[cause.id].append(layer.name)
            if outcome.faults:
                first = outcome.faults[0]
                fault = self._fault(layer, first.tensor, first.describe())
                found = backward if is_gradient(first.tensor) else forward
                found.append(Found(fault, call, actual))
            backward.extend(self._check_gradient_sum(layer))
        return forward + backward[::-1]

    def _outcomes(self, pair: Comparison) -> list[tuple[Layer, Call, Arrays, Outcome]]:
        calls = []
        for layer in self.trainer.network.layers:
            call, actual = self._call(layer)
            if actual := self._own_results(pair, call, actual):
                calls.append((layer, call, actual))
        with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
            outcomes = pool.map(lambda one: self._assess(one[1], one[2]), calls)
            return [(*one, outcome) for one, outcome in zip(calls, outcomes, strict=True)]

    def _assess(self, call: Call, actual: Arrays) -> Outcome:
        backend = self.trainer.ops.backend
        outcome = Assessor(call, accept=self.accept).assess(actual, backend.accuracy, False)
        is_fused = self.trainer.mode and not isinstance(backend, Completed)
        if not (outcome.faults and is_fused and call.dtype in HALVES):
            return outcome
        # A compiler may hand a layer more digits than it showed, which breaks ties otherwise.
        wrong = {x.tensor: actual[x.tensor] for x in outcome.faults if x.has_values}
        shares = shares_if_unrounded(call, wrong, backend.accuracy)
        findings = (replace(x, share=shares.get(x.tensor, x.share)) for x in outcome.findings)
        return replace(outcome, findings=tuple(findings))

    def loss_faults(self, stepped: Stepped) -> list[Fault]:
        """A pass with nothing watched still shows the loss and the logits that it came from."""
        layer = self.trainer.network.layer("loss")
        call = Call.of(OPS[layer.op], stepped.results["fc", "y"], self.batch.labels)
        outcome = self._assess(call, {"y": stepped.results["loss", "y"]})
        cause = "the loss is wrong for the logits of the same pass, but right when watched"
        return [self._fault(layer, x.tensor, x.describe(), cause) for x in outcome.faults]

    def reproduces(self, stepped: Stepped) -> bool:
        """Whether the pass gave the same values with nothing watched."""
        return all(np.array_equal(x, stepped.results[key]) for key, x in self.results.items())

    @property
    def results(self) -> Results:
        """Those that a pass with nothing watched has too."""
        results = self._statistics | {(x, "y"): self.trace.outputs[x] for x in ("fc", "loss")}
        for name in self.state.parameters if self.training else ():
            layer, tensor = split_name(name)
            results[layer, gradient_name(tensor)] = self.trace.gradients[name]
        return results

    @property
    def moved(self) -> Results:
        """The results that an accepted cause moves. Once judged, they stand for that cause."""
        if not all(tensor in OPS[op].state for op, tensor in self.accepted):
            return self.results
        return self._statistics if self.accepted else {}

    @property
    def _statistics(self) -> Results:
        return {split_name(name): x for name, x in self.trace.statistics.items() if self.training}

    def _fault(self, layer: Layer, tensor: str, detail: str, cause: str | None = None) -> Fault:
        return Fault(LOCK_STEP, self.step, detail, cause, layer.name, layer.op, tensor)

    def _call(self, layer: Layer) -> tuple[Call, Arrays]:
        op, gradients = OPS[layer.op], self.trace.gradients
        names = (*layer.sources, *layer.parameters, *layer.statistics)
        actual = {"y": self.trace.outputs[layer.name]}
        for output, name in zip(op.state, layer.statistics, strict=True):
            actual[output] = self.trace.statistics[name]
        taps = [tap_name(layer.name, port) for port in range(len(layer.sources))]
        for input_name, name in zip(op.inputs, (*taps, *layer.parameters), strict=False):
            if name in gradients:
                actual[gradient_name(input_name)] = gradients[name]
        call = Call.of(
            op,
            *(self._values[name] for name in names),
            grad=self._incoming_gradient(layer),
            **layer.attributes(self.training),
        )
        return call, actual

    def _incoming_gradient(self, layer: Layer) -> Array | None:
        readers = self.trainer.network.readers.get(layer.name, [])
        if not self.training:
            return None
        if not readers:
            return np.ones((), self.batch.images.dtype)
        return self.trace.gradients[tap_name(layer.name, "y") if len(readers) > 1 else readers[0]]

    def _own_results(self, pair: Comparison, call: Call, actual: Arrays) -> Arrays:
        """Leave out what the reference computed in a backend's place."""
        backend, op = self.trainer.ops.backend, call.op.name
        if not isinstance(backend, Completed):
            return actual
        if not backend.ran(call):
            missing, actual = op, {}
        elif not backend.ran(call, backward=True):
            missing = f"{op} gradients"
            actual = {name: x for name, x in actual.items() if not is_gradient(name)}
        else:
            return actual
        if missing not in pair.not_checked:
            pair.not_checked.append(missing)
        return actual

    def _check_gradient_sum(self, layer: Layer) -> Iterator[Found]:
        """Where an output is read twice, autodiff must add the two gradients."""
        total = self.trace.gradients.get(tap_name(layer.name, "y"))
        if total is not None:
            taps = self.trainer.network.readers[layer.name]
            parts = [widen(self.trace.gradients[tap]) for tap in taps]
            number = FORMATS[total.dtype.name]
            # A compiler may fuse the last rounding of either part into the sum.
            bound = 4 * number.u * sum(map(np.abs, parts)) + 4 * number.tiny
            if wrong := np.count_nonzero(np.abs(total - sum(parts)) > bound):
                detail = f"{wrong} of {total.size} elements are not the sum of the two branches"
                cause = "autodiff loses the gradient of the branch or of the shortcut"
                yield Found(self._fault(layer, "incoming gradient", detail, cause))


def likely_cause(found: Found, accuracy: Sequence[str], accept: Sequence[str]) -> Cause | str:
    """A known other convention if one explains the result, or else the part that is at fault."""
    assert found.call is not None and found.actual is not None
    call, tensor = found.call, found.fault.tensor or ""
    if call.op.name == "add":
        for dropped, kept in zip(("shortcut", "residual branch"), call.inputs, strict=True):
            if kept is not None and np.array_equal(found.actual["y"], kept):
                return f"the {dropped} is dropped: the result is the other input alone"
    outcome = Assessor(call, accept=accept).assess(found.actual, accuracy)
    if outcome.diagnosis:
        return outcome.cause or outcome.diagnosis
    if is_gradient(tensor):
        return "the backward kernel: this layer's forward results are right"
    if tensor != "y":
        return "the update of the running statistics: this layer's output is right"
    return "the forward kernel, in a way that matches no known convention"
