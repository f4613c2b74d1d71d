"""Monotone forests: `monotone`, and the warning when a fit without it loses what the forest had."""

import itertools
import re
import warnings

import numpy as np
import onnx
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import is_classifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier, VotingRegressor
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from onnxloom.estimators import MonotonicityWarning, TrainingError
from onnxloom.forests.table import decode_trees
from onnxloom.forests.walker import leaves_reached, tree_scores
from onnxloom.graph.load import load_model
from onnxloom.training.monotone import projection, regions
from support.cupy_stand_in import stand_in
from support.models import parse, run_onnxruntime
from support.training import assert_same_weights, classifier, export, export_lightgbm, normal, regressor

# Few distinct values, so that a sweep through them meets every leaf.
LEVELS = np.arange(-4, 5, dtype=np.float32) / 2
X = np.random.default_rng(0).choice(LEVELS, (600, 4))
Y = X[:, 0] - X[:, 1] + np.sin(2 * X[:, 2]) * X[:, 3] + normal(600)
NEW_X, NEW_Y = X[:100], Y[:100] + X[:100, 0] + 2 * normal(100)
FAST = {"learning_rate": 0.05, "batch_size": 50}
BOOSTER = {"n_estimators": 8, "min_child_samples": 5, "verbose": -1, "n_jobs": 1}
SIGNS = [1, -1, 0, 0]


@pytest.fixture(autouse=True)
def no_other_warning(quiet_fits):
    warnings.simplefilter("error", MonotonicityWarning)


@pytest.fixture(scope="module")
def booster():
    return export_lightgbm(LGBMRegressor(monotone_constraints=SIGNS, **BOOSTER).fit(X, Y))


def rows_against(predict, column, direction, x=NEW_X):
    swept = np.repeat(x, len(LEVELS), axis=0)
    swept[:, column] = np.tile(LEVELS, len(x))
    return int((direction * np.diff(predict(swept).reshape(len(x), -1)) < 0).any(axis=1).sum())


def test_a_fit_that_loses_monotonicity_warns_and_counts_the_rows(booster):
    frame = pd.DataFrame(NEW_X, columns=["age", "price", "c", "d"])
    with pytest.warns(MonotonicityWarning, match="monotone='keep'") as caught:
        fitted = regressor(booster, **FAST).fit(frame, NEW_Y)
    told = re.findall(r"never (\w+) as column '(\w+)' grew, and now does for (\d+) of 100", str(caught[-1].message))
    counts = [rows_against(lambda x: fitted.predict({"x": x}), column, SIGNS[column]) for column in (0, 1)]
    assert min(counts) > 20
    assert set(told) == {("fell", "age", str(counts[0])), ("rose", "price", str(counts[1]))}


