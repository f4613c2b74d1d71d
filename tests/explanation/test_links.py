"""Models whose exact values are on another scale than their output's, or whose trees only name their leaves."""

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from skl2onnx import to_onnx
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.multioutput import MultiOutputRegressor

import onnxloom
from support.shapley import brute_force

X = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
Y = X[:, 0] * X[:, 1] + X[:, 2]


def assert_exact(model, scale, predict):
    explanation = onnxloom.Explainer(model, X[100:110])(X[:2])
    assert (explanation.method, explanation.scale) == ("tree", scale)
    want = brute_force(lambda feeds: predict(feeds["X"]), {"X": X[:2]}, {"X": X[100:110]})
    np.testing.assert_allclose(explanation.values.reshape(want.shape), want, atol=1e-5)


def test_a_log_link():
    estimator = LGBMRegressor(objective="tweedie", n_estimators=5, verbose=-1, n_jobs=1).fit(X, np.exp(Y / 2))
    assert_exact(onnxloom.convert(estimator, X), "log", lambda rows: np.log(estimator.predict(rows)))


@pytest.mark.parametrize("exported", [False, True])
def test_an_isolation_forest(exported):
    forest = IsolationForest(n_estimators=3, random_state=0).fit(X)
    model = to_onnx(forest, X[:1], target_opset={"": 18, "ai.onnx.ml": 3}) if exported else onnxloom.convert(forest, X)
    assert_exact(model, "path-length", lambda rows: -np.log2(-forest.score_samples(rows)))


def test_a_forest_with_two_sets_of_classes():
    forest = RandomForestClassifier(3, random_state=0).fit(X, np.c_[Y > 0, Y > 1].astype(int))
    model = to_onnx(forest, X[:1], options={"zipmap": False})
    assert_exact(model, "output", lambda rows: np.hstack(forest.predict_proba(rows)))


def test_a_target_that_was_fitted_as_its_log1p():
    forest = RandomForestRegressor(3, max_depth=3, random_state=0)
    estimator = TransformedTargetRegressor(forest, func=np.log1p, inverse_func=np.expm1).fit(
        X, np.exp(Y / 2, dtype=float)
    )
    assert_exact(onnxloom.convert(estimator, X), "log1p", lambda rows: np.log1p(estimator.predict(rows)))


def test_several_targets_with_a_log_link_each():
    booster = HistGradientBoostingRegressor(loss="poisson", max_iter=3)
    estimator = MultiOutputRegressor(booster).fit(X, np.exp(X[:, :2] * X[:, 1:3]))
    assert_exact(onnxloom.convert(estimator, X), "log", lambda rows: np.log(estimator.predict(rows)))
