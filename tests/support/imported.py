"""What is wrong with a trace that was made from a jaxpr or an ONNX graph."""

from dataclasses import dataclass

from support.recorded import opened, outcomes, replay_gaps


@dataclass
class Examined:
    calls: int
    faults: list[str]
    opaque: list[str]
    gaps: dict[str, float]

    def __str__(self):
        parts = [*self.faults, *(f"opaque {name}" for name in self.opaque)]
        return "; ".join(parts + [f"replayed, {x} is off by {y:.2g}" for x, y in self.gaps.items()])


def examine(trace, replays=True, gap=1e-4):
    """Judge each call. A float64 replay then checks the wiring between them."""
    with opened(trace) as file:
        judged = list(outcomes(file))
        gaps = replay_gaps(file) if replays else {}
        faults = {
            (node.title, one.diagnosis[:30]): one.message[:160]
            for node, one in judged
            if one.is_bad
        }
        return Examined(
            len(judged),
            [f"{title} ({cause}): {message}" for (title, cause), message in faults.items()],
            list(file.summary.outside),
            {name: x for name, x in gaps.items() if not x <= gap},
        )
