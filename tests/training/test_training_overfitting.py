"""The warnings on overfitting, the figures on the holdout, and the anchor."""

import pickle
import warnings

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss, r2_score

from onnxloom.estimators import OnnxClassifier, OverfittingWarning
from support.models import parse, run
from support.training import (
    assert_same_weights,
    class_data,
    classifier,
    export_lightgbm,
    initializers,
    linear_model,
    normal,
    regression_data,
    regressor,
)

X, Y = regression_data()


@pytest.fixture(autouse=True)
def no_other_warning(quiet_fits):
    warnings.simplefilter("error", OverfittingWarning)


@pytest.fixture(scope="module")
def story():
    """A booster, what tunes its export on noisy rows, and more rows that are held out."""
    x, y = make_classification(3000, 10, n_informative=5, flip_y=0.25, random_state=0)
    x = x.astype(np.float32)
    source = LGBMClassifier(n_estimators=30, verbose=-1, n_jobs=1).fit(x[:1500], y[:1500])
    model = export_lightgbm(source)

    def tune(*held_out, **params):
        estimator = OnnxClassifier(model, **{"learning_rate": 0.01, "early_stopping": False, **params})
        return estimator.set_params(engine="numpy", max_iter=20, random_state=0).fit(
            x[1500:2000], y[1500:2000], None, *held_out
        )

    return source, tune, (x[2000:], y[2000:])


def test_a_forest_that_is_tuned_unchecked_warns_and_does_overfit(story):
    source, tune, (x, y) = story
    with pytest.warns(OverfittingWarning, match="930 numbers on 500 samples.*early_stopping.*anchor") as caught:
        fitted = tune()
    assert [warning.filename for warning in caught] == [__file__]
    assert fitted.holdout_ is None
    assert log_loss(y, fitted.predict_proba(x)) > 1.1 * log_loss(y, source.predict_proba(x))


def test_the_holdout_figures_are_those_of_the_original_and_the_tuned_model(story):
    source, tune, (x, y) = story
    with pytest.warns(OverfittingWarning, match="worse than the original"):
        fitted = tune(x, y)
    expected = {"samples": 1000}
    for when, model in (("before", source), ("after", fitted)):
        expected |= {f"loss_{when}": log_loss(y, model.predict_proba(x)), f"score_{when}": model.score(x, y)}
    figures = fitted.holdout_
    assert (figures.pop("metric"), figures) == ("accuracy", pytest.approx(expected, rel=1e-5))
    assert pickle.loads(pickle.dumps(fitted)).holdout_ == fitted.holdout_


@pytest.mark.parametrize("cure", [{"anchor": 0.3}, {"early_stopping": True, "learning_rate": 0.001}])
def test_an_anchor_or_early_stopping_cures_it(story, cure):
    _, tune, held_out = story
    figures = tune(*held_out, **cure).holdout_
    assert figures["loss_after"] < figures["loss_before"]


def test_what_is_checked_or_has_samples_enough_does_not_warn():
    x, y = class_data()
    assert regressor().fit(X[:40], Y[:40]).holdout_ is None
    assert classifier(anchor=0.1).fit(x, y).holdout_ is None
    assert classifier().partial_fit(x, y).holdout_ is None
    assert classifier(early_stopping=True).fit(x, y).holdout_["samples"] == 9
    estimator = regressor(penalty="l2")
    with pytest.raises(OverfittingWarning):
        estimator.fit(X[:39], Y[:39])
    assert not hasattr(estimator, "loss_curve_")


def test_a_holdout_loss_that_turns_up_again_warns():
    with pytest.warns(OverfittingWarning, match="was down to .* and ended at"):
        regressor(learning_rate=0.05, max_iter=20).fit(X, Y, X_val=X, y_val=0.7 * Y)


def test_a_fit_with_no_better_epoch_says_so():
    y = run(linear_model(), {"x": X})[0]
    with pytest.warns(OverfittingWarning, match="No epoch did better"):
        regressor(early_stopping=True).fit(X, Y, X_val=X, y_val=y[:, 0])


def test_before_is_the_original_model_even_after_a_warm_start_or_a_checkpoint(tmp_path):
    params, before = {"learning_rate": 0.05, "anchor": 0.5}, run(linear_model(), {"x": X})[0][:, 0]
    whole = regressor(max_iter=4, **params).fit(X, Y, None, X, Y)
    assert whole.holdout_["score_before"] == pytest.approx(r2_score(Y, before))
    assert (whole.holdout_["metric"], whole.holdout_["score_after"]) == ("r2", pytest.approx(whole.score(X, Y)))
    warm = regressor(max_iter=2, warm_start=True, checkpoint=tmp_path / "c", **params).fit(X, Y, None, X, Y)
    resumed = regressor(max_iter=4, **params).fit(X, Y, None, X, Y, resume_from=tmp_path / "c")
    for other in (warm.fit(X, Y, None, X, Y), resumed):
        assert_same_weights(other, whole)
        assert other.holdout_ == whole.holdout_
    assert warm.fit(X, Y).holdout_ is None
    assert regressor().fit(X, Y, None, X[:1], Y[:1]).holdout_["score_after"] is None


def test_a_label_that_x_cannot_give_leaves_the_scores_out():
    text = """g (float[N,3] x, int64[1] shape) => (int64[N] label, float[N,3] y) {
        z = MatMul(x, w)\n y = Softmax(z)\n best = ArgMax <axis = 1> (y)\n index = Gather(labels, best)
        label = Reshape(index, shape) }"""
    x, y = class_data()
    figures = classifier(parse(text, w=normal(3, 3), labels=np.arange(3))).fit(x, y, None, x, y).holdout_
    assert figures["loss_after"] < figures["loss_before"] and figures["score_after"] is None


@pytest.mark.parametrize("alpha", [0, 0.2])
def test_the_anchor_gives_the_ridge_fit_around_the_original_weights(alpha):
    params = {"optimizer": "sgd", "learning_rate": 0.3, "batch_size": len(X), "max_iter": 60}
    fitted = regressor(anchor=0.7, penalty="l2" if alpha else None, alpha=alpha, **params).fit(X, Y)
    design, original = np.c_[X, np.ones(len(X))], initializers(linear_model())["w"][:, 0]
    # The bias is free.
    curvature = design.T @ design / len(X) + np.diag([0.7 + alpha] * 3 + [0])
    best = np.linalg.solve(curvature, design.T @ Y / len(X) + np.append(0.7 * original, 0))
    np.testing.assert_allclose(np.append(*fitted.trained_coef_.values()), best, atol=1e-5)
