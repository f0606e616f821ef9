"""What an op says of its tensors, so that no tool has to guess from a name or a position."""

from dataclasses import dataclass
from enum import StrEnum


class Role(StrEnum):
    ACTIVATION = "activation"  # flows through a model, and has a gradient
    PARAMETER = "parameter"  # is learnt, and has a gradient
    STATE = "state"  # has no gradient; the op returns its new value after the result
    INDEX = "index"  # integers or booleans that select, such as labels


class Autocast(StrEnum):
    """What a framework's mixed precision does to an op's floating inputs."""

    NONE = "none"
    HALF = "half"  # casts them all to the half type
    WIDEST = "widest"  # casts them all to the widest among them
    ACTIVATIONS = "activations"  # may narrow the activations, and leaves the others as they are


@dataclass(frozen=True)
class Input:
    name: str
    about: str
    role: Role = Role.ACTIVATION
    optional: bool = False
    # One tensor or more, as `*xs`. Only the last input may be. They are named xs0, xs1 and so on.
    variadic: bool = False
    # Whether a backend may write its result over this tensor.
    overwritten: bool = False
    # The constant that an absent optional input amounts to, if there is one.
    neutral: float | None = None


ANY_RANK = Input("x", "A tensor of any rank.")
BIAS = Input("bias", "One value for each output channel.", Role.PARAMETER, optional=True, neutral=0)
