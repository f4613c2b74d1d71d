"""scikit-learn's contract, the kinds of X, labels, and the transformer."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxloom.estimators import Cosine, OnnxClassifier, OnnxRegressor, OnnxTransformer, TrainingError
from support.cases import CASES
from support.models import parse, run
from support.training import (
    assert_same_weights,
    class_data,
    classifier,
    initializers,
    linear_model,
    normal,
    regression_data,
    regressor,
    softmax_model,
)

X, Y = regression_data()
FIXTURES = Path(__file__).parent.parent / "fixtures" / "training"


def test_parameters_are_nested_cloned_and_checked():
    estimator = regressor(learning_rate=Cosine(0.1))
    twin = clone(estimator.fit(X, Y)).set_params(learning_rate__rate=0.5, batch_size=7)
    assert (twin.get_params()["learning_rate__rate"], twin.batch_size, estimator.learning_rate.rate) == (0.5, 7, 0.1)
    with pytest.raises(NotFittedError):
        twin.predict(X)
    for key in ("speed", "learning_rate__speed"):
        with pytest.raises(ValueError, match="Invalid parameter 'speed'"):
            twin.set_params(**{key: 1})


@pytest.mark.parametrize(
    "params",
    [
        *({"loss": "hinge"}, {"penalty": "l3"}, {"optimizer": "lbfgs"}, {"learning_rate": "fast"}, {"device": "tpu"}),
        *({"learning_rate": -1}, {"batch_size": 0}, {"max_iter": 2.5}, {"tol": -1}, {"momentum": 1}, {"engine": "x"}),
        *({"anchor": -1}, {"early_stopping": "no"}, {"quantile": 0}),
    ],
)
def test_bad_parameters_are_refused_by_name_when_fitting(params):
    estimator = regressor(**params)
    with pytest.raises(ValueError, match=next(iter(params))):
        estimator.fit(X, Y)
    assert not hasattr(estimator, "loss_curve_")


def test_the_repr_is_short():
    model = parse("big (float[N,999] x) => (float[N] y) { y = MatMul(x, w) }", w=normal(999))
    assert repr(OnnxRegressor(model, max_iter=3)) == "OnnxRegressor(model_onnx=<ModelProto 'big', 1 nodes>, max_iter=3)"
    assert repr(OnnxClassifier(b"x" * 5000)) == "OnnxClassifier(model_onnx=<5,000 bytes>)"


def test_a_pickle_holds_the_model_the_weights_and_the_history(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(linear_model().SerializeToString())
    fitted = regressor(path, learning_rate=Cosine(0.1)).fit(pd.DataFrame(X, columns=list("abc")), Y)
    data = pickle.dumps(fitted)
    path.unlink()
    restored, frame = pickle.loads(data), pd.DataFrame(X, columns=list("abc"))
    assert restored.get_params() == fitted.get_params()
    assert (restored.loss_curve_, list(restored.feature_names_in_)) == (fitted.loss_curve_, list("abc"))
    np.testing.assert_array_equal(restored.predict(frame), fitted.predict(frame))
    assert_same_weights(restored.partial_fit(frame, Y), fitted.partial_fit(frame, Y))
    modules = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and text.startswith("onnx")}
    assert modules == {"onnxloom.estimators"}
    assert copy.deepcopy(regressor()).model_onnx == linear_model()


def test_pickle_format_1_still_opens():
    with (FIXTURES / "estimators_format_1.pickle").open("rb") as file:
        fitted_regressor, fitted_classifier, transformer = pickle.load(file)
    x, y = class_data()
    assert (fitted_regressor.n_iter_, fitted_regressor.learning_rate) == (30, Cosine(0.2))
    assert fitted_regressor.score(X, Y) > 0.99
    assert fitted_classifier.score(x, np.array(["a", "b", "c"])[y]) > 0.9
    assert transformer.get_feature_names_out().tolist() == ["z_0", "z_1", "z_2"]
    assert fitted_regressor.partial_fit(X, Y).n_iter_ == 31
    added = (fitted_regressor.anchor, fitted_regressor.monotone, fitted_regressor.tweedie_power)
    assert (added, fitted_classifier.class_weight, fitted_classifier.holdout_) == ((0, None, 1.5), None, None)


def test_pickle_format_2_still_opens():
    with (FIXTURES / "estimators_format_2.pickle").open("rb") as file:
        fitted_regressor, fitted_classifier = pickle.load(file)
    x, y = class_data()
    assert (fitted_regressor.anchor, fitted_regressor.monotone, fitted_regressor.tweedie_power) == (0.1, {0: 1}, 1.2)
    assert fitted_regressor.holdout_["score_after"] == pytest.approx(fitted_regressor.score(X, np.exp(Y / 4)))
    assert fitted_regressor.partial_fit(X, np.exp(Y / 4)).n_iter_ == 6
    assert fitted_classifier.class_weight == {0: 2}
    assert fitted_classifier.score(x, y) > 0.8


@pytest.mark.parametrize("version", [1, 2])
def test_pickles_of_earlier_formats_keep_the_settings_that_they_had(version):
    with (FIXTURES / f"estimators_format_{version}.pickle").open("rb") as file:
        fitted_regressor, fitted_classifier, *_ = pickle.load(file)
    assert (fitted_regressor.loss is not None, fitted_regressor.learning_rate != "auto") == (True, True)
    params = clone(fitted_classifier).get_params()
    assert (params["monotone"], params["huber_delta"], params["loss"]) == (None, 1, "log_loss")
    assert isinstance(params["early_stopping"], bool) and params["learning_rate"] != "auto"


def test_pickle_format_3_still_opens():
    with (FIXTURES / "estimators_format_3.pickle").open("rb") as file:
        fitted, transformer = pickle.load(file)
    table = pd.DataFrame(X, columns=list("abc"))[list("cab")]
    assert (fitted.learning_rate, fitted.early_stopping, fitted.monotone, fitted.quantile) == (*["auto"] * 3, 0.7)
    assert fitted.best_epoch_ > 0 and fitted.score(table, Y) > 0.9
    assert fitted.partial_fit(table, Y).n_iter_ == 21
    np.testing.assert_allclose(transformer.transform(table), run(linear_model(), {"x": X})[0], atol=1e-6)


def test_a_pickle_from_a_newer_release_is_refused():
    with pytest.raises(TrainingError, match="newer onnxloom"):
        regressor().__setstate__(regressor().__getstate__() | {"format": 4})


def test_pipeline_and_grid_search_in_worker_processes():
    pipeline = make_pipeline(StandardScaler(), classifier(learning_rate=Cosine()))
    grid = {"onnxclassifier__learning_rate__rate": [1e-9, 0.3]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(*class_data())
    assert search.best_params_ == {"onnxclassifier__learning_rate__rate": 0.3}
    assert search.best_score_ > 0.8


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, np.float64, sparse.csr_array, pd.DataFrame, pl.DataFrame, lambda x: {"x": x}]
)
def test_each_kind_of_x_gives_the_same_fit(convert):
    fitted, plain = regressor().fit(convert(X), pd.Series(Y)), regressor().fit(X, Y)
    assert_same_weights(fitted, plain)
    np.testing.assert_array_equal(fitted.predict(convert(X)), plain.predict(X))


def test_several_inputs_take_columns_by_name_or_in_order():
    text = """g (float[N,1] a, string[N,1] kind) => (float[N,1] y) {
        code = ai.onnx.ml.LabelEncoder <keys_strings = ["p", "q"], values_floats = [0.0, 1.0]> (kind)
        x = Concat <axis = 1> (a, code)\n y = MatMul(x, w) }"""
    model, frame = parse(text, w=normal(2, 1)), pd.DataFrame({"a": X[:, 0], "kind": np.where(X[:, 1] > 0, "p", "q")})
    by_name = regressor(model).fit(frame[["kind", "a"]], Y)
    assert_same_weights(by_name, regressor(model).fit(frame.to_numpy(), Y))
    assert_same_weights(by_name, regressor(model).fit({"a": X[:, :1], "kind": frame.kind.tolist()}, Y))
    with pytest.raises(ValueError, match=r"one entry for each sample.*'kind' has shape \[3, 1\]"):
        regressor(model).fit({"a": X[:, :1], "kind": ["p"] * 3}, Y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[:, :2], Y), "dimension 1 must be 3"),
        ((X, Y[:5]), "70 samples, and y has shape"),
        ((X, X), "gives 1 values for each sample, and y has 3"),
        ((X, np.where(Y > 0, np.nan, Y)), "y contains NaN"),
        ((X, None), "requires y"),
        (({"other": X}, Y), "no value for the input 'x'"),
        (({"x": X[:0]}, Y[:0]), "0 samples"),
        ((X, Y, -np.ones(70)), "may not be negative"),
        ((X, Y, None, None, Y), "without X_val"),
    ],
)
def test_bad_data_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        regressor().fit(*arguments)


LABELLED = """g (float[N,3] x) => (string[N] label) {
    z = MatMul(x, w)\n best = ArgMax <axis = 1, keepdims = 0> (z)\n label = Gather(names, best) }"""


def test_a_model_with_only_a_label_trains_on_its_own_classes():
    names, (x, y) = np.array(["pear", "fig", "apple"], object), class_data()
    model = parse(LABELLED, w=0.1 * normal(3, 3), names=names)
    fitted = classifier(model, learning_rate=0.1).fit(x, names[y])
    assert fitted.classes_.tolist() == ["apple", "fig", "pear"]
    assert fitted.classes_[fitted.predict_proba(x).argmax(axis=1)].tolist() == fitted.predict(x).tolist()
    assert np.mean(run(fitted.get_trained_onnx(), {"x": x})[0] == names[y]) > 0.9
    assert classifier(model).fit(x[y == 0], names[y][y == 0]).classes_.size == 3
    with pytest.raises(ValueError, match=r"labels that the model lacks: 'plum'.*'pear', 'fig', 'apple'"):
        fitted.fit(x, np.where(y == 0, "plum", names[y]))


def test_a_model_with_no_labels_takes_them_from_y():
    x, y = class_data()
    assert classifier().fit(x, y * 10).classes_.tolist() == [0, 10, 20]
    assert classifier().fit(x[y > 0], y[y > 0]).classes_.tolist() == [0, 1, 2]
    streamed = classifier().partial_fit(x[:1], ["b"], classes=["a", "b", "c"]).partial_fit(x[:1], ["c"])
    assert streamed.classes_.tolist() == ["a", "b", "c"]
    with pytest.raises(ValueError, match=r"scores for 3 classes\. y holds 2: 'a', 'b'"):
        classifier().fit(x, np.where(y, "a", "b"))


def test_several_labels_a_sample():
    x = class_data()[0]
    fitted = classifier(softmax_model("y = Sigmoid(z)"), learning_rate=0.2, max_iter=20).fit(x, x > 0)
    assert np.mean(fitted.predict(x) == (x > 0)) > 0.95
    with pytest.raises(ValueError, match="ends in a softmax"):
        classifier().fit(x, x > 0)


def test_the_transformer_gives_any_value():
    (x, y), model = class_data(), softmax_model()
    hidden = OnnxTransformer(model, "z").set_output(transform="pandas").fit(x)
    np.testing.assert_allclose(hidden.transform(x), x @ initializers(model)["w"], atol=1e-6)
    assert list(pickle.loads(pickle.dumps(hidden)).transform(x).columns) == ["z_0", "z_1", "z_2"]
    assert make_pipeline(hidden, LogisticRegression(C=1e4)).fit(x, y).score(x, y) > 0.9
    with pytest.raises(ValueError, match="no value 'nope'"):
        OnnxTransformer(model, "nope").fit(x)


def test_the_transformer_gives_probabilities_by_default_and_needs_no_fit():
    chances = OnnxTransformer(CASES / "exports/mlp_classifier/model.onnx", engine="numpy").transform(normal(5000, 8))
    assert chances.shape == (5000, 3)
    np.testing.assert_allclose(chances.sum(axis=1), 1, atol=1e-5)


def test_without_scikit_learn_the_import_says_what_to_install():
    script = "import sys; sys.modules['sklearn'] = None; import onnxloom.estimators"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "pip install 'onnxloom[estimators]'" in result.stderr
