"""The Shapley values of exported pipelines, against brute force through onnxruntime."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline

import onnxloom
from support.cases import CASES, data_sets
from support.models import parse
from support.shapley import brute_force

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

NUMERIC = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.RobustScaler,
    preprocessing.PowerTransformer,
    preprocessing.Binarizer,
    lambda: preprocessing.KBinsDiscretizer(4, encode="onehot-dense", strategy="uniform"),
    lambda: preprocessing.KBinsDiscretizer(4, encode="ordinal", strategy="uniform"),
)
CATEGORICAL = (
    lambda: preprocessing.OneHotEncoder(sparse_output=False, handle_unknown="ignore"),
    lambda: preprocessing.OneHotEncoder(sparse_output=False, drop="first"),
    preprocessing.OrdinalEncoder,
)
SMALL = {"n_estimators": 4, "random_state": 0}


def blend():
    members = [ensemble.ExtraTreesRegressor(**SMALL), linear_model.Ridge(), ensemble.GradientBoostingRegressor(**SMALL)]
    return ensemble.VotingRegressor(list(zip("abc", members, strict=True)), weights=np.array([1.0, 2, 3]))


# Each with its number of classes, its method and its scale.
PREDICTORS = (
    (lambda: ensemble.RandomForestRegressor(**SMALL), 0, "tree", "output"),
    (lambda: ensemble.RandomForestClassifier(**SMALL), 2, "tree", "probability"),
    (lambda: ensemble.ExtraTreesClassifier(**SMALL), 3, "tree", "probability"),
    (lambda: ensemble.GradientBoostingClassifier(**SMALL), 2, "tree", "log-odds"),
    (lambda: ensemble.GradientBoostingClassifier(**SMALL), 3, "tree", "log-odds"),
    (lambda: ensemble.BaggingRegressor(max_features=0.6, **SMALL), 0, "tree", "output"),
    (blend, 0, "tree", "output"),
    (linear_model.Ridge, 0, "linear", "output"),
    (lambda: linear_model.LogisticRegression(C=0.1), 2, "linear", "log-odds"),
    (lambda: linear_model.LogisticRegression(C=0.1), 3, "linear", "log-odds"),
    (lambda: svm.SVR(kernel="linear", max_iter=500), 0, "linear", "output"),
    (lambda: make_pipeline(PCA(2), linear_model.Ridge()), 0, "linear", "output"),
    (lambda: make_pipeline(PCA(2), ensemble.RandomForestRegressor(**SMALL)), 0, "enumerated", "output"),
)


def loans(rng, count=150):
    numbers = rng.normal(size=(3, count)).astype(np.float32)
    kinds = rng.integers(3, size=(2, count))
    score = numbers[0] * numbers[1] + numbers[2] + (kinds[0] == 1) - kinds[1] * numbers[0] / 2
    numbers[1, rng.random(count) < 0.2] = np.nan
    texts = {
        "home": np.array(["own", "rent", "other"], object)[kinds[0]],
        "grade": np.array([*"ABC"], object)[kinds[1]],
    }
    table = pd.DataFrame({"income": numbers[0], "home": None, "debt": numbers[1], "age": numbers[2]} | texts)
    return table.astype(dict.fromkeys(texts, object)), score


def feeds_in(table):
    return {name: table[[name]].to_numpy() for name in table}


@pytest.mark.parametrize("seed", range(2 * len(PREDICTORS)))
@pytest.mark.thorough
def test_values_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    (table, score), (predictor, n_classes, method, scale) = loans(rng), PREDICTORS[seed % len(PREDICTORS)]
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), NUMERIC[seed % len(NUMERIC)]()), ["debt", "income"]),
        (CATEGORICAL[seed % len(CATEGORICAL)](), ["home", "grade"]),
        (NUMERIC[rng.integers(len(NUMERIC))](), ["age", "income"]),
    )
    target = pd.qcut(score, n_classes, labels=False) if n_classes else score
    pipeline = make_pipeline(columns, predictor()).fit(table, target)
    model = to_onnx(pipeline, table[:1])
    peer = onnxruntime.InferenceSession(model.SerializeToString())

    def predict(feeds):
        scores = peer.run(None, feeds)[-1]
        scores = np.array([list(row.values()) for row in scores]) if n_classes else scores
        if scale == "log-odds":
            return np.log(scores[:, 1:] / scores[:, :1])
        return scores[:, 1:] if n_classes == 2 else scores

    def comparable(values):
        """A softmax hides a shift of all its scores."""
        values = values if n_classes == 3 else values[..., None]
        return values[..., 1:] - values[..., :1] if scale == "log-odds" and n_classes == 3 else values

    session = onnxloom.InferenceSession(model, engine="compiled" if seed % 4 == 0 else "numpy")
    explanation = onnxloom.Explainer(session, table[:9])(table[9:14])
    assert (explanation.method, explanation.scale, explanation.feature_names) == (method, scale, list(table))
    wanted = brute_force(predict, feeds_in(table[9:14]), feeds_in(table[:9]))
    np.testing.assert_allclose(comparable(explanation.values), wanted, atol=2e-5)
    np.testing.assert_allclose(comparable(explanation.predictions), predict(feeds_in(table[9:14])), atol=2e-5)


@pytest.mark.parametrize("name", ["lgbm_categorical", "xgb_binary_nan", "catboost_binary", "mlp_binary_opset18"])
def test_binary_exports_are_explained_in_log_odds(name):
    path = CASES / "exports" / name / "model.onnx"
    session = onnxloom.InferenceSession(path, engine="numpy", zipmap=False)
    x, input_name = max((inputs[0] for inputs, _ in data_sets(path.parent)), key=len), session.get_inputs()[0].name

    def log_odds(feeds):
        chances = session.run(None, feeds)[-1].astype(float)
        return np.log(chances[:, 1] / chances[:, 0])

    explanation = onnxloom.Explainer(session, x[:3])(x[3:5])
    wanted = brute_force(log_odds, {input_name: x[3:5]}, {input_name: x[:3]})
    np.testing.assert_allclose(explanation.values, wanted[..., 0], atol=1e-3)


def test_a_gap_that_bins_would_spread_is_refused():
    x = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    model = to_onnx(make_pipeline(NUMERIC[-1](), linear_model.Ridge()).fit(x, x.sum(axis=1)), x[:1])
    with pytest.raises(onnxloom.FeedError, match="spreads to other columns"):
        onnxloom.Explainer(onnxloom.InferenceSession(model, engine="numpy"), x)([[np.nan, 0]])


def test_naive_bayes_is_additive_in_log_odds():
    x = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    estimator = GaussianNB().fit(x, (x[:, 0] + x[:, 1] ** 2 > 1).astype(int))
    explanation = onnxloom.Explainer(onnxloom.InferenceSession(to_onnx(estimator, x[:1]), engine="numpy"), x)(x[:2])
    wanted = brute_force(lambda feeds: np.diff(estimator.predict_log_proba(feeds["X"])), {"X": x[:2]}, {"X": x})
    assert (explanation.method, explanation.scale) == ("linear", "log-odds")
    np.testing.assert_allclose(explanation.values, wanted[..., 0], atol=1e-4)


def test_the_categories_of_a_dict_share_their_column():
    from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType

    records = [{"city": city, "rooms": float(rooms)} for city in ("Oslo", "Rome", "Bern") for rooms in range(4)]
    prices = [{"Oslo": 9, "Rome": 3, "Bern": 0}[record["city"]] + 2 * record["rooms"] for record in records]
    pipeline = make_pipeline(DictVectorizer(sparse=False), linear_model.LinearRegression()).fit(records, prices)
    types = [("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))]
    explanation = onnxloom.Explainer(to_onnx(pipeline, initial_types=types), pd.DataFrame(records))(records[3])
    assert explanation.feature_names == ["city", "rooms"]
    np.testing.assert_allclose(explanation.values, [[9 - 4, 2 * (3 - 1.5)]], atol=1e-5)
    assert explanation.reasons(1)["value_1"] == "Oslo"


@pytest.fixture(scope="module")
def network():
    x = np.random.default_rng(0).normal(size=(400, 6)).astype(np.float32)
    estimator = MLPRegressor(hidden_layer_sizes=(16,), max_iter=20, random_state=0).fit(x, x[:, 0] * x[:, 1] + x[:, 2])
    return estimator, onnxloom.InferenceSession(to_onnx(estimator, x[:1]), engine="numpy"), x


def test_a_network_with_few_columns_is_enumerated(network):
    estimator, session, x = network
    explanation = onnxloom.Explainer(session, x[:300])(x[-2:])
    assert explanation.method == "enumerated" and not explanation.standard_errors.any()
    wanted = brute_force(lambda feeds: estimator.predict(feeds["X"]), {"X": x[-2:]}, {"X": x[:300]})
    np.testing.assert_allclose(explanation.values, wanted[..., 0], atol=1e-5)


@pytest.mark.parametrize("n_background", [1, 10, 300])
def test_samples_add_up_and_miss_by_about_their_standard_errors(network, n_background):
    estimator, session, x = network
    rows, background = x[-3:], x[:n_background]
    exact = onnxloom.Explainer(session, background)(rows).values
    draws = [onnxloom.Explainer(session, background, samples=100, seed=seed)(rows) for seed in range(12)]
    assert draws[0].method == "sampled"
    np.testing.assert_allclose(draws[0].predictions, estimator.predict(rows), atol=1e-5)
    misses = np.array([(draw.values - exact) / draw.standard_errors for draw in draws])
    assert 0.7 < np.sqrt(np.square(misses).mean()) < 1.3
    again = onnxloom.Explainer(session, background, samples=100)(rows[1:])
    np.testing.assert_allclose(again.values, draws[0].values[1:], atol=1e-6)


def test_many_columns_are_sampled(engine):
    model = parse("g (float[N, 40] x) => (float[N] y) { y = ReduceMax <keepdims = 0> (x, axes) }", axes=np.array([1]))
    x = np.random.default_rng(0).random((6, 40), np.float32)
    x[0, 7] = 50
    explainer = onnxloom.Explainer(onnxloom.InferenceSession(model, engine=engine), x[1:])
    assert explainer.method == "sampled" and "ReduceMax" in explainer.why_not_exact
    reason = explainer(x[:1]).reasons(1).to_pylist()[0]
    assert (reason["reason_1"], reason["value_1"]) == ("x_7", "50")
    assert reason["contribution_1"] == pytest.approx(49, abs=0.1) and 0 < reason["standard_error_1"] < 0.01


@pytest.mark.parametrize(
    ("size", "body", "method"),
    [
        (1, "y = MatMul(x, w)", "linear"),
        (4, "y = MatMul(x, w)", "linear"),
        (1, "flat = Reshape(x, shape)\ny = MatMul(flat, w)", "linear"),
        (4, "flat = Reshape(x, shape)\ny = MatMul(flat, w)", "enumerated"),
    ],
)
def test_a_model_for_batches_of_one_size_takes_any_rows(size, body, method):
    w, x = np.array([[1], [-2], [3]], np.float32), np.random.default_rng(0).random((11, 3), np.float32)
    model = parse(f"g (float[{size}, 3] x) => (float[{size}, 1] y) {{ {body} }}", w=w, shape=np.array([size, 3]))
    explanation = onnxloom.Explainer(onnxloom.InferenceSession(model, engine="numpy"), x[:6])(x[6:])
    assert explanation.method == method
    np.testing.assert_allclose(explanation.values, (x[6:] - x[:6].mean(axis=0)) * w.T, atol=1e-6)
