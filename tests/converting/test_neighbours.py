"""Nearest neighbours, and their ties."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.impute import KNNImputer
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import onnxloom
from onnxloom import ModelError
from onnxloom.graph.load import load_model
from onnxloom.shipping.training_rows import training_rows_notice
from support.converting import assert_faithful
from support.shipped import shipped_package

RNG = np.random.default_rng(0)
POINTS = pd.DataFrame(RNG.normal(size=(120, 3)), columns=list("abc"))
TARGET = RNG.normal(size=60)
GAPS = RNG.random(POINTS.shape) < 0.3


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_neighbours(weights):
    assert_faithful(KNeighborsClassifier(weights=weights).fit(POINTS[:60], TARGET > 0), POINTS[:60], POINTS[60:])


@pytest.mark.parametrize(
    ("options", "shares"), [({}, 0.3), ({"weights": "distance", "add_indicator": True}, [0, 0, 0.3, 0.3])]
)
def test_gaps_are_filled_from_the_nearest_rows(options, shares):
    rng = np.random.default_rng(0)
    cells = pd.DataFrame(rng.normal(size=(300, 4)), columns=list("abcd")).mask(rng.random((300, 4)) < shares)
    cells.iloc[-1] = np.nan
    assert_faithful(KNNImputer(**options).fit(cells[:150]), cells[:150], cells[150:])


def test_a_mark_for_gaps():
    cells = POINTS.mask(GAPS, -9)
    assert_faithful(KNNImputer(missing_values=-9, add_indicator=True).fit(cells[:60]), cells[:60], cells[60:])


@pytest.mark.parametrize("options", [{"p": 1, "weights": "distance"}, {"algorithm": "brute"}, {"p": 3}])
def test_other_searches_and_metrics(options):
    assert_faithful(KNeighborsRegressor(**options).fit(POINTS[:60], TARGET), POINTS[:60], POINTS[60:])


def ratings(rows, seed, columns=3, levels=5):
    return pd.DataFrame(np.random.default_rng(seed).integers(0, levels, (rows, columns))).add_prefix("q")


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, int),
        ({"n_neighbors": 1, "leaf_size": 3}, int),
        ({"n_neighbors": 8, "p": 1, "weights": "distance"}, np.float32),
        ({"algorithm": "brute"}, float),
    ],
)
def test_ties_are_settled_as_in_the_estimator(options, dtype):
    known, unseen = ratings(250, 0).astype(dtype), ratings(300, 1, levels=6).astype(dtype)
    assert_faithful(KNeighborsRegressor(**options).fit(known, np.arange(250)), known, unseen)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The compiled files hold rows")
def test_a_wheel_settles_ties_too(tmp_path):
    known, unseen = (ratings(200, seed).to_numpy(float) for seed in (0, 1))
    estimator = KNeighborsRegressor().fit(known, np.arange(200))
    session = shipped_package(onnxloom.convert(estimator, known), tmp_path).InferenceSession()
    np.testing.assert_allclose(session.run(None, {"X": unseen})[0].ravel(), estimator.predict(unseen))


def test_iris():
    flowers, species = load_iris(return_X_y=True, as_frame=True)
    assert_faithful(KNeighborsClassifier().fit(flowers[::2], species[::2]), flowers[::2], flowers[1::2])


def ball_tree(rows):
    """Its order of search is not followed. On a row of the fit, that row has all the weight."""
    return KNeighborsRegressor(weights="distance", algorithm="ball_tree").fit(rows, np.arange(len(rows)))


def test_rare_ties_that_go_another_way_are_a_warning():
    rows = ratings(400, 0, levels=200).drop_duplicates()
    with pytest.warns(UserWarning, match=r"equally near, on \d+ of 2,000 rows"):
        onnxloom.convert(ball_tree(rows), rows)


def test_frequent_ones_are_refused_although_the_rows_of_the_fit_hide_them():
    rows = ratings(400, 0, levels=12).drop_duplicates()
    with pytest.raises(ModelError, match=r"KNeighborsRegressor.* rows that mix .* equally near.* allow_ties"):
        onnxloom.convert(ball_tree(rows), rows)


def test_neighbours_that_only_rounding_parts_are_parted_alike():
    points = pd.DataFrame({"a": np.arange(0, 60, 2) / 10})
    assert_faithful(KNeighborsRegressor(1).fit(points, np.arange(30)), points, (points + 0.1).round(1))


@pytest.mark.parametrize("estimator", [KNeighborsRegressor(), KNNImputer(), GaussianProcessRegressor()], ids=str)
def test_a_converted_file_is_known_to_hold_the_rows_of_the_fit(estimator):
    model = onnxloom.convert(estimator.fit(POINTS[:60], TARGET), POINTS[:60])
    assert "rows of the training data" in training_rows_notice(load_model(model))


def test_a_tie_among_equal_targets_does_no_harm():
    rows = pd.DataFrame({"a": [0.0, 0.0, 5.0]})
    assert_faithful(KNeighborsRegressor(1).fit(rows, [1, 1, 3]), rows, rows + 1)


def test_with_ties_allowed_a_gap_is_filled_from_one_of_the_nearest_rows():
    cells = (POINTS * 2).round().assign(c=POINTS["c"].mask(GAPS[:, 2]))
    imputer = KNNImputer(n_neighbors=1).fit(cells)
    with pytest.raises(ModelError, match="equally near"):
        onnxloom.convert(imputer, cells)
    filled = onnxloom.score(onnxloom.convert(imputer, cells, allow_ties=True), cells).to_numpy()
    donors = cells.dropna().to_numpy()
    for row in filled[GAPS[:, 2]]:
        squares = ((donors[:, :2] - row[:2]) ** 2).sum(1)
        assert row[2] in donors[squares == squares.min(), 2]
