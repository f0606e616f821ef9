"""Two models differ only by rounding if each call is within its bound and both are one function."""

from collections.abc import Iterator
from dataclasses import replace

from opspec.graph.symbols import Symbol
from opspec.trace.calls import OUTPUT
from opspec_conformance.compare.aligned.losses import other_losses
from opspec_conformance.compare.audit import Auditor
from opspec_conformance.compare.replayed import attributes, opaque
from opspec_conformance.compare.replayed.casts import share_casts
from opspec_conformance.compare.replayed.findings import NOTE, UNDECIDED, Finding
from opspec_conformance.compare.replayed.goals import (
    THE_LOSS,
    End,
    Goal,
    agreement,
    is_computed_by_both,
    losses_of,
    outputs_of,
    paired,
    with_statistics,
)
from opspec_conformance.compare.replayed.gradients import Stops, frozen_or_untied
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.matching import LONGEST_WITH_SLACK, Matcher
from opspec_conformance.compare.replayed.model import Model
from opspec_conformance.compare.replayed.overflow import non_finite
from opspec_conformance.compare.replayed.parameters import pair_parameters
from opspec_conformance.compare.replayed.recorded_gradients import (
    agree,
    gradient_distances,
    unexplained_gradients,
)
from opspec_conformance.compare.replayed.repair import Repairs
from opspec_conformance.compare.replayed.slack import rounded_tensors
from opspec_conformance.compare.replayed.updates import Updates
from opspec_conformance.compare.replayed.wording import listed
from opspec_conformance.reporting.text import counted

# `Summary.unseen` says so of a custom backward, which is checked here by its recorded results.
_OF_A_GRADIENT = "the gradient"
# Gradients this close are the same ones, and no slip in an opaque backward is smaller.
_THROUGH_OPAQUE = 1e-4


