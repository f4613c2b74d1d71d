"""What `repair()` records of an estimator, and what a fit makes of it."""

import json
import warnings

import numpy as np
import onnx
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBRegressor

import onnxloom
from onnxloom.estimators import MonotonicityWarning, OnnxClassifier, OnnxRegressor, TrainingError
from onnxloom.graph.load import load_model
from onnxloom.verification.objectives import record_of
from onnxloom.verification.training_record import METADATA_KEY, TrainingRecord, store_record, stored_record
from support.models import parse
from support.training import assert_same_weights, export, export_lightgbm, normal, regressor

X = normal(1500, 3)
Y = X[:, 0] / 3 + X[:, 1] ** 2 + normal(1500)
FRAME, AMOUNTS = pd.DataFrame(X[:100], columns=list("abc")), np.exp(X[:100, 0])
FREE, SIGNS = (0, 0, 0), (1, 0, -1)
DEFAULTS = {"engine": "numpy", "random_state": 0, "max_iter": 8}


def lightgbm(**params):
    return LGBMRegressor(**{"n_estimators": 2, "num_leaves": 8, "verbose": -1, "n_jobs": 1, **params})


def xgboost(**params):
    return XGBRegressor(n_estimators=2, n_jobs=1, **params)


def histogram(**params):
    return ensemble.HistGradientBoostingRegressor(max_iter=2, **params)


def repaired(source):
    model = export_lightgbm(source) if hasattr(source, "booster_") else export(source, X)
    return onnxloom.verify(model, source, X[:50]).repair()


def assert_record(source, objective, parameter, monotone):
    record = record_of(source.fit(FRAME, AMOUNTS))
    assert (record.objective, record.parameter, record.monotone) == (objective, pytest.approx(parameter), monotone)


@pytest.mark.parametrize(
    ("source", "objective", "parameter", "monotone"),
    [
        (lightgbm(), "squared_error", None, FREE),
        (lightgbm(objective="mae"), "absolute_error", None, FREE),
        (lightgbm(objective="quantile", alpha=0.8), "quantile", 0.8, FREE),
        (lightgbm(objective="huber"), "huber", 0.9, FREE),
        (lightgbm(objective="tweedie", tweedie_variance_power=1.2, mc=SIGNS), "tweedie", 1.2, SIGNS),
        (lightgbm(objective="gamma"), "tweedie", 2, FREE),
        (lightgbm(objective="mape"), "mape", None, FREE),
        (xgboost(objective="count:poisson", monotone_constraints={"a": 1, "c": -1}), "poisson", None, SIGNS),
        (xgboost(objective="reg:quantileerror", quantile_alpha=np.array([0.1, 0.8])), "quantile", (0.1, 0.8), None),
        (xgboost(objective="reg:tweedie", tweedie_variance_power=1.2), "tweedie", 1.2, None),
        (xgboost(booster="dart", monotone_constraints="(1)"), "squared_error", None, (1, 0, 0)),
        (xgboost(objective=lambda y, p: (p - y, np.ones_like(p))), "custom", None, None),
        (histogram(loss="quantile", quantile=0.8), "quantile", 0.8, FREE),
        (histogram(loss="poisson", monotonic_cst={"a": 1, "c": -1}), "poisson", None, SIGNS),
        (ensemble.GradientBoostingRegressor(loss="quantile", alpha=0.2, n_estimators=2), "quantile", 0.2, FREE),
        (ensemble.RandomForestRegressor(2, criterion="poisson", monotonic_cst=SIGNS), "poisson", None, SIGNS),
        (ensemble.VotingRegressor([(n, lightgbm(objective="poisson")) for n in "pq"]), "poisson", None, None),
        (linear_model.TweedieRegressor(power=1.3), "tweedie", 1.3, None),
        (linear_model.GammaRegressor(), "tweedie", 2, None),
        (linear_model.QuantileRegressor(quantile=0.7), "quantile", 0.7, None),
        (KNeighborsRegressor(), None, None, None),
    ],
)
def test_each_library_is_read(source, objective, parameter, monotone):
    assert_record(source, objective, parameter, monotone)


