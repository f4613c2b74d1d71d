"""A fit with no settings: the holdout, the original as epoch 0, and the rate that is found by trial."""

import pickle
import warnings
from collections import Counter

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

from onnxloom.estimators import OnnxClassifier, OnnxRegressor, OverfittingWarning, TrainingError
from onnxloom.training.data.samples import Checked
from onnxloom.training.fitting import rate
from onnxloom.training.fitting.stepper import Stepper
from support.models import parse, run
from support.training import (
    assert_same_weights,
    class_data,
    export,
    export_lightgbm,
    initializers,
    linear_model,
    normal,
    regression_data,
    regressor,
    softmax_model,
)

X, Y = regression_data()
ROWS = normal(4000, 4)
NOISY = ROWS[:, 0] + normal(4000)
OLD, NEW, TEST = slice(1500), slice(1500, 2000), slice(2000, None)


def default(model=None, **params):
    return OnnxRegressor(linear_model() if model is None else model, **{"engine": "numpy", "random_state": 0, **params})


def booster(y):
    return LGBMRegressor(n_estimators=30, num_leaves=12, verbose=-1, n_jobs=1).fit(ROWS[OLD], y[OLD])


def error(estimator, y):
    return np.mean((estimator.predict(ROWS[TEST]) - y[TEST]) ** 2)


def test_a_forest_with_nothing_to_learn_does_not_get_worse():
    source = booster(NOISY / 10)
    fitted = default(export_lightgbm(source)).fit(ROWS[NEW], NOISY[NEW] / 10)
    assert fitted.holdout_["samples"] == 50
    assert error(fitted, NOISY / 10) < 1.02 * error(source, NOISY / 10)


@pytest.mark.parametrize("unit", [1e-4, 1, 1e5])
def test_a_forest_follows_a_drift_whatever_the_unit_of_y(unit):
    source, drifted = booster(NOISY * unit), (NOISY + ROWS[:, 0] + 1) * unit
    fitted = default(export_lightgbm(source), max_iter=30).fit(ROWS[NEW], drifted[NEW])
    assert error(fitted, drifted) < 1.35 * unit**2 < 0.5 * error(source, drifted)


@pytest.mark.parametrize("params", [{}, {"early_stopping": True, "learning_rate": 0.1}])
def test_the_original_comes_back_if_no_epoch_beats_it_and_the_fit_says_so(params):
    own = run(linear_model(), {"x": X})[0][:, 0]
    with pytest.warns(OverfittingWarning, match="original weights are kept"):
        fitted = default(**params).fit(X, Y, X_val=X, y_val=own)
    assert (fitted.best_epoch_, fitted.n_iter_) == (0, 10)
    assert fitted.holdout_["loss_after"] == fitted.holdout_["loss_before"]
    np.testing.assert_equal(initializers(fitted.get_trained_onnx()), initializers(linear_model()))


def test_a_warm_start_keeps_the_weights_that_it_began_with_if_they_are_best():
    fitted = default(warm_start=True, max_iter=15, optimizer="sgd").fit(X, Y)
    before, epochs = fitted.trained_coef_, fitted.n_iter_
    fitted.fit(X, -Y, X_val=X, y_val=Y)
    assert fitted.best_epoch_ == epochs
    np.testing.assert_equal(fitted.trained_coef_, before)


