"""GridSample, AffineGrid and DeformConv."""

import numpy as np
import pytest

from support.images import check_with_onnxruntime, fed, open_node
from support.models import parse, single_node
from support.native import check_native, normal

WILD = [np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9]


@pytest.mark.parametrize(
    ("mode", "padding_mode", "align_corners"),
    [
        ("linear", "zeros", 0),
        ("linear", "reflection", 1),
        ("nearest", "border", 1),
        ("nearest", "reflection", 0),
        ("cubic", "zeros", 1),
    ],
)
def test_grid_sample(mode, padding_mode, align_corners):
    x, grid = normal(2, 11, 5, 7), normal(2, 4, 9, 2)
    model, feeds = open_node("GridSample", [x, grid], mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    wild = grid.copy()
    wild[0, 0, : len(WILD), 0] = wild[0, 1, : len(WILD), 1] = WILD
    others = (x, wild), (x[:, :, :1], grid), (x[:, :, :0], grid), (x, grid[:, :0]), (x[:0], grid[:0])
    check_with_onnxruntime(model, feeds, *(fed(feeds, *pair) for pair in others))


@pytest.mark.parametrize(
    ("dtype", "mode", "sizes"),
    [(np.float64, "cubic", (3, 4, 5)), (np.uint8, "linear", (6,)), (np.bool_, "nearest", (4, 3))],
)
def test_grid_sample_of_other_types_and_ranks(dtype, mode, sizes):
    x, grid = (normal(2, 3, *sizes) * 40).clip(0).astype(dtype), normal(2, *sizes, len(sizes))
    check_native(*single_node("GridSample", [x, grid], mode=mode, padding_mode="border"), rtol=1e-4, atol=1e-4)


def test_a_spatial_transformer_on_threads():
    model = parse(
        """g (float[1, 19, H, W] x, float[1, 2, 3] theta) => (y) {
            size = Shape(x)
            grid = AffineGrid(theta, size)
            features = Relu(x)
            y = GridSample(features, grid)
        }"""
    )
    check_native(model, {"x": normal(1, 19, 70, 61), "theta": normal(1, 2, 3)}, threads=3, atol=2e-4)


@pytest.mark.parametrize(("sizes", "align_corners"), [([5, 9], 0), ([3, 2, 4], 1)])
def test_affine_grid_of_a_fed_size(sizes, align_corners):
    inputs = [normal(2, len(sizes), len(sizes) + 1), np.array([2, 3, *sizes])]
    model, feeds = single_node("AffineGrid", inputs, align_corners=align_corners)
    check_with_onnxruntime(model, feeds, *(feeds | {"x1": np.array([2, 3, n, *sizes[1:]])} for n in (0, 1)))


@pytest.mark.parametrize(("channels", "group", "offset_group"), [(36, 1, 2), (6, 2, 3)])
def test_deformable_convolution(channels, group, offset_group):
    x, w = normal(2, channels, 7, 9), normal(10, channels // group, 3, 2)
    offset, mask = 2 * normal(2, 12 * offset_group, 4, 8), normal(2, 6 * offset_group, 4, 8)
    geometry = {"pads": [1, 0, 1, 1], "strides": [2, 1], "dilations": [1, 2], "group": group}
    inputs, fixed = [x, w, offset, normal(10), mask], [(0, 1)]
    model, feeds = open_node(
        "DeformConv", inputs, fixed, opset=22, constants=[1, 3], offset_group=offset_group, **geometry
    )
    wild = offset.copy()
    wild[0, 0, 0, : len(WILD)] = WILD
    check_with_onnxruntime(model, feeds, feeds | {"x2": wild}, fed(feeds, x[:0], offset[:0], mask[:0]), tolerance=1e-4)


@pytest.mark.parametrize("sizes", [(6,), (3, 4, 3)])
def test_deformable_convolution_of_other_ranks_with_fed_weights(sizes):
    rank = len(sizes)
    shapes = (1, 4, *sizes), (3, 4, *[2] * rank), (1, rank * 2**rank, *(size - 1 for size in sizes))
    check_native(*open_node("DeformConv", [normal(*shape, dtype=np.float64) for shape in shapes]))
