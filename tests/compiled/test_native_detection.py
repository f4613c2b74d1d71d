"""NonMaxSuppression, RoiAlign and MaxRoiPool."""

import numpy as np
import pytest

from support.images import check_refused, check_with_onnxruntime, fed, open_node
from support.models import parse, single_node
from support.native import check_native, normal


def boxes(*shape, side=12, dtype=np.float32):
    corners = np.random.default_rng(shape).uniform(-2, side, (*shape, 2, 2))
    return np.sort(corners, axis=-2).reshape(*shape, 4).astype(dtype)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_with_fed_settings(centred):
    settings = np.array([20]), np.float32([0.4]), np.float32([-0.5])
    inputs = [np.abs(boxes(2, 93)), normal(2, 3, 93), *settings]
    model, feeds = open_node("NonMaxSuppression", inputs, center_point_box=centred)
    odd = boxes(1, 40)[..., [2, 1, 0, 3]]
    odd[0, :4, 0], odd[0, 4:8] = (np.nan, np.inf, -np.inf, 1e30), 1
    others = [fed(feeds, odd, normal(1, 2, 40).round(), [most], *settings[1:]) for most in (2**63 - 1, 1, 0, -1)]
    others += [fed(feeds, boxes(n, k), normal(n, c, k), *settings) for n, c, k in ((0, 2, 3), (2, 0, 3), (2, 3, 0))]
    session = check_with_onnxruntime(model, feeds, *others)
    check_refused(session, feeds | {"x3": np.float32([1.5])}, "iou_threshold")


@pytest.mark.parametrize("settings", [(), (3,), (1000, 0.9)])
def test_suppression_without_a_threshold_ranks_nan_last(settings):
    scores = normal(1, 2, 50).round()
    scores[0, 0, :6] = np.nan, -np.inf, np.inf, -0.0, 0.0, np.nan
    stored = [np.array(value, np.int64 if isinstance(value, int) else np.float32) for value in settings]
    check_native(
        *single_node("NonMaxSuppression", [boxes(1, 50), scores, *stored], constants=range(2, 2 + len(stored)))
    )


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"sampling_ratio": 2}, np.float32),
        ({"coordinate_transformation_mode": "output_half_pixel"}, np.float64),
        ({"mode": "max"}, np.float32),
    ],
    ids=str,
)
def test_roi_align(options, dtype):
    inputs = [normal(2, 11, 9, 13, dtype=dtype), boxes(7, side=30, dtype=dtype), np.arange(7) % 2]
    model, feeds = open_node(
        "RoiAlign", inputs, also=[(2, 0)], output_height=3, output_width=2, spatial_scale=0.5, **options
    )
    strange = np.array([[9, 9, 1, 1], [3, 3, 3, 3], [-900, -900, 900, 900], [1e9, 1e9, 1e9, 1e9]], dtype)
    others = [
        fed(feeds, inputs[0], strange, [0] * 4),
        fed(feeds, inputs[0], inputs[1][:0], inputs[2][:0]),
        *(fed(feeds, normal(2, *shape, dtype=dtype), *inputs[1:]) for shape in ((0, 3, 3), (2, 0, 3), (1, 1, 1))),
    ]
    session = check_with_onnxruntime(model, feeds, *others)
    for image in (-1, 2):
        check_refused(session, feeds | {"x2": np.full(7, image)}, "index of one of the 2 images")
    check_refused(session, feeds | {"x1": inputs[1] * dtype(np.nan)}, "finite")


def test_a_region_of_endless_samples_is_refused():
    model, feeds = single_node("RoiAlign", [normal(1, 2, 5, 5), boxes(1), [0]])
    check_refused(check_native(model, feeds), feeds | {"x1": np.float32([[0, 0, 1e30, 1e30]])}, "too large")


@pytest.mark.parametrize("threads", [1, 3])
def test_regions_of_computed_features(threads):
    model = parse(
        """g (float[N, 43, H, W] x, float[R, 4] r, int64[R] i, float[R, 5] numbered) => (y, z) {
            features = Neg(x)
            y = RoiAlign <output_height = 4, output_width = 5> (features, r, i)
            z = MaxRoiPool <pooled_shape = [3, 2]> (features, numbered)
        }"""
    )
    x, images = normal(2, 43, 10, 11), np.arange(150) % 2
    x[0, 5, 4, 4] = np.nan
    numbered = np.column_stack([images, boxes(150)]).astype(np.float32)
    check_native(model, {"x": x, "r": boxes(150), "i": images, "numbered": numbered}, threads=threads)


def test_max_roi_pool():
    rois = np.column_stack([np.arange(9) % 2, boxes(9, side=30)]).astype(np.float32)
    model, feeds = open_node("MaxRoiPool", [normal(2, 5, 9, 13), rois], pooled_shape=[2, 3], spatial_scale=0.5)
    strange = np.float32([[0, 9, 9, 1, 1], [1, -1e30, -1e30, 1e30, 1e30], [0.5, -3e38, -1, 3e38, 3]])
    session = check_with_onnxruntime(model, feeds, feeds | {"x1": strange}, feeds | {"x1": rois[:0]})
    for image in (-1, 2, 1e30):
        check_refused(session, feeds | {"x1": np.float32([[image, 0, 0, 1, 1]])}, "index of one")


def test_a_second_stage_on_each_image():
    model = parse(
        """g (float[N, 1, 9, H, W] x, float[N, 1, K, 4] b, float[N, 1, 1, K] s) => (y) {
            y = Scan <num_scan_inputs = 3, body = each (image, corners, scores) => (total) {
                kept = NonMaxSuppression(corners, scores, most, overlap)
                numbers = Gather <axis = 1> (kept, two)
                images = Gather <axis = 1> (kept, zero)
                all = Gather(corners, zero)
                rois = Gather(all, numbers)
                pooled = RoiAlign <output_height = 2, output_width = 2> (image, rois, images)
                total = ReduceSum <keepdims = 0> (pooled)
            }> (x, b, s)
        }""",
        most=[5],
        overlap=np.float32([0.3]),
        two=np.array(2),
        zero=np.array(0),
    )
    check_native(model, {"x": normal(3, 1, 9, 8, 7), "b": boxes(3, 1, 12), "s": normal(3, 1, 1, 12)})
