"""Poisson and Tweedie losses, and class weights."""

import pickle

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import log_loss, mean_tweedie_deviance
from sklearn.utils.class_weight import compute_sample_weight

from onnxloom.estimators import TrainingError
from support.models import parse, run_onnxruntime
from support.training import (
    assert_same_weights,
    class_data,
    classifier,
    export,
    export_lightgbm,
    normal,
    regressor,
    softmax_model,
)

X = normal(200, 3)
COUNTS = np.random.default_rng(0).poisson(np.exp(X @ [0.4, -0.3, 0.1]))
DESCENT = {"optimizer": "nesterov", "learning_rate": 0.1, "batch_size": len(X), "max_iter": 150}


def mean_model(ending, bias=0.0):
    text = f"g (float[N,3] x) => (float[N,1] y) {{ z = Gemm(x, w, b)\n y = {ending}(z) }}"
    return parse(text, w=np.zeros((3, 1), np.float32), b=np.float32([bias]))


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1), ("tweedie", 1.3), ("tweedie", 2)])
def test_a_linear_export_reaches_the_fit_of_scikit_learn(loss, power):
    y, exposure = COUNTS + 0.5 * (power == 2), 1 + np.abs(X[:, 2])
    best = TweedieRegressor(power=power, alpha=0, tol=1e-9).fit(X.astype(float), y, exposure)
    model = export(TweedieRegressor(power=power).fit(X, y[::-1]), X)
    fitted = regressor(model, loss=loss, tweedie_power=power if loss == "tweedie" else 1.5, **DESCENT)
    fitted.fit(X, y, exposure, X, y)
    np.testing.assert_allclose(fitted.predict(X), best.predict(X), rtol=1e-3)
    expected = mean_tweedie_deviance(y, fitted.predict(X), power=power) / 2
    assert fitted.holdout_["loss_after"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("objective", "power"), [("poisson", 1), ("tweedie", 1.5)])
def test_a_lightgbm_export_follows_a_rise_in_claims(objective, power):
    source = LGBMRegressor(objective=objective, n_estimators=10, verbose=-1, n_jobs=1).fit(X, COUNTS)
    y = 2 * COUNTS
    fitted = regressor(export_lightgbm(source), loss=objective, learning_rate=0.01).fit(X, y, None, X, y)
    before = mean_tweedie_deviance(y, source.predict(X), power=power) / 2
    assert fitted.holdout_["loss_before"] == pytest.approx(before, rel=1e-5)
    assert run_onnxruntime(fitted.get_trained_onnx(), {"x": X})[0].mean() == pytest.approx(y.mean(), rel=0.1)


def test_the_loss_is_exact_where_the_mean_rounds_to_zero():
    fitted = regressor(mean_model("Exp", -200), loss="poisson", optimizer="sgd", learning_rate=1.0, max_iter=1)
    fitted.set_params(batch_size=len(X), weights_to_train="b").fit(X, np.ones(len(X)))
    assert (fitted.loss_curve_, fitted.trained_coef_["b"].tolist()) == ([pytest.approx(199)], [pytest.approx(-199)])


def test_a_model_with_no_exp_gives_the_mean_itself():
    fitted = regressor(mean_model("Softplus"), loss="poisson", **DESCENT).fit(X, COUNTS, None, X, COUNTS)
    assert fitted.holdout_["loss_after"] == pytest.approx(mean_tweedie_deviance(COUNTS, fitted.predict(X), power=1) / 2)
    assert fitted.holdout_["loss_after"] < 0.8 * fitted.holdout_["loss_before"]


def test_a_few_negative_means_are_raised():
    model = parse("g (float[N,2] x) => (float[N] y) { y = MatMul(x, w) }", w=np.float32([1, -1]))
    x = np.eye(2, dtype=np.float32)[[0, 0, 0, 1]]
    fitted = regressor(model, loss="poisson", learning_rate=0.1, max_iter=200).fit(x, [3, 3, 3, 2])
    np.testing.assert_allclose(fitted.trained_coef_["w"], [3, 2], rtol=0.05)


def test_a_value_named_like_a_deviance_is_still_the_loss():
    text = "g (float[N,3] x) => (float[N] y) { y = MatMul(x, w)\n poisson = Mul(y, y) }"
    fitted = regressor(parse(text, w=normal(3)), loss="poisson", batch_size=len(X)).fit(X)
    assert fitted.loss_curve_[0] == pytest.approx(np.mean((X @ normal(3)) ** 2))


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (regressor(mean_model("Exp"), loss="poisson"), COUNTS - 1, "from 0 up.*holds -1"),
        (regressor(mean_model("Exp"), loss="tweedie", tweedie_power=2), COUNTS, "above 0"),
        (regressor(mean_model("Exp"), loss="tweedie", tweedie_power=0.5), COUNTS, "tweedie_power"),
        (regressor(mean_model("Identity", -2), loss="poisson"), COUNTS, "logarithm of the mean"),
        (classifier(loss="poisson"), COUNTS % 3, "not for classes"),
        (classifier(class_weight={3: 1}), COUNTS % 3, r"names 3.*\[0, 1, 2\]"),
        (classifier(class_weight={0: -1}), COUNTS % 3, "class_weight must be"),
        (classifier(class_weight="even"), COUNTS % 3, "class_weight must be"),
        (classifier(class_weight={0: 0}), COUNTS * 0, "a weight of 0"),
        (classifier(softmax_model("y = Sigmoid(z)"), class_weight="balanced"), X > 0, "one label a sample"),
    ],
)
def test_refusals(estimator, y, message):
    with pytest.raises(TrainingError, match=message):
        estimator.fit(X, y)


@pytest.mark.parametrize("class_weight", ["balanced", {"schedule": 5, "b": 0}])
def test_class_weights_are_the_sample_weights_of_scikit_learn(class_weight):
    x, y = class_data()
    y = np.array(["schedule", "b", "c"])[np.where(x[:, 0] > 1, 0, np.maximum(y, 1))]
    weights = compute_sample_weight(class_weight, y)
    fitted = classifier(class_weight=class_weight, learning_rate=0.1).fit(x, y, None, x, y)
    assert_same_weights(fitted, classifier(learning_rate=0.1).fit(x, y, weights))
    expected = log_loss(y, fitted.predict_proba(x), sample_weight=weights)
    assert fitted.holdout_["loss_after"] == pytest.approx(expected, rel=1e-5)
    assert pickle.loads(pickle.dumps(fitted)).class_weight == class_weight


def test_balanced_classes_count_sample_weights_and_pass_over_absent_classes():
    x, y = class_data()
    y, given = np.minimum(y, 1), 1 + np.abs(x[:, 0])
    fitted = classifier(class_weight="balanced").fit(x, y, given)
    plain = classifier().fit(x, y, given / np.bincount(y, given)[y])
    np.testing.assert_allclose(fitted.loss_curve_, plain.loss_curve_, rtol=1e-6)
    with pytest.raises(TrainingError, match="partial_fit sees too few"):
        fitted.partial_fit(x, y)
