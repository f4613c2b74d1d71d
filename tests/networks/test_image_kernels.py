"""Resizing, warping, decoding and detection."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

import onnxloom
from support.draws import int64, run_node
from support.models import parse
from support.networks import check_network_nodes, check_node, reference

FLOATS = ["f2", "f4", "f8"]
SCALES = [0.5, 0.6, 0.75, 1, 1.5, 1.7, 2, 3]


def resize_node(draw, mode, **attributes):
    x = draw.tensor((1, 2, draw.between(2, 7), draw.between(2, 7)), draw.choice(FLOATS))
    scales = np.array([1, 1, draw.choice(SCALES), draw.choice(SCALES)], np.float32)
    if draw.opset == 10:
        inputs, options = draw.node(x, scales, mode="linear" if mode == "cubic" else mode)
        return inputs, options | {"constants": [1]}
    transformations = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    transformations += ["half_pixel_symmetric"] * (draw.opset >= 19 and mode != "nearest")
    attributes |= {"mode": mode, "coordinate_transformation_mode": draw.choice(transformations)}
    unused = np.empty(0, np.float32) if draw.opset == 11 else None
    if draw.flag():
        inputs, options = draw.node(x, unused, scales, **attributes)
        return inputs, options | {"constants": [2]}
    return draw.node(x, unused, unused, int64([1, 2, draw.between(2, 9), draw.between(2, 9)]), **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode):
    def make(draw):
        rounding = draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
        exclude = int(mode == "cubic" and draw.flag())
        return resize_node(draw, mode, nearest_mode=rounding, exclude_outside=exclude, cubic_coeff_a=-0.5)

    check_network_nodes("Resize", make, 60, exact_shapes=False)


def test_resize_with_antialiasing_axes_and_an_aspect_ratio():
    def make(draw):
        draw.opset = 19
        x = draw.tensor((draw.between(4, 9), 2, draw.between(4, 9)), draw.choice(FLOATS))
        attributes = {
            "axes": draw.choice([[0, 2], [2, 0]]),
            "mode": draw.choice(["linear", "cubic"]),
            "antialias": draw.flag(),
            "exclude_outside": draw.flag(),
            "keep_aspect_ratio_policy": draw.choice(["stretch", "not_larger", "not_smaller"]),
        }
        return [x, None, None, int64([draw.between(3, 9), draw.between(3, 9)])], {"opset": 19, **attributes}

    check_network_nodes("Resize", make, 20, reference, exact_shapes=False)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_crops_and_extrapolates(mode):
    x, roi = np.arange(20, dtype=np.float32).reshape(4, 5), np.array([-0.3, 0.2, 0.9, 1.4], np.float32)
    options = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -7.0}
    check_node("Resize", [x, roi, None, int64([6, 5])], options, reference)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(mode):
    x = np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)
    check_node("Upsample", [x], {"opset": 7, "mode": mode, "scales": [1.0, 1.0, 2.0, 1.5]})
    check_node("Upsample", [x, np.array([1, 1, 3, 2], np.float32)], {"opset": 9, "mode": mode, "constants": [1]})


def test_resize_takes_any_element_type():
    twice = np.array([2], np.float32)
    assert run_node("Resize", np.array(["a", "b"], object), None, twice).tolist() == ["a", "a", "b", "b"]
    assert run_node("Resize", int64([2**60 + 1]), None, twice).tolist() == [2**60 + 1] * 2
    assert run_node("Resize", np.array([0, 255], np.uint8), None, twice, mode="cubic").tolist()[::3] == [0, 255]


def test_a_scale_means_what_was_written():
    assert run_node("Resize", np.ones(10), None, np.array([0.7], np.float32)).shape == (7,)


def test_resize_refuses_a_huge_result():
    with pytest.raises(onnxloom.RunError, match="too large"):
        run_node("Resize", np.ones((2, 2)), None, None, int64([2**30, 2**30]))


def test_resized_sizes_are_formulas():
    model = parse('g (float[N, H, W] x) => (y) { y = Resize (x, "", s) }', s=np.array([1, 2, 0.5], np.float32))
    assert list(map(str, onnxloom.infer_shapes(model)["y"].shape)) == ["N", "2*H", "W//2"]


def test_grid_sample():
    def make(draw):
        mode = draw.choice(["nearest", "linear", "cubic"])
        rank = 2 if mode == "cubic" or draw.opset < 20 else draw.between(2, 3)
        x = draw.tensor((2, 3, *(draw.between(2, 4) for _ in range(rank))), draw.choice(FLOATS))
        grid = draw.tensor((2, *(draw.between(1, 4) for _ in range(rank)), rank), x.dtype, -2.5, 2.5)
        mode = "bi" + mode if draw.opset < 20 and mode != "nearest" else mode
        padding = draw.choice(["zeros", "border", "reflection"])
        return draw.node(x, grid, mode=mode, padding_mode=padding, align_corners=draw.flag())

    check_network_nodes("GridSample", make, 50)


def test_grid_sample_reads_padding_at_infinity():
    x, grid = np.array([[[1.0, 2.0]]]), np.array([[[-np.inf], [np.inf]]])
    assert run_node("GridSample", x, grid).ravel().tolist() == [0, 0]
    assert run_node("GridSample", x, grid, padding_mode="border").ravel().tolist() == [1, 2]


def test_affine_grid():
    def make(draw):
        rank = draw.between(2, 3)
        size = int64([2, 1, *(draw.between(2, 4) for _ in range(rank))])
        return draw.node(draw.tensor((2, rank, rank + 1), draw.dtype()), size, align_corners=draw.flag())

    check_network_nodes("AffineGrid", make, 10)


def regions(draw, dtype):
    corners = draw.tensor((draw.between(1, 6), 2), np.float32, -2, 9)
    return np.hstack([corners, corners + draw.tensor(corners.shape, np.float32, 0.1, 9)]).astype(dtype)


def test_roi_align():
    def make(draw):
        x = draw.tensor((2, 3, 7, 9), draw.dtype())
        rois = regions(draw, x.dtype)
        attributes = {
            "mode": draw.choice(["avg", "max"]),
            "output_height": draw.between(1, 3),
            "output_width": draw.between(1, 3),
            "sampling_ratio": draw.between(0, 2),
            "spatial_scale": draw.choice([1.0, 0.5]),
            "coordinate_transformation_mode": draw.choice(["half_pixel", "output_half_pixel"]),
        }
        return draw.node(x, rois, draw.tensor(len(rois), np.int64, 0, 1), **attributes)

    check_network_nodes("RoiAlign", make)


def test_max_roi_pool():
    def make(draw):
        draw.opset = 21  # No oracle has the later version, which only adds bfloat16.
        x = draw.tensor((2, 3, 7, 9), draw.choice(FLOATS))
        rois = regions(draw, x.dtype)
        rois = np.hstack([draw.tensor((len(rois), 1), np.int64, 0, 1).astype(x.dtype), rois])
        pooled = [draw.between(1, 3), draw.between(1, 3)]
        return draw.node(x, rois, pooled_shape=pooled, spatial_scale=draw.choice([1.0, 0.5]))

    check_network_nodes("MaxRoiPool", make, 20)


def test_no_regions():
    x = np.ones((1, 2, 3, 3))
    assert run_node("RoiAlign", x, np.ones((0, 4)), int64([])).shape == (0, 2, 1, 1)
    assert run_node("MaxRoiPool", x, np.ones((0, 5)), pooled_shape=[2, 2]).shape == (0, 2, 2, 2)


def test_a_region_needs_an_image():
    with pytest.raises(onnxloom.RunError, match="one of the 1 images"):
        run_node("RoiAlign", np.ones((1, 2, 3, 3)), np.ones((1, 4)), int64([1]))


def test_non_max_suppression():
    def make(draw):
        count = draw.between(1, 25)
        boxes, scores = draw.tensor((2, count, 4), np.float32, 0, 4), draw.tensor((2, 3, count), np.float32)
        limits = [int64([draw.between(0, 9)]), draw.tensor(1, np.float32, 0, 0.5), draw.tensor(1, np.float32)]
        return draw.node(boxes, scores, *limits[: draw.between(0, 3)], center_point_box=draw.flag())

    check_network_nodes("NonMaxSuppression", make, exact_shapes=False)


def encoded(pixels, file_format):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, file_format)
    return np.frombuffer(stream.getvalue(), np.uint8)


def test_image_decoder_gives_the_format_asked_for():
    rgba = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    np.testing.assert_array_equal(run_node("ImageDecoder", encoded(rgba, "PNG"), pixel_format="BGR"), rgba[..., 2::-1])
    deep = encoded(np.array([[0, 0x8000, 0xFFFF]], np.uint16), "PNG")
    assert run_node("ImageDecoder", deep, pixel_format="Grayscale").tolist() == [[[0], [128], [255]]]


def test_an_undecodable_image_is_empty():
    pixels = np.zeros((9, 9, 3), np.uint8)
    for stream in (np.zeros(5, np.uint8), encoded(pixels, "BMP")[:70], encoded(pixels, "GIF")):
        assert run_node("ImageDecoder", stream).shape == (0, 0, 3)


def test_a_missing_pillow_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(onnxloom.RunError, match=r"onnxloom\[images\]"):
        run_node("ImageDecoder", np.zeros(5, np.uint8))
