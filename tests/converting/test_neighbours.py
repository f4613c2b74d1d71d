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


def test_rare_ties_on_made_up_rows_are_no_reason_to_refuse():
    flowers, species = load_iris(return_X_y=True, as_frame=True)
    with pytest.warns(UserWarning, match="equally near, on . of 2,000 rows"):
        assert_faithful(KNeighborsClassifier().fit(flowers[::2], species[::2]), flowers[::2], flowers[1::2])


def test_frequent_ties_that_the_rows_of_the_fit_hide_are_refused():
    rows = np.unique(np.random.default_rng(0).integers(0, 12, (400, 3)), axis=0).astype(float)
    with pytest.raises(ModelError, match=r"KNeighborsRegressor.* rows that mix .* equally near.* allow_ties"):
        onnxloom.convert(KNeighborsRegressor(weights="distance").fit(rows, rows[:, 0] % 7), rows)


def test_neighbours_that_only_rounding_parts_are_parted_alike():
    points = pd.DataFrame({"a": np.arange(0, 60, 2) / 10})
    rows = pd.DataFrame({"a": np.arange(1, 59, 2) / 10})
    squares = (rows.to_numpy() - points.to_numpy().T) ** 2
    rows = rows[np.diff(np.sort(squares)[:, :2]).ravel() > 0]
    assert len(rows) > 10
    assert_faithful(KNeighborsRegressor(1).fit(points, np.arange(30)), points, rows)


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
