"""Which of A's weights is which of B's: those with the same elements, between the same matches."""

from collections import defaultdict
from dataclasses import dataclass, field

from opspec.graph.symbols import Symbol
from opspec.trace.calls import INPUT
from opspec_conformance.compare.replayed.matching import Matcher
from opspec_conformance.compare.replayed.stretch import Part
from opspec_conformance.compare.replayed.wording import use_of


@dataclass(frozen=True)
class Use:
    """A weight, with the call that takes it and what as."""

    leaf: Symbol
    call: Symbol
    role: str


@dataclass
class Parameters:
    pairs: list[tuple[Use, Use]] = field(default_factory=list)
    # Trained weights that one side fuses, splits or folds: each group's on each side.
    bundles: list[tuple[list[Symbol], list[Symbol]]] = field(default_factory=list)


def pair_parameters(matcher: Matcher) -> Parameters:
    pairs: dict[tuple[Symbol, Symbol], tuple[Use, Use]] = {}
    groups: list[tuple[set[Symbol], set[Symbol]]] = []
    for b, match in matcher.matches.items():
        if matcher.b.kind(b) == INPUT == matcher.a.kind(match.a):
            pairs[match.a, b] = Use(match.a, match.a, "the input"), Use(b, b, "the input")
        if b.op is None:
            continue
        stretch = matcher.behind(b)
        ours, theirs = map(_uses, stretch.parts)
        free = defaultdict(list)
        for use in theirs:
            free[matcher.b.contents(use.leaf)].append(use)
        left = set()
        for use in sorted(ours, key=lambda x: not matcher.a.node(x.leaf).followed):
            if alike := free[matcher.a.contents(use.leaf)]:
                other = min(
                    alike, key=lambda x: (x.role != use.role, not matcher.b.node(x.leaf).followed)
                )
                alike.remove(other)
                pairs.setdefault((use.leaf, other.leaf), (use, other))
            elif matcher.a.node(use.leaf).followed:
                left.add(use.leaf)
        others = {x.leaf for uses in free.values() for x in uses if matcher.b.node(x.leaf).followed}
        if left or others:
            joined = [group for group in groups if group[0] & left or group[1] & others]
            groups = [group for group in groups if group not in joined]
            groups.append(
                (left.union(*(g[0] for g in joined)), others.union(*(g[1] for g in joined)))
            )
    bundles = [(matcher.a.in_order(a), matcher.b.in_order(b)) for a, b in groups]
    return Parameters(list(pairs.values()), bundles)


def _uses(part: Part) -> list[Use]:
    return [Use(x, *use_of(part, x)) for x in part.leaves if part.model.is_weight(x)]
