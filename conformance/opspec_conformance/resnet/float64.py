"""One whole step in float64, for wiring faults that a layer-by-layer check cannot see."""

from collections.abc import Iterator

import opspec
from opspec.spec.distances import allowance, distance, norm
from opspec_conformance.resnet.data import Batch
from opspec_conformance.resnet.health import fault_at
from opspec_conformance.resnet.network import Network
from opspec_conformance.resnet.results import EVAL, FLOAT64, Comparison, Fault, Step
from opspec_conformance.resnet.settings import Settings
from opspec_conformance.resnet.training import Results, State, Trainer

Probe = dict[Step, Results]
Noise = dict[tuple[Step, tuple[str, str]], float]


class WholeStep:
    """Runs the first step and an eval pass, both from the first state and with nothing watched."""

    def __init__(self, network: Network, settings: Settings, state: State, batch: Batch) -> None:
        self.network, self.settings, self.state, self.batch = network, settings, state, batch
        self.known_reference: Probe = {}

    def inputs(self, dtype: str) -> tuple[State, Batch]:
        return self.state.astype(dtype), self.batch._replace(images=self.batch.images.astype(dtype))

    def probe(self, trainer: Trainer, dtype: str) -> Probe:
        state, batch = self.inputs(dtype)
        step = trainer.step(state, batch, self.settings.rate(1))
        return {1: step.results, EVAL: trainer.evaluate(state, batch).results}

    @property
    def reference(self) -> Probe:
        if not self.known_reference:
            trainer = Trainer(opspec.load("numpy"), self.network, self.settings, None)
            self.known_reference = self.probe(trainer, "float64")
        return self.known_reference

    def noise(self, single: Probe, expected: Probe) -> Noise:
        """How far float32 rounding moves each result, which tells how well conditioned it is."""
        return {
            (step, key): distance(value, expected[step][key])
            for step, results in single.items()
            for key, value in results.items()
        }

    def compare(
        self,
        pair: Comparison,
        actual: Probe,
        expected: Probe,
        noise: Noise,
    ) -> Iterator[Fault]:
        """The first result that is further off than rounding in its dtype can explain."""
        for step, results in actual.items():
            for key, value in results.items():
                dtype, size = value.dtype.name, norm(expected[step][key])
                gap = distance(value, expected[step][key])
                if dtype == "float64":
                    pair.used(FLOAT64, 1)
                    pair.float64_error = max(pair.float64_error or 0.0, gap / (size or 1.0))
                elif key == ("loss", "y"):
                    break  # one flipped ReLU moves a float32 gradient by percents
                if not gap <= (allowed := allowance(dtype, size, noise[step, key])):
                    detail = (
                        f"off by {gap / (size or 1.0):.2g} of its norm in {dtype}, where rounding "
                        f"explains {allowed / (size or 1.0):.2g}"
                    )
                    yield fault_at(self.network, key, FLOAT64, step, detail, WIRING)
                    return


WIRING = (
    "the wiring or a whole-graph rewrite, at or before this layer: each op is right when watched"
)
