"""The part of `Plain` that has matmul and attention."""


class PlainAttention:
    pass
