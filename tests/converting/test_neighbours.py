"""Nearest neighbours, and their ties."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import KNNImputer
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import onnxloom
from onnxloom import ModelError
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


def test_ties_that_the_rows_of_the_fit_hide_are_refused():
    rows = np.unique(np.random.default_rng(0).integers(0, 200, (400, 3)), axis=0).astype(float)
    with pytest.raises(ModelError, match=r"KNeighborsRegressor.* rows that mix .* equally near.* allow_ties"):
        onnxloom.convert(KNeighborsRegressor(weights="distance").fit(rows, rows[:, 0] % 7), rows)


def test_a_tie_is_refused_although_both_settle_it_alike():
    rows = np.array([[0.0], [0.0], [5.0]])
    with pytest.raises(ModelError, match="equally near"):
        onnxloom.convert(KNeighborsRegressor(1, algorithm="brute").fit(rows, [1, 2, 3]), rows)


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
