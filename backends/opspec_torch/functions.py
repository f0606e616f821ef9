"""Stands in for the module `inplace_abn.functions`."""

from typing import Any

from torch import Tensor

from opspec_torch.layers.functions import inplace_abn, inplace_abn_sync

__all__ = ["inplace_abn", "inplace_abn_sync"]


class InPlaceABN:
    """That module's autograd function, for code that calls it directly."""

    @staticmethod
    def apply(*arguments: Any) -> Tensor:
        """`inplace_abn`'s ten arguments, then a group, or None to synchronise nothing."""
        if len(arguments) > 10 and arguments[10] is not None:
            return inplace_abn_sync(*arguments)
        return inplace_abn(*arguments[:10])
