"""The score of names and groups. From the tests folder: `python -m support.naming [NAME]`."""

import fnmatch
import sys
from concurrent.futures import ProcessPoolExecutor

from opspec import Ops
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.check.grouping import clusters
from opspec_conformance.check.jobs import run_case
from opspec_conformance.check.witnesses import of_sketch
from opspec_conformance.workers.host import Host
from opspec_conformance.workers.target import Profile, Target
from support.power import FAULTS, elements

ONE_GROUP = 0.9
MIDDLING = 20_000  # elements in a case's largest tensor


def outcomes(backend, op, accept=(), largest=float("inf"), part=1, reached=bool, **filters):
    """Each case as the grouping hears it, run as a worker would but in this process.

    `part` takes one case in so many.
    """
    profile = Profile.of(backend)
    host = Host(Target("", accept=accept), Ops(backend), profile, lambda news: None)

    def again(sketch):
        return run_case(sketch, False, None, True, host)

    for sketch in plan(
        Selection([op], shard=(1, part), **filters), backend.dtypes, bool(profile.graph_modes)
    ):
        asked = sketch.wanted is None or profile.has_vjp
        if asked and reached(sketch) and elements(sketch) <= largest:
            yield of_sketch(sketch, run_case(sketch, False, None, False, host), profile, again)


def groups(backend, op, **options):
    return clusters(list(outcomes(backend, op, **options)))


def complaints(fault, found):
    """What is wrong with the groups of a backend that has this one fault."""
    for cause in (group.cause for group in found if group.cause):
        if not fault.may_be_called(cause):
            yield f"wrongly named {cause.id}"
    sizes = [sum(fault.is_caught_by(case.outcome) for case in group.cases) for group in found]
    if sum(sizes) and max(sizes) < ONE_GROUP * sum(sizes):
        titles = (group.cause or group.typical[0].outcome.symptom for group in found)
        yield "split into " + ", ".join(f"{n} {t}" for n, t in zip(sizes, titles, strict=True) if n)
    if fault.cause and not any(fault.cause in str(group.cause) for group in found if group.cause):
        yield f"not named {fault.cause}"


def verdict(name):
    fault = FAULTS[name]
    # A fault that only large cases reach needs them, and they would tell little of any other.
    found = groups(fault.backend(), fault.op, largest=MIDDLING)
    if not found:
        found = groups(fault.backend(), fault.op, reached=fault.reached)
    return list(complaints(fault, found))


def main(patterns):
    names = [name for name in FAULTS if any(fnmatch.fnmatch(name, one) for one in patterns)]
    bad = 0
    with ProcessPoolExecutor() as pool:
        for name, found in zip(names, pool.map(verdict, names), strict=True):
            bad += bool(found)
            if found:
                print(f"{name}: {'; '.join(found)}", flush=True)
    print(f"{len(names) - bad} of {len(names)} faults are one group, with the right name or none")
    return bool(bad)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
