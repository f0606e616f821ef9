"""Stands in for the module `inplace_abn.functions`."""

from opspec_torch.layers.functions import inplace_abn, inplace_abn_sync

__all__ = ["inplace_abn", "inplace_abn_sync"]
