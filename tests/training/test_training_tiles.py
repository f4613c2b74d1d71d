"""A step takes Winograd's tiles only where they suit the data, and what the network makes of it."""

import numpy as np
import pytest

from onnxloom.training.fitting import stepper
from support.models import parse
from support.native import normal
from support.training import assert_same_weights, classifier

# It marks missing pixels with `fill`, and divides by `share` after its convolution, as a partial convolution does.
SEGMENTER = """g (float[N, 32, H, W] x, bool[N, 1, H, W] missing, float[N, 32, 1, 1] fill, float[N, 1, H, W] share)
    => (float[N, 3, H, W] y) {
    scaled = Mul(x, gain) filled = Where(missing, fill, scaled) mixed = Conv<pads = [1, 1, 1, 1]>(filled, w)
    whole = Div(mixed, share) bounded = Tanh(whole) y = Conv(bounded, head)
}"""


def segmenter(**params):
    weights = {"gain": np.ones((32, 1, 1), np.float32), "w": normal(32, 32, 3, 3) / 17, "head": normal(3, 32, 1, 1) / 6}
    params = {"weights_to_train": ["gain", "w"], "optimizer": "sgd", "learning_rate": 0.1, **params}
    return classifier(parse(SEGMENTER, **weights), **params)


def images(height=15, width=18, count=2):
    x = {
        "x": normal(count, 32, height, width),
        "missing": np.zeros((count, 1, height, width), bool),
        "fill": np.zeros((count, 32, 1, 1), np.float32),
        "share": np.ones((count, 1, height, width), np.float32),
    }
    return x, np.random.default_rng(0).integers(3, size=(count, height, width))


def takes_tiles(estimator, x, y):
    return any(event.kernel == "native:tile transform" for event in estimator.profile_step(x, y, runs=1).events)


def fill_in_the_data(x, y):
    x["x"][-1, :, :5, :6], y[-1, :6, :7] = 1e20, -100


def fill_in_the_network(x, y):
    x["missing"][-1, :, :5, :6], x["fill"][-1], y[-1, :6, :7] = True, -1e9, -100


def fill_in_one_channel_of_most_pixels(x, y):
    x["missing"][-1, :, :13], x["fill"][-1, 3], y[-1, :14] = True, 1e7, -100


def huge_gradients_in_a_hole(x, y):
    x["missing"][-1, :, :7, :7], x["share"][-1, :, :6, :6] = True, 1e-8


@pytest.mark.parametrize(
    "spoil", [fill_in_the_data, fill_in_the_network, fill_in_one_channel_of_most_pixels, huge_gradients_in_a_hole]
)
@pytest.mark.parametrize("largest_scanned", [0, 10**6], ids=["in place", "scanned"])
def test_outliers_do_not_reach_their_neighbours(monkeypatch, spoil, largest_scanned):
    monkeypatch.setattr(stepper, "_LARGEST_SCANNED", largest_scanned)
    clean, spoilt = images(), images()
    spoil(*spoilt)
    compiled, plain = segmenter(engine="compiled"), segmenter()
    for estimator in (compiled, plain):
        estimator.partial_fit(*clean).partial_fit(*spoilt)
    np.testing.assert_allclose(compiled.loss_curve_, plain.loss_curve_, rtol=1e-5)
    for name, weight in plain.trained_coef_.items():
        np.testing.assert_allclose(compiled.trained_coef_[name], weight, atol=1e-6)


def test_a_fit_that_has_met_outliers_resumes_to_the_same_weights(tmp_path):
    x, y = images(count=6)
    fill_in_the_network(x, y)
    params = {"engine": "compiled", "batch_size": 2, "shuffle": False}
    segmenter(max_iter=1, checkpoint=tmp_path / "run.ckpt", **params).fit(x, y)
    resumed = segmenter(max_iter=2, **params).fit(x, y, resume_from=tmp_path / "run.ckpt")
    assert_same_weights(resumed, segmenter(max_iter=2, **params).fit(x, y))


@pytest.mark.parametrize(("sizes", "is_tiled"), [((15, 18), True), ((2, 2), False)])
def test_open_sizes_get_the_tiles_that_suit_the_data(sizes, is_tiled):
    x, y = images(*sizes)
    # Neither zeros nor an image on another scale are outliers.
    x["x"][0, :, :1] = 0
    x["x"][1] *= 1e-6
    assert takes_tiles(segmenter(engine="compiled").partial_fit(x, y), x, y) == is_tiled
