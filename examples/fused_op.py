"""An op of your own, and a kernel for it: opspec check examples/fused_op.py:Fused"""

import numpy as np
import torch
import torch.nn.functional as F

import opspec
import opspec_torch


@opspec.declare(x="n w", gate="n w", weight="w", eps=(0.1,))
def gated_norm(x, gate, weight, *, eps=1e-6):
    """RMS norm, times the SiLU of a gate."""
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight * opspec.silu(gate)


class Fused(opspec_torch.Backend):
    name, dtypes = "fused", ("float32", "bfloat16")

    def gated_norm(self, x, gate, weight, *, eps):
        scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        return (x * scale * weight * F.silu(gate.float())).to(x.dtype)
