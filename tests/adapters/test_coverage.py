"""Each op is in each adapter, `-raw` backend and recorder, or a reason beside it says why not."""

import importlib
from operator import attrgetter

import pytest

from opspec.adapter_kit.bindings import Missing, bindings_in
from opspec.ops import OPS
from opspec.runtime.methods import offers

# Where each framework keeps its stock ops.
NAMESPACES = {
    "torch": ("nn.functional", "ops.aten"),
    "paddle": ("nn.functional", "_C_ops"),
    "jax": ("nn", "lax", "numpy"),
}
pytestmark = pytest.mark.parametrize("framework", NAMESPACES)


def has_stock(framework, op):
    library = importlib.import_module(framework)
    return any(hasattr(attrgetter(path)(library), op) for path in NAMESPACES[framework])


def is_excused(value):
    return isinstance(value, Missing) and bool(value.reason.strip())


@pytest.fixture
def bindings(framework):
    return bindings_in(f"opspec_{framework}.ops")


def test_each_op_has_one_binding(bindings):
    assert sorted(one.op for one in bindings) == sorted(OPS.own)


def test_an_op_is_offered_or_excused_but_not_both(framework, bindings, load):
    adapter, raw = load(framework).backend, load(f"{framework}-raw").backend
    for one in bindings:
        assert offers(raw, one.op) != is_excused(one.stock), one.op
        assert offers(adapter, one.op) != (is_excused(one.stock) and not one.corrected), one.op
        assert not (is_excused(one.stock) and has_stock(framework, one.op)), one.op


def test_an_op_is_recorded_or_excused_but_not_both(framework, bindings):
    package = importlib.import_module(f"opspec_{framework}")
    assert callable(package.record)
    for one in bindings:
        if is_excused(getattr(package.ops, "TRANSLATORS", None)):
            assert one.recorded is None, one.op
        elif is_excused(one.recorded):
            assert not has_stock(framework, one.op), one.op
        else:
            assert isinstance(one.recorded, dict) and one.recorded, one.op


def test_ops_with_state_opt_out_of_the_wrappers_which_return_one_tensor(framework, bindings):
    for one in bindings:
        if OPS[one.op].state:
            assert one.own_halves and (one.own_empties or framework != "paddle"), one.op
