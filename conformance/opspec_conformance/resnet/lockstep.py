"""Judge each layer of a watched pass against the reference, on that layer's own actual inputs."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opspec.dtypes import FORMATS, Array, widen
from opspec.expected import gradient_name
from opspec.ops import OPS
from opspec_conformance.causes import name_cause
from opspec_conformance.judge import Verdict, judge
from opspec_conformance.problem import Problem
from opspec_conformance.resnet.data import Batch
from opspec_conformance.resnet.network import Layer, tap_name
from opspec_conformance.resnet.partial import Completed
from opspec_conformance.resnet.results import EVAL, LOCK_STEP, Comparison, Fault, Step
from opspec_conformance.resnet.training import Arrays, Outcome, State, Trace, Trainer

# Layers are judged side by side. Each takes a few dozen float64 copies of its tensors.
_MOST_THREADS = 4


class Found(NamedTuple):
    """A fault, with the single call that shows it if there is one."""

    fault: Fault
    problem: Problem | None = None
    actual: Arrays | None = None


@dataclass
class LockStep:
    trainer: Trainer
    state: State
    batch: Batch
    step: Step

    def __post_init__(self) -> None:
        self.training = self.step != EVAL
        self.trace: Trace = self.trainer.watch(self.state, self.batch, self.training)
        self._values = self.state.parameters | self.state.statistics | self.trace.outputs
        self._values |= {"images": self.batch.images, "labels": self.batch.labels}

    def judge(self, pair: Comparison) -> list[Found]:
        """Record each layer's share of its bound. The faults come in the order they happened."""
        forward: list[Found] = []
        backward: list[Found] = []
        for layer, problem, actual, verdict in self._verdicts(pair):
            if verdict.vacuous and verdict.ok:
                pair.note(f"the bound of {layer.name} is too wide to prove anything")
            else:
                pair.used(LOCK_STEP, len(verdict.findings))
            shares = pair.shares.setdefault(layer.name, {})
            for finding in verdict.findings:
                side = "backward" if finding.tensor.startswith("grad_") else "forward"
                shares[side] = max(shares.get(side, 0.0), float(finding.share))
            if verdict.faults:
                first = verdict.faults[0]
                fault = self._fault(layer, first.tensor, first.describe())
                found = backward if first.tensor.startswith("grad_") else forward
                found.append(Found(fault, problem, actual))
            backward.extend(self._check_gradient_sum(layer))
        return forward + backward[::-1]

    def _verdicts(self, pair: Comparison) -> list[tuple[Layer, Problem, Arrays, Verdict]]:
        accuracy, calls = self.trainer.ops.backend.accuracy, []
        for layer in self.trainer.network.layers:
            problem, actual = self._call(layer)
            if actual := self._own_results(pair, problem, actual):
                calls.append((layer, problem, actual))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            verdicts = pool.map(lambda call: judge(call[1], call[2], accuracy), calls)
            return [(*call, verdict) for call, verdict in zip(calls, verdicts, strict=True)]

    def reproduces(self, outcome: Outcome) -> bool:
        """Whether the pass gave the same values with nothing watched."""
        trace = self.trace
        pairs = [(trace.outputs["fc"], outcome.results["fc", "y"])]
        pairs += [(trace.gradients[name], value) for name, value in outcome.gradients.items()]
        pairs += [(trace.statistics[name], x) for name, x in outcome.state.statistics.items()]
        return all(np.array_equal(*pair) for pair in pairs)

    def _fault(self, layer: Layer, tensor: str, detail: str, cause: str | None = None) -> Fault:
        return Fault(LOCK_STEP, self.step, detail, cause, layer.name, layer.op, tensor)

    def _call(self, layer: Layer) -> tuple[Problem, Arrays]:
        op, gradients = OPS[layer.op], self.trace.gradients
        names = (*layer.sources, *layer.parameters, *layer.statistics)
        actual = {"y": self.trace.outputs[layer.name]}
        for output, name in zip(op.outputs[1:], layer.statistics, strict=True):
            actual[output] = self.trace.statistics[name]
        taps = [tap_name(layer.name, port) for port in range(len(layer.sources))]
        for input_name, name in zip(op.inputs, (*taps, *layer.parameters), strict=False):
            if name in gradients:
                actual[gradient_name(input_name)] = gradients[name]
        problem = Problem.of(
            layer.op,
            *(self._values[name] for name in names),
            grad=self._incoming_gradient(layer),
            **layer.attributes(self.training),
        )
        return problem, actual

    def _incoming_gradient(self, layer: Layer) -> Array | None:
        readers = self.trainer.network.readers.get(layer.name, [])
        if not self.training:
            return None
        if not readers:
            return np.ones((), self.batch.images.dtype)
        return self.trace.gradients[tap_name(layer.name, "y") if len(readers) > 1 else readers[0]]

    def _own_results(self, pair: Comparison, problem: Problem, actual: Arrays) -> Arrays:
        """Leave out what the reference computed in a backend's place."""
        backend, op = self.trainer.ops.backend, problem.op.name
        if not isinstance(backend, Completed):
            return actual
        if not backend.ran(op, problem.inputs, problem.attrs):
            missing, actual = op, {}
        elif not backend.ran(f"{op}_grad", problem.inputs, problem.attrs):
            missing = f"{op} gradients"
            actual = {name: x for name, x in actual.items() if not name.startswith("grad_")}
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


def likely_cause(found: Found, accuracy: Any) -> str:
    """A known other convention if one explains the result, or else the part that is at fault."""
    assert found.problem is not None and found.actual is not None
    problem, tensor = found.problem, found.fault.tensor or ""
    if problem.op.name == "add":
        for dropped, kept in zip(("shortcut", "residual branch"), problem.inputs, strict=True):
            if kept is not None and np.array_equal(found.actual["y"], kept):
                return f"the {dropped} is dropped: the result is the other input alone"
    if known := name_cause(problem, found.actual, accuracy):
        return known
    if tensor.startswith("grad_"):
        return "the backward kernel: this layer's forward results are right"
    if tensor != "y":
        return "the update of the running statistics: this layer's output is right"
    return "the forward kernel, in a way that matches no known convention"
