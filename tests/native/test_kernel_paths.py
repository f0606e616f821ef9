"""A shape for each method that a kernel chooses among, and for each way that it cuts its work."""

import numpy as np
import pytest

import opspec
import opspec_native
from opspec.expected import expect
from opspec.ops import OPS as SPECS
from opspec_native.library import native
from support.native import assert_matches, call_with, results

OPS = opspec.load("native")
LAYOUTS = ("NCHW", "NHWC")

# x as NCHW, the weight, and the attributes.
CONVOLUTIONS = {
    "pointwise, written in place": ((2, 5, 24, 40), (19, 5, 1, 1), {}),
    "pointwise, deep, on small planes": ((9, 300, 5, 7), (310, 300, 1, 1), {}),
    "pointwise, on single pixels": ((3, 21, 1, 1), (9, 21, 1, 1), {}),
    "pointwise, strided": ((2, 20, 9, 70), (13, 20, 1, 1), {"stride": 2}),
    "dense": ((2, 16, 23, 37), (32, 16, 3, 3), {"padding": 1}),
    "dense, strided": ((2, 16, 31, 45), (16, 16, 3, 3), {"padding": 1, "stride": 2}),
    "dense, unpadded, in groups": ((1, 32, 19, 20), (32, 16, 3, 3), {"groups": 2}),
    "dense, in several tiles": ((5, 80, 6, 6), (80, 80, 3, 3), {"padding": 1}),
    "dense, more filters than pixels": ((2, 37, 5, 5), (70, 37, 3, 3), {"padding": 1}),
    "dense, on long rows": ((1, 16, 3, 1000), (16, 16, 3, 3), {"padding": 1}),
    "narrow, on long rows": ((1, 2, 3, 1000), (3, 2, 3, 3), {"padding": 1, "stride": (1, 2)}),
    "stem": ((2, 3, 40, 70), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
    "as large as the image": ((3, 9, 20, 21), (5, 9, 20, 21), {}),
    "depthwise, in bands": ((1, 16, 70, 45), (16, 1, 3, 3), {"padding": 1, "groups": 16}),
    "depthwise, strided, in bands": (
        (1, 19, 71, 60),
        (19, 1, 5, 5),
        {"padding": 2, "stride": 2, "groups": 19},
    ),
    "depthwise, on small planes": ((9, 272, 5, 5), (272, 1, 5, 5), {"padding": 2, "groups": 272}),
    "depthwise, dilated": (
        (2, 3, 30, 33),
        (3, 1, 3, 4),
        {"padding": 4, "stride": (4, 3), "dilation": (2, 2), "groups": 3},
    ),
}
POOLS = {
    "3x3 by 2, in bands": ((1, 3, 90, 75), {"kernel": 3, "stride": 2, "padding": 1}),
    "3x3 by 2, rounded up": ((2, 70, 8, 20), {"kernel": 3, "stride": 2, "ceil_mode": True}),
    "2x2 by 2, with a row left over": ((2, 3, 21, 37), {"kernel": 2, "stride": 2}),
    "5x5 by 1": ((1, 3, 9, 21), {"kernel": 5, "stride": 1, "padding": 2}),
}


def in_layout(shape, layout):
    return shape if layout == "NCHW" else (shape[0], *shape[2:], shape[1])


def assert_conforms_everywhere(name, call):
    """On each vector target, and to the bit for each thread count."""
    expected = expect(SPECS[name], *call)
    target, threads = native.target(), opspec_native.get_num_threads()
    try:
        for each in native.available_targets():
            native.set_target(each)
            found = []
            for count in (1, 5):
                opspec_native.set_num_threads(count)
                found.append(results(OPS, name, *call))
            assert_matches(found[0], expected, each)
            assert all(found[0][key].tobytes() == found[1][key].tobytes() for key in expected), each
    finally:
        native.set_target(target)
        opspec_native.set_num_threads(threads)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_each_convolution_path(case, layout, dtype):
    x, weight, attrs = CONVOLUTIONS[case]
    shapes = [in_layout(x, layout), weight, weight[:1]]
    call = call_with(np.random.default_rng(0), "conv2d", dtype, shapes, attrs | {"layout": layout})
    assert_conforms_everywhere("conv2d", call)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("nans", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", POOLS)
def test_each_pooling_path(case, layout, nans, dtype):
    x, attrs = POOLS[case]
    rng, shapes = np.random.default_rng(0), [in_layout(x, layout)]
    call = call_with(rng, "max_pool2d", dtype, shapes, attrs | {"layout": layout})
    (values,) = call[0]
    values[rng.random(values.shape) < 0.5] = -np.inf
    if not nans:
        values[np.isnan(values)] = 0
    assert_conforms_everywhere("max_pool2d", call)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("deviations", [0.9, 1.1, 1e4])
def test_moments_with_a_mean_near_or_far_from_zero(deviations, layout):
    shapes = [in_layout((3, 9, 45, 47), layout), *[(9,)] * 4]
    attrs = {"training": True, "layout": layout}
    call = call_with(np.random.default_rng(0), "batch_norm", "float32", shapes, attrs)
    call[0][0] += deviations * call[0][0].std()
    assert_conforms_everywhere("batch_norm", call)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(3, 38, 40), (3, 50, 70), (2, 3, 2100)])
def test_padding_by_planes_short_rows_and_long_rows(shape, dtype):
    attrs = {"widths": ((0, 0), (1, 2), (3, 1)), "mode": "reflect"}
    call = call_with(np.random.default_rng(0), "pad", dtype, [shape], attrs)
    assert_conforms_everywhere("pad", call)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("groups", [1, 16])
def test_an_infinite_weight_in_a_wide_layer_reaches_only_its_inputs(target, layout, groups):
    weight = np.ones((16, 16 // groups, 3, 3), np.float32)
    weight[0, 0, 0, 0] = np.inf
    x = np.ones(in_layout((1, 16, 9, 9), layout), np.float32)
    attrs = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
    dx = OPS.backend.conv2d_grad(x, x, weight, None, groups=groups, layout=layout, **attrs)[0]
    assert (np.isinf(dx).sum(), np.isnan(dx).sum()) == (8 * 8, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_input_gradient_of_a_kernel_as_large_as_the_image_is_the_kernel(layout):
    # At inputs times taps, this would be 10^12 products.
    weight = np.random.default_rng(0).standard_normal((1, 16, 500, 500), np.float32)
    x = np.zeros(in_layout(weight.shape, layout), np.float32)
    attrs = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1), "groups": 1}
    grad = np.ones((1, 1, 1, 1), np.float32)
    dx = OPS.backend.conv2d_grad(grad, x, weight, None, layout=layout, **attrs)[0]
    np.testing.assert_array_equal(dx if layout == "NCHW" else dx.transpose(0, 3, 1, 2), weight)
