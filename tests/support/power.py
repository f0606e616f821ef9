"""The suite's score. From the tests folder: `python -m support.power --help`."""

import argparse
import math
import sys
import time
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product

import support
from opspec.ops import OPS
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.outcome import Status
from support.planting import FAULTS

support.modules("faulty_")  # each adds to FAULTS
CORRECT = [backend for module in support.modules("correct") for backend in module.CORRECT]

# Cheap strata first, as the search stops at the first failure. Any other comes after them.
ORDER = ("graph", "state", "attrs", "rounding", "memory", "sizes", "values", "random", "large")
# Strata that are about values, so that each seed asks the bounds something new.
EVERY_SEED = ("values", "rounding", "random")
# The other cases take turns, and run on one seed in so many.
SMALL_TURNS, LARGE_TURNS = 6, 19
SMALL, HUGE = 20_000, 100_000  # elements in the largest tensor


def catches(fault, sampled=False, quick=False):
    """The default run's cases that a faulty backend fails in the way that it was meant to."""
    backend = fault.backend()
    graphs = hasattr(backend, "compile")
    sketches = plan(Selection([fault.op], quick=quick), backend.dtypes, graphs, sampled)

    def place(sketch):
        rank = ORDER.index(sketch.stratum) if sketch.stratum in ORDER else len(ORDER)
        return sketch.stratum != fault.stratum, sketch.dtype != "float32", rank

    for sketch in sorted(sketches, key=place):
        if fault.reached(sketch) and fault.is_caught_by(
            Assessor(sketch.build()).attempt(backend, diagnose=False)
        ):
            yield sketch


def elements(sketch):
    return max(math.prod(info.shape) for info in sketch.tensors().values())


def is_due(sketch):
    """Seed 0 runs every case. Seeds 1 to 19 between them run each but the exact and huge."""
    if sketch.seed == 0:
        return True
    if sketch.family.exact and sketch.fills == {"*": "integers"}:
        return False
    if sketch.stratum in EVERY_SEED and not sketch.plants:
        return True
    if (size := elements(sketch)) > HUGE:
        return False
    turns = SMALL_TURNS if size <= SMALL else LARGE_TURNS
    return (zlib.crc32(sketch.id.encode()) + sketch.seed) % turns == 0


def cases(op, seed):
    return list(filter(is_due, plan(Selection([op], seed=seed), CORRECT[0].dtypes, graphs=False)))


def false_alarms(sketches):
    """Each failure of a correct backend."""
    backends, alarms = [backend() for backend in CORRECT], []
    for sketch in sketches:
        passes = []
        # These backends have no races, so a repeat would give the same bits.
        assessor = Assessor(replace(sketch.build(), runs=1), passes)
        for backend in backends:
            if sketch.dtype in backend.dtypes and sketch.op in getattr(backend, "differs_in", OPS):
                outcome = assessor.attempt(backend, diagnose=False)
                if outcome.status in (Status.PASS, Status.VACUOUS):
                    passes.append(outcome)
                elif not outcome.inapplicable:
                    name = type(backend).__name__
                    alarms.append(f"{name} {sketch.id} seed {sketch.seed}: {outcome.message}")
    return alarms


def _is_caught(job):
    name, sampled, quick = job
    return next(catches(FAULTS[name], sampled, quick), None) is not None


def _one_op(job):
    start, sketches = time.process_time(), cases(job[1], job[0])
    alarms = false_alarms(sketches)
    return alarms, {"cases": len(sketches), "seconds": time.process_time() - start}


def score_faults(pool, run, sampled, quick=False):
    caught = pool.map(_is_caught, product(FAULTS, [sampled], [quick]))
    missed = [name for name, found in zip(FAULTS, caught, strict=True) if not found]
    print(f"{run} catches {len(FAULTS) - len(missed)} of {len(FAULTS)} faults", *missed, flush=True)
    return missed


def score_seeds(pool, seeds, ops):
    finished, total = pool.map(_one_op, product(seeds, ops)), 0
    for seed in seeds:
        alarms, spent = [], Counter()
        for _ in ops:
            found, cost = next(finished)
            alarms += found
            spent.update(cost)
        total += len(alarms)
        summary = f"{len(alarms)} false alarms of {len(CORRECT)} correct backends"
        cost = f"{spent['cases']:,} cases, {spent['seconds']:.0f} CPU-seconds"
        print(*alarms, f"seed {seed}: {summary} on {cost}", sep="\n", flush=True)
    return total


def seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser(prog="python -m support.power")
    parser.add_argument("--seeds", type=seed_range, default="0-19", help="N or FIRST-LAST")
    parser.add_argument("--jobs", type=int, default=None, help="default: one a core")
    parser.add_argument("--op", action="append", choices=list(OPS), help="for the seeds")
    parser.add_argument("--only", choices=("faults", "seeds"))
    options = parser.parse_args()
    missed, alarms = [], 0
    with ProcessPoolExecutor(options.jobs) as pool:
        if options.only != "seeds":
            missed = score_faults(pool, "the default run", sampled=False)
            score_faults(pool, "a sample of the shapes", sampled=True)
            score_faults(pool, "--quick", sampled=False, quick=True)
        if options.only != "faults":
            alarms = score_seeds(pool, options.seeds, options.op or list(OPS))
    return bool(missed or alarms)


if __name__ == "__main__":
    sys.exit(main())
