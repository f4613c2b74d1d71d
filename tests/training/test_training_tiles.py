"""A step takes Winograd's tiles only where they suit the data."""

import numpy as np
import pytest

from onnxloom.training.fitting.tiles import has_outliers
from support.models import parse
from support.native import normal
from support.training import classifier

SEGMENTER = """g (float[N, 32, H, W] x) => (float[N, 3, H, W] y) {
    scaled = Mul(x, gain) mixed = Conv<pads = [1, 1, 1, 1]>(scaled, w) y = Conv(mixed, head)
}"""


def segmenter(**params):
    weights = {"gain": np.ones((32, 1, 1), np.float32), "w": normal(32, 32, 3, 3) / 17, "head": normal(3, 32, 1, 1) / 6}
    model = parse(SEGMENTER, **weights)
    return classifier(model, weights_to_train=["gain", "w"], optimizer="sgd", learning_rate=0.1, **params)


def images(height, width):
    return normal(2, 32, height, width), np.random.default_rng(0).integers(3, size=(2, height, width))


def takes_tiles(estimator, x, y):
    return any(event.kernel == "native:tile transform" for event in estimator.profile_step(x, y, runs=1).events)


def test_a_fill_value_under_unlabelled_pixels_does_not_reach_their_neighbours():
    (clean, y), (filled, _) = images(15, 18), images(15, 18)
    filled[:, :, :5, :6], y[:, :6, :7] = 1e20, -100
    compiled, plain = segmenter(engine="compiled"), segmenter()
    for estimator in (compiled, plain):
        estimator.partial_fit(clean, y).partial_fit(filled, y)
    np.testing.assert_allclose(compiled.loss_curve_, plain.loss_curve_, rtol=1e-5)
    for name, weight in plain.trained_coef_.items():
        np.testing.assert_allclose(compiled.trained_coef_[name], weight, atol=1e-6)


@pytest.mark.parametrize(("sizes", "is_tiled"), [((15, 18), True), ((2, 2), False)])
def test_open_sizes_get_the_tiles_that_suit_the_data(sizes, is_tiled):
    x, y = images(*sizes)
    assert takes_tiles(segmenter(engine="compiled").partial_fit(x, y), x, y) == is_tiled


@pytest.mark.parametrize(
    ("fill", "rows", "expected"),
    [(0, 40, False), (np.nan, 40, False), (255, 1, False), (-3.4e38, 1, True), (1e9, 36, True)],
)
def test_what_counts_as_an_outlier(fill, rows, expected):
    x = normal(2, 3, 40, 40)
    x[:, :, :rows] = fill
    assert has_outliers(x) == expected
