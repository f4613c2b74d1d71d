"""Models that are fitted and exported here get the answers of the libraries that fitted them."""

import numpy as np
import onnxmltools
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import ensemble, impute, linear_model, neighbors, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

import onnxloom

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(400, 5))
AMOUNT = ROWS[:, 0] + ROWS[:, 1] * ROWS[:, 2] + 0.3 * RNG.normal(size=400)
TARGETS = {"amount": AMOUNT, "two": (AMOUNT > 0).astype(int), "four": np.digitize(AMOUNT, [-1, 0, 1])}
TARGETS["names"] = np.array(["d", "c", "b", "a"])[TARGETS["four"]]
GAPPY = np.where(RNG.random(ROWS.shape) < 0.1, np.nan, ROWS).astype(np.float32)
TABLES = {"float32": ROWS.astype(np.float32), "float64": ROWS, "gappy": GAPPY, "codes": np.abs(5 * GAPPY).round()}
TRAIN, TEST = slice(250), slice(250, None)
BOOSTING = {"n_estimators": 8, "n_jobs": 1}
TEXTS = ["The quick, brown fox!", "", "a b c the Fox fox", "brown brown dog; the end", "dog_2 and 42 foxes"]


def check(model, feeds, estimator, x, tolerance=2e-5):
    methods = [name for name in ("predict", "predict_proba") if hasattr(estimator, name)] or ["transform"]
    for engine in ("numpy", "compiled"):
        outputs = onnxloom.InferenceSession(model, engine=engine).run(None, feeds)
        for got, method in zip(outputs, methods, strict=False):
            want = getattr(estimator, method)(x)
            want = want.toarray() if hasattr(want, "toarray") else want
            got = np.array([[row[c] for c in estimator.classes_] for row in got]) if isinstance(got, list) else got
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got.reshape(want.shape), want, tolerance, tolerance)
            else:
                np.testing.assert_array_equal(got.reshape(want.shape), want)


def named(value):
    return value if isinstance(value, str) else type(value).__name__


@pytest.mark.parametrize(
    ("estimator", "table", "target"),
    [
        (svm.SVC(probability=True, random_state=0), "float32", "names"),
        (svm.SVC(probability=True, kernel="linear", random_state=0), "float32", "two"),
        (svm.SVC(probability=True, kernel="poly", random_state=0), "float64", "four"),
        (svm.SVC(), "float32", "two"),
        (svm.NuSVC(nu=0.3), "float32", "names"),
        (svm.SVR(), "float64", "amount"),
        (svm.OneClassSVM(), "float32", "two"),
        (linear_model.RidgeClassifier(), "float32", "two"),
        (make_pipeline(impute.SimpleImputer(), preprocessing.RobustScaler(), svm.NuSVC(nu=0.3)), "gappy", "names"),
        (make_pipeline(preprocessing.Normalizer("l1"), linear_model.LogisticRegression()), "float32", "four"),
        # An even number of trees makes tied votes.
        (ensemble.RandomForestClassifier(10, random_state=0), "float32", "two"),
        (ensemble.ExtraTreesClassifier(6, random_state=0), "float32", "names"),
        (ensemble.RandomForestRegressor(5, random_state=0), "float64", "amount"),
        (ensemble.GradientBoostingClassifier(n_estimators=8, random_state=0), "float64", "two"),
        (ensemble.HistGradientBoostingClassifier(max_iter=8), "gappy", "names"),
        (neighbors.KNeighborsRegressor(), "float64", "amount"),
    ],
    ids=named,
)
def test_scikit_learn(estimator, table, target):
    x = TABLES[table]
    estimator.fit(x[TRAIN], TARGETS[target][TRAIN])
    check(to_onnx(estimator, x[:1]), {"X": x[TEST]}, estimator, x[TEST])


@pytest.mark.parametrize(
    ("estimator", "table", "target"),
    [
        (LGBMClassifier(verbose=-1, **BOOSTING), "gappy", "two"),
        (LGBMClassifier(verbose=-1, min_data_per_group=2, **BOOSTING), "codes", "four"),
        (LGBMClassifier(verbose=-1, min_child_samples=999, **BOOSTING), "gappy", "two"),
        (LGBMRegressor(verbose=-1, min_data_per_group=2, **BOOSTING), "codes", "amount"),
        (XGBClassifier(**BOOSTING), "gappy", "two"),
        (XGBClassifier(gamma=5, **BOOSTING), "gappy", "four"),
        (XGBRegressor(**BOOSTING), "gappy", "amount"),
    ],
    ids=named,
)
def test_boosting_libraries(estimator, table, target):
    x = TABLES[table]
    estimator.fit(x[TRAIN], TARGETS[target][TRAIN], **({"categorical_feature": [0, 1]} if table == "codes" else {}))
    convert = onnxmltools.convert_xgboost if "XGB" in named(estimator) else onnxmltools.convert_lightgbm
    check(convert(estimator, initial_types=[("X", FloatTensorType([None, 5]))]), {"X": x[TEST]}, estimator, x[TEST])


@pytest.mark.parametrize(
    "vectorizer",
    [
        TfidfVectorizer(ngram_range=(1, 3)),
        CountVectorizer(binary=True, stop_words=["the"]),
        CountVectorizer(analyzer="char", ngram_range=(1, 2)),
        TfidfVectorizer(token_pattern=r"\b\w+\b", lowercase=False),
    ],
    ids=named,
)
def test_text(vectorizer):
    vectorizer.fit(TEXTS[:4])
    for texts in (TEXTS, TEXTS[1:2]):
        x = np.array(texts, object)[:, None]
        check(to_onnx(vectorizer, x), {"X": x}, vectorizer, texts)


def test_columns_of_text_categories_and_numbers():
    table = pd.DataFrame({"text": RNG.choice(TEXTS, 400), "kind": TARGETS["names"], "size": GAPPY[:, 0]})
    columns = make_column_transformer(
        (TfidfVectorizer(), "text"),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["kind"]),
        (impute.SimpleImputer(), ["size"]),
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression()).fit(table[TRAIN], TARGETS["two"][TRAIN])
    table.loc[300, "kind"] = "unseen"
    feeds = {name: column.to_numpy()[:, None] for name, column in table[TEST].items()}
    check(to_onnx(pipeline, table[:1].astype({"text": object, "kind": object})), feeds, pipeline, table[TEST])


def test_imputing_from_neighbours_is_native_throughout():
    x = GAPPY[:, :4]
    imputer = impute.KNNImputer().fit(x[TRAIN])
    model = to_onnx(imputer, x[:1])
    assert onnxloom.show(model).on_numpy == []
    check(model, {"X": x[TEST]}, imputer, x[TEST])
