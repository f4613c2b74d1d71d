"""Each loss, penalty, optimizer and schedule against its formula, in float64."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax

from onnxloom.estimators import Constant, Cosine, InverseScaling, Optimal, TrainingError
from support.models import parse
from support.training import (
    class_data,
    classifier,
    initializers,
    linear_model,
    normal,
    regression_data,
    regressor,
    softmax_model,
)

X, Y = regression_data(20, np.float64)
ONES = np.column_stack([X, np.ones(len(X))])
START = np.array([0.5, -0.25, 0.125, 0.25])
NOT_BIAS = np.array([1, 1, 1, 0])


def fit(sample_weight=None, **params):
    estimator = regressor(linear_model(np.float64), **{"batch_size": 20, "shuffle": False, **params})
    estimator.fit(X, Y, sample_weight)
    return estimator, np.append(estimator.trained_coef_["w"], estimator.trained_coef_["b"])


def slope(function, at):
    return np.array([(function(at + step) - function(at - step)) / 2e-6 for step in 1e-6 * np.eye(len(at))])


def assert_one_step_of(objective, **params):
    estimator, weights = fit(optimizer="sgd", learning_rate=0.1, max_iter=1, **params)
    np.testing.assert_allclose(estimator.loss_curve_, [objective(START)], rtol=1e-12)
    np.testing.assert_allclose(weights, START - 0.1 * slope(objective, START), atol=1e-8)


@pytest.mark.parametrize(
    ("params", "formula"),
    [
        ({"loss": "squared_error"}, lambda e: e**2 / 2),
        ({"loss": "absolute_error"}, np.abs),
        ({"loss": "elastic", "loss_l1_ratio": 0.3}, lambda e: 0.3 * np.abs(e) + 0.7 * e**2 / 2),
        ({"loss": "huber", "huber_delta": 2.0}, lambda e: np.where(np.abs(e) > 2, 2 * (np.abs(e) - 1), e**2 / 2)),
    ],
)
@pytest.mark.parametrize("weights", [None, np.arange(20.0)])
def test_losses(params, formula, weights):
    assert_one_step_of(lambda w: np.average(formula(ONES @ w - Y), weights=weights), sample_weight=weights, **params)


@pytest.mark.parametrize(("penalty", "share"), [("l1", 1), ("l2", 0), ("elasticnet", 0.4)])
def test_penalties_spare_the_bias(penalty, share):
    def objective(w):
        return np.mean((ONES @ w - Y) ** 2) / 2 + 0.7 * NOT_BIAS @ (share * np.abs(w) + (1 - share) * w**2 / 2)

    assert_one_step_of(objective, penalty=penalty, alpha=0.7, l1_ratio=0.4)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "nesterov", "adam", "adamw"])
def test_optimizers_over_short_batches(optimizer, engine):
    w, first, second, step, rate = START, 0, 0, 0, 0.05
    for batch in [slice(0, 6), slice(6, 12), slice(12, 18), slice(18, 20)] * 3:
        gradient, step = ONES[batch].T @ (ONES[batch] @ w - Y[batch]) / len(Y[batch]), step + 1
        if optimizer.startswith("adam"):
            first, second = 0.8 * first + 0.2 * gradient, 0.95 * second + 0.05 * gradient**2
            move = first / (1 - 0.8**step) / np.sqrt(second / (1 - 0.95**step))
            move += 0.3 * NOT_BIAS * w * (optimizer == "adamw")
        else:
            first = 0.7 * first + gradient
            move = {"sgd": gradient, "momentum": first, "nesterov": gradient + 0.7 * first}[optimizer]
        w = w - rate * move
    settings = {"momentum": 0.7, "beta_1": 0.8, "beta_2": 0.95, "weight_decay": 0.3, "epsilon": 1e-14}
    _, got = fit(optimizer=optimizer, learning_rate=rate, batch_size=6, max_iter=3, engine=engine, **settings)
    np.testing.assert_allclose(got, w, atol=1e-10)


STEPS = np.arange(6)


@pytest.mark.parametrize(
    ("learning_rate", "rates"),
    [
        ("constant", np.full(6, 0.1)),
        ("invscaling", 0.1 / (STEPS + 1) ** 0.25),
        ("optimal", 1 / (2 * (1 / (2 * 0.1) + STEPS))),
        ("cosine", 0.05 * (1 + np.cos(np.pi * STEPS / 6))),
        (Constant(0.2), np.full(6, 0.2)),
        (InverseScaling(0.2, power=1), 0.2 / (STEPS + 1)),
        (Optimal(0.2, alpha=5), 0.2 / (1 + STEPS)),
        (Cosine(0.2, final_rate=0.1, period=2), [0.2, 0.15] * 3),
    ],
)
def test_schedules(learning_rate, rates):
    w = START
    for rate in rates:
        w = w - rate * ONES.T @ (ONES @ w - Y) / len(Y)
    _, got = fit(optimizer="sgd", learning_rate=learning_rate, learning_rate_init=0.1, alpha=2.0, max_iter=6)
    np.testing.assert_allclose(got, w, atol=1e-12)


@pytest.mark.parametrize(
    "ending",
    [
        "y = Softmax(z)",
        "y = Identity(z)",
        "y = LogSoftmax(z)",
        "l = LogSoftmax(z)\n y = Exp(l)",
        'p = Softmax(z)\n y = ai.onnx.ml.Normalizer <norm = "L1"> (p)',
    ],
)
def test_log_loss_is_exact_where_probabilities_round_to_zero(ending):
    (x, y), model = class_data(), softmax_model(ending, scale=300)
    weights = np.linspace(0, 2, len(y))
    fitted = classifier(model, batch_size=len(y), max_iter=1).fit(x, y, weights)
    expected = -np.average(log_softmax(x @ initializers(model)["w"], axis=1)[np.arange(len(y)), y], weights=weights)
    assert expected > 100
    np.testing.assert_allclose(fitted.loss_curve_, [expected], rtol=1e-5)
    np.testing.assert_allclose(fitted.predict_proba(x).sum(axis=1), 1)


@pytest.mark.parametrize(
    "ending", ["y = Sigmoid(z)", "y = Identity(z)", "p = Sigmoid(z)\n q = Sub(one, p)\n y = Concat <axis = 1> (q, p)"]
)
def test_binary_log_loss_is_exact_too(ending):
    w, x = 300 * normal(3, 1), normal(50, 3)
    model = parse(f"g (float[N,3] x) => (float[N,?] y) {{ z = MatMul(x, w)\n {ending} }}", w=w, one=np.float32(1))
    y = np.where(x[:, 0] > 0, "yes", "no")
    fitted = classifier(model, batch_size=50, max_iter=1).fit(x, y)
    z = (x @ w)[:, 0].astype(np.float64)
    np.testing.assert_allclose(fitted.loss_curve_, [np.mean(np.logaddexp(0, z) - z * (y == "yes"))], rtol=1e-5)
    z = (x @ fitted.trained_coef_["w"])[:, 0]
    np.testing.assert_allclose(fitted.predict_proba(x)[:, 1], expit(z), atol=1e-4)
    assert fitted.predict(x).tolist() == np.where(z > 0, "yes", "no").tolist()


def test_a_classifier_takes_error_losses_on_its_probabilities():
    x, y = class_data()
    model = softmax_model()
    fitted = classifier(model, loss="squared_error", batch_size=len(y), max_iter=1).fit(x, y)
    errors = np.exp(log_softmax(x @ initializers(model)["w"], axis=1)) - np.eye(3)[y]
    np.testing.assert_allclose(fitted.loss_curve_, [np.mean(errors**2) / 2], rtol=1e-5)


OWN_LOSS = """g (double[N,3] x, double[N,1] t) => (double cost, double[N,1] y) {
    p = MatMul(x, w)\n y = Add(p, b)\n e = Sub(y, t)\n c = Cosh(e)\n l = Log(c)
    cost = ReduceMean <keepdims = 0> (l) }"""


@pytest.mark.parametrize("data", [(X, Y), ({"x": X}, Y), ({"x": X, "t": Y[:, None]},)])
def test_a_scalar_output_of_the_graph_is_a_loss(data):
    def objective(w):
        return np.mean(np.log(np.cosh(ONES @ w - Y)))

    model = parse(OWN_LOSS, w=START[:3, None], b=START[3:])
    fitted = regressor(model, loss="cost", optimizer="sgd", learning_rate=0.1, max_iter=1).fit(*data)
    expected = START - 0.1 * slope(objective, START)
    np.testing.assert_allclose(fitted.loss_curve_, [objective(START)])
    np.testing.assert_allclose(fitted.predict(data[0]), ONES @ expected, atol=1e-8)
    with pytest.raises(TrainingError, match="samples cannot be weighted"):
        fitted.fit(X, Y, np.ones(len(Y)))


def test_a_classifier_with_a_loss_of_its_own():
    text = "g (float[N,3] x, int64[N] t) => (float[N,3] z, float cost) {"
    model = parse(text + "z = Gemm(x, w, b)\n cost = SoftmaxCrossEntropyLoss(z, t) }", **initializers(softmax_model()))
    x, y = class_data()
    own, built_in = classifier(model, loss="cost").fit(x, y), classifier().fit(x, y)
    np.testing.assert_allclose(own.predict_proba(x), built_in.predict_proba(x), atol=1e-5)
    assert own.predict(x).tolist() == built_in.predict(x).tolist()
