"""Resize and Upsample with settings that come from data, and in their rarer modes."""

import numpy as np
import pytest

from support.images import check_refused, check_with_onnxruntime, fed, open_node
from support.models import parse, single_node
from support.native import check_native, normal

CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}


@pytest.mark.parametrize("options", [{}, {"mode": "linear"}, {"mode": "cubic", "antialias": 1}], ids=str)
def test_fed_scales(options):
    x = normal(2, 3, 10, 21)
    model, feeds = open_node("Resize", [x, None, np.float32([1, 1, 2, 1 / 3])], **options)
    scales = [1, 2, 0.7, 1], [1, 1, 0.01, 1.05]
    others = *((x, np.float32(own)) for own in scales), (np.where(x > 1, np.inf, x), np.ones(4, np.float32))
    others += ((x[:, :, :0], feeds["x2"]),)
    session = check_with_onnxruntime(model, feeds, *(fed(feeds, *pair) for pair in others))
    for wrong in (0, -1, np.nan, np.inf):
        check_refused(session, fed(feeds, x, np.float32([1, 1, 1, wrong])), "positive and finite")
    check_refused(session, fed(feeds, x, np.float32([1, 1, 1, 1e15])), "too large")


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_fed_sizes(policy):
    x = normal(2, 9, 14)
    options = {"mode": "linear", "axes": [2, 1], "keep_aspect_ratio_policy": policy, "antialias": policy == "stretch"}
    model, feeds = open_node("Resize", [x, None, None, [5, 12]], **options)
    check_native(
        model, feeds, *(fed(feeds, x, sizes) for sizes in ([14, 9], [1, 1], [0, 0])), fed(feeds, x[:0], [3, 3])
    )


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialias_to_a_stored_size(mode):
    x = normal(1, 2, 31, 40)
    model, feeds = open_node(
        "Resize",
        [x, None, None, [1, 2, 7, 9]],
        [(0, 0), (0, 1)],
        constants=[3],
        mode=mode,
        antialias=1,
        exclude_outside=1,
    )
    check_with_onnxruntime(model, feeds, fed(feeds, x[..., :3, :9]))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_fed_region(mode):
    x, roi = normal(1, 2, 9, 12), np.float32([0, 0, 0.21, -0.3, 1, 1, 1.2, 0.8])
    model, feeds = single_node(
        "Resize", [x, roi, None, [1, 2, 5, 7]], constants=[3], mode=mode, extrapolation_value=9.0, **CROP
    )
    regions = [0, 0, 0.9, 0.8, 1, 1, 0.1, 0.3], [0, 1, -1e30, 0, 1, 0, 1e30, 1]
    session = check_with_onnxruntime(model, feeds, *(fed(feeds, x, np.float32(own)) for own in regions))
    assert session.run(None, fed(feeds, x, roi * np.float32(np.nan)))[0].shape == (1, 2, 5, 7)


def test_a_loop_of_crops():
    model = parse(
        """g (float[1, 3, H, W] x, float[R, 8] regions) => (y) {
            y = Scan <num_scan_inputs = 1, body = crop (float[8] region) => (patch) {
                patch = Resize <mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">
                    (x, region, "", size)
            }> (regions)
        }""",
        size=[1, 3, 4, 1],
    )
    regions = np.abs(normal(5, 8)) / 2
    check_native(model, {"x": normal(1, 3, 8, 9), "regions": regions})


@pytest.mark.parametrize(("dtype", "mode"), [(np.uint8, "cubic"), (np.int32, "linear"), (np.float64, "linear")])
def test_other_types(dtype, mode):
    x = (normal(1, 12, 18, 3) * 99 + 128).clip(0, 255).astype(dtype)
    check_native(*single_node("Resize", [x, None, None, [1, 18, 4, 3]], constants=[3], mode=mode), atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_early_forms(mode):
    x = normal(1, 2, 6, 10)
    check_with_onnxruntime(*open_node("Upsample", [x], opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.7]))
    check_with_onnxruntime(*open_node("Resize", [x, np.float32([1, 1, 0.5, 0.7])], opset=10, mode=mode))


def test_an_input_that_is_declared_empty():
    model, feeds = single_node("Resize", [normal(2, 0), None, None, [3, 0]], mode="linear")
    check_refused(check_native(model, feeds), fed(feeds, feeds["x0"], [3, 1]), "empty")


@pytest.mark.parametrize(("dtype", "scales"), [(np.float32, [2, 2]), (np.uint8, [1, 3]), (np.bool_, [3, 8])])
def test_whole_scales_repeat_pixels(dtype, scales):
    x = (normal(1, 2, 3, 43) * 9).clip(0).astype(dtype)
    model, feeds = open_node("Resize", [x, None, np.float32([1, 1, *scales])], constants=[2])
    check_native(model, feeds, fed(feeds, x[..., :1]), fed(feeds, x[:, :, :0]))
