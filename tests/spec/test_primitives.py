"""The primitives' gradients against finite differences, and their bounds against real kernels."""

import functools

import numpy as np
import pytest

from opspec.primitives import PRIMITIVES
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, round_to, widen
from opspec_conformance.causes.catalogue import acceptable
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.judge import expected_for
from opspec_conformance.engine.outcome import Status
from support import correct_fast_math as fast
from support.primitive_calls import calls
from support.primitive_kernels import Torch, failures

FLOATING = [name for name, op in PRIMITIVES.items() if "float32" in op.kinds.names]
DIFFERENTIABLE = [
    name
    for name in FLOATING
    if name != "detach" and any(call.grad is not None for _, call in calls(name, "float32", rows=2))
]
torch_kernels = functools.cache(Torch)


def forward(call):
    with np.errstate(all="ignore"):
        return np.asarray(call.op.forward(*map(widen, call.inputs), **call.attrs))


def ordinary(name, dtype, **options):
    return [call for kind, call in calls(name, dtype, **options) if kind == "ordinary"]


def without_repeated_writes(call):
    """Each writer of one place may get the gradient, which no difference shows."""
    if call.attrs.get("reduce", "add") is not None:
        return call
    indices, values = call.named["indices"][..., :67], call.named["values"][..., :67]
    return call.with_tensors(indices=np.argsort(indices), values=values)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(name):
    rng, step, compared = np.random.default_rng(1), 1e-8, 0
    for call in map(without_repeated_writes, ordinary(name, "float64", rows=3)):
        if call.grad is None:
            continue
        defined = np.isfinite(forward(call))
        grad = np.where(defined, widen(call.grad), 0)
        with np.errstate(all="ignore"):
            gradients = call.op.backward(grad, *call.inputs, **call.attrs)
        for key, gradient in zip(call.op.differentiable, gradients, strict=True):
            if key in call.named:
                x = call.named[key]
                direction = np.where(np.isfinite(gradient), rng.normal(size=x.shape), 0)
                up, down = (
                    forward(call.with_tensors(**{key: x + s * direction})) for s in (step, -step)
                )
                slope = np.sum((up[defined] - down[defined]) * grad[defined]) / (2 * step)
                assert np.nansum(gradient * direction) == pytest.approx(slope, rel=1e-4, abs=1e-4)
                compared += direction.any()
    assert compared


@pytest.mark.parametrize("name", PRIMITIVES)
def test_torchs_kernels_pass(name):
    """`python -m support.primitive_kernels` runs more dtypes, and the other frameworks."""
    dtypes = {"float32", "bfloat16", "int32", "bool"} & {*PRIMITIVES[name].kinds.names}
    found = []
    for dtype in dtypes:
        # Its half-precision erf has that fault, and nothing beyond it.
        accept = ["erf-cancels"] * ((name, dtype) == ("erf", "bfloat16"))
        found += failures(torch_kernels(), name, dtype, accept, rows=6)
    assert found
    assert [one for one in found if one] == []


def test_an_erf_that_loses_small_results_is_named():
    x = np.float32(np.geomspace(1e-9, 3, 500))
    call = Call.of(PRIMITIVES["erf"], x)
    y = np.float32(1) - np.float32(forward(Call.of(PRIMITIVES["erfc"], x)))
    assert Assessor(call).assess({"y": y}).cause.id == "erf-cancels"
    accepting = Assessor(call, accept=acceptable("erf-cancels"))
    assert accepting.assess({"y": y}).status is Status.ACCEPTED
    assert accepting.assess({"y": y * np.float32(1.0001)}).status is Status.FAIL


def spoilt(value, dtype):
    if dtype in FORMATS:
        return round_to(np.where(value == 0, 1e-3, value * (1 + 1e-4)), dtype)
    return ~value


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_result_or_gradient_that_is_slightly_off_fails(name):
    dtype = next(x for x in ("float32", "int32", "bool") if x in PRIMITIVES[name].kinds.names)
    for call in ordinary(name, dtype, rows=6, numbers=(0.5,)):
        for key, item in expected_for(call).items():
            # A half type hides such an error, and so may the long sum that is a number's gradient.
            if item.dtype not in ("float16", "bfloat16") and item.value.size > 1:
                right = Assessor(call).assess({key: round_to(item.value, item.dtype)})
                wrong = Assessor(call).assess({key: spoilt(item.value, item.dtype)})
                assert (right.status, wrong.status) == (Status.PASS, Status.FAIL), (str(call), key)


RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 3000)).astype(np.float32)
HALVES = np.arange(-4, 4, 0.5, dtype=np.float32)
INTS, TWICE = np.arange(-6, 6), np.array([0, 1, 1])


