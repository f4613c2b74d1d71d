"""Batches as they come: lists and loaders."""

import weakref

import numpy as np
import pytest

from onnxloom.estimators import OnnxClassifier, TrainingError
from onnxloom.training.data import streaming
from onnxloom.training.fitting.stepper import Stepper
from support.training import (
    assert_same_weights,
    class_data,
    classifier,
    encoder_model,
    regression_data,
    regressor,
    sentences,
)

X, Y = class_data(96)
LIST = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 96, 8)]


class Loader:
    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        return iter(self._batches())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_batches_take_the_steps_that_their_array_does(gpu, device):
    weights = np.r_[np.zeros(8), np.arange(88.0)]
    params = {
        "shuffle": False,
        "learning_rate": "cosine",
        "class_weight": "balanced",
        "batch_size": 8,
        "device": device,
    }
    whole = classifier(**params).fit(X, Y, weights, X_val=X, y_val=Y)
    weighted = [(*batch, part) for batch, part in zip(LIST, weights.reshape(-1, 8), strict=True)]
    for batches in (weighted, Loader(lambda: weighted)):
        fitted = classifier(**params).fit(batches, X_val=LIST)
        np.testing.assert_allclose(fitted.loss_curve_, whole.loss_curve_, rtol=1e-5)
        for key in ("samples", "loss_before", "loss_after", "score_after"):
            assert fitted.holdout_[key] == pytest.approx(whole.holdout_[key], rel=1e-5)


def test_the_r2_of_batches_is_that_of_all_their_samples():
    x, y = regression_data()
    fitted = regressor().fit(x, y, X_val=[(x[:9], y[:9]), (x[9:], y[9:])])
    assert fitted.holdout_["score_after"] == pytest.approx(fitted.score(x, y))


def test_the_holdout_of_a_loader_that_shuffles_and_pads_anew_is_never_trained_on(monkeypatch):
    rng, seen, take_steps = np.random.default_rng(0), set(), Stepper.take_steps
    rows = [[1 + number % 10, 1 + number // 10] + [3] * (number % 4) for number in range(80)]

    def batches():
        for chosen in rng.permutation(80).reshape(-1, 4):
            length = max(len(rows[number]) for number in chosen)
            ids = np.array([[19] * (length - len(rows[number])) + rows[number] for number in chosen])
            yield {"input_ids": ids, "attention_mask": (ids != 19).astype(int)}, chosen % 2

    def recording(self, state, examples, batches, scalars):
        seen.update(tuple(row[row != 19]) for row in examples["input_ids"][batches.ravel()])
        return take_steps(self, state, examples, batches, scalars)

    monkeypatch.setattr(Stepper, "take_steps", recording)
    fitted = OnnxClassifier(encoder_model(), head="first", max_iter=3, engine="numpy", random_state=0)
    assert fitted.fit(Loader(batches)).holdout_["samples"] == 8 and len(seen) == 72


def test_a_list_of_many_lengths_is_shuffled_and_resumed(tmp_path):
    batches = [sentences(6, length) for length in range(3, 9)]
    params = {"head": "mean", "early_stopping": True, "learning_rate": 0.01}
    whole = classifier(encoder_model(), **params, max_iter=4).fit(batches)
    classifier(encoder_model(), **params, max_iter=2, checkpoint=tmp_path / "c").fit(batches)
    resumed = classifier(encoder_model(), **params, max_iter=4).fit(batches, resume_from=tmp_path / "c")
    assert_same_weights(whole, resumed)
    assert whole.loss_curve_ == resumed.loss_curve_
    assert whole.loss_curve_ != resumed.set_params(shuffle=False).fit(batches).loss_curve_


def test_batches_are_not_kept(monkeypatch):
    monkeypatch.setattr(streaming, "_SAMPLE_BATCHES", 2)
    made, alive = [], []

    def batches():
        for x, y in LIST:
            made.append(weakref.ref(x := x.copy()))
            alive.append(sum(reference() is not None for reference in made))
            yield x, y

    classifier(max_iter=2).fit(Loader(batches))
    assert max(alive) <= 4


def test_augmented_samples_cannot_be_held_out():
    rng = np.random.default_rng(0)
    noisy = Loader(lambda: ((x + rng.normal(size=x.shape) / 99, y) for x, y in LIST))
    with pytest.warns(UserWarning, match="differ from pass to pass"):
        assert classifier(early_stopping="auto").fit(noisy).holdout_ is None
    with pytest.raises(TrainingError, match="X_val"):
        classifier(early_stopping=True).fit(noisy)


def test_bad_batches_are_refused():
    once = iter(LIST)
    for batches, message in [
        (iter(LIST), "cannot start again"),
        (Loader(lambda: once), "must start again"),
        ([*LIST, 5], r"must be \(X, y\)"),
        ([*LIST, (X[:2], [7, 7])], "3 classes"),
    ]:
        with pytest.raises(TrainingError, match=message):
            classifier().fit(batches)
