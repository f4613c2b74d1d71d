"""A label for each token or pixel."""

import pickle

import numpy as np
import pytest
from scipy.special import log_softmax

from onnxloom.estimators import OnnxClassifier, TrainingError
from onnxloom.training.loss import vocabulary
from support.models import parse, run
from support.training import classifier, encoder_model, normal, regressor, sentences

TAGGER = encoder_model("y = MatMul(states, last)", "float[N,T,4] y", last=normal(6, 4) / 3)


def tagged(count, length):
    x = sentences(count, length)[0]
    return x, np.where(x["attention_mask"], x["input_ids"] % 4, -100)


def mean_loss(logits, y, weights=None):
    """The classes are last."""
    counted = y != -100
    losses = -log_softmax(logits[counted], axis=1)[range(counted.sum()), y[counted]]
    return np.average(losses, weights=None if weights is None else weights[counted])


@pytest.mark.parametrize("where", [{}, {"engine": "compiled"}, {"device": "cuda"}])
def test_the_loss_is_the_mean_over_the_labelled_tokens(gpu, where):
    estimator = classifier(TAGGER, learning_rate=1e-30, **where)
    for x, y in (tagged(5, 4), tagged(3, 7)):
        assert estimator.partial_fit(x, y).loss_curve_[-1] == pytest.approx(mean_loss(run(TAGGER, x)[0], y), rel=1e-5)


@pytest.mark.parametrize(
    ("where", "ending"),
    [
        ({"engine": "compiled"}, "y = Add(b, z)"),
        ({"device": "cuda"}, "y = Add(b, z)"),
        ({}, "a = Add(z, b)  cap = Constant<value_float=3.0>()  d = Div(a, cap)  t = Tanh(d)  y = Mul(cap, t)"),
    ],
)
def test_a_vocabulary_in_blocks_takes_the_same_steps(monkeypatch, where, ending, gpu):
    model = encoder_model(f"z = MatMul(states, last)  {ending}", "float[N,T,19] y", last=normal(6, 19), b=normal(19))
    (x, y), params = tagged(5, 6), {"optimizer": "sgd", "learning_rate": 0.1}
    y = np.where(y < 0, y, x["input_ids"] + 7)
    whole = classifier(model, **params).fit(x, y)
    monkeypatch.setattr(vocabulary, "_FEWEST_TO_SPLIT", 19)
    monkeypatch.setattr(vocabulary, "_BLOCK_CLASSES", 4)
    split = classifier(model, **params, **where).fit(x, y)
    (stepper,) = split._tuner._steppers.values()
    assert "z" not in stepper.objective._model.graph.producers
    np.testing.assert_allclose(split.loss_curve_, whole.loss_curve_, rtol=1e-5)
    for name, value in whole.trained_coef_.items():
        np.testing.assert_allclose(split.trained_coef_[name], value, atol=1e-5)


def test_weights_of_samples_and_classes_and_the_holdout():
    (x, y), weights = tagged(5, 6), np.arange(1.0, 6)
    fitted = classifier(TAGGER, learning_rate=1e-30, class_weight={1: 3}, max_iter=1)
    batches = [tagged(2, 3), tagged(4, 9)]
    fitted.fit(x, y, weights, X_val=batches)
    by_class = np.where(y == 1, 3, 1)
    assert fitted.loss_curve_[0] == pytest.approx(mean_loss(run(TAGGER, x)[0], y, by_class * weights[:, None]), 1e-5)
    logits = np.concatenate([run(TAGGER, x)[0].reshape(-1, 4) for x, _ in batches])
    y = np.concatenate([y.ravel() for _, y in batches])
    assert fitted.holdout_["loss_before"] == pytest.approx(mean_loss(logits, y, np.where(y == 1, 3, 1)), 1e-5)
    assert fitted.holdout_["score_before"] == pytest.approx((logits.argmax(1) == y)[y != -100].mean())


def test_a_tagger_learns_under_the_defaults():
    fitted = OnnxClassifier(TAGGER, max_iter=12, engine="numpy", random_state=0)
    fitted = pickle.loads(pickle.dumps(fitted.fit([tagged(12, length) for length in range(3, 9)])))
    x, y = tagged(9, 11)
    assert fitted.score(x, y) > 0.9
    np.testing.assert_array_equal(fitted.predict_proba(x).argmax(axis=2), fitted.predict(x))