@pytest.mark.parametrize(
    ("params", "objective", "parameter", "monotone"),
    [
        ({"loss_function": "Quantile:alpha=0.8"}, "quantile", 0.8, FREE),
        ({"loss_function": "MultiQuantile:alpha=0.1,0.9"}, "quantile", (0.1, 0.9), FREE),
        (
            {"loss_function": "Tweedie:variance_power=1.2", "monotone_constraints": {"a": 1, "c": -1}},
            "tweedie",
            1.2,
            SIGNS,
        ),
    ],
)
def test_catboost_is_read(params, objective, parameter, monotone):
    kind = pytest.importorskip("catboost").CatBoostRegressor
    source = kind(iterations=2, verbose=0, thread_count=1, allow_writing_files=False, **params)
    assert_record(source, objective, parameter, monotone)


def test_huber_takes_the_delta_that_was_fitted_and_several_outputs_share_a_loss():
    boosted = ensemble.GradientBoostingRegressor(loss="huber", alpha=0.5, n_estimators=1).fit(X, Y)
    assert record_of(boosted).parameter == pytest.approx(np.median(np.abs(Y - np.median(Y))), rel=0.01)
    several = MultiOutputRegressor(linear_model.PoissonRegressor()).fit(FRAME, np.c_[AMOUNTS, AMOUNTS])
    assert record_of(several) == TrainingRecord("poisson")


def test_a_quantile_stays_one():
    source = lightgbm(objective="quantile", alpha=0.9, n_estimators=15).fit(X[:500], Y[:500])
    fitted = OnnxRegressor(repaired(source), **DEFAULTS).fit(X[500:], Y[500:] + 1, None, X, Y + 1)
    assert 0.86 < np.mean(fitted.predict(X) >= Y + 1) < 0.94
    assert fitted.holdout_["loss_after"] == pytest.approx(mean_pinball_loss(Y + 1, fitted.predict(X), alpha=0.9), 1e-4)
    assert stored_record(load_model(fitted.get_trained_onnx())) == TrainingRecord("quantile", 0.9, FREE)


def test_the_recorded_loss_of_a_pipeline_is_the_default_and_a_fit_may_overrule_it():
    y = np.exp(Y / 4)
    model = repaired(make_pipeline(StandardScaler(), linear_model.TweedieRegressor(power=1.2)).fit(X, y))
    for params, power in (({}, 1.2), ({"tweedie_power": 1.7}, 1.7), ({"loss": "squared_error"}, 0)):
        fitted = regressor(model, max_iter=1, **params).fit(X, y, None, X, y)
        expected = mean_tweedie_deviance(y, fitted.predict(X), power=power) / 2
        assert fitted.holdout_["loss_after"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("params", "shift", "loss"),
    [
        ({}, 0, "poisson"),
        ({}, -1, "squared_error"),
        ({"learning_rate": 1e-3, "early_stopping": False}, 0, "squared_error"),
    ],
)
def test_a_file_with_no_record_that_ends_in_exp_is_taken_for_poisson(params, shift, loss):
    counts = np.exp(X[:, 0]).round()
    model, settings = export_lightgbm(lightgbm(objective="poisson").fit(X, counts)), DEFAULTS | params | {"max_iter": 1}
    default, named = (OnnxRegressor(model, loss=name, **settings).fit(X, counts + shift) for name in (None, loss))
    assert default.loss_curve_ == named.loss_curve_


def test_several_quantiles_of_one_target():
    model = parse("g (float[N,3] x) => (float[N,2] y) { y = Gemm(x, w, b) }", w=0 * normal(3, 2), b=0 * normal(2))
    fitted = OnnxRegressor(model, loss="quantile", quantile=[0.2, 0.8], **DEFAULTS).fit(X, Y, None, X, Y)
    np.testing.assert_allclose((Y[:, None] <= fitted.predict(X)).mean(axis=0), [0.2, 0.8], atol=0.05)
    for quantile, message in (([0.1, 0.2, 0.3], "gives 2 values"), (1, "between 0 and 1"), ("0.5", "between 0 and 1")):
        with pytest.raises(TrainingError, match=message):
            regressor(model, loss="quantile", quantile=quantile).fit(X, Y)


