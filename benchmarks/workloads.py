"""The models that speed is measured on. Each is trained once, and kept in the user's cache folder."""

import pickle
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxmltools
import pandas as pd
import platformdirs
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn import compose, datasets, ensemble, gaussian_process, linear_model, neighbors, neural_network, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

from benchmarks import networks

NO_ZIPMAP = {"zipmap": False}


class Workload(NamedTuple):
    """`source` is the estimator that was exported, if there is one."""

    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]
    source: Any = None


class Data(NamedTuple):
    x: np.ndarray
    classes: np.ndarray
    targets: np.ndarray
    unseen: np.ndarray

    @property
    def five_classes(self) -> np.ndarray:
        return np.digitize(self.targets, np.quantile(self.targets, [0.2, 0.4, 0.6, 0.8]))


@cache
def data() -> Data:
    """20,000 rows of 30 features to train on, and 10,000 to score."""
    x, classes = datasets.make_classification(30_000, 30, n_informative=20, random_state=0)
    x = x.astype(np.float32)
    targets = (np.sin(x[:, :10]).sum(1) + 0.2 * x[:, 10] * x[:, 11] + classes).astype(np.float32)
    return Data(x[:20_000], classes[:20_000], targets[:20_000], x[20_000:])


def exported(estimator: Any, x: np.ndarray, y: np.ndarray, rows: np.ndarray, **options: Any) -> Workload:
    return Workload(to_onnx(estimator.fit(x, y[: len(x)]), rows[:1], **options), {"X": rows}, estimator)


def booster(estimator: Any, rows: np.ndarray, **options: Any) -> Workload:
    convert = getattr(onnxmltools, f"convert_{type(estimator).__module__.partition('.')[0]}")
    model = convert(estimator, initial_types=[("X", FloatTensorType([None, rows.shape[1]]))], **options)
    return Workload(model, {"X": rows}, estimator)


def trees_with_nan(d: Data) -> Workload:
    x, rows = (np.where(np.random.default_rng(0).random(a.shape) < 0.1, np.nan, a) for a in (d.x, d.unseen))
    return booster(XGBClassifier(n_estimators=100, max_depth=6).fit(x, d.five_classes), rows)


def categorical_trees(d: Data) -> Workload:
    x, rows = (np.hstack([np.floor(np.abs(a[:, :10]) * 6), a[:, 10:]]) for a in (d.x, d.unseen))
    model = LGBMClassifier(n_estimators=300, verbose=-1).fit(x, d.classes, categorical_feature=list(range(10)))
    return booster(model, rows, zipmap=False)


def mixed_columns(d: Data) -> Workload:
    numbers = {f"number{i}": d.x[:10_000, i] for i in range(8)}
    words = {f"word{i}": np.array([f"kind{int(v)}" for v in d.x[:10_000, 8 + i]], object) for i in range(4)}
    frame = pd.DataFrame(numbers | words).astype(dict.fromkeys(words, object))
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = compose.make_column_transformer((StandardScaler(), list(numbers)), (encoder, list(words)))
    model = make_pipeline(columns, ensemble.GradientBoostingClassifier(random_state=0)).fit(
        frame[:3000], d.classes[:3000]
    )
    return Workload(to_onnx(model, frame[:1]), {name: x[:, None] for name, x in (numbers | words).items()}, model)


def documents(d: Data) -> Workload:
    words = np.random.default_rng(0).zipf(1.3, (2000, 60)) % 5000
    texts = np.array([" ".join(f"w{word}" for word in row) for row in words], object)
    model = make_pipeline(TfidfVectorizer(lowercase=False), linear_model.LogisticRegression()).fit(
        texts, d.classes[:2000]
    )
    return Workload(
        to_onnx(model, initial_types=[("X", StringTensorType([None]))], options=NO_ZIPMAP), {"X": texts}, model
    )


def process(d: Data, kernel: Any) -> Workload:
    model = gaussian_process.GaussianProcessRegressor(kernel, optimizer=None, alpha=0.1)
    return exported(model, d.x[:1000].astype(np.float64), d.targets, d.unseen[:2000].astype(np.float64))


BUILDERS: dict[str, tuple[str, Callable[[Data], Workload]]] = {
    "trees_depth6": (
        "XGBoost, 500 trees of depth 6",
        lambda d: booster(
            XGBRegressor(n_estimators=500, max_depth=6, learning_rate=0.05).fit(d.x, d.targets), d.unseen
        ),
    ),
    "trees_leafwise": (
        "LightGBM, 500 trees of 31 leaves",
        lambda d: booster(LGBMRegressor(n_estimators=500, verbose=-1).fit(d.x, d.targets), d.unseen),
    ),
    "trees_depth10": (
        "XGBoost, 300 trees of depth 10",
        lambda d: booster(
            XGBRegressor(n_estimators=300, max_depth=10, learning_rate=0.05).fit(d.x, d.targets), d.unseen
        ),
    ),
    "trees_nan": ("XGBoost, 5 classes, 10% NaN", trees_with_nan),
    "trees_categorical": ("LightGBM, categorical splits", categorical_trees),
    "trees_deep": (
        "Random forest, 100 full trees",
        lambda d: exported(
            ensemble.RandomForestRegressor(max_features=5, random_state=0), d.x[:8000], d.targets, d.unseen
        ),
    ),
    "svc": ("RBF SVM", lambda d: exported(svm.SVC(), d.x[:5000], d.classes, d.unseen[:2000], options=NO_ZIPMAP)),
    "svc_probabilities": (
        "Cubic SVM, 5 class probabilities",
        lambda d: exported(
            svm.SVC(kernel="poly", probability=True), d.x[:2000], d.five_classes, d.unseen[:2000], options=NO_ZIPMAP
        ),
    ),
    "neighbours": (
        "k-NN (Scan)",
        lambda d: exported(neighbors.KNeighborsRegressor(), d.x[:2000], d.targets, d.unseen[:2000]),
    ),
    "neighbours_manhattan": (
        "k-NN, Manhattan, 5 classes",
        lambda d: exported(
            neighbors.KNeighborsClassifier(15, metric="manhattan"),
            *(d.x[:2000], d.five_classes, d.unseen[:2000]),
            options=NO_ZIPMAP,
        ),
    ),
    "gaussian_process": ("Gaussian process (Scan, float64)", lambda d: process(d, gaussian_process.kernels.RBF(8.0))),
    "logistic": (
        "Scaler + logistic regression",
        lambda d: exported(
            make_pipeline(StandardScaler(), linear_model.LogisticRegression()),
            d.x,
            d.classes,
            d.unseen,
            options=NO_ZIPMAP,
        ),
    ),
    "perceptron": (
        "MLP, 30-128-64-1",
        lambda d: exported(
            neural_network.MLPClassifier((128, 64), max_iter=3, random_state=0),
            d.x,
            d.classes,
            d.unseen,
            options=NO_ZIPMAP,
        ),
    ),
    "mixed_columns": ("Text and numbers, trees, ZipMap", mixed_columns),
    "tfidf": ("TF-IDF, logistic regression", documents),
    "recurrence": ("Recurrence in Scan, 10,000 steps", lambda _: Workload(*networks.recurrence())),
    "lstm": ("LSTM, 128 units, 100 steps", lambda _: Workload(*networks.lstm())),
}


def load(name: str) -> Workload:
    path = platformdirs.user_cache_path("onnxloom-benchmarks", ensure_exists=True) / f"{name}.pickle"
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            path.write_bytes(pickle.dumps(tuple(BUILDERS[name][1](data()))))
    return Workload(*pickle.loads(path.read_bytes()))
