"""Inputs for `assert_matches`, and the text of its failures."""

import pytest
import torch

from opspec_conformance import assert_matches


def drawn(*shape, dtype=torch.float32, seed=0):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return x.to(dtype).requires_grad_()


def failure(kernel, reference, *inputs, **options):
    with pytest.raises(AssertionError) as raised:
        assert_matches(kernel, reference, *inputs, **options)
    return str(raised.value)
