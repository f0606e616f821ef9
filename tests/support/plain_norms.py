"""The part of `Plain` that has layer_norm, rms_norm, group_norm and log_softmax."""


class PlainNorms:
    pass
