"""Real exports, tuned end to end and then run by onnxruntime."""

import warnings

import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from onnxloom.estimators import OnnxClassifier, OnnxRegressor
from support.models import run, run_onnxruntime
from support.training import class_data, classifier, export, load_case, regressor, without_floats

NAMES = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])


def barely_trained(estimator, x, y):
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(x, y)


@pytest.mark.parametrize(
    ("source", "params", "goal"),
    [
        (MLPClassifier(max_iter=1, random_state=0), {"max_iter": 50}, 0.96),
        (LogisticRegression(max_iter=1), {"max_iter": 30, "learning_rate": 0.01}, 0.94),
    ],
)
def test_digits(source, params, goal):
    x, y = load_digits(return_X_y=True)
    x, held_x, y, held_y = train_test_split((x / 16).astype(np.float32), NAMES[y], random_state=0)
    source = barely_trained(source, x, y)
    assert source.score(held_x, held_y) < 0.9
    model = export(source, x)
    assert "ZipMap" in [node.op_type for node in model.graph.node]
    fitted = OnnxClassifier(model, random_state=0, **params).fit(x, y)
    assert fitted.score(held_x, held_y) >= goal
    labels, chances = run_onnxruntime(fitted.get_trained_onnx(), {"X": held_x})
    assert labels.tolist() == fitted.predict(held_x).tolist()
    columns = [[row[label] for label in fitted.classes_] for row in chances]
    np.testing.assert_allclose(columns, fitted.predict_proba(held_x), atol=1e-5)


