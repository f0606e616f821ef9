"""Group one backend's failures by cause, and find the smallest case of each group."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opspec.spec.call import Call
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.cases.traced import STRATUM as TRACED
from opspec_conformance.causes.cause import DAMAGED, INTERMITTENT, NOT_REPEATED, UNSUPPORTED
from opspec_conformance.check.element import only, shown_values, worst_element
from opspec_conformance.check.grouping import Cluster, clusters
from opspec_conformance.check.losses import EARLIER
from opspec_conformance.check.replay import Replay
from opspec_conformance.check.report import Group
from opspec_conformance.check.shrink import shrink
from opspec_conformance.check.witnesses import of_sketch
from opspec_conformance.check.worker import CaseWorker
from opspec_conformance.engine.causes import Relation, Trial
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.workers.target import Profile
from opspec_conformance.workers.worker import Stopped

Case = tuple[Sketch, Outcome]

_GROUP_SECONDS = 8
_TOTAL_SECONDS = 150
_RUNS_OF_A_RACE = 32
_LONG = 256
_SOUND = (Status.PASS, Status.ACCEPTED)


class Explained(NamedTuple):
    """A group of failures, with its minimal call and what came of that."""

    group: Group
    call: Call
    outcome: Outcome


def explain(
    worker: CaseWorker, profile: Profile, cases: Sequence[Case], replay: Replay
) -> list[Explained]:
    """The most harmful group comes first."""

    def again(sketch: Sketch) -> Outcome | None:
        with contextlib.suppress(Stopped):
            return worker.run(sketch, tensors=True)
        return None

    found: list[Cluster] = []
    by_op = defaultdict(list)
    for sketch, outcome in cases:
        by_op[outcome.culprit or sketch.op].append((sketch, outcome))
    for _, own in sorted(by_op.items()):
        if any(outcome.is_bad for _, outcome in own):
            found += clusters([of_sketch(*case, profile, again) for case in own])
    by_id = {case[0].id: case for case in cases}
    deadline = time.monotonic() + _TOTAL_SECONDS
    return [
        _explain_group(worker, profile, cluster, by_id, deadline, replay)
        for cluster in sorted(found, key=lambda cluster: cluster.harm)
    ]


def _explain_group(
    worker: CaseWorker,
    profile: Profile,
    cluster: Cluster,
    cases: dict[str, Case],
    deadline: float,
    replay: Replay,
) -> Explained:
    failing = sorted((cases[case.id][0] for case in cluster.cases), key=lambda sketch: sketch.id)
    ranked = sorted((cases[c.id] for c in cluster.typical), key=lambda case: _complexity(case[0]))
    op = ranked[0][1].culprit or ranked[0][0].op
    passing = [s for s, end in cases.values() if s.op == op and end.status in _SOUND]
    comparable = passing or not replay.selection.cases  # chosen cases say nothing of the others
    if ranked[0][1].cause == INTERMITTENT:  # so that it shows again, on smaller tensors too
        ranked = [(replace(sketch, runs=_RUNS_OF_A_RACE), outcome) for sketch, outcome in ranked]
    (chosen, outcome), note = ranked[0], ""
    smallest, picture, single = chosen, None, None
    try:
        if time.monotonic() < deadline and worker.is_isolated and _can_shrink(outcome):
            reproduced = _reproduce(worker, ranked)
            if reproduced is None:
                note = (
                    "A fresh process does not repeat this: it depends on earlier calls or chance."
                )
            else:
                chosen, outcome = reproduced
                picture = outcome.error_map
                limit = min(deadline, time.monotonic() + _GROUP_SECONDS)
                smallest, outcome = _minimise(worker, profile, cluster, (chosen, outcome), limit)
                single = _one_element(worker, smallest.build(profile.graph_modes), outcome)
    except Stopped:
        pass
    call, outcome = single or (smallest.build(profile.graph_modes), outcome)
    outcome = replace(outcome, output=outcome.output or ranked[0][1].output)
    seen = [*failing, smallest]  # what the shrunk call fails without is no part of the fault
    group = Group(
        backend=profile.name,
        op=op,
        status=outcome.status,
        symptom=outcome.symptom,
        cause=cluster.cause.text if cluster.cause else None,
        cause_id=cluster.cause.id if cluster.cause else None,
        harm=cluster.harm,
        shared=_shared([s for s in seen if s.op == op] or seen, passing) if comparable else [],
        cases=[sketch.id for sketch in failing],
        call="\n".join([*(f"after {earlier}" for earlier in call.before), str(call)]),
        values=shown_values(call, outcome),
        message="\n".join(filter(None, (outcome.full_message, cluster.note, note))),
        replay=replay.of(chosen.id + EARLIER * bool(note), outcome.victim),
        error_map=picture,
    )
    return Explained(group, call, outcome)


def _can_shrink(outcome: Outcome) -> bool:
    settled = outcome.cause in (DAMAGED, NOT_REPEATED, UNSUPPORTED)
    return outcome.status is not Status.TIMEOUT and not settled


def _complexity(sketch: Sketch) -> tuple[Any, ...]:
    """Prefer a case that is small, ordinary and of an ordinary size, as its picture says most."""
    size = sum(math.prod(info.shape) for info in (sketch.tensors() or {}).values())
    oddities = len(sketch.plants) + len(sketch.views) + sketch.graph + (sketch.dtype != "float32")
    oddities += len(sketch.chain) + bool(sketch.updated) + bool(sketch.wanted)
    return size > 5000, oddities, size < 50, len(sketch.settings), size


def _reproduce(worker: CaseWorker, ranked: list[Case]) -> Case | None:
    """The simplest failure that also happens in a fresh process."""
    with_history = [case for case in ranked if case[0].before or case[0].updated]
    for sketch, outcome in (*ranked[:2], *with_history[:3]):
        worker.close()
        again = worker.run(sketch, tensors=True)
        if again.status == outcome.status:
            return sketch, again
    return None


def _minimise(
    worker: CaseWorker, profile: Profile, cluster: Cluster, case: Case, deadline: float
) -> Case:
    sketch, outcome = case
    best = [outcome]

    def keeps_its_cause(candidate: Sketch, again: Outcome) -> bool:
        call = candidate.build(profile.graph_modes)
        trial = Trial(call, again.results or {}, again.faults, profile.accuracy)
        return any(trial.weigh(theory).relation is Relation.FITS for theory in cluster.theories)

    def still_fails(candidate: Sketch) -> bool:
        if sketch.before or sketch.updated:
            worker.close()  # what the last try left behind would decide this one
        again = worker.run(candidate, tensors=bool(cluster.theories))
        same = (again.status, again.symptom) == (outcome.status, outcome.symptom)
        if same and (not cluster.theories or keeps_its_cause(candidate, again)):
            best.append(again)
            return True
        return False

    return shrink(sketch, still_fails, deadline), best[-1]


def _one_element(worker: CaseWorker, call: Call, outcome: Outcome) -> tuple[Call, Outcome] | None:
    """The worst element of an elementwise call by itself, if it is wrong there in the same way."""
    position = worst_element(call, outcome)
    if position is None or call.before or call.previous:
        return None
    single = only(call, position)
    again = worker.run(single)
    values = [
        (fault.tensor, repr(fault.actual)) for fault in (*again.faults[:1], outcome.faults[0])
    ]
    if len(values) < 2 or values[0] != values[1]:
        return None
    # One element is too little to name a cause by.
    return single, replace(again, message="\n".join(f.describe() for f in again.faults), cause=None)


def _shared(failing: list[Sketch], passing: list[Sketch]) -> list[str]:
    """What all failing cases have, and most passing ones lack."""
    if traced := [sketch for sketch in failing if sketch.stratum == TRACED]:
        # A traced call has none of the settings in which the others are compared.
        return ["the shapes come from the trace"] * (len(traced) == len(failing))
    passing = [sketch for sketch in passing if sketch.stratum != TRACED]
    peers = list(filter(_has_long_axis, passing))
    if len(peers) < len(passing) and all(map(_has_long_axis, failing)):
        # Most of these have tiny other axes and spiked values, which say nothing of the fault.
        return ["an axis is long", *(_facts(failing, peers) if peers else [])]
    return _facts(failing, passing)


def _has_long_axis(sketch: Sketch) -> bool:
    return any(max(x.shape, default=0) >= _LONG for x in (sketch.tensors() or {}).values())


def _facts(failing: list[Sketch], passing: list[Sketch]) -> list[str]:
    bad, good = [s.traits() for s in failing], [s.traits() for s in passing]
    if not good:
        return ["no case of this op passes"] if len(bad) > 5 else []
    family, facts = failing[0].family, []
    # Several axes are tiny together only to leave room for one that is long.
    tiny = [name for name in family.sizes if {t[name] for t in bad} == {family.small.get(name, 1)}]
    filler = tiny if len(tiny) > 1 else []
    for name, first in bad[0].items():
        seen = [traits.get(name) for traits in bad]
        others = [traits.get(name) for traits in good]
        distinct = list(dict.fromkeys(map(repr, seen)))
        if name in family.sizes:
            least = min(traits[name] for traits in bad)
            fact = f"{name} = {first}" if len(distinct) == 1 else f"{name} >= {least}"
            matches = sum(v == first if len(distinct) == 1 else v >= least for v in others)
            if (len(distinct) == 1 and first == family.sizes[name]) or name in filler:
                continue
        elif len(distinct) == 1:
            equals = "=" if " " not in name else ""
            fact = name if first is True and not equals else f"{name} {equals} {first}"
            matches = sum(repr(value) == distinct[0] for value in others)
        elif name in family.options and repr(family.options[name][0]) not in distinct:
            fact = f"{name} is not {family.options[name][0]!r}"
            matches = sum(repr(value) != repr(family.options[name][0]) for value in others)
        else:
            continue
        if matches < 0.6 * len(good):
            facts.append((matches, " ".join(fact.split())))
    return [fact for _, fact in sorted(facts)[:4]]
