"""How a model's report lists the causes that it accepted."""

from collections.abc import Mapping, Sequence

from opspec_conformance.causes.catalogue import described
from opspec_conformance.reporting.text import counted

_SHOWN_LAYERS = 3


def accepted_layers(accepted: Mapping[str, Sequence[str]]) -> list[str]:
    return [
        f"accepted {described(cause)} in {counted(len(layers), 'layer')}: "
        + ", ".join(layers[:_SHOWN_LAYERS])
        + ", ..." * (len(layers) > _SHOWN_LAYERS)
        for cause, layers in accepted.items()
    ]