@pytest.mark.parametrize(("channels", "ending"), [(4, "Identity"), (4, "Softmax<axis=1>"), (1, "Sigmoid")])
def test_a_segmenter_has_its_classes_first(channels, ending):
    text = f"g (float[N,4,H,W] x) => (float[N,{channels},H,W] y) {{ z = Conv(x, w)  y = {ending}(z) }}"
    x = normal(8, 4, 4, 4)
    y = x.argmax(axis=1) if channels > 1 else (x[:, 0] > 0).astype(int)
    given = np.where(normal(8, 4, 4) > 1, -100, y)
    fitted = classifier(parse(text, w=normal(channels, 4, 1, 1) / 9), learning_rate=0.1, max_iter=40).fit(x, given)
    assert (fitted.predict(x) == y).mean() > 0.9
    assert fitted.predict_proba(x[:, :, :3]).shape == (8, 3, 4, max(2, channels))


@pytest.mark.parametrize(
    "ending",
    [
        "y = ConvTranspose<strides=[2,2]>(x, w)",
        'z = Conv(x, w)  twice = Constant<value_floats=[1.0,1.0,4.0,4.0]>()  y = Resize(z, "", twice)',
    ],
)
def test_a_segmenter_that_ends_by_enlarging_may_have_classes_that_y_lacks(ending):
    model = parse(f"g (float[N,8,2,2] x) => (float[N,8,4,4] y) {{ {ending} }}", w=normal(8, 8, 2, 2))
    x, y = normal(3, 8, 2, 2), (normal(3, 4, 4) > 0).astype(int)
    want = mean_loss(np.moveaxis(run(model, {"x": x})[0], 1, -1), y)
    assert classifier(model).partial_fit(x, y).loss_curve_ == [pytest.approx(want, rel=1e-5)]


def test_a_regressor_takes_a_number_for_each_token():
    model = encoder_model("y = MatMul(states, last)", "float[N,T] y", last=normal(6))
    batches = [(x, x["input_ids"] / 9) for x, _ in (sentences(4, 3), sentences(4, 8))]
    want = np.mean([np.mean((run(model, x)[0] - y) ** 2) / 2 for x, y in batches])
    assert regressor(model, learning_rate=1e-30).fit(batches).loss_curve_[0] == pytest.approx(want, rel=1e-5)


def test_a_decoders_cache_is_fed_empty_and_stays_in_the_file(engine):
    text = """g (int64[N,T] ids, float[N,P,6] "past_key_values.0.key") => (float[N,T,20] y, float[N,L,6] present) {
        e = Gather(words, ids)  present = Concat<axis=1>("past_key_values.0.key", e)
        k = Transpose<perm=[0,2,1]>(present)
        s = MatMul(e, k)  p = Softmax(s)  h = MatMul(p, present)  y = MatMul(h, last) }"""
    model, ids = parse(text, words=normal(20, 6), last=normal(6, 20)), sentences(4, 5)[0]["input_ids"]
    fitted = classifier(model, engine=engine).partial_fit(ids, ids)
    feeds = {"ids": ids, "past_key_values.0.key": np.zeros((4, 0, 6), np.float32)}
    assert fitted.loss_curve_[0] == pytest.approx(mean_loss(run(model, feeds)[0], ids), rel=1e-5)
    fitted.partial_fit(ids[:, :3], ids[:, :3]).partial_fit(feeds, ids)
    np.testing.assert_array_equal(run(fitted.get_trained_onnx(), feeds)[0].argmax(2), fitted.predict(ids))
    with pytest.raises(TrainingError, match="empty cache"):
        fitted.partial_fit(feeds | {"past_key_values.0.key": normal(4, 2, 6)}, ids)


def test_labels_that_do_not_fit_are_refused():
    x, y = tagged(5, 6)
    for labels, message in [
        (y[:, 1:], "without their axis of classes"),
        (y * 0 - 100, "is -100"),
        (y + 9, "4 classes"),
    ]:
        with pytest.raises(TrainingError, match=message):
            classifier(TAGGER).fit(x, labels)
    with pytest.raises(TrainingError, match=r"need \[5, 6\]"):
        classifier(TAGGER).partial_fit(x, y).partial_fit(x, y[:, 1:])


def test_an_epochs_loss_is_the_mean_over_its_labelled_tokens():
    x, y = tagged(22, 6)
    y[:4] = y[4:8, 1:] = -100
    fitted = classifier(TAGGER, learning_rate=1e-30, batch_size=4, shuffle=False, max_iter=1).fit(x, y)
    assert fitted.loss_curve_ == [pytest.approx(mean_loss(run(TAGGER, x)[0], y), rel=1e-5)]


def test_the_holdout_is_drawn_from_the_samples_that_have_a_label():
    x, y = tagged(400, 4)
    y[30:] = -100
    assert classifier(TAGGER, early_stopping="auto", max_iter=1).fit(x, y).holdout_["samples"] == 3
    assert classifier(TAGGER, early_stopping="auto", max_iter=1).fit([(x, y)]).holdout_["samples"] == 3
