"""Faults that need a fast path together with something else."""

import numpy as np
import pytest

from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import FLOATS
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.engine.assess import Assessor
from support.correct import Inverting
from support.faulty_halves import scaled
from support.faulty_shapes import facts
from support.plain import Plain


def is_caught(backend, op, stratum, word, dtype="float32"):
    sketches = plan(Selection([op], [dtype], [stratum]), FLOATS)
    cases = (Assessor(sketch.build()) for sketch in sketches if word in sketch.label)
    return any(case.attempt(backend, diagnose=False).is_bad for case in cases)


@pytest.mark.parametrize(
    ("op", "stratum", "taken"),
    [
        ("conv2d", "models", lambda s: s.kernel == s.stride and s.c >= 64 and s.pixels >= 3136),
        ("conv2d", "models", lambda s: s.groups == s.c > 64 and s.n > 1 and s.pixels >= 784),
        ("conv2d", "models", lambda s: s.kernel == (3, 3) and min(s.out, s.depth) >= 512),
        ("conv2d", "models", lambda s: s.n >= 32 and s.pixels > 1),
        ("batch_norm", "models", lambda s: not s.training and s.c >= 128 and s.pixels >= 4096),
        ("max_pool2d", "models", lambda s: s.n >= 8 and s.c >= 64),
        ("conv2d", "subsets", lambda s: s.nhwc and s.depth >= 64),
        ("batch_norm", "subsets", lambda s: not s.training and s.c >= 64),
        ("linear", "updates", lambda s: s.depth >= 256 and s.depth % 8 == 0),
        ("linear", "memory", lambda s: s.depth >= 256),
    ],
)
def test_a_case_takes_the_path(op, stratum, taken):
    def takes(sketch):
        infos, attrs, spec = sketch.described
        return taken(facts(op, list(map(infos.get, spec.inputs)), attrs))

    assert any(map(takes, plan(Selection([op], strata=[stratum]), ["float32"])))


@pytest.mark.parametrize(
    "pair", [("conv2d", "relu"), ("conv2d", "add"), ("batch_norm", "relu"), ("batch_norm", "add")]
)
def test_a_backend_with_two_ops_gets_a_chain_of_them(pair):
    chains = [s for s in plan(Selection(pair[:1], strata=["chains"]), ["float32"]) if s.chain]
    assert pair in {tuple(stage.op.name for stage in s.described[2].stages) for s in chains}


@pytest.mark.parametrize("op", ["conv2d", "softmax", "batch_norm", "hswish"])
def test_a_layer_is_repeated_in_a_half_type(op):
    layers = plan(Selection([op], strata=["models"]), FLOATS)
    assert [sketch.runs for sketch in layers if sketch.dtype == "bfloat16"].count(8) == 1


def test_an_unshifted_softmax_on_long_rows_fails():
    class Unshifted(Plain):
        def shift(self, x, axis):
            return x if x.shape[axis] >= 1024 else super().shift(x, axis)

    assert is_caught(Unshifted(), "softmax", "values", "blocked")


@pytest.mark.parametrize("factor", [0.97, 1.0, 1.03])
@pytest.mark.parametrize("length", [197, 1024, 4096])
def test_three_percent_on_a_long_bfloat16_row_fails(length, factor):
    backend = type("Scaled", (Plain,), scaled(Plain, "softmax", 0, factor))()
    assert is_caught(backend, "softmax", "rounding", f"-{length}", "bfloat16") == (factor != 1)


@pytest.mark.parametrize("training", [True, False])
def test_an_infinite_bias_under_elu_need_not_be_inverted(training):
    x, ones = np.float32([[1, 2], [4, 3], [0, 7]]), np.ones(2, np.float32)
    tensors = x, ones, np.float32([-np.inf, 0]), ones, ones
    attrs = {"training": training, "activation": "elu", "activation_param": 1.0}
    call = Call.of(OPS["inplace_abn"], *tensors, grad=x, **attrs)
    assert not Assessor(call).attempt(Inverting(), diagnose=False).is_bad
