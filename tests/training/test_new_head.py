"""A new head on an encoder's states or on feature maps."""

import pickle

import numpy as np
import onnx
import pytest

from onnxloom.estimators import OnnxClassifier, TrainingError
from support.models import parse, run, run_onnxruntime
from support.native import check_native
from support.training import assert_same_weights, classifier, encoder_model, initializers, normal, regressor, sentences

ENCODER = encoder_model()
X, ODD = sentences(60, 6)
Y = np.array(["even", "odd"])[ODD]


def scores_of(fitted, features):
    return features @ fitted.trained_coef_["new_head.weight"] + fitted.trained_coef_["new_head.bias"]


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("head", ["mean", "first"])
def test_tokens_are_pooled_under_the_mask_on_whichever_side_the_padding_is(head, opset):
    model = encoder_model(opset=opset)
    fitted = regressor(model, head=head, weights_to_train="new_head.*", max_iter=1).fit(X, normal(60, 2))
    flipped = {name: values[:, ::-1].copy() for name, values in X.items()}
    onnx.checker.check_model(tuned := fitted.get_trained_onnx(), full_check=True)
    for feeds in (X, flipped):
        states, mask = run(model, feeds)[0], feeds["attention_mask"][..., None]
        pooled = (states * mask).sum(1) / mask.sum(1) if head == "mean" else states[range(60), mask.argmax(1)[:, 0]]
        np.testing.assert_allclose(fitted.predict(feeds), scores_of(fitted, pooled), atol=1e-5)
        np.testing.assert_allclose(run_onnxruntime(tuned, feeds)[0], fitted.predict(feeds), atol=1e-5)
    if opset == 21:
        check_native(tuned, X)


@pytest.mark.parametrize(("value", "axes"), [("maps", (2, 3)), ("turned", (1, 2))])
def test_pixels_of_an_inner_value_are_pooled(value, axes):
    text = """g (float[N,1,H,W] x) => (float[N] y) {
        c = Conv(x, w)  maps = Relu(c)  turned = Transpose<perm=[0,2,3,1]>(maps)
        y = ReduceMax<keepdims=0>(turned, axes) }"""
    x, model = normal(30, 1, 5, 6), parse(text, w=normal(4, 1, 3, 3), axes=np.array([1, 2, 3]))
    fitted = regressor(model, head="mean", output_name=value, max_iter=1).fit(x, normal(30))
    tuned = fitted.get_trained_onnx(model)
    tuned.graph.output.append(onnx.ValueInfoProto(name=value))
    pooled = run(tuned, {"x": x})[1].mean(axis=axes)
    np.testing.assert_allclose(fitted.predict(x), scores_of(fitted, pooled)[:, 0], atol=1e-5)


def test_the_head_is_fitted_before_the_layers_under_it_move():
    x = normal(200, 3)
    model = parse("g (float[N,3] x) => (float[N,3] y) { y = MatMul(x, w) }", w=normal(3, 3))
    y = 1000 + x @ [300.0, -200.0, 50.0]
    still = regressor(model, head="mean", learning_rate=1e-30, max_iter=1)
    assert still.fit(x, y).score(x, y) > 0.999
    np.testing.assert_array_equal(still.trained_coef_["w"], initializers(model)["w"])
    counts = np.exp(3 + x[:, 0] / 2)
    assert still.set_params(loss="poisson").fit(x, counts).score(x, counts) > 0.99
    labels = (x[:, :2] > 0).astype(int)
    several = classifier(model, head="mean", learning_rate=1e-30, max_iter=1).fit(x, labels)
    assert several.score(x, labels) > 0.9
    np.testing.assert_array_equal(run_onnxruntime(several.get_trained_onnx(), {"x": x})[0], several.predict(x))


