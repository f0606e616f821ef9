"""What the whole float64 step must give on a backend that has accepted causes."""

import numpy as np

import opspec
from opspec.expected import gradient_name
from opspec.ops import OPS
from opspec_conformance.resnet.float64 import Probe, WholeStep
from opspec_conformance.resnet.lockstep import LockStep
from opspec_conformance.resnet.network import split_name
from opspec_conformance.resnet.results import EVAL
from opspec_conformance.resnet.training import Results


def follow(whole: WholeStep, training: LockStep, evaluating: LockStep) -> Probe:
    """The reference's step, with the watched values wherever an accepted cause moves them.

    Lock-step has just judged each of those values, so they stand for the network with that cause.
    """
    expected = {step: dict(results) for step, results in whole.reference.items()}
    for watched in (training, evaluating):
        trace, results = watched.trace, expected[watched.step]
        if watched.step != EVAL and watched.accepted:
            results |= {split_name(name): trace.statistics[name] for name in trace.statistics}
        if all(tensor in OPS[op].state for op, tensor in watched.accepted):
            continue
        results |= {(layer, "y"): trace.outputs[layer] for layer in ("fc", "loss")}
        if watched.step != EVAL:
            results |= _after_update(whole, watched)
    return expected


def _after_update(whole: WholeStep, watched: LockStep) -> Results:
    state, settings = watched.state, whole.settings
    gradients = {name: watched.trace.gradients[name] for name in state.parameters}
    parameters, velocity = opspec.load("numpy").sgd_step(
        state.parameters,
        gradients,
        state.velocity,
        lr=np.asarray(settings.rate(1)),
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
    )
    results = {split_name(name): value for name, value in parameters.items()}
    results |= {split_name(f"{name}_velocity"): value for name, value in velocity.items()}
    for name, gradient in gradients.items():
        layer, tensor = split_name(name)
        results[layer, gradient_name(tensor)] = gradient
    return results