def test_ctrl_c_leaves_the_best_weights_too(monkeypatch):
    calls, take_steps = [], Stepper.take_steps

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return take_steps(*arguments)

    monkeypatch.setattr(Stepper, "take_steps", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        fitted = default(learning_rate=0.1).fit(X, -Y, X_val=X, y_val=Y)
    assert fitted.get_state()["step"] > 0
    np.testing.assert_equal(fitted.trained_coef_, initializers(linear_model()))


def test_nothing_is_held_out_of_a_few_samples_or_of_a_partial_fit():
    with pytest.warns(OverfittingWarning, match="4 numbers on 19 samples"):
        assert default(max_iter=2).fit(X[:19], Y[:19]).holdout_ is None
    assert default(max_iter=1).fit(X[:1], Y[:1]).best_epoch_ is None
    assert default().partial_fit(X, Y).holdout_ is None
    assert default(max_iter=2).fit(X, Y, np.arange(70) < 30).holdout_["samples"] == 3


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adamw"])
def test_the_rate_suits_each_optimizer(optimizer):
    assert default(optimizer=optimizer, max_iter=60).fit(X, Y).score(X, Y) > 0.99


def test_a_classifier_learns_on_each_engine_and_on_a_gpu(engine, gpu):
    x, y = class_data()
    estimator = OnnxClassifier(softmax_model(), max_iter=10, random_state=0, engine=engine)
    curve = estimator.fit(x, y).loss_curve_
    assert estimator.score(x, y) > 0.9
    np.testing.assert_allclose(estimator.set_params(device="cuda").fit(x, y).loss_curve_, curve, rtol=1e-2)


UNITS = np.array([2e4, 10, 1e-3, 1], np.float32)


def in_units(kind):
    if kind == "exported":
        return export(LinearRegression().fit(ROWS * UNITS, NOISY), ROWS)
    weights = {"w": (np.ones((1, 4)) / UNITS).astype(np.float32), "b": np.zeros(1, np.float32)}
    return parse("g (float[N,4] x) => (float[N,1] y) { y = Gemm<transB=1>(x, w, b) }", **weights)


@pytest.mark.parametrize(("kind", "optimizer"), [("exported", "adam"), ("transposed", "adam"), ("exported", "sgd")])
def test_a_linear_model_learns_whatever_the_units_of_its_columns(kind, optimizer):
    x, y = ROWS * UNITS, ROWS @ [2, -1, 3, 1] + 1
    assert default(in_units(kind), optimizer=optimizer, max_iter=15).fit(x[NEW], y[NEW]).score(x[TEST], y[TEST]) > 0.99


@pytest.mark.parametrize("n_classes", [2, 3])
def test_so_does_a_linear_classifier(n_classes):
    x, y = ROWS * UNITS, ROWS[:, 1 : 1 + n_classes].argmax(axis=1)
    source = LogisticRegression().fit(ROWS, ROWS[:, :n_classes].argmax(axis=1))
    source.coef_ /= UNITS
    fitted = OnnxClassifier(export(source, x), engine="numpy", random_state=0, max_iter=15).fit(x[NEW], y[NEW])
    assert fitted.score(x[TEST], y[TEST]) > 0.93


def test_the_scales_of_the_steps_are_stored_with_the_rate():
    x = ROWS * UNITS
    first = default(in_units("exported")).partial_fit(x[:100], NOISY[:100])
    second = pickle.loads(pickle.dumps(first))
    assert_same_weights(first.partial_fit(x[100:150], NOISY[100:150]), second.partial_fit(x[100:150], NOISY[100:150]))


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_class_is_both_held_out_and_trained_on(seed):
    labels = np.repeat(np.array(["common", "rare", "single"], object), [95, 4, 1])
    kept, held = Checked({"x": ROWS[:100]}, labels, None).split_if_enough(0.1, seed, by_class=True)
    assert Counter(held.y) == {"common": 10, "rare": 1}
    assert Counter(kept.y) == {"common": 85, "rare": 3, "single": 1}


def test_weights_count_on_the_holdout():
    weight = np.where(X[:, 0] > 0, 9.0, 1.0)
    _, held = Checked({"x": X}, Y, weight).split_if_enough(0.1, 0, by_class=False)
    errors = run(linear_model(), held.rows)[0].ravel() - held.y
    fitted = default(max_iter=1).fit(X, Y, sample_weight=weight)
    assert fitted.holdout_["loss_before"] == pytest.approx(np.average(errors**2 / 2, weights=held.weight), rel=1e-5)


def test_a_stream_finds_its_rate_once():
    streamed = default().partial_fit(X, Y)
    first = streamed.get_state()["rate"]
    for _ in range(30):
        streamed.partial_fit(X, Y)
    assert streamed.get_state()["rate"] == first
    assert streamed.score(X, Y) > 0.95


def test_a_large_network_stays_under_its_ceiling(monkeypatch):
    monkeypatch.setattr(rate, "_LARGE", 2)
    monkeypatch.setattr(rate, "_CEILING", 1e-4)
    assert default(max_iter=1).fit(X, Y).get_state()["rate"] == pytest.approx(1e-4 / np.sqrt(3))


@pytest.mark.parametrize(("setback", "cuts"), [(3, 0), (30, 2)])
def test_a_large_network_may_first_lose_some_of_what_its_new_head_had_fitted(monkeypatch, setback, cuts):
    monkeypatch.setattr(rate, "_LARGE", 2)
    rates, take_steps = [], Stepper.take_steps

    def noting_rates(self, state, examples, batches, scalars):
        rates.append(scalars[0][0])
        return take_steps(self, state, examples, batches, scalars)

    # The first trial moves nothing. The second adds `setback` times its loss, and the others in proportion to the rate.
    monkeypatch.setattr(Stepper, "take_steps", noting_rates)
    monkeypatch.setattr(Stepper, "mean_loss", lambda *_: 1 + setback * rates[-1] / (max(rates) or 1))
    model = parse("g (float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }", w=np.ones((3, 2), np.float32))
    fitted = default(model, head="mean").partial_fit(X, Y)
    assert fitted.get_state()["rate"] == pytest.approx(rate._CEILING / np.sqrt(8) / 4**cuts)


def test_the_rate_warms_up_and_a_spike_in_the_gradient_is_clipped():
    model = parse("g (double[N,1] x) => (double[N,1] y) { y = MatMul(x, w) }", w=np.zeros((1, 1)))
    x = np.ones((4, 1))
    streamed = default(model, optimizer="sgd", loss="absolute_error").partial_fit(x, np.full(4, 100))
    state = streamed.get_state()
    assert (state["weights"]["w"].item(), state["gradient_limit"]) == (pytest.approx(state["rate"] / 8), 1)
    # This gradient is 50, and moves the weight as one of 1 does.
    moved = streamed.partial_fit(50 * x, np.full(4, 100)).trained_coef_["w"].item()
    assert moved == pytest.approx(state["rate"] * (1 + 2) / 8)


def test_the_rate_is_cut_on_a_plateau():
    own = run(linear_model(), {"x": X})[0][:, 0]
    first, later = (default(max_iter=n).fit(X, Y, X_val=X, y_val=own).get_state()["rate"] for n in (1, 7))
    assert later == first / 4


def test_a_default_fit_resumes_to_the_same_result(tmp_path):
    whole = default(max_iter=25).fit(X, Y)
    default(max_iter=12, checkpoint=tmp_path / "c").fit(X, Y)
    resumed = default(max_iter=25, random_state=1).fit(X, Y, resume_from=tmp_path / "c")
    assert_same_weights(resumed, whole)
    assert (resumed.loss_curve_, resumed.best_epoch_) == (whole.loss_curve_, whole.best_epoch_)


def test_a_partial_fit_with_a_number_for_its_rate_takes_plain_steps():
    assert_same_weights(
        default(learning_rate=0.1).partial_fit(X, Y), regressor(learning_rate=0.1, max_iter=1).fit(X, Y)
    )


ENCODER = "g (int64[N,T] ids) => (y) {{ states = Gather(table, ids)\n {} }}"
POOLED = "pooled = ReduceMean <keepdims = 0> (states, one)\n"


def fit_encoder(ending, y):
    model = parse(ENCODER.format(ending), table=normal(50, 16), one=np.array([1]), w=normal(16, 16), b=normal(16))
    with warnings.catch_warnings(action="ignore"):
        return OnnxClassifier(model, max_iter=1, engine="numpy").fit(np.arange(240).reshape(40, 6) % 50, y)


@pytest.mark.parametrize(
    "ending",
    [
        "y = Identity(states)",
        POOLED + "y = Identity(pooled)",
        POOLED + "h = Gemm(pooled, w, b)  y = Tanh(h)",
        POOLED + "h = Gemm(pooled, w, b)  y = Add(h, pooled)",
    ],
)
@pytest.mark.parametrize("labels", [np.arange(4), np.array(list("abcd"))])
def test_an_encoder_with_no_head_is_refused(ending, labels):
    with pytest.raises(TrainingError, match=r"no classification head.*OnnxTransformer"):
        fit_encoder(ending, np.tile(labels, 10))


@pytest.mark.parametrize(
    "ending",
    [
        "h = MatMul(pooled, w)  y = Add(b, h)",
        "y = Softmax(pooled)",
        "h = MatMul(pooled, w)  cap = Constant<value_float=30.0>()  d = Div(h, cap)  t = Tanh(d)  y = Mul(t, cap)",
        "h = MatMul(pooled, w)  other = Gemm(pooled, w, b)  y = Mean(h, other)",
        "h = MatMul(states, w)  y = ReduceMean<keepdims=0>(h, one)",
        "h = MatMul(pooled, w)  shut = Less(pooled, b)  y = Where(shut, b, h)",
    ],
)
def test_a_head_may_have_classes_that_y_lacks(ending):
    assert len(fit_encoder(POOLED + ending, np.arange(40) % 4).classes_) == 16