def test_an_objective_that_cannot_be_trained_is_not_swapped_in_silence():
    store_record(model := export_lightgbm(lightgbm().fit(X, Y)), TrainingRecord("mape"))
    with pytest.raises(TrainingError, match=r"trained for 'mape'.*name a loss"):
        regressor(model).fit(X, Y)
    assert regressor(model, loss="absolute_error", max_iter=1).fit(X, Y).n_iter_ == 1


def falls(predict):
    swept = np.repeat(X[:40], 30, axis=0)
    swept[:, 0] = np.tile(np.linspace(-3, 3, 30), 40)
    return np.diff(predict(swept).reshape(40, 30)).min() < -1e-6


@pytest.fixture(scope="module")
def rising():
    return lightgbm(monotone_constraints=[1, 0, 0], n_estimators=10, num_leaves=20).fit(X, Y + X[:, 0])


@pytest.mark.parametrize("saved", [repaired, export_lightgbm])
def test_a_monotone_forest_stays_so_with_or_without_a_record(rising, saved):
    with warnings.catch_warnings(action="error", category=MonotonicityWarning):
        fitted = OnnxRegressor(saved(rising), **DEFAULTS).fit(X, Y - X[:, 0])
    assert fitted.best_epoch_ and not falls(fitted.predict)
    assert falls(OnnxRegressor(saved(rising), monotone=None, **DEFAULTS).fit(X, Y - X[:, 0]).predict)


def test_a_record_holds_under_any_rate_and_only_where_it_says(rising):
    model = repaired(rising)
    assert not falls(regressor(model, learning_rate=0.05).partial_fit(X, Y - X[:, 0]).predict)
    store_record(model, TrainingRecord(monotone=FREE))
    free = (OnnxRegressor(model, monotone=monotone, **DEFAULTS).fit(X, Y - X[:, 0]) for monotone in ("auto", None))
    assert_same_weights(*free)


def test_a_record_that_the_trees_do_not_follow_gives_way_to_the_trees(rising):
    store_record(model := export_lightgbm(rising), TrainingRecord(monotone=(0, 1, 0)))
    assert not falls(OnnxRegressor(model, **DEFAULTS).fit(X, Y - X[:, 0]).predict)


def test_a_forest_behind_a_calibration_stays_monotone():
    forest = ensemble.RandomForestClassifier(3, max_depth=5, monotonic_cst=[1, 0, 0], random_state=0)
    model = export(CalibratedClassifierCV(forest, cv=2).fit(X, (Y + X[:, 0] > 1).astype(int)), X)
    fitted = OnnxClassifier(model, **DEFAULTS).fit(X, (Y - X[:, 0] > 1).astype(int))
    assert fitted.best_epoch_ and not falls(lambda x: fitted.predict_proba(x)[:, 1])


def test_a_classifier_records_its_constraints():
    source = LGBMClassifier(n_estimators=2, monotone_constraints=SIGNS, verbose=-1, n_jobs=1).fit(
        X, (Y > 1).astype(int)
    )
    assert stored_record(load_model(repaired(source))) == TrainingRecord("log_loss", None, SIGNS)


def test_a_forest_that_is_to_be_made_monotone_never_comes_back_as_it_was():
    y = -X[:, 0]
    fitted = OnnxRegressor(export_lightgbm(lightgbm().fit(X, y)), monotone={0: 1}, **DEFAULTS).fit(X, y)
    assert not falls(fitted.predict)


def with_metadata(text):
    model = parse("g (float[N,3] x) => (float[N] y) { y = MatMul(x, w) }", w=normal(3))
    onnx.helper.set_model_props(model, {METADATA_KEY: text})
    return load_model(model)


def test_format_1_of_the_record_opens():
    text = '{"format": 1, "objective": "quantile", "parameter": [0.1, 0.9], "monotone": [1, 0, -1]}'
    assert stored_record(with_metadata(text)) == TrainingRecord("quantile", (0.1, 0.9), SIGNS)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"format": 2}, "newer onnxloom"),
        ([], "damaged"),
        ({"format": 1, "objective": 3}, "not text"),
        ({"format": 1, "parameter": "high"}, "damaged"),
        ({"format": 1, "monotone": [2]}, "none of 1, -1 and 0"),
    ],
)
def test_a_bad_record_is_refused(stored, message):
    with pytest.raises(onnxloom.ModelError, match=message):
        stored_record(with_metadata(json.dumps(stored)))
