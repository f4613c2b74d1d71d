"""Models that were exported in training mode."""

import pickle

import numpy as np
import onnx
import pytest
from sklearn.metrics import log_loss

from onnxloom.estimators import OnnxClassifier, TrainingError
from support.models import parse, run, run_onnxruntime
from support.training import class_data, classifier, initializers, normal, regressor

X, Y = class_data(120)
# Far from the stored statistics.
X = 5 * X + 20
NORM = "n, m, v = BatchNormalization <training_mode = 1, momentum = 0.8> (a, scale, shift, mean, var)"


def network(norm=NORM, outputs="", **options):
    text = f"g (float[N,3] x) => (float[N,3] y{outputs}) {{ a = MatMul(x, first)\n {norm}\n y = MatMul(n, last) }}"
    ones = np.ones(6, np.float32)
    stored = {"scale": ones, "shift": 0 * ones, "mean": 0 * ones, "var": ones, "on": np.array(True)}
    return parse(text, first=normal(3, 6), last=normal(6, 3) / 4, ratio=np.float32(0.3), **stored, **options)


def test_the_file_is_right_on_single_rows(engine, tmp_path):
    fitted = OnnxClassifier(network(), max_iter=20, random_state=0, engine=engine).fit(X, Y)
    fitted.save_onnx(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    alone = [run(tuned, {"x": row[None]})[0].argmax() for row in X[:40]]
    assert np.mean(alone == Y[:40]) > 0.85
    assert alone == fitted.predict(X[:40]).tolist() == run_onnxruntime(tuned, {"x": X[:40]})[0].argmax(axis=1).tolist()
    assert pickle.loads(pickle.dumps(fitted)).get_trained_onnx() == tuned


def test_the_statistics_are_the_running_averages_of_the_batches():
    params = {"weights_to_train": "last", "batch_size": 40, "shuffle": False, "penalty": "l2", "optimizer": "adamw"}
    tuned = initializers(classifier(network(), max_iter=2, **params).fit(X, Y).get_trained_onnx())
    mean, variance = 0, 1
    for batch in [*(X @ normal(3, 6)).reshape(3, 40, 6)] * 2:
        mean, variance = 0.8 * mean + 0.2 * batch.mean(axis=0), 0.8 * variance + 0.2 * batch.var(axis=0)
    np.testing.assert_allclose([tuned["mean"], tuned["var"]], [mean, variance], rtol=1e-4)


@pytest.mark.parametrize("norm", [NORM, "n = Dropout(a, ratio, on)"], ids=["norm", "dropout"])
def test_the_holdout_is_measured_on_the_model_that_is_served(norm):
    fitted = classifier(network(norm), learning_rate=0.02).fit(X / 20, Y, None, X / 20, Y)
    served = run_onnxruntime(fitted.get_trained_onnx(), {"x": X / 20})[0]
    chances = np.exp(served) / np.exp(served).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(fitted.predict_proba(X / 20), chances, atol=1e-5)
    assert fitted.holdout_["loss_after"] == pytest.approx(log_loss(Y, chances), rel=1e-4)


def test_a_statistic_that_is_an_output_stays_one():
    fitted = classifier(network(outputs=", float[6] m")).fit(X, Y)
    np.testing.assert_array_equal(run_onnxruntime(fitted.get_trained_onnx(), {"x": X})[1], fitted.trained_coef_["mean"])


def test_training_mode_before_opset_14():
    model = network("n, m, v, sm, sv = BatchNormalization <momentum = 0.8> (a, scale, shift, mean, var)")
    next(entry for entry in model.opset_import if not entry.domain).version = 12
    old, new = (classifier(m).fit(X, Y).get_trained_onnx() for m in (model, network()))
    np.testing.assert_allclose(*(run_onnxruntime(m, {"x": X})[0] for m in (old, new)), atol=1e-4)


def test_a_norm_of_images_inside_a_function():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "local": 1]>
        g (float[N,3,1,1] x) => (float[N,3] y) {
            c = Conv(x, k)\n n = local.Norm(c, scale, shift, mean, var)\n f = Flatten(n)\n y = MatMul(f, last) }
        <domain: "local", opset_import: ["": 18]>
        Norm (x, s, b, m, v) => (y) { y, m2, v2 = BatchNormalization <training_mode = 1> (x, s, b, m, v) }""")
    ones = np.ones(6, np.float32)
    stored = {"k": normal(6, 3, 1, 1), "scale": ones, "shift": 0 * ones, "mean": 0 * ones, "var": ones}
    for name, value in (stored | {"last": normal(6, 3)}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    tuned = classifier(model, learning_rate=0.05, max_iter=20).fit(X, Y).get_trained_onnx()
    onnx.checker.check_model(tuned, full_check=True)
    assert len(tuned.functions[0].node[0].output) == 1
    assert np.mean(run_onnxruntime(tuned, {"x": X[..., None, None]})[0].argmax(axis=1) == Y) > 0.85


def test_a_state_of_format_2_keeps_its_mode_until_it_trains_again():
    state = classifier(network()).fit(X, Y).get_state()
    for group in (state["weights"], *state["optimizer"].values()):
        del group["mean"], group["var"]
    del state["inference_mode"]
    old = classifier(network()).set_state(state | {"format": 2})
    assert len(old.get_trained_onnx().graph.node[1].output) == 3
    assert len(old.partial_fit(X, Y).get_trained_onnx().graph.node[1].output) == 1
    assert old.trained_coef_["mean"].all()


def test_statistics_that_cannot_be_learnt_are_refused():
    with pytest.raises(TrainingError, match="mean and variance of its own"):
        regressor(network(NORM.replace("shift, mean", "mean, mean"))).fit(X, X)