@pytest.mark.parametrize("is_large", [False, True])
def test_monotone_keeps_it_for_every_row_and_the_fit_still_learns(booster, engine, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(projection, "_MOST_PAIRS", 10)
    fitted = regressor(booster, monotone=SIGNS, engine=engine, **FAST).fit(NEW_X, NEW_Y)
    assert fitted.loss_curve_[-1] < 0.7 * fitted.loss_curve_[0]
    x = np.where(normal(*X.shape) > 1, np.nan, X)
    for column in (0, 1):
        assert not rows_against(
            lambda x: run_onnxruntime(fitted.get_trained_onnx(), {"x": x})[0], column, SIGNS[column], x
        )


@pytest.mark.parametrize("most_pairs", [10, 10**6])
def test_a_monotone_forest_is_left_alone_by_steps_of_nothing(booster, most_pairs, monkeypatch):
    monkeypatch.setattr(projection, "_MOST_PAIRS", most_pairs)
    assert_same_weights(*(regressor(booster, monotone=m, learning_rate=1e-30).fit(X, Y) for m in (None, SIGNS)))


def test_each_way_to_say_it_gives_the_same_fit(booster, tmp_path, monkeypatch):
    frame = pd.DataFrame(NEW_X, columns=["age", "price", "c", "d"])
    first = regressor(booster, monotone=SIGNS, **FAST).fit(frame, NEW_Y)
    for monotone in ("keep", np.array(SIGNS), {"age": 1, 1: -1, "c": 0}, pd.Series({"price": -1, "age": 1})):
        assert_same_weights(first, regressor(booster, monotone=monotone, **FAST).fit(frame, NEW_Y))
    regressor(booster, monotone="keep", max_iter=2, checkpoint=tmp_path / "c", **FAST).fit(frame, NEW_Y)
    resumed = regressor(booster, monotone="keep", **FAST).fit(frame, NEW_Y, resume_from=tmp_path / "c")
    assert_same_weights(first, resumed)
    stand_in(monkeypatch)
    assert_same_weights(first, regressor(booster, monotone=SIGNS, device="cuda", **FAST).fit(frame, NEW_Y))


def test_only_what_is_lost_is_told_and_a_stream_is_told_once(booster):
    with pytest.warns(MonotonicityWarning, match=r"score never rose as column 1 grew, [^;]*$"):
        regressor(booster, monotone={0: 1}, **FAST).fit(NEW_X, NEW_Y)
    regressor(export_lightgbm(LGBMRegressor(**BOOSTER).fit(X, Y[::-1])), **FAST).fit(NEW_X, NEW_Y)
    with pytest.warns(MonotonicityWarning):
        streamed = regressor(booster, **FAST).partial_fit(NEW_X, NEW_Y)
    assert streamed.partial_fit(NEW_X, NEW_Y).n_iter_ == 2


@pytest.mark.parametrize(
    "source",
    [
        LGBMClassifier(monotone_constraints=SIGNS, **BOOSTER),
        LGBMRegressor(monotone_constraints=SIGNS, objective="poisson", **BOOSTER),
        RandomForestClassifier(4, max_depth=5, monotonic_cst=SIGNS, random_state=0),
        make_pipeline(StandardScaler(), DecisionTreeRegressor(max_depth=6, monotonic_cst=SIGNS, random_state=0)),
    ],
    ids=["classifier", "poisson", "probabilities", "scaled"],
)
def test_other_monotone_exports(source):
    source.fit(X, (Y > 0).astype(int))
    model = export_lightgbm(source) if hasattr(source, "booster_") else export(source, X)
    make, y = classifier if is_classifier(source) else regressor, (normal(100) > 0).astype(int)
    with pytest.warns(MonotonicityWarning):
        make(model, **FAST).fit(NEW_X, y)
    fitted = make(model, monotone="keep", **FAST).fit(NEW_X, y)
    predict = (lambda x: fitted.predict_proba(x)[:, 1].round(6)) if is_classifier(source) else fitted.predict
    assert [rows_against(predict, column, SIGNS[column]) for column in (0, 1)] == [0, 0]
    assert fitted.loss_curve_[-1] < fitted.loss_curve_[0]


def test_leaves_that_hold_both_probabilities_stay_ordered_and_sum_to_one():
    text = """g (float[N,1] x) => (int64[N] label, float[N,2] p) {
        label, p = ai.onnx.ml.TreeEnsembleClassifier <classlabels_int64s = [0, 1], nodes_treeids = [0, 0, 0],
            nodes_nodeids = [0, 1, 2], nodes_modes = ["BRANCH_GT", "LEAF", "LEAF"], nodes_featureids = [0, 0, 0],
            nodes_values = [0.0, 0.0, 0.0], nodes_truenodeids = [2, 0, 0], nodes_falsenodeids = [1, 0, 0],
            class_treeids = [0, 0, 0, 0], class_nodeids = [1, 1, 2, 2], class_ids = [0, 1, 0, 1],
            class_weights = [0.7, 0.3, 0.4, 0.6]> (x) }"""
    x = np.float32([[-1], [1]])
    with pytest.warns(MonotonicityWarning, match="never fell"):
        classifier(parse(text), **FAST).fit(x, [1, 0])
    fitted = classifier(parse(text), monotone=[1], **FAST).fit(x, [1, 0])
    low, high = run_onnxruntime(fitted.get_trained_onnx(), {"x": x})[1]
    assert (low[1], low.sum()) == (high[1], pytest.approx(1))


@pytest.mark.parametrize("most_pairs", [10, 10**6])
def test_with_more_classes_each_raw_score_is_kept(most_pairs, monkeypatch):
    monkeypatch.setattr(projection, "_MOST_PAIRS", most_pairs)
    y = np.digitize(Y, [-1, 1])
    model = export_lightgbm(LGBMClassifier(monotone_constraints=SIGNS, **BOOSTER).fit(X, y))
    tuned = classifier(model, monotone="keep", **FAST).fit(NEW_X, y[::-1][:100]).get_trained_onnx()
    table = decode_trees(load_model(tuned).graph.nodes[0])
    assert not any(rows_against(lambda x, k=k: tree_scores(table, x)[:, k], 1, -1) for k in range(3))
    assert rows_against(lambda x: tree_scores(table, x)[:, 2], 1, 1)


def test_a_forest_that_was_not_monotone_becomes_so_behind_a_scale_that_turns_it_round():
    model = export(make_pipeline(StandardScaler(), GradientBoostingRegressor(n_estimators=4)).fit(-X, Y[::-1]), X)
    scale = next(attribute for attribute in model.graph.node[0].attribute if attribute.name == "scale")
    scale.floats[:] = [-value for value in scale.floats]
    fitted = regressor(model, monotone={2: 1, 0: -1}, **FAST).fit(NEW_X, NEW_Y + NEW_X[:, 2])
    assert (rows_against(fitted.predict, 2, 1), rows_against(fitted.predict, 0, -1)) == (0, 0)
    assert rows_against(fitted.predict, 2, -1)


def test_one_tree_on_one_column_comes_near_the_isotonic_fit():
    x, y = LEVELS[:, None], np.float32([0, 2, 1, 3, 6, 5, 4, 8, 7])
    model = export(DecisionTreeRegressor().fit(x, LEVELS), x)
    fitted = regressor(model, monotone=[1], optimizer="sgd", learning_rate=1.0, max_iter=100).fit(x, y)
    np.testing.assert_allclose(fitted.predict(x), IsotonicRegression().fit_transform(LEVELS, y), atol=1e-3)


def test_columns_are_named_after_the_inputs_of_a_pipeline():
    frame = pd.DataFrame({"kind": np.where(X[:, 2] > 0, "p", "q"), "age": X[:, 0]})
    front = make_column_transformer((OneHotEncoder(), ["kind"]), (StandardScaler(), ["age"]))
    model = export(make_pipeline(front, GradientBoostingRegressor(n_estimators=4)).fit(frame, Y), frame)
    fitted = regressor(model, monotone={"age": -1}, **FAST).fit(frame[["age", "kind"]], Y)
    for kind in "pq":
        assert (np.diff(fitted.predict(pd.DataFrame({"age": LEVELS, "kind": kind}))) <= 0).all()
    with pytest.raises(TrainingError, match=r"column 'kind'.*categories"):
        regressor(model, monotone={"kind": 1}).fit(frame, Y)


def test_refusals(booster):
    tree = DecisionTreeRegressor(max_depth=6, random_state=0)
    squares = export(make_pipeline(PolynomialFeatures(), tree).fit(X, X[:, 0] ** 2), X)
    voters = export(VotingRegressor([("a", tree), ("b", Ridge())]).fit(X, Y), X)
    with warnings.catch_warnings(action="ignore"):
        named = export_lightgbm(LGBMRegressor(**BOOSTER).fit(2 * X + 4, Y, categorical_feature=[0]))
    boosted = export(GradientBoostingRegressor(n_estimators=4).fit(X, Y[::-1]), X)
    for estimator, message in [
        (regressor(booster, monotone=[1, 0]), "2 entries, and the model takes 4"),
        (regressor(booster, monotone={"age": 1}), "'age', which is no column.*0 to 3"),
        (regressor(booster, monotone={4: 1}), "4, which is no column"),
        (regressor(booster, monotone={0: 1, "0": -1}), "two directions"),
        (regressor(booster, monotone={0: 2}), "monotone must be"),
        (regressor(booster, monotone="up"), "monotone must be"),
        (regressor(export(tree.fit(X, Y[::-1]), X), monotone="keep"), "nothing to keep"),
        (regressor(boosted, monotone=SIGNS, weights_to_train="*.base_values"), "leaves are not trained"),
        (regressor(squares, monotone={0: 1}), "column 0.*both rises and falls"),
        (regressor(named, monotone={0: 1}), "column 0.*categories"),
        (regressor(voters, monotone=SIGNS), "LinearRegressor node"),
        (classifier(export(RandomForestClassifier(2).fit(X, X[:, :3].argmax(1)), X), monotone=SIGNS), "3 classes"),
    ]:
        with pytest.raises(TrainingError, match=message):
            estimator.fit(NEW_X, NEW_X[:, :3].argmax(axis=1))


def random_tree(seed):
    """Every mode that orders, NaN on either side, tests that cannot fail, and a set of the last feature."""
    rng, n = np.random.default_rng(seed), 15
    feature, children = rng.integers(0, 4, n), np.arange(1, 2 * n + 1).reshape(n, 2).T
    attributes = {"nodes_featureids": feature, "nodes_missing_value_tracks_true": rng.integers(0, 2, n)}
    for side, child in zip(("true", "false"), children, strict=True):
        attributes |= {f"nodes_{side}nodeids": np.where(child < n, child, child - n), f"nodes_{side}leafs": child // n}
    attributes = {key: np.minimum(v, 1 if "leafs" in key else n).tolist() for key, v in attributes.items()}
    modes = np.where(feature == 3, rng.integers(4, 7, n), rng.integers(0, 4, n))
    tensors = {"nodes_modes": modes.astype(np.uint8), "nodes_splits": rng.integers(0, 2, n).astype(float)}
    tensors["leaf_weights"] = rng.normal(size=n + 1)
    if (modes == 6).any():
        tensors["membership_values"] = np.tile([0, 2, np.nan], (modes == 6).sum())
    attributes["aggregate_function"] = 1
    attributes |= {key: onnx.numpy_helper.from_array(value) for key, value in tensors.items()}
    model = parse("g (double[N,4] x) => (y) { y = Identity(x) }")
    model.graph.node[0].CopyFrom(
        onnx.helper.make_node(
            "TreeEnsemble",
            ["x"],
            ["y"],
            domain="ai.onnx.ml",
            tree_roots=[0],
            leaf_targetids=[0] * (n + 1),
            **attributes,
        )
    )
    return decode_trees(load_model(model).graph.nodes[0])


@pytest.mark.parametrize("seed", range(20))
def test_neighbours_and_falls_are_those_that_a_sweep_finds(seed, monkeypatch):
    monkeypatch.setattr(regions, "_PAIRS_AT_ONCE", 3)
    table, values = random_tree(seed), [-1, 0, 0.5, 1, 2, np.nan]
    x = np.array(list(itertools.product(values, repeat=4)))
    leaves, found = leaves_reached(table, x).reshape([6] * 4), regions.Regions(table)
    batches = found.neighbours(lambda feature, *_: feature < 3, through_missing=True)
    pairs = {pair for batch in batches for pair in zip(*batch, strict=True)}
    swept = set()
    for feature in range(3):
        line = np.moveaxis(leaves, feature, -1).reshape(-1, 6)[:, :-1]
        swept |= {(feature, a, b) for a, b in zip(line[:, :-1].flat, line[:, 1:].flat, strict=True) if a != b}
        falls = found.largest_falls(x, feature, table.vote_weight).reshape([6] * 4).take(0, feature)
        np.testing.assert_allclose(falls.ravel(), np.maximum(-np.diff(table.vote_weight[line]), 0).max(axis=1))
    # Two tests for categories are taken to pass together, whether or not they can.
    assert pairs == swept if (table.feature == 3).sum() < 2 else pairs >= swept
