"""The part of `Plain` that has gelu, silu, tanh and hardsigmoid."""


class PlainGates:
    pass
