"""Pools, their inverses, convolutions of fed weights and padding, at every size."""

import numpy as np
import pytest

from support.images import check_refused, check_with_onnxruntime, fed, open_node
from support.models import parse, single_node
from support.native import check_native, normal


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("MaxPool", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("MaxPool", {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1], "n_outputs": 2}),
        ("MaxPool", {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [1] * 4, "storage_order": 1, "n_outputs": 2}),
        ("AveragePool", {"kernel_shape": [3, 3], "strides": [3, 3]}),
        ("AveragePool", {"kernel_shape": [2, 2], "strides": [3, 2], "dilations": [2, 3], "pads": [1] * 4}),
        ("AveragePool", {"kernel_shape": [2, 2], "dilations": [2, 2], "pads": [1] * 4, "count_include_pad": 1}),
        ("LpPool", {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ("LpPool", {"kernel_shape": [2, 2], "strides": [2, 2], "p": 3}),
    ],
    ids=str,
)
def test_pools_of_large_small_and_empty_images(op_type, options):
    x = normal(2, 3, 9, 37).round(1)
    model, feeds = open_node(op_type, [x], **options)
    spoilt = np.where(x > 1.5, np.float32(np.nan), np.where(x < 0, np.float32(-np.inf), x))
    check_with_onnxruntime(
        model, feeds, *(fed(feeds, y) for y in (spoilt, x[..., :2, :1], x[:, :, :1], x[:0], x[:, :0]))
    )


@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_indices_of_maxima_in_three_dimensions(dtype):
    x = (normal(2, 2, 4, 5, 6) * 99).clip(-128, 0).astype(dtype)
    geometry = {"kernel_shape": [2, 2, 3], "strides": [1, 2, 2], "pads": [1] * 6, "ceil_mode": 1, "storage_order": 1}
    check_native(*single_node("MaxPool", [x], n_outputs=2, **geometry))


def test_max_unpool():
    x = normal(2, 3, 4, 5)
    indices = np.random.default_rng(0).integers(480, size=x.shape)
    model, feeds = open_node("MaxUnpool", [x, indices], kernel_shape=[2, 2], strides=[2, 2])
    session = check_with_onnxruntime(model, feeds, fed(feeds, x[:0], indices[:0]))
    for wrong in (-1, 480):
        check_refused(session, feeds | {"x1": np.full(x.shape, wrong)}, "indices must lie within")
    check_native(*single_node("MaxUnpool", [x, indices, [2, 3, 9, 11]], kernel_shape=[2, 2], strides=[2, 2]))


@pytest.mark.parametrize(
    ("image", "block", "count", "geometry"),
    [
        ([5, 37], [3, 2], 5 * 37, {"pads": [1, 0, 1, 1]}),
        ([6, 61], [2, 3], 2 * 20, {"strides": [2, 3], "dilations": [2, 1]}),
        ([3, 4, 31], [2, 1, 6], 2 * 4 * 6, {"strides": [1, 1, 5]}),
    ],
)
def test_col2im_of_fed_sizes(image, block, count, geometry):
    columns = normal(2, 3 * np.prod(block), count)
    model, feeds = open_node("Col2Im", [columns, image, block], **geometry)
    session = check_with_onnxruntime(model, feeds, feeds | {"x0": columns[:0]}, feeds | {"x0": columns[:, :0]})
    check_refused(session, feeds | {"x0": columns[..., 1:]}, "not .* blocks")


@pytest.mark.parametrize(("block", "stride", "count"), [(4, 2, 50), (16, 8, 11), (6, 5, 20)])
def test_col2im_of_neighbouring_taps(block, stride, count):
    inputs = [normal(2, 2 * block, 2 * count), [3, 97], [2, block]]
    check_with_onnxruntime(*single_node("Col2Im", inputs, constants=[1, 2], strides=[1, stride], pads=[0, 3, 0, 2]))


@pytest.mark.parametrize("dtype", [np.float64, np.uint8, np.bool_])
def test_col2im_of_other_types(dtype):
    columns = (normal(1, 6, 40) * 9).clip(0).astype(dtype)
    check_native(*single_node("Col2Im", [columns, [81], [3]], constants=[1, 2], strides=[2]))


@pytest.mark.parametrize("constants", [[1, 2], []], ids=["stored", "fed"])
@pytest.mark.parametrize(
    "geometry",
    [
        {"strides": [2, 3], "dilations": [2, 2], "pads": [1, 0, 2, 1], "output_padding": [1, 0]},
        {"strides": [2, 2], "output_shape": [10, 13], "group": 2},
    ],
    ids=str,
)
def test_transposed_convolution(geometry, constants):
    x, w = normal(2, 4, 5, 6), normal(4, 3, 3, 2)
    inputs = [x, w, normal(3 * geometry.get("group", 1))]
    model, feeds = open_node("ConvTranspose", inputs, constants=constants, **geometry)
    check_with_onnxruntime(model, feeds, *(feeds | {"x0": y} for y in (x[:0], x[..., :1, :2], normal(1, 4, 9, 9))))


