"""Nearest neighbours, and their ties."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris, load_wine
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.impute import KNNImputer
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer, LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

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


@pytest.mark.parametrize("options", [{"p": 1, "weights": "distance"}, {"algorithm": "brute"}, {"p": 1.5}])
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
        ({"algorithm": "brute", "p": 1, "n_neighbors": 2}, np.float32),
        ({"algorithm": "ball_tree", "leaf_size": 5}, int),
        ({"algorithm": "ball_tree", "leaf_size": 5, "metric": "chebyshev", "weights": "distance"}, int),
        ({"p": np.inf, "leaf_size": 5}, int),
        ({"p": 3, "weights": "distance"}, int),
        ({"p": 1, "metric_params": {"w": [0.3, 1, 2]}, "weights": "distance"}, int),
    ],
)
@pytest.mark.thorough
def test_ties_are_settled_as_in_the_estimator(options, dtype):
    known, unseen = ratings(250, 0).astype(dtype), ratings(300, 1, levels=6).astype(dtype)
    assert_faithful(KNeighborsRegressor(**options).fit(known, np.arange(250)), known, unseen)


def test_a_ball_that_rounding_puts_too_far_off_is_skipped_alike():
    known, unseen = ratings(250, 3, 2, 14) / 10, ratings(600, 1, 2, 16) / 10
    estimator = KNeighborsRegressor(4, algorithm="ball_tree", p=1, leaf_size=5).fit(known, np.arange(250))
    exact = np.sort(np.abs(unseen.to_numpy()[:, None] - known.to_numpy()).sum(2))[:, :4]
    assert (estimator.kneighbors(unseen)[0] > exact).any()
    assert_faithful(estimator, known, unseen)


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


@pytest.mark.parametrize(
    ("options", "rows", "why"),
    [
        ({"algorithm": "brute"}, ratings(100, 0), "depends on the processor"),
        ({"algorithm": "brute"}, ratings(300, 0) * 1.0, "depends on its threads"),
        ({"algorithm": "brute"}, ratings(100, 0) / 10, "depends on how it rounds"),
        ({"p": 1.5}, ratings(100, 0), "depends on how it rounds"),
    ],
)
def test_a_tie_that_scikit_learn_settles_by_the_machine_is_refused(options, rows, why):
    with pytest.raises(ModelError, match=f"KNeighborsRegressor.* equally near on .*{why}.* allow_ties"):
        onnxloom.convert(KNeighborsRegressor(**options).fit(rows, np.arange(len(rows))), rows)


def test_rare_ties_are_refused_although_the_rows_of_the_fit_hide_them():
    rows = ratings(400, 0, levels=200).drop_duplicates()
    # On a row of the fit, that row has all the weight.
    estimator = KNeighborsRegressor(weights="distance", algorithm="brute").fit(rows, np.arange(len(rows)))
    with pytest.raises(ModelError, match=r"equally near (if the column|on \d+ of 2,000 rows that mix)"):
        onnxloom.convert(estimator, rows)


def test_a_tie_is_refused_even_if_the_estimator_picks_as_the_file_does():
    rows = pd.DataFrame({"a": [0.0, 0.0, 0.0], "b": [1, 2, np.nan]})
    imputer = KNNImputer(n_neighbors=1).fit(rows)
    with pytest.raises(ModelError, match=r"KNNImputer.* equally near on 1 of 3 rows, first on row 2\. .* processor"):
        onnxloom.convert(imputer, rows)


def test_several_donors_at_no_distance_are_a_tie_if_distance_weighs_them():
    rows = pd.DataFrame({"a": [0.1, 0.1, 0.1, 0.7], "b": [1.3, 2.9, np.nan, 4]})
    with pytest.raises(ModelError, match="equally near on 1 of 4 rows"):
        onnxloom.convert(KNNImputer(weights="distance").fit(rows), rows)


@pytest.mark.parametrize("step", [LocalOutlierFactor(5, novelty=True), KNeighborsTransformer()], ids=str)
def test_other_steps_that_pick_neighbours_convert_unless_they_meet_a_tie(step):
    assert_faithful(step.fit(POINTS[:60]), POINTS[:60], POINTS[60:])
    rows = ratings(60, 0)
    with pytest.raises(ModelError, match=r"equally near .* only in KNeighborsClassifier"):
        onnxloom.convert(step.fit(rows), rows)


@pytest.mark.parametrize("options", [{}, {"weights": "distance"}, {"weights": "distance", "p": np.inf}])
def test_a_row_with_a_gap_has_no_neighbours(options):
    model = onnxloom.convert(KNeighborsRegressor(**options).fit(POINTS[:60], TARGET), POINTS[:60])
    assert np.isnan(onnxloom.InferenceSession(model).run(None, {"X": POINTS[:2].assign(b=np.nan).to_numpy()})).all()


def test_a_long_tie_among_equal_targets_is_not_refused():
    rows = pd.DataFrame({"a": np.repeat([10, 100], 40)})
    assert_faithful(KNeighborsClassifier(algorithm="brute").fit(rows, rows["a"]), rows, rows + 1)


def test_a_real_table_with_gaps_converts():
    wines, cultivar = load_wine(return_X_y=True, as_frame=True)
    wines = wines.iloc[:, -6:].mask(np.random.default_rng(0).random((178, 6)) < 0.02)
    pipeline = make_pipeline(StandardScaler(), KNNImputer(), KNeighborsClassifier(algorithm="brute"))
    assert_faithful(pipeline.fit(wines[::2], cultivar[::2]), wines[::2], wines[1::2])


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
