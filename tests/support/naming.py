"""The score of names and groups. From the tests folder: `python -m support.naming [NAME]`."""

import fnmatch
import sys
from types import SimpleNamespace

from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.check.grouping import clusters
from opspec_conformance.check.jobs import run_case
from opspec_conformance.check.witnesses import of_sketch
from opspec_conformance.workers.target import Profile, Target
from support.power import FAULTS, elements

ONE_GROUP = 0.9


def outcomes(backend, op, accept=(), largest=float("inf"), **filters):
    """Each case as the grouping hears it, run as a worker would but in this process."""
    profile = Profile.of(backend)
    host = SimpleNamespace(backend=backend, profile=profile, target=Target("", accept=accept))

    def again(sketch):
        return run_case(sketch, False, None, True, host)

    for sketch in plan(Selection([op], **filters), backend.dtypes, bool(profile.graph_modes)):
        asked = sketch.wanted is None or profile.has_vjp
        if asked and elements(sketch) <= largest:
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


def score(patterns=("*",), **options):
    names = [name for name in FAULTS if any(fnmatch.fnmatch(name, one) for one in patterns)]
    bad = []
    for name in names:
        fault = FAULTS[name]
        if found := list(complaints(fault, groups(fault.backend(), fault.op, **options))):
            bad.append(name)
            print(f"{name}: {'; '.join(found)}", flush=True)
    print(f"{len(names) - len(bad)} of {len(names)} faults are grouped as one and named rightly")
    return bad


if __name__ == "__main__":
    sys.exit(bool(score(sys.argv[1:] or ("*",))))
