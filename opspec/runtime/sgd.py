"""Stochastic gradient descent in plain tensor arithmetic, so that it runs on every backend."""

from typing import Any

from opspec.errors import SpecError
from opspec.runtime.frameworks import constant_like


def sgd_step(
    parameters: dict[str, Any],
    gradients: dict[str, Any],
    velocity: dict[str, Any] | None,
    lr: Any,
    momentum: float,
    weight_decay: float,
    nesterov: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    if momentum < 0 or weight_decay < 0 or (isinstance(lr, (int, float)) and lr < 0):
        raise SpecError(
            "sgd_step: lr, momentum and weight_decay are not negative; "
            f"got lr={lr}, momentum={momentum}, weight_decay={weight_decay}"
        )
    if nesterov and not momentum:
        raise SpecError("sgd_step: nesterov needs a momentum above 0")
    if missing := [name for name in parameters if name not in gradients]:
        raise SpecError(f"sgd_step: every parameter has a gradient; got none for {missing}")
    updated, new_velocity = {}, {}
    for name, parameter in parameters.items():
        step = gradients[name]
        if weight_decay:
            step = step + _times(parameter, weight_decay)
        if momentum:
            moving = _times(velocity[name], momentum) + step if velocity else step
            new_velocity[name] = moving
            step = step + _times(moving, momentum) if nesterov else moving
        updated[name] = parameter - _times(step, lr)
    return updated, new_velocity


def _times(tensor: Any, factor: Any) -> Any:
    return tensor * constant_like(factor, tensor)
