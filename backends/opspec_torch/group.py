"""Stands in for the module `inplace_abn.group`."""

from opspec_torch.layers.sync import active_group, set_active_group

__all__ = ["active_group", "set_active_group"]
