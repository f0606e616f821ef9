"""The part of `Plain` that has conv_transpose2d and resize."""


class PlainUpsampling:
    pass
