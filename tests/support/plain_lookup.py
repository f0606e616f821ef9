"""The part of `Plain` that has embedding and concat."""


class PlainLookup:
    pass
