"""Group one backend's failures by cause, and find the smallest case of each group."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import widen
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.check.losses import DAMAGED, EARLIER, NOT_REPEATED
from opspec_conformance.check.replay import Replay
from opspec_conformance.check.report import Group
from opspec_conformance.check.require import UNSUPPORTED
from opspec_conformance.check.shrink import shrink
from opspec_conformance.check.worker import CaseWorker
from opspec_conformance.engine.controls import INTERMITTENT
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.workers.target import Profile
from opspec_conformance.workers.worker import Stopped

Case = tuple[Sketch, Outcome]

_GROUP_SECONDS = 8
_TOTAL_SECONDS = 150
_SHOWN_VALUES = 24
_RUNS_OF_A_RACE = 32


class Explained(NamedTuple):
    """A group of failures, with its minimal call and what came of that."""

    group: Group
    call: Call
    outcome: Outcome


def explain(
    worker: CaseWorker, profile: Profile, cases: Sequence[Case], replay: Replay
) -> list[Explained]:
    members: dict[tuple[str, ...], list[Case]] = defaultdict(list)
    for sketch, outcome in cases:
        if outcome.is_bad:
            members[outcome.culprit or sketch.op, outcome.status, outcome.title].append(
                (sketch, outcome)
            )
    deadline = time.monotonic() + _TOTAL_SECONDS
    found: dict[tuple[str, ...], Explained] = {}
    for key, failing in sorted(members.items(), key=lambda item: (item[0][0], -len(item[1]))):
        passing = [s for s, outcome in cases if s.op == key[0] and outcome.status is Status.PASS]
        explained = _explain_group(worker, profile, failing, passing, deadline, replay)
        group = explained.group
        key = (group.op, group.status, group.title)
        if key in found:  # shrinking showed that this is a fault we have already
            found[key].group.cases.extend(group.cases)
        else:
            found[key] = explained
    return list(found.values())


def _explain_group(
    worker: CaseWorker,
    profile: Profile,
    failing: list[Case],
    passing: list[Sketch],
    deadline: float,
    replay: Replay,
) -> Explained:
    ranked = sorted(failing, key=lambda case: _complexity(case[0]))
    if ranked[0][1].cause == INTERMITTENT:  # so that it shows again, on smaller tensors too
        ranked = [(replace(sketch, runs=_RUNS_OF_A_RACE), outcome) for sketch, outcome in ranked]
    (chosen, outcome), note = ranked[0], ""
    smallest, picture = chosen, None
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
                smallest, outcome = _minimise(worker, chosen, outcome, limit)
    except Stopped:
        pass
    call = smallest.build(profile.graph_modes)
    outcome = replace(outcome, output=outcome.output or ranked[0][1].output)
    group = Group(
        backend=profile.name,
        op=ranked[0][1].culprit or chosen.op,
        status=outcome.status,
        symptom=outcome.symptom,
        cause=outcome.cause.text if outcome.cause else None,
        cause_id=outcome.cause.id if outcome.cause else None,
        shared=_shared([sketch for sketch, _ in failing], passing),
        cases=[sketch.id for sketch, _ in failing],
        call="\n".join([*(f"after {earlier}" for earlier in call.before), str(call)]),
        values=_values(call, outcome),
        message=f"{outcome.full_message}\n{note}".strip(),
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
        again = worker.run(sketch, thorough=True)
        if again.status == outcome.status:
            return sketch, again
    return None


def _minimise(worker: CaseWorker, sketch: Sketch, outcome: Outcome, deadline: float) -> Case:
    best = [outcome]

    def still_fails(candidate: Sketch) -> bool:
        if sketch.before or sketch.updated:
            worker.close()  # what the last try left behind would decide this one
        again = worker.run(candidate, thorough=outcome.cause is not None)
        same = (again.status, again.symptom) == (outcome.status, outcome.symptom)
        if same and outcome.cause in (None, again.cause):
            best.append(again)
            return True
        return False

    smallest = shrink(sketch, still_fails, deadline)
    # A tiny case fits too many conventions by luck, so the cause stays that of the ordinary one.
    return smallest, replace(best[-1], cause=outcome.cause)


def _shared(failing: list[Sketch], passing: list[Sketch]) -> list[str]:
    """What all failing cases have, and most passing ones lack."""
    if passing and all(sketch.stratum == "large" for sketch in failing):
        # These all have tiny other axes and spiked values, which then say nothing of the fault.
        peers = [sketch for sketch in passing if sketch.stratum == "large"]
        return ["an axis is long", *(_facts(failing, peers) if peers else [])]
    return _facts(failing, passing)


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


def _values(call: Call, outcome: Outcome) -> list[str]:
    shown = call.tensors if outcome.fails_backward else call.named
    digits = 17 if call.dtype == "float64" else 9
    return [
        f"{name} = [{', '.join(f'{value:.{digits}g}' for value in np.ravel(widen(array)))}]"
        for name, array in shown.items()
        if array.size <= _SHOWN_VALUES
    ]