def added_once(x):
    x = x.copy()
    x[TWICE] += x[:3]
    return x


FAULTS = {
    "expm1 by exp": ("expm1", (X * 1e-5,), {}, lambda x: np.exp(x) - 1),
    "log1p by log": ("log1p", (X * 1e-5,), {}, lambda x: np.log(1 + x)),
    "rounds halves up": ("round", (HALVES,), {}, lambda x: np.floor(x + 0.5)),
    "truncates": ("floor_div", (INTS, np.array(4)), {}, lambda x, y: (x / y).astype(x.dtype)),
    "sign of x": ("mod", (INTS, np.array(4)), {}, np.fmod),
    "drops NaN": ("maximum", (np.float32([np.nan, 1]), np.float32([2, 0])), {}, np.fmax),
    "last of ties": ("argmax", (TWICE,), {"axis": 0}, lambda x: np.array(2)),
    "unbiased": ("variance", (X,), {"axes": 0}, lambda x: x.var(0, ddof=1)),
    "one pass": ("variance", (X + 300,), {"axes": 0}, lambda x: (x * x).mean(0) - x.mean(0) ** 2),
    "half sum": ("sum", (np.ones(3000, np.float16),), {}, lambda x: np.cumsum(x)[-1]),
    "exclusive": ("cumsum", (X,), {"axis": 1}, lambda x: np.cumsum(x, 1) - x),
    "cast rounds": ("cast", (X * 9,), {"dtype": "int32"}, lambda x: np.rint(x).astype(np.int32)),
    "by way of float": (
        "mul",
        (INTS + 2**40, INTS + 2**20),
        {},
        lambda x, y: np.int64(1.0 * x * y),
    ),
    "lost update": (
        "put",
        (X, TWICE, X[:3]),
        {"axis": 0, "reduce": "add"},
        lambda x, *_: added_once(x),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_realistic_fault_is_caught(fault):
    name, tensors, attrs, kernel = FAULTS[fault]
    outcome = Assessor(Call.of(PRIMITIVES[name], *tensors, **attrs)).assess({"y": kernel(*tensors)})
    assert outcome.status is Status.FAIL
    assert outcome.faults[0].has_values


def test_sums_in_a_half_type_are_named():
    terms, places = round_to(np.abs(X), "bfloat16"), np.arange(3000) % 5
    running = np.cumsum(terms, 1)[:, -1]
    scattered = np.cumsum(terms.reshape(4, -1, 5), 1)[:, -1]
    total = Call.of(PRIMITIVES["sum"], terms, axes=1)
    taken = Call.of(PRIMITIVES["take"], terms[:, :5], places, axis=1, grad=terms)
    assert Assessor(total).assess({"y": running}).cause.id == "narrow-sums"
    assert Assessor(taken).assess({"grad_x": scattered}).cause.id == "narrow-sums"


def fast_sine(x):
    return fast.off_by(np.sin(x), x, 0, 2.0**-11.1)


FAST = {
    "exp": fast.fast_exp,
    "expm1": lambda x: fast.fast_exp(x) - np.float32(1),
    "log": fast.fast_log,
    "log1p": lambda x: fast.fast_log(widen(np.float32(1 + x))),
    "sin": fast_sine,
    "tan": lambda x: fast.fast_divide(fast_sine(x), fast_sine(x + np.pi / 2)),
    "sinh": lambda x: (fast.fast_exp(x) - fast.fast_exp(-x)) / 2,
    "pow": lambda x, y: fast.fast_exp(widen(np.float32(y * fast.fast_log(x)))),
}


@pytest.mark.parametrize("name", FAST)
def test_a_fast_function_passes_only_where_it_is_declared(name):
    inputs = (np.exp(X), 4 * X[::-1])[: len(PRIMITIVES[name].inputs)]
    call = Call.of(PRIMITIVES[name], *inputs)
    judge, y = Assessor(call), FAST[name](*map(widen, inputs))
    assert judge.assess({"y": y}).status is Status.FAIL
    assert judge.assess({"y": y}, ["fast-math"]).status is Status.PASS
    assert judge.assess({"y": y * np.float32(1.01)}, ["fast-math"]).status is Status.FAIL


@pytest.mark.parametrize("name", FLOATING)
def test_fast_math_narrows_no_bound(name):
    for _, call in calls(name, "float32", rows=2):
        usual, wider = (expected_for(call, None, names) for names in ([], ["fast-math"]))
        for key, item in usual.items():
            assert (wider[key].bound >= item.bound).all(), (str(call), key)
