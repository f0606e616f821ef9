"""The suite's score. From the tests folder: `python -m support.power [SEEDS [FIRST]]`."""

import sys

from opspec.ops import OPS
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.outcome import Status
from support.correct import CORRECT
from support.faulty import FAULTS

# Cheap strata first, as the search stops at the first failure.
ORDER = ("graph", "state", "attrs", "rounding", "memory", "sizes", "values", "random", "large")


def catches(fault, sampled=False):
    """The default run's cases that a faulty backend fails in the way that it was meant to."""
    backend = fault.backend()
    graphs = hasattr(backend, "compile")
    sketches = plan(Selection([fault.op]), backend.dtypes, graphs, sampled)
    for sketch in sorted(sketches, key=lambda s: (s.dtype != "float32", ORDER.index(s.stratum))):
        if fault.is_caught_by(Assessor(sketch.build()).attempt(backend, diagnose=False)):
            yield sketch


def false_alarms(op, seed):
    """Each failure of a correct backend on one op."""
    backends = [backend() for backend in CORRECT if op in getattr(backend, "differs_in", OPS)]
    alarms = []
    for sketch in plan(Selection([op], seed=seed), CORRECT[0].dtypes, graphs=False):
        passes = []
        assessor = Assessor(sketch.build(), passes)
        for backend in (backend for backend in backends if sketch.dtype in backend.dtypes):
            outcome = assessor.attempt(backend, diagnose=False)
            if outcome.status in (Status.PASS, Status.VACUOUS):
                passes.append(outcome)
            else:
                name = type(backend).__name__
                alarms.append(f"{name} {sketch.id} seed {seed}: {outcome.message}")
    return alarms


def score_faults(run, sampled):
    missed = [name for name, fault in FAULTS.items() if next(catches(fault, sampled), None) is None]
    print(f"{run} catches {len(FAULTS) - len(missed)} of {len(FAULTS)} faults", *missed, flush=True)
    return missed


def main(seeds=20, first=0):
    missed = []
    if not first:
        missed = score_faults("the default run", sampled=False)
        score_faults("a sample of the shapes", sampled=True)
    total = 0
    for seed in range(first, first + seeds):
        alarms = [alarm for op in OPS for alarm in false_alarms(op, seed)]
        total += len(alarms)
        print(
            *alarms,
            f"seed {seed}: {len(alarms)} false alarms on {len(CORRECT)} correct backends",
            sep="\n",
            flush=True,
        )
    return bool(missed or total)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
