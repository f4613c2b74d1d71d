"""Transposed convolution, resizing and mirrored padding, on images of fixed and of unknown size."""

import numpy as np
import pytest

from onnxloom.compiler.formulas import typical
from onnxloom.dims import symbol
from support.models import assert_same, run, single_node
from support.native import check_native, normal


def check_both_ways(op_type, inputs, **options):
    model, feeds = single_node(
        op_type, inputs, constants=[n for n, x in enumerate(inputs) if n and x is not None], **options
    )
    check_native(model, feeds)
    for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        if axis != 1:
            dim.dim_param = f"size{axis}"
    check_native(model, feeds)


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((2, 2), {"strides": [2, 2]}),
        ((3, 4), {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]}),
        ((3, 1), {"strides": [1, 2], "output_padding": [0, 1]}),
        ((4, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((16,), {"strides": [8], "pads": [4, 4]}),
    ],
)
def test_transposed_convolution(kernel, attributes):
    x = normal(2, 5, *(7, 6)[: len(kernel)])
    check_both_ways("ConvTranspose", [x, normal(5, 18, *kernel), normal(18)], **attributes)


@pytest.mark.parametrize(
    "transformation", ["asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
)
@pytest.mark.parametrize(
    "mode",
    [
        {"nearest_mode": "floor"},
        {"nearest_mode": "round_prefer_floor"},
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    ],
    ids=str,
)
def test_resize(mode, transformation):
    options = {"coordinate_transformation_mode": transformation, **mode}
    x = normal(2, 3, 9, 12)
    x[0, 0, 4, 4] = np.nan
    check_both_ways("Resize", [x, None, np.array([1, 1, 2, 0.75], np.float32)], **options)
    check_native(*single_node("Resize", [x, None, None, np.array([2, 3, 1, 31])], constants=[3], **options))


@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_padding_from_the_tensor_itself(mode):
    check_both_ways("Pad", [normal(2, 3, 5, 19), np.array([0, 0, 4, 1, 0, 1, 2, 0])], mode=mode)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (2, 3), (5, 3), (4, 2)])
@pytest.mark.parametrize("infinite", ["pixel", "weight"])
def test_an_infinity_in_a_transposed_convolution_reaches_only_its_own_outputs(kernel, stride, infinite):
    x, w = np.ones((1, 1, 3, 2), np.float32), np.ones((1, 1, kernel, kernel), np.float32)
    (x if infinite == "pixel" else w)[0, 0, 0, 0] = np.inf
    model, feeds = single_node("ConvTranspose", [x, w], constants=[1], strides=[stride] * 2, output_padding=[1, 0])
    assert not np.isnan(check_native(model, feeds).run(None, feeds)[0]).any()


@pytest.mark.parametrize("per_group", [1, 5])
def test_grouped_transposed_convolution(per_group):
    inputs = [normal(2, 6, 7), normal(6, per_group, 3), normal(3 * per_group)]
    check_both_ways("ConvTranspose", inputs, strides=[2], group=3, pads=[1, 0])


@pytest.mark.parametrize(("op_type", "counts_pads"), [("MaxPool", None), ("AveragePool", 0), ("AveragePool", 1)])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(40, 40, 0), (20, 1, 9), (18, 5, 7)])
def test_a_pool_that_is_larger_than_its_image(op_type, counts_pads, kernel, stride, pad):
    geometry = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4, "ceil_mode": 1}
    check_both_ways(op_type, [normal(2, 9, 7, 5)], count_include_pad=counts_pads, **geometry)


def test_a_global_pool_written_with_a_vast_kernel_pads_nothing():
    geometry = {"kernel_shape": [1 << 20] * 2, "strides": [1 << 20] * 2, "ceil_mode": 1}
    model, feeds = single_node("AveragePool", [normal(1, 16, 7, 7)], **geometry)
    assert_same(run(model, feeds, "compiled")[0], feeds["x0"].mean(axis=(2, 3), keepdims=True), 1e-5, 1e-6)


@pytest.mark.parametrize("weight", [0.5, np.inf])
@pytest.mark.parametrize(("kernel", "stride", "height"), [(5, 1, 2), (3, 2, 9), (7, 1, 1)])
def test_depthwise_convolution_of_a_low_image(kernel, stride, height, weight):
    w = normal(19, 1, kernel, kernel)
    w[3, 0, 0, 0] = weight
    options = {"group": 19, "pads": [kernel // 2] * 4, "strides": [stride] * 2}
    check_both_ways("Conv", [normal(2, 19, height, 27), w], **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.bool_])
def test_a_change_of_order(dtype):
    x = (normal(2, 11, 3, 37) * 9).clip(0).astype(dtype)
    check_both_ways("Transpose", [x], perm=[0, 3, 2, 1])


def test_a_deep_stride_still_leaves_a_long_axis():
    assert typical((symbol("samples") - 400) // 320 + 1) > 4
