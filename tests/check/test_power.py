"""Every faulty backend fails, with its cause named, and no correct one does."""

import itertools

import pytest

from opspec_conformance.engine.assess import Assessor
from support.plain import Plain
from support.planting import Fault
from support.power import FAULTS, catches

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_and_named(name):
    fault, causes = FAULTS[name], []
    for sketch in itertools.islice(catches(fault), 60):
        # On a new backend, as a failure is confirmed alone.
        outcome = Assessor(sketch.build()).attempt(fault.backend())
        causes.append(outcome.cause)
        if fault.is_caught_by(outcome) and (fault.cause or "") in outcome.diagnosis:
            return
    pytest.fail(f"named {set(causes)}" if causes else "no case fails")


@pytest.mark.parametrize("raises", [False, True])
def test_an_accident_is_no_catch(raises):
    broken = type("Broken", (Plain,), {"dtypes": ("float32",), "relu": lambda self, x: 1 / 0})
    assert list(catches(Fault("relu", broken, None, raises))) == []
