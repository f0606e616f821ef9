"""Where pickled models look for this class."""

from opspec_torch.layers.sync import GroupHolder as GroupHolder
