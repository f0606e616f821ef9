"""Where pickled models look for this class."""

from opspec_torch.layers.convert import FusedActivation as FusedActivation
