"""What every step must satisfy in every mode: finite results, and SGD's own update."""

from collections.abc import Iterator

import numpy as np

from opspec.runtime.sgd import sgd_step
from opspec.spec.distances import same_bits
from opspec.spec.dtypes import FORMATS, Array, widen
from opspec_conformance.resnet.network import Network, split_name
from opspec_conformance.resnet.results import Fault, Step
from opspec_conformance.resnet.training import Arrays, State, Stepped, Trainer

FINITE, UPDATE, INITIAL = "finite", "update", "initial parameters"
# The longest chain rounds the decay, the momentum and the rate, three products and three sums.
_UPDATE_ROUNDINGS = 9


def fault_at(
    network: Network, key: tuple[str, str], check: str, step: Step, detail: str, cause: str
) -> Fault:
    return Fault(check, step, detail, cause, key[0], network.layer(key[0]).op, key[1])


def initial_faults(trainer: Trainer, state: State) -> Iterator[Fault]:
    """Read the first weights back from the backend's own tensors."""
    for name, array in (state.parameters | state.statistics).items():
        if not same_bits(array, trainer.ops.to_numpy(trainer.place(array))):
            detail, cause = "changed on its way into the backend", "from_numpy or to_numpy"
            yield fault_at(trainer.network, split_name(name), INITIAL, 1, detail, cause)


def non_finite_faults(network: Network, stepped: Stepped, step: Step) -> Iterator[Fault]:
    for key, array in stepped.results.items():
        if count := array.size - np.count_nonzero(np.isfinite(array)):
            detail = f"{count} of {array.size} elements are NaN or infinite"
            cause = "training overflowed: the learning rate, the weights or the data are too large"
            yield fault_at(network, key, FINITE, step, detail, cause)
            return


def update_faults(trainer: Trainer, old: State, stepped: Stepped, step: int) -> Iterator[Fault]:
    """Judge each new parameter and velocity, given the gradient that the backend computed."""
    settings, new = trainer.settings, stepped.state

    def update(given: Arrays, rate: float) -> Arrays:
        moved = sgd_step(
            {"": given["parameter"]},
            {"": given["gradient"]},
            {"": given["velocity"]} if settings.momentum else None,
            np.asarray(rate),
            settings.momentum,
            settings.weight_decay,
            False,
        )
        return {ending: x[""] for ending, x in zip(("", "_velocity"), moved, strict=True) if x}

    for name, parameter in old.parameters.items():
        given = {"parameter": parameter, "gradient": stepped.gradients[name]}
        actual = {"": new.parameters[name]}
        if settings.momentum:
            given["velocity"], actual["_velocity"] = old.velocity[name], new.velocity[name]
        rounded = update(given, settings.rate(step))
        if all(same_bits(actual[ending], value) for ending, value in rounded.items()):
            continue
        exact = update({key: widen(x) for key, x in given.items()}, settings.rate(step))
        # A negative rate on magnitudes adds up the size of every term.
        sizes = update({key: np.abs(x) for key, x in given.items()}, -settings.rate(step))
        number = FORMATS[parameter.dtype.name]
        for ending, value in actual.items():
            bound = _UPDATE_ROUNDINGS * (number.u * widen(sizes[ending]) + number.tiny)
            wrong = np.count_nonzero(~(np.abs(value - exact[ending]) <= bound))
            if not ending and _stood_still(parameter, value, exact[""]):
                detail = "did not move, where the reference update moves it"
                cause = "the optimiser skips this parameter, or its result is thrown away"
            elif wrong:
                detail = f"{wrong} of {value.size} elements are not SGD's update of the gradient"
                cause = "the learning rate, the momentum or the weight decay"
            else:
                continue
            yield fault_at(trainer.network, split_name(name + ending), UPDATE, step, detail, cause)


def _stood_still(old: Array, new: Array, exact: Array) -> bool:
    """A move of more than one spacing survives any rounding."""
    return np.array_equal(old, new) and bool((np.abs(exact - old) > np.spacing(np.abs(old))).any())