def test_a_linear_export_reaches_the_least_squares_fit():
    x, y = load_diabetes(return_X_y=True)
    x, y = (x[:, :4] / x.std()).astype(np.float32), y / y.std()
    model, best = export(LinearRegression().fit(x[:8], -y[:8]), x), LinearRegression().fit(x, y)
    fitted = OnnxRegressor(model, optimizer="nesterov", learning_rate=0.2, batch_size=len(x), tol=None)
    fitted.set_params(early_stopping=False).fit(x, y)
    np.testing.assert_allclose(fitted.trained_coef_["LinearRegressor.coefficients"], best.coef_, atol=1e-4)
    np.testing.assert_allclose(fitted.predict(x), best.predict(x), atol=1e-3)
    np.testing.assert_allclose(
        run_onnxruntime(fitted.get_trained_onnx(), {"X": x})[0][:, 0], fitted.predict(x), atol=1e-5
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_sigmoid_that_is_spelled_out_trains_where_it_saturates(n_classes):
    x, y = class_data()
    x, y = 100 * x, y % n_classes
    source = barely_trained(SGDClassifier(loss="log_loss", random_state=0), x, y)
    assert np.abs(source.decision_function(x)).max() > 1000
    wanted = (y + 1) % n_classes
    fitted = classifier(export(source, x), learning_rate=20, max_iter=60).fit(x, wanted)
    assert fitted.loss_curve_[-1] < fitted.loss_curve_[0] / 5


CLASSIFIERS = """bagging_classifier calibrated_sigmoid catboost_binary columns_onehot_logreg
columns_ordinal_forest forest_multiclass gb_binary gb_multiclass_opset15 lda_opset12 lgbm_categorical
lgbm_multiclass_strings linear_svc logreg_binary_zipmap logreg_double mlp_binary_opset18 multinomial_nb_opset18
nusvc_proba one_vs_rest stacking_classifier svc_poly_proba_binary tfidf_logreg xgb_binary_nan"""


@pytest.mark.parametrize("name", CLASSIFIERS.split())
def test_classifiers_learn_new_labels(name):
    model, feeds = load_case(name)
    old = run(model, feeds)[0].reshape(-1)
    classes = np.unique(old)
    y = np.roll(classes, 1)[np.searchsorted(classes, old)]
    fitted = classifier(model, learning_rate=0.2, batch_size=len(y), max_iter=40).fit(feeds, y)
    tuned = fitted.get_trained_onnx()
    assert fitted.loss_curve_[-1] < 0.7 * fitted.loss_curve_[0]
    assert fitted.score(feeds, y) > 0.5
    assert without_floats(tuned) == without_floats(model)
    labels, chances = run_onnxruntime(tuned, feeds)
    assert labels.reshape(-1).tolist() == fitted.predict(feeds).tolist()
    if name != "linear_svc":
        chances = [[row[c] for c in fitted.classes_] for row in chances] if isinstance(chances, list) else chances
        np.testing.assert_allclose(chances, fitted.predict_proba(feeds), atol=2e-3)


REGRESSORS = """catboost_regressor_nan columns_drop_first_gb columns_target_encoder dict_vectorizer
extra_trees_multioutput gpr_std_double lgbm_regressor_nan multioutput_regressor nusvr_sigmoid tree_regressor_double
torch_cnn_dynamo torch_conv1d_legacy torch_embedding_bag_legacy torch_encoder_legacy torch_gru_legacy
torch_masked_bag_dynamo torch_unet_legacy"""


@pytest.mark.parametrize("name", REGRESSORS.split())
def test_regressors_move_towards_new_targets(name):
    model, feeds = load_case(name)
    y = run(model, feeds)[0] + 0.25
    fitted = regressor(model, learning_rate=0.001, batch_size=len(y), max_iter=4).fit(feeds, y)
    assert fitted.loss_curve_[0] == pytest.approx(0.25**2 / 2, rel=1e-2)
    assert fitted.loss_curve_[-1] < fitted.loss_curve_[0]
    tuned = fitted.get_trained_onnx()
    assert without_floats(tuned) == without_floats(model)
    if name not in ("dict_vectorizer", "tree_regressor_double"):  # onnxruntime takes one dict a call, and no such tree.
        np.testing.assert_allclose(run_onnxruntime(tuned, feeds)[0], fitted.predict(feeds), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["forest_multiclass", "tree_strings_zipmap"])
def test_only_leaves_change_and_they_stay_probabilities(name):
    model, feeds = load_case(name)
    y = run(model, feeds)[0][::-1]
    tuned = classifier(model, learning_rate=0.1).fit(feeds, y).get_trained_onnx()
    old, new = ({a.name: a for a in m.graph.node[0].attribute} for m in (model, tuned))
    assert [key for key in old if old[key] != new[key]] == ["class_weights"]
    chances = run_onnxruntime(tuned, feeds)[1]
    chances = np.array([list(row.values()) for row in chances] if isinstance(chances, list) else chances)
    assert chances.min() >= 0
    np.testing.assert_allclose(chances.sum(axis=1), 1, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Attribute `prob")
@pytest.mark.parametrize("n_classes", [2, 3, 4])
@pytest.mark.parametrize("shape", ["ovr", "ovo"])
def test_support_vector_machines_without_probabilities(n_classes, shape):
    x = class_data()[0]
    y = np.digitize(x[:, 0], np.quantile(x[:, 0], np.linspace(0, 1, n_classes + 1)[1:-1]))
    model = export(SVC(decision_function_shape=shape).fit(x, y[::-1]), x, zipmap=False)
    fitted = classifier(model, learning_rate=0.2, max_iter=30).fit(x, y)
    assert fitted.score(x, y) > 0.85
    assert np.mean(fitted.predict_proba(x).argmax(axis=1) == y) > 0.85
    assert run_onnxruntime(fitted.get_trained_onnx(), {"X": x})[0].tolist() == fitted.predict(x).tolist()


@pytest.mark.parametrize("source", [RidgeClassifier(), LogisticRegression()])
def test_the_two_rows_of_a_binary_linear_classifier_stay_mirrored(source):
    x, y = class_data()
    model = export(source.fit(x, np.sign(y)), x)
    fitted = classifier(model, learning_rate=0.5, max_iter=30).fit(x, 1 - np.sign(y))
    first, second = fitted.trained_coef_["LinearClassifier.coefficients"].reshape(2, 3)
    np.testing.assert_array_equal(first, -second)
    assert fitted.predict(x).tolist() == fitted.predict_proba(x).argmax(axis=1).tolist()
    assert fitted.score(x, 1 - np.sign(y)) > 0.85


def test_labels_that_come_as_one_row():
    model, feeds = load_case("qda")
    y = run(model, feeds)[0].reshape(-1)
    assert classifier(model, learning_rate=1e-6, max_iter=1).fit(feeds, y).predict(feeds).tolist() == y.tolist()
