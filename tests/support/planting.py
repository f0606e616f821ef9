"""How a fault is planted in a correct backend. Each `faulty_*` module adds its own to `FAULTS`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opspec.spec.dtypes import HALVES
from support.plain import Plain, storing


@dataclass
class Fault:
    op: str
    backend: type
    cause: str | None  # the id that the suite must name; words of it for a broken contract
    raises: bool = False  # whether the fault is to raise `Planted`, and not a wrong result
    stratum: str | None = None  # the one to try first
    reached: Callable = lambda sketch: True  # whether a case can show it, which spares the rest
    also: tuple[str, ...] = ()  # the ids of other causes that are true of it

    def may_be_called(self, cause):
        return cause.id in self.also or bool(self.cause and self.cause in str(cause))

    def is_caught_by(self, outcome):
        """Any other exception is an accident of the faulty code, and shows nothing of the suite."""
        if self.raises:
            return outcome.status == "error" and Planted.__name__ in outcome.message
        return outcome.status == "fail"


class Planted(Exception):
    """What a backend raises when raising is its fault."""


FAULTS = {}


def fault(name, op, cause=None, base=Plain, stratum=None, **members):
    FAULTS[name] = Fault(op, type(name, (base,), {"name": name, **members}), cause, stratum=stratum)


def only_in_half_types(*names):
    for name in names:
        FAULTS[name].reached = lambda sketch: sketch.dtype in HALVES


def around(name, method, change, cause=None):
    """A fault made by `change(correct, *arguments)` around one method."""

    def faulty(self, *tensors, **attrs):
        with np.errstate(all="ignore"):
            return change(getattr(Plain, method).__get__(self), *tensors, **attrs)

    fault(name, method.removesuffix("_grad"), cause, **{method: faulty})


def with_attrs(name, method, change, cause=None):
    around(name, method, lambda run, *t, **a: run(*t, **a | (change(**a) or {})), cause)


def with_tensor(name, method, position, change, cause=None, when=lambda *t, **a: True):
    def call(run, *tensors, **attrs):
        tensors = list(tensors)
        if tensors[position] is not None and when(*tensors, **attrs):
            tensors[position] = change(tensors[position])
        return run(*tensors, **attrs)

    around(name, method, call, cause)


def with_result(name, method, change, cause=None, slot=None, when=lambda *t, **a: True):
    def call(run, *tensors, **attrs):
        result = run(*tensors, **attrs)
        if not when(*tensors, **attrs) or (slot is not None and result[slot] is None):
            return result
        if slot is None:
            return change(result.copy())
        return (*result[:slot], change(result[slot].copy()), *result[slot + 1 :])

    around(name, method, call, cause)


def raising(name, method, when):
    def call(run, *tensors, **attrs):
        if when(*tensors, **attrs):
            raise Planted(name)
        return run(*tensors, **attrs)

    around(name, method, call)
    FAULTS[name].raises = True


def named(name, function):
    function.__name__ = name
    return storing(function)


def zeroed(index):
    def change(y):
        y[index] = 0
        return y

    return change


def is_nhwc(*tensors, layout, **attrs):
    return layout == "NHWC"
