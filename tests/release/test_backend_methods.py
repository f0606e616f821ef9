"""A backend's method gets no argument that the release did not pass, unless the caller used it."""

import numpy as np
import pytest

import opspec
from support.commands import run
from support.released import calls, read_json, values
from support.released_backends import METHODS, REFERENCE, Forwarding, Listing


def first(result):
    return result[0] if isinstance(result, tuple) else result


def test_the_table_holds_each_op_and_its_gradient():
    assert len(calls()) == 17
    assert set(METHODS) == {name for op in calls() for name in (op, f"{op}_grad")}


@pytest.mark.parametrize("backend", [Listing, Forwarding])
@pytest.mark.parametrize("op", calls())
def test_a_call_and_its_gradients(op, backend):
    ops, (tensors, attrs) = opspec.load(backend), calls()[op]
    result = getattr(ops, op)(*tensors, **attrs)
    np.testing.assert_equal(result, getattr(REFERENCE, op)(*tensors, **attrs))
    ones = np.ones_like(first(result))
    gradients = REFERENCE.gradients(op, ones, *tensors, **attrs)
    np.testing.assert_equal(ops.gradients(op, ones, *tensors, **attrs), gradients)

    def total(parameters):
        y = first(getattr(ops, op)(parameters["x"], *tensors[1:], **attrs))
        row = ops.reshape(y, (1, ones.size))
        return ops.reshape(ops.linear(row, ones.reshape(1, -1)), ())

    _, found = ops.value_and_grad(total)({"x": tensors[0]})
    np.testing.assert_equal(found["x"], gradients[0])


def test_attributes_arrive_in_their_one_form():
    class Echo(opspec.Backend):
        name, dtypes = "echo", ("float32",)

        def conv2d(self, x, weight, bias, **attrs):
            seen.update(attrs, bias=bias)
            return REFERENCE.conv2d(x, weight, bias, **attrs)

    seen = {}
    opspec.load(Echo).conv2d(values(1, 1, 4, 4), values(1, 1, 2, 3), padding="same")
    assert seen["padding"].name == "same"
    assert seen == {
        "bias": None,
        "stride": (1, 1),
        "padding": ((0, 1), (1, 1)),
        "dilation": (1, 1),
        "groups": 1,
        "layout": "NCHW",
    }


@pytest.mark.parametrize("backend", ["Listing", "Forwarding"])
def test_check_passes_no_new_argument(backend, tmp_path):
    report = tmp_path / "report.json"
    spec = f"support.released_backends:{backend}"
    result = run("check", spec, "--stratum", "attrs", "--jobs", 1, "--json", report)
    assert result.returncode == 0, result.stdout + result.stderr
    results = read_json(report)["results"]
    assert {r["op"] for r in results if r["status"] == "pass" and r["gradients"]} == set(calls())