class Comparison:
    """Whether two graphs are the same function, forward and backward."""

    def __init__(self, a: Model, b: Model, auditor: Auditor) -> None:
        self.models = a, b
        self.findings: list[Finding] = []
        self.checked: list[str] = []
        self.unchecked: list[str] = []
        self._statistics: list[End] = []
        share_casts(a, b)
        outputs, losses = (
            [ends(model) for model in self.models] for ends in (outputs_of, losses_of)
        )
        self._opaque = opaque.same_functions(a, b)
        arguments = list(opaque.arguments(a, b, self._opaque))
        self.ends = tuple(
            [x.symbol for x in (*outputs[side], *losses[side])]
            + [(goal.a, goal.b)[side].symbol for goal in arguments]
            + opaque.lone_arguments(self.models[side], self._opaque)
            for side in (0, 1)
        )
        self.matcher = Matcher(a, b, (self.ends[0], self.ends[1]))
        self.repairs = Repairs(self.matcher)
        self.findings += opaque.go_on_from_results(self.matcher, self._opaque)
        self._match()

        goals = paired(self.matcher, *outputs)
        if len(losses[0]) == len(losses[1]):
            goals += map(Goal, *losses)
        self.goals = [(goal, agreement(self.matcher, goal)) for goal in goals]
        for goal in sorted([*arguments, *goals], key=lambda x: b.position[x.b.symbol]):
            self._settle(goal)
        self._look_behind_zeros()
        self._pair_statistics(outputs)
        judged = list(opaque.lone_results(self.matcher, self._opaque, auditor))
        places = {x for found in judged for x in found.at} - {None}
        self.findings += [
            x for x in self.repairs.findings if x.kind != UNDECIDED or places.isdisjoint(x.at)
        ]
        self.findings += judged
        self.findings += attributes.hidden_by_results(self.matcher)
        for model, ends, others in zip(self.models, outputs, losses, strict=True):
            self.findings += self._unpaired(model, ends, others)
        self._account()
        self._gradients()

    def _pair_statistics(self, outputs: list[list[End]]) -> None:
        taken = {end for goal, _ in self.goals for end in (goal.a, goal.b)}
        for model, ends in zip(self.models, outputs, strict=True):
            for goal in with_statistics(self.matcher, model, [x for x in ends if x not in taken]):
                self._statistics += [goal.a, goal.b]
                if not agreement(self.matcher, goal):
                    self.repairs.explain(goal)

    def _look_behind_zeros(self) -> None:
        products, sums, matcher = set[Symbol](), set[Symbol](), self.matcher
        while hidden := [
            *attributes.hidden_by_zeros(matcher, products),
            *attributes.hidden_by_sums(matcher, sums),
        ]:
            for goal in hidden:
                if not agreement(self.matcher, goal):
                    self.repairs.settle(goal)

    def _match(self) -> None:
        matcher, updates = self.matcher, Updates(self.matcher)
        if (position := updates.first_position) is not None:
            matcher.advance(until=position - 1)
            self.findings += updates.carry_over()
            self.checked.append(
                f"{counted(updates.compared, 'update')} by an optimiser compared by value, "
                "without a derived bound"
            )
        matcher.advance()

    def _settle(self, goal: Goal) -> None:
        matcher = self.matcher
        if layout := agreement(matcher, goal):
            self.findings += self._despite_agreement(goal, layout)
        elif goal.a.title == THE_LOSS and (forms := other_losses(*(m.side for m in self.models))):
            self.findings.append(Finding("attribute", forms, (goal.a.symbol, None), layer=THE_LOSS))
        elif other := self._other_output(goal):
            message = f"B returns here what A returns as {other.title}: they are in another order"
            self.findings.append(
                Finding("wiring", message, (goal.a.symbol, None), layer=goal.a.title)
            )
        else:
            known = len(self.repairs.findings)
            self.repairs.settle(goal)
            for number, found in enumerate(self.repairs.findings[known:], known):
                if found.is_at_a_result:
                    self.repairs.findings[number] = replace(found, layer=goal.a.title)

    def _other_output(self, goal: Goal) -> End | None:
        others = (x.a for x, layout in self.goals if not layout and x.a.node.op == OUTPUT)
        return next((end for end in others if agreement(self.matcher, Goal(end, goal.b))), None)

    def _despite_agreement(self, goal: Goal, layout: Layout) -> Iterator[Finding]:
        a, b = goal.a.symbol, goal.b.symbol
        yield from non_finite(self.matcher, goal)
        if goal.a.node.op == OUTPUT and (a.shape != b.shape or not layout.keeps_order):
            message = f"it is arranged differently, as {list(a.shape)} against {list(b.shape)}"
            yield Finding(NOTE, message, (a, b), layer=goal.a.title)
        stretch = self.matcher.stretch(a, b, layout)
        is_long = max(part.length for part in stretch.parts) > LONGEST_WITH_SLACK
        if is_long and any("16" in leaf.dtype for _, leaf in rounded_tensors(stretch)):
            message = (
                "the two sides share no value on a long way to it, where rounded weights could "
                "hide a mistake: record both in float32"
            )
            yield Finding(UNDECIDED, message, (a, b), layer=goal.a.title)

    def _unpaired(self, model: Model, outputs: list[End], losses: list[End]) -> Iterator[Finding]:
        taken = {end for goal, _ in self.goals for end in (goal.a, goal.b)}
        other = "AB"[model.label == "A"]
        lone = [end for end in outputs if end not in taken and end not in self._statistics]
        inside = [
            x
            for x in lone
            if is_computed_by_both(self.matcher, model, x) or x.symbol not in model.varying
        ]
        if inside:
            names = listed([end.title for end in inside])
            yield Finding(NOTE, f"only {model.label} returns {names}, which {other} computes too")
        if names := listed([end.title for end in lone if end not in inside]) * (lone != inside):
            message = f"only {model.label} returns {names}: return the same from both models"
            yield Finding(UNDECIDED, message)
        unseen = [x for x in model.side.trace.summary.unseen if not x.startswith(_OF_A_GRADIENT)]
        if unseen or not outputs:
            what = (
                listed([x if " " in x else f"output {x}" for x in unseen])
                if unseen
                else "the model's result"
            )
            advice = "return tensors, alone or in a container, from a call of the model"
            yield Finding(UNDECIDED, f"{what} of {model.label} was not seen: {advice}")
        if any(end not in taken for end in losses):
            self.unchecked.append(f"the loss of {model.label}, as {other} has none to go with it")

    def _account(self) -> None:
        matches = self.matcher.matches.values()
        common = sum(not match.forced for match in matches)
        agreed = sum(layout is not None for _, layout in self.goals)
        self.checked.append(
            f"both graphs replayed in float64: they agree on {counted(common, 'tensor')} "
            f"along the way, and on {agreed:,} of {counted(len(self.goals), 'result')}"
        )
        if gaps := [x.gap for x in matches if x.gap and not x.forced]:
            self.checked.append(
                f"{counted(len(gaps), 'value')} the same but for the rounding of a stored number, "
                f"table or folded weight, by at most {max(gaps):.1g}"
            )
        for goal, last in self.repairs.given_up:
            self.unchecked.append(
                f"further differences between {self.models[0].name(last)} and {goal.a.title}, "
                "as the two sides share no value there"
            )

    def _through_opaque(self, function: str, distances: dict[Symbol, float]) -> Iterator[Finding]:
        text = f"the gradients pass through {function}, which is outside the spec"
        if agree(self.matcher, distances, _THROUGH_OPAQUE):
            yield Finding(NOTE, f"{text}; they are compared by value")
        else:
            advice = "record both models in float32, or without backward"
            yield Finding(UNDECIDED, f"{text}, and are too far apart to call it rounding: {advice}")

    def _gradients(self) -> None:
        trained = [any(x.grad for x in model.side.trace.nodes) for model in self.models]
        if not all(trained):
            if any(trained):
                self.unchecked.append(
                    f"whether the gradients agree, as {'AB'[trained[0]]} has none"
                )
            return
        matcher, parameters = self.matcher, pair_parameters(self.matcher)
        found = list(frozen_or_untied(matcher, parameters))
        agreed = [(goal, layout) for goal, layout in self.goals if layout]
        if len(agreed) < len(self.goals):
            self.unchecked.append("where gradients are stopped, as the forward passes differ")
            self.findings += found
            return
        distances = gradient_distances(matcher, parameters)
        if blind := [x for model in self.models for x in opaque.passes_gradients(model)]:
            found += self._through_opaque(blind[0].function, distances)
        else:
            found += Stops(matcher, parameters, agreed).findings()
        unseen = (x for model in self.models for x in model.side.trace.summary.unseen)
        if not agree(matcher, distances) or any(x.startswith(_OF_A_GRADIENT) for x in unseen):
            found += unexplained_gradients(matcher)
        self.findings += found
        self.checked.append(f"the gradients of {counted(len(distances), 'parameter')} compared")
        folded = [x for ours, _ in parameters.bundles for x in ours if x not in distances]
        if folded:
            names = listed([self.models[0].name(x) for x in folded])
            self.unchecked.append(f"the gradients of {names}, which B holds in another form")
