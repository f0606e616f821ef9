"""Say what differs in a stretch. A cause is named only if undoing it makes the two ends agree."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from opspec.graph.symbols import Symbol
from opspec.trace.calls import INPUT, OPAQUE, RANDOM
from opspec_conformance.compare.replayed import guesses
from opspec_conformance.compare.replayed.closeness import rms
from opspec_conformance.compare.replayed.findings import UNDECIDED, Finding
from opspec_conformance.compare.replayed.formulas import (
    other_activation,
    other_convolutions,
    other_heads,
    other_norms,
    other_rotation,
)
from opspec_conformance.compare.replayed.guesses import Guess
from opspec_conformance.compare.replayed.model import PRODUCT_STEP, NoValue, root, size
from opspec_conformance.compare.replayed.numbers import (
    Number,
    fit,
    numbers_in,
    together,
    unshared_numbers,
)
from opspec_conformance.compare.replayed.slack import Slack
from opspec_conformance.compare.replayed.stretch import Edit, Part, Stretch
from opspec_conformance.compare.replayed.wording import (
    meaning_of,
    use_of,
)

# Each guess replays the stretch.
_SHORT, _LONGEST = 3 * PRODUCT_STEP, 12 * PRODUCT_STEP
_MOST_SUSPECTS, _MOST_COMBINATIONS, _MOST_AT_ONCE = 10, 48, 3
# An edit must do most of the work itself, and not leave it to the slack.
_LEFT_OVER = 0.25
_VARIATIONS = (
    guesses.other_attributes,
    guesses.other_operands,
    other_norms,
    other_convolutions,
    other_heads,
)


def causes_of(stretch: Stretch, slack: Slack) -> list[Finding]:
    """None if no guess fits."""
    try:
        if found := _unknown_values(stretch) or _other_input(stretch):
            return [found]
        if max(part.length for part in stretch.parts) > _LONGEST:
            return []
        return _Search(stretch, slack).causes()
    except NoValue:
        return []


def attributes_of(stretch: Stretch, slack: Slack) -> list[Finding]:
    """Only those in which two calls of one op differ, if they are the whole difference."""
    attributes = list(guesses.copied_attributes(stretch))
    search = _Search(stretch, slack) if attributes else None
    return search.needed(attributes) if search and search.agrees(_edits(attributes)) else []


class _Search:
    def __init__(self, stretch: Stretch, slack: Slack) -> None:
        self.stretch, self.slack, self.gap = stretch, slack, _size(stretch, ())

    def causes(self) -> list[Finding]:
        stretch = self.stretch
        if not all(part.calls for part in stretch.parts):
            is_one_call = sum(len(part.calls) for part in stretch.parts) == 1
            return self._first(self._skips()) if is_one_call else []
        attributes = list(guesses.copied_attributes(stretch))
        weights = [options for options in guesses.copied_weights(stretch) if options]
        if activation := other_activation(stretch, self.slack):
            return [activation]
        singles = itertools.chain(
            other_rotation(stretch),
            attributes,
            (guess for options in weights for guess in options if guess.edits),
            guesses.swapped_weights(stretch),
        )
        return (
            self._first(singles)
            or self._several(attributes, weights)
            or self._first(self._variations())
            or self._number(())
            or self._first(self._tables())
            or self._first(self._skips())
            or self._with_attributes(attributes, weights)
        )

    def _variations(self) -> Iterator[Guess]:
        for kind in _VARIATIONS:
            for part in self.stretch.parts:
                yield from kind(self.stretch, part)

    def _tables(self) -> Iterator[Guess]:
        for options in guesses.copied_weights(self.stretch, made=True):
            yield from (guess for guess in options if guess.edits)

    def _skips(self) -> Iterator[Guess]:
        for part in self.stretch.parts:
            yield from guesses.skipped_calls(self.stretch, part)

    def agrees(self, edits: Sequence[Edit]) -> bool:
        left = _size(self.stretch, edits)
        # Rounded constants may be further off than a small mistake, until they are fitted.
        is_promising = left <= _LEFT_OVER * self.gap or (left < 0.02 and self._has_half_numbers())
        return left < np.inf and is_promising and self.slack.explains(self.stretch, edits)

    def _has_half_numbers(self) -> bool:
        return any(x.slack > 1e-5 * abs(x.value) for x in unshared_numbers(self.stretch))

    def _first(self, options: Iterator[Guess]) -> list[Finding]:
        return next(([guess.finding()] for guess in options if self.agrees(guess.edits)), [])

    def _several(self, attributes: list[Guess], weights: list[list[Guess]]) -> list[Finding]:
        """All that is plainly different at once, less what turns out not to matter."""
        choices = itertools.product(*(options[:2] for options in weights))
        for chosen in itertools.islice(choices, _MOST_COMBINATIONS):
            changes = attributes + [guess for guess in chosen if guess.edits]
            if len(changes) > 1 and self.agrees(_edits(changes)):
                return self.needed(changes)
        return []

    def needed(self, chosen: list[Guess]) -> list[Finding]:
        for guess in list(chosen):
            if self.agrees(_edits([x for x in chosen if x is not guess])):
                chosen.remove(guess)
        return [guess.finding() for guess in chosen]

    def _with_attributes(
        self, attributes: list[Guess], weights: list[list[Guess]]
    ) -> list[Finding]:
        """A further cause beside attributes that differ, or beside a wrong number."""
        if attributes:
            for guess in self._variations():
                if self.agrees(_edits([*attributes, guess])):
                    return self.needed([*attributes, guess])
        for part in (part for part in self.stretch.parts if part.model.is_statistic(part.end)):
            # The biased variance moves a running statistic far less than another momentum does.
            for guess in guesses.other_attributes(self.stretch, part):
                if "unbiased" in guess.edits[0].attrs and (found := self._number(guess.edits)):
                    return [*found, guess.finding()]
        return self._one_by_one(attributes, weights) if self.stretch.a.length <= _SHORT else []

    def _one_by_one(self, attributes: list[Guess], weights: list[list[Guess]]) -> list[Finding]:
        """Keep the guess that does most of what is left, until the ends agree."""
        copies = (guess for options in weights for guess in options if guess.edits)
        options, chosen, left = [*attributes, *copies, *self._variations()], list[Guess](), self.gap
        for _ in range(_MOST_AT_ONCE):
            sizes = [_size(self.stretch, _edits([*chosen, guess])) for guess in options]
            if not sizes or not min(sizes) < _LEFT_OVER * left:
                break
            left = min(sizes)
            chosen.append(options.pop(sizes.index(left)))
            if self.agrees(_edits(chosen)):
                return self.needed(chosen)
            if found := self._number(_edits(chosen)):
                return [*(guess.finding() for guess in chosen), *found]
        return []

    def _number(self, edits: Sequence[Edit]) -> list[Finding]:
        stretch = self.stretch
        rounded = unshared_numbers(stretch)
        unshared = {place for x in rounded for place in x.places}
        singles = [x for part in stretch.parts for x in numbers_in(part) if abs(x.value) < 1e30]
        suspects = [x for x in together(singles) if x.copies] + singles
        suspects.sort(key=lambda x: (not x.attribute, unshared.isdisjoint(x.places)))
        for suspect in suspects[:_MOST_SUSPECTS]:
            others = [x for x in rounded if x.places.isdisjoint(suspect.places)]
            for value in self._values_of(suspect, others, edits):
                right, further = (suspect.set_to(x) for x in (value, 4 * value - 3 * suspect.value))
                # A limit that the data never reaches fits any value.
                moved = abs(value - suspect.value) > suspect.slack
                if moved and self.agrees([*edits, *right]) and not self.agrees([*edits, *further]):
                    return [_number_finding(stretch, suspect, value)]
        return []

    def _values_of(
        self, suspect: Number, others: list[Number], edits: Sequence[Edit]
    ) -> Iterator[float]:
        theirs = [x for x in others if x.part is not suspect.part]
        yield from dict.fromkeys(x.value for x in theirs)
        fitted = fit(self.stretch, others, edits, suspect)[0]
        # Rounded numbers beside it blur the fit, so round values and ratios come first.
        ratios = [suspect.value * 2.0**power for power in (-2, -1, 1, 2)]
        close = [x for x in ratios if abs(x - fitted) < 0.03 * abs(fitted)]
        close += [0.0] * (abs(fitted) < 1e-10 * abs(suspect.value))
        yield from dict.fromkeys([*close, float(np.float32(f"{fitted:.3g}")), fitted])


def _edits(chosen: Sequence[Guess]) -> list[Edit]:
    return [edit for guess in chosen for edit in guess.edits]


def _size(stretch: Stretch, edits: Sequence[Edit]) -> float:
    return rms(stretch.gaps(edits))


def _number_finding(stretch: Stretch, number: Number, value: float) -> Finding:
    part = number.part
    if number.attribute:
        return guesses.attribute_finding(stretch, part, number.symbol, {number.attribute: value})
    user, role = use_of(part, number.symbol)
    name = part.model.node(number.symbol).name or meaning_of(part, number.symbol)
    values = (number.value, value)[:: 1 if part is stretch.a else -1]
    kind = "weights" if role == name and size(number.symbol) > 1 else "attribute"
    while user not in part.model.varying and part.model.user(user) is not user:
        user = part.model.user(user)
    return guesses.finding_at(
        stretch, part, user, kind, guesses.attribute_in_words(name, *values)[0]
    )


def _leaves(part: Part, kind: str) -> list[Symbol]:
    return [x for x in part.leaves if part.model.kind(x) == kind]


def _unknown_values(stretch: Stretch) -> Finding | None:
    """Random draws and opaque results are as they were recorded, so no replay can judge them."""
    draws = [_leaves(part, RANDOM) for part in stretch.parts]
    ends = [next(iter(found), None) for found in draws]
    if all(draws):
        message = "A and B draw other random numbers here: set dropout to 0, or use eval mode"
        return Finding(UNDECIDED, message, ends)
    for part, found in zip(stretch.parts, draws, strict=True):
        label = part.model.label
        if found and "dropout" in part.model.node(found[0]).function:
            message = f"dropout is active only in {label}, as in training mode"
            return Finding("attribute", message, ends, side=label)
        if found:
            message = f"only {label} draws random numbers here, so its result is not compared"
            return Finding(UNDECIDED, f"{message}: pass them to both models as an input", ends)
    for part in stretch.parts:
        if found := _leaves(part, OPAQUE):
            message = (
                f"{part.model.label} runs {part.model.node(found[0]).function}, which is outside "
                "the spec, and the other side has no value like its result: record both models "
                "with a form of it that the spec has"
            )
            ends = [found[0], None][:: 1 if part is stretch.a else -1]
            return Finding(UNDECIDED, message, ends)
    return None


def _other_input(stretch: Stretch) -> Finding | None:
    if not all(part.model.kind(root(part.end)) == INPUT for part in stretch.parts):
        return None
    ours, theirs = (part.value(root(part.end)) for part in stretch.parts)
    if any(part.starts for part in stretch.parts):
        return None
    if ours.size == theirs.size:
        ours = stretch.a.result()
        theirs = stretch.layout.undo(stretch.b.result(), ours.shape)
    return guesses.input_finding(stretch, root(stretch.a.end), ours, theirs)
