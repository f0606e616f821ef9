"""Stands in for the module `inplace_abn.abn`."""

from opspec_torch.layers import ABN, InPlaceABN, InPlaceABNSync
from opspec_torch.layers.functions import inplace_abn, inplace_abn_sync

__all__ = ["ABN", "InPlaceABN", "InPlaceABNSync", "inplace_abn", "inplace_abn_sync"]
