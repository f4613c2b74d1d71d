"""On the compiled engine, a run of training steps never comes back to Python."""

import warnings

import numpy as np
import pytest
from sklearn.base import is_classifier
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge, TweedieRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC, SVR

from onnxloom import InferenceSession
from onnxloom.training.fitting import devices
from support.native import is_native
from support.training import class_data, classifier, export, regression_data, regressor


@pytest.mark.parametrize(
    ("source", "loss", "penalty", "optimizer", "more"),
    [
        (MLPClassifier((5,), max_iter=1, random_state=0), "log_loss", "l2", "adam", {}),
        (LogisticRegression(), "squared_error", "l1", "sgd", {}),
        (Ridge(), "huber", "elasticnet", "adamw", {}),
        (SVR(), "absolute_error", None, "momentum", {}),
        (SVC(), "log_loss", None, "nesterov", {}),
        (RandomForestClassifier(3, random_state=0), "log_loss", None, "sgd", {}),
        (GradientBoostingRegressor(n_estimators=3, random_state=0), "elastic", "l2", "adam", {}),
        (GradientBoostingRegressor(n_estimators=3, random_state=0), "huber", None, "sgd", {"monotone": [1, 1, -1]}),
        (TweedieRegressor(power=1.5), "tweedie", None, "adam", {"anchor": 0.1}),
        (Ridge(), "quantile", None, "adam", {"learning_rate": "auto", "quantile": 0.8}),
    ],
)
def test_the_step_is_native_and_trains_as_numpy_does(source, loss, penalty, optimizer, more, monkeypatch):
    native = []

    class WatchedSession(InferenceSession):
        def run(self, names, feeds):
            native.append(is_native(self, feeds))
            return super().run(names, feeds)

    make, (x, y) = (classifier, class_data(64)) if is_classifier(source) else (regressor, regression_data(64))
    y = np.abs(y) if loss == "tweedie" else y
    with warnings.catch_warnings(action="ignore"):
        model = export(source.fit(x, y), x)
    params = {"loss": loss, "penalty": penalty, "optimizer": optimizer, "max_iter": 2, "learning_rate": 0.01, **more}
    plain = make(model, **params).fit(x, y[::-1])
    monkeypatch.setattr(devices, "InferenceSession", WatchedSession)
    compiled = make(model, **params, engine="compiled").fit(x, y[::-1])
    assert native and all(native)
    for name, value in plain.trained_coef_.items():
        np.testing.assert_allclose(compiled.trained_coef_[name], value, rtol=1e-4, atol=1e-5)
