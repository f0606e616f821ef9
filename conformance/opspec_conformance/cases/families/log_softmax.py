from collections.abc import Iterator
from typing import ClassVar

from opspec_conformance.cases.families.classifier import Softmax
from opspec_conformance.cases.family import Settings


class LogSoftmax(Softmax):
    op = "log_softmax"
    layers: ClassVar = {
        "resnet-classes": {"n": 64, "w": 1000},
        "unet-classes": {"rank": 4, "n": 1, "w": 21, "rows": 64, "columns": 64, "axis": 1},
        "speech-letters": {"rank": 3, "n": 499, "w": 4, "rows": 32},
        "lm-vocabulary": {"n": 4, "w": 32000},
        "lm-odd-vocabulary": {"n": 2, "w": 50257},
    }
    other_layers: ClassVar = {
        "lm-characters": {"n": 512, "w": 256},
        "lm-large-vocabulary": {"n": 1, "w": 151936},
    }
    forms: ClassVar[tuple[str, ...]] = ("axis",)

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        yield from super().aimed()
        # A probability that underflows still has a logarithm.
        yield "masked", {}, {"x": "masked"}

    def aimed_at_rounding(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # Close logits leave `exp` and `log` themselves as the main sources of error.
        yield "close", {}, {"x": "positive"}
        yield "pairs", {"w": 2}, {"x": "positive"}
        yield "long", {"n": 8, "w": 1024}, {}


DECLARED = (LogSoftmax(),)
