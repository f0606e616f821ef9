"""One whole step in float64, for wiring faults that a layer-by-layer check cannot see."""

from collections.abc import Iterator, Sequence

import opspec
from opspec.spec.dtypes import FORMATS
from opspec_conformance.resnet import health
from opspec_conformance.resnet.bounded import bound_faults, relative_gap
from opspec_conformance.resnet.data import Batch
from opspec_conformance.resnet.network import Network, split_name
from opspec_conformance.resnet.results import EVAL, FLOAT64, Comparison, Fault, Step
from opspec_conformance.resnet.settings import Settings
from opspec_conformance.resnet.training import Results, State, Trainer

Probe = dict[Step, Results]
# No training is wider than float32, which cannot hold a difference of this share of a value.
_NEGLIGIBLE = FORMATS["float32"].u / 64


class WholeStep:
    """Runs the first step and an eval pass, both from the first state and with nothing watched."""

    def __init__(self, network: Network, settings: Settings, state: State, batch: Batch) -> None:
        self.network, self.settings, self.state, self.batch = network, settings, state, batch
        self.known_reference: Probe = {}

    def inputs(self) -> tuple[State, Batch]:
        images = self.batch.images.astype("float64")
        return self.state.astype("float64"), self.batch._replace(images=images)

    def probe(self, trainer: Trainer) -> tuple[Probe, Iterator[Fault]]:
        """All that comes before the update, and the faults of the update itself."""
        state, batch = self.inputs()
        stepped = trainer.step(state, batch, self.settings.rate(1))
        updated = {split_name(x + ending) for x in state.parameters for ending in ("", "_velocity")}
        results = {key: x for key, x in stepped.results.items() if key not in updated}
        probe: Probe = {1: results, EVAL: trainer.evaluate(state, batch).results}
        return probe, health.update_faults(trainer, state, stepped, 1)

    @property
    def reference(self) -> Probe:
        if not self.known_reference:
            trainer = Trainer(opspec.load("numpy"), self.network, self.settings, None)
            self.known_reference = self.probe(trainer)[0]
        return self.known_reference

    def faults(
        self, pair: Comparison, actual: Probe, expected: Probe, accuracy: Sequence[str]
    ) -> Iterator[Fault]:
        """The propagated bound is costly, so it is asked only where a difference could matter."""
        gaps = record_gaps(pair, actual, expected)
        for step, results in actual.items():
            exact, centres = self.reference[step], expected[step]
            doubtful = {
                key: x if centres[key] is exact[key] else x - centres[key] + exact[key]
                for key, x in results.items()
                if not gaps[step, key] <= _NEGLIGIBLE
            }
            yield from bound_faults(pair, self.network, *self.inputs(), step, doubtful, accuracy)
            pair.used(FLOAT64, len(results) - len(doubtful))


def agree(actual: Probe, expected: Probe) -> bool:
    return all(gap <= _NEGLIGIBLE for gap in _gaps(actual, expected).values())


Gaps = dict[tuple[Step, tuple[str, str]], float]


def record_gaps(pair: Comparison, actual: Probe, expected: Probe) -> Gaps:
    gaps = _gaps(actual, expected)
    pair.float64_error = max(gaps.values(), default=None)
    return gaps


def _gaps(actual: Probe, expected: Probe) -> Gaps:
    return {
        (step, key): relative_gap(value, expected[step][key])
        for step, results in actual.items()
        for key, value in results.items()
    }
