"""The functions that frameworks have in common, spelled out in the spec's ops and primitives.

A recorder gives its own functions' arguments the names that these rules read.
"""

from opspec.lowering import activations, layers, losses, moves, pointwise, reductions, sampling

RULES = pointwise.RULES | activations.RULES | moves.RULES | reductions.RULES | layers.RULES
RULES |= sampling.RULES | losses.RULES