@pytest.mark.parametrize(("group", "options"), [(1, {}), (2, {"kernel_shape": [3, 2]})])
def test_convolution_of_fed_weights_that_keeps_any_size(group, options):
    x, w = normal(2, 4, 7, 10), normal(6, 4 // group, 3, 2)
    model, feeds = open_node("Conv", [x, w], auto_pad="SAME_LOWER", strides=[2, 3], group=group, **options)
    check_with_onnxruntime(model, feeds, *(fed(feeds, y, w) for y in (x[..., :1, :1], x[:0], x[:, :, :0])))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding_by_any_amount(mode):
    x, pads = normal(3, 5, 19), np.array([0, 2, 3, 1, 0, 4])
    model, feeds = open_node("Pad", [x, pads], constants=[1], mode=mode)
    check_with_onnxruntime(model, feeds, *(fed(feeds, y) for y in (x[:, :1, :2], x[:1, :2, :1])))
    model, feeds = open_node("Pad", [x, pads], mode=mode)
    amounts = [0, -2, 41, 7, 1, -3], [-3, 0, 0, 0, 0, 0], [0, 0, -1, 0, 0, 60]
    session = check_native(
        model, feeds, *(fed(feeds, x, own) for own in amounts), fed(feeds, x[:0], pads * [0, 1, 1, 0, 1, 1])
    )
    check_refused(session, fed(feeds, x, [-4, 0, 0, 0, 0, 0]), "negative")


def test_constant_padding_of_what_is_empty_or_cropped_away():
    model, feeds = open_node("Pad", [normal(4, 6), [-5, 2, 7, -1], np.float32(3)], constants=[1, 2])
    check_native(model, feeds, *(fed(feeds, normal(*shape)) for shape in ((0, 0), (9, 1), (5, 0))))


def test_padding_of_fed_axes():
    model, feeds = single_node("Pad", [normal(2, 3, 4), [1, 2, -1, 3], None, [-1, 0]])
    session = check_with_onnxruntime(model, feeds, feeds | {"x3": np.array([1, 2])})
    for axes in ([0, 0], [0, 3]):
        check_refused(session, feeds | {"x3": np.array(axes)}, "ax[ie]s")


@pytest.mark.parametrize("constants", [[1], []], ids=["stored", "fed"])
def test_center_crop_pad(constants):
    model, feeds = open_node("CenterCropPad", [normal(9, 4, 3), [6, 7]], constants=constants, axes=[0, -2])
    check_with_onnxruntime(model, feeds, *(feeds | {"x0": normal(*s)} for s in ((3, 12, 1), (0, 7, 2), (6, 0, 0))))


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("Pad", [normal(2, 3), [1, 0, 0, 2], np.float32([4])], {}),
        ("CenterCropPad", [normal(2, 3), [4, 1]], {}),
        ("Col2Im", [normal(1, 4, 6), [3, 4], [2, 2]], {"strides": [1, 1]}),
        ("MaxUnpool", [normal(1, 1, 2), [[[0, 3]]], [1, 1, 5]], {"kernel_shape": [2], "strides": [2]}),
        ("AffineGrid", [normal(1, 2, 3), [1, 1, 2, 2]], {}),
        ("Resize", [normal(2, 3), None, None, [3, 2]], {}),
        ("Resize", [normal(2, 3), None, np.float32([2, 2])], {}),
    ],
)
def test_settings_of_open_length(op_type, inputs, options):
    model, feeds = single_node(op_type, inputs, **options)
    for info in model.graph.input:
        if len(dims := info.type.tensor_type.shape.dim) == 1:
            dims[0].dim_param = f"{info.name}_length"
    check_native(model, feeds)


def test_a_pointwise_convolution_of_fed_weights():
    check_with_onnxruntime(
        *open_node("Conv", [normal(2, 9, 5, 7), normal(11, 9, 1, 1), normal(11)], kernel_shape=[1, 1])
    )


def test_pools_of_long_lines_and_of_computed_features():
    model = parse(
        """g (float[N, 9, H, W] x) => (y, z) {
            y = AveragePool <kernel_shape = [3, 4], strides = [1, 2], pads = [1, 3, 1, 1]> (x)
            features = Neg(x)
            z = MaxPool <kernel_shape = [2, 3], strides = [2, 3]> (features)
        }"""
    )
    check_native(model, *({"x": normal(2, 9, *sizes)} for sizes in ((19, 531), (1, 2), (30, 5))), threads=3)
