import numpy as np
import pytest

from opspec.expected import expect
from opspec.ops import OPS
from opspec.spec.op import describe
from support.power import cases, false_alarms

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("op", OPS)
def test_backends_that_only_round_differently_pass(op):
    """`make power` runs the rest: the large cases, the exact ones and other seeds."""
    sketches = cases(op, seed=1)
    assert len(sketches) > 30
    assert false_alarms(sketches) == []


def test_terms_absorbed_by_one_huge_term_are_rounding():
    # Added after 1e6, each small term is under half a rounding step, and all of them are lost.
    x = np.random.default_rng(0).uniform(0.001, 0.03, (1, 1, 1, 65539)).astype(np.float32)
    x[..., 0] = 1e6
    in_order = np.cumsum(x, axis=-1, dtype=np.float32)[..., 0, -1]
    assert in_order == 1e6
    y = expect(OPS["global_avg_pool2d"], [x], {"layout": "NCHW"})["y"]
    assert y.share_of_bound(in_order / np.float32(x.size)) < 1
    assert y.share_of_bound(in_order / np.float32(x.size) * np.float32(0.99)) > 1


@pytest.mark.parametrize("huge_in", [0, 1])
@pytest.mark.parametrize(("op", "shape"), [("linear", (1, -1)), ("conv2d", (1, -1, 1, 1))])
def test_products_absorbed_by_one_huge_product_are_rounding(op, shape, huge_in):
    rng = np.random.default_rng(0)
    operands = [rng.uniform(0.5, 1.5, 65539).astype(np.float32) for _ in range(2)]
    operands[huge_in] *= rng.uniform(0.001, 0.01, 65539).astype(np.float32)
    operands[huge_in][0] = 1e6
    in_order = np.cumsum(operands[0] * operands[1], dtype=np.float32)[-1:].reshape(shape)
    tensors, attrs = OPS[op].arguments(*(operand.reshape(shape) for operand in operands))
    y = expect(OPS[op], tensors, OPS[op].check(*map(describe, tensors), **attrs))["y"]
    assert y.share_of_bound(in_order) < 1 < y.share_of_bound(in_order * np.float32(0.99))
