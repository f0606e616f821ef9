"""Where pickled models look for this class."""

from opspec_paddle.layers.sync import GroupHolder as GroupHolder