def test_a_feature_that_is_nearly_dead_gets_no_large_weight():
    x = normal(200, 5)
    x[:, 4] = 0
    x[:2, 4] = 0.05
    model = parse("g (float[N,5] x) => (float[N,5] y) { y = MatMul(x, w) }", w=np.eye(5, dtype=np.float32))
    y = x[:, 0] + x[:, 1] + 20 * x[:, 4]
    fitted = regressor(model, head="mean", learning_rate=1e-30, max_iter=1).fit(x, y + normal(200) / 2)
    weights = fitted.trained_coef_["new_head.weight"].ravel()
    np.testing.assert_allclose(weights[:2], 1, atol=0.2)
    assert abs(weights[4]) < 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_defaults_improve_on_the_head_and_the_file_gives_labels(gpu, device):
    x, odd = sentences(200, 5)
    y = np.array(["even", "odd"])[odd]
    fitted = OnnxClassifier(ENCODER, head="first", max_iter=6, random_state=0, engine="numpy", device=device).fit(x, y)
    assert fitted.holdout_["loss_after"] < fitted.holdout_["loss_before"] and fitted.score(x, y) > 0.9
    labels, probabilities = run_onnxruntime(fitted.get_trained_onnx(), x)
    assert labels.tolist() == fitted.predict(x).tolist()
    np.testing.assert_allclose(probabilities, fitted.predict_proba(x), atol=1e-5)


def test_a_head_is_stored_and_resumed(tmp_path):
    params = {"head": "mean", "learning_rate": 0.01, "anchor": 0.1}
    whole = classifier(ENCODER, **params, max_iter=4).fit(X, Y)
    classifier(ENCODER, **params, max_iter=2, checkpoint=tmp_path / "c").fit(X, Y)
    assert_same_weights(whole, classifier(ENCODER, **params, max_iter=4).fit(X, Y, resume_from=tmp_path / "c"))
    assert pickle.loads(pickle.dumps(whole)).get_trained_onnx() == whole.get_trained_onnx()
    with pytest.raises(TrainingError, match="had a new head"):
        classifier(ENCODER).load_checkpoint(tmp_path / "c")


def test_partial_fit_takes_classes_that_its_first_batch_lacks():
    estimator = classifier(ENCODER, head="mean").partial_fit(X, Y, classes=["odd", "even", "rare"])
    assert estimator.partial_fit(sentences(2, 9)[0], ["rare", "odd"]).predict_proba(X).shape == (60, 3)


@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({"head": "max"}, Y, "head must be one of"),
        ({"head": "mean"}, ["a"] * 60, "two or more classes"),
        ({"head": "mean"}, X["input_ids"], "pools each sample"),
        ({"head": "mean", "output_name": "s"}, Y, "fixed number of features"),
    ],
)
def test_what_cannot_take_a_head_is_refused(params, y, message):
    with pytest.raises(TrainingError, match=message):
        classifier(ENCODER, **params).fit(X, y)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"head": "mean"}, "pooling 'first', and this one has 'mean'"),
        ({"output_name": "mixed"}, "value 'states', and this one has 'mixed'"),
        ({"loss": "squared_error"}, "link 'Exp', and this one has None"),
    ],
)
def test_a_head_is_not_put_where_it_was_not_fitted(tmp_path, other, message):
    x, odd = sentences(30, 5)
    params = {"head": "first", "loss": "poisson", "max_iter": 1}
    fitted = regressor(ENCODER, **params, checkpoint=tmp_path / "run").fit(x, odd + 1.0)
    expected = fitted.predict(x)
    with pytest.raises(TrainingError, match=message):
        regressor(ENCODER, **params | other).load_checkpoint(tmp_path / "run")
    with pytest.raises(TrainingError, match=message):
        fitted.set_params(**other).partial_fit(x, odd + 1.0)
    np.testing.assert_array_equal(fitted.predict(x), expected)
    np.testing.assert_array_equal(regressor(ENCODER, **params).load_checkpoint(tmp_path / "run").predict(x), expected)
