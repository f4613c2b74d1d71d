"""Random pipelines, each held to its estimator on rows that it never saw."""

import os

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

import onnxloom
from onnxloom.tables.feeds import required_inputs, table_feeds
from onnxloom.tables.sessions import parts_of
from support.converting import NUMBERS, WORDS, assert_faithful, table
from support.models import assert_same
from support.shipped import shipped_package

SEEDS = range(int(os.environ.get("ONNXLOOM_RANDOM_PIPELINES", "8")))
COLUMNS = [*NUMBERS, *WORDS, "left", "stops"]


def tables(seed, dtype):
    """One to fit on, and one with new towns. `left` has dates, and `stops` small integers."""
    for rows, towns in ((300, 6), (200, 9)):
        rng, frame = np.random.default_rng([seed, towns]), table(rows, [seed, rows], towns)
        left = np.datetime64("2019-01-01", "s") + rng.integers(0, 10**8, rows)
        stops = rng.poisson(3, rows).astype([np.int64, np.int16, np.uint8][seed % 3])
        yield frame.astype(dict.fromkeys(NUMBERS, dtype)).assign(left=left, stops=stops)


def seasons(frame):
    left = frame["left"].dt
    parts = {"month": left.month, "weekend": left.day_of_week >= 5, "hour": np.sin(2 * np.pi * left.hour / 24)}
    return pd.DataFrame(parts).astype(float)


class Capped(TransformerMixin, BaseEstimator):
    def fit(self, frame, y=None):
        self.cap_ = frame["stops"].quantile(0.9)
        return self

    def transform(self, frame):
        return frame.astype(float).clip(upper=self.cap_)


def with_gaps_named(frame):
    return frame[NUMBERS + WORDS].fillna({"town": "none"})


def drawn(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    imputer = SimpleImputer(strategy=pick("mean", "median", "most_frequent"), add_indicator=pick(False, True))
    curve = pick(
        "passthrough",
        pre.FunctionTransformer(pick(np.log1p, np.sqrt, np.square)),
        pre.QuantileTransformer(n_quantiles=pick(7, 100), output_distribution=pick("uniform", "normal")),
        pre.SplineTransformer(degree=pick(1, 2, 3), extrapolation=pick("constant", "linear")),
        pre.KBinsDiscretizer(strategy="uniform", encode=pick("ordinal", "onehot-dense")),
    )
    scaler = pick("passthrough", pre.StandardScaler(), pre.MinMaxScaler(), pre.RobustScaler(), pre.MaxAbsScaler())
    encoder = pick(
        pre.OneHotEncoder(handle_unknown=pick("ignore", "infrequent_if_exist"), min_frequency=pick(None, 25)),
        pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2),
        pre.TargetEncoder(),
    )
    words = make_pipeline(pick("passthrough", SimpleImputer(strategy="most_frequent")), encoder)
    # A sparse array cannot hold the float16 that is the logarithm of a byte.
    function = np.square if (is_sparse := pick(False, True)) else np.log1p
    front = make_column_transformer(
        (make_pipeline(imputer, curve, scaler), NUMBERS),
        (words, WORDS),
        (pick("drop", pre.FunctionTransformer(seasons)), ["left"]),
        (pick("passthrough", Capped(), pre.FunctionTransformer(function)), ["stops"]),
        sparse_threshold=float(is_sparse),
    )
    trees, target = {"n_estimators": 4, "max_depth": 4, "random_state": 0}, pick("amount", "late", "band")
    light = trees | {"verbose": -1, "n_jobs": 1}
    linear = {"booster": "gblinear", "n_estimators": 4, "n_jobs": 1}
    dtype = pick(np.float64, np.float64, np.float32)
    if (family := pick(*["others"] * 4, "catboost", "neighbours")) == "catboost":
        kind = CatBoostRegressor if target == "amount" else CatBoostClassifier
        last = kind(**trees, cat_features=WORDS, verbose=0, thread_count=1, allow_writing_files=False)
        return make_pipeline(pre.FunctionTransformer(with_gaps_named), last), target, dtype
    if family == "neighbours":
        front = make_column_transformer((make_pipeline(imputer, scaler), ["miles", "stops"]))
        return make_pipeline(front, KNeighborsRegressor(pick(1, 5), p=pick(1, 2))), "amount", dtype
    if target == "amount":
        last = pick(
            linear_model.Ridge(), LGBMRegressor(**light), XGBRegressor(n_jobs=1, **trees), XGBRegressor(**linear)
        )
        last = pick(last, TransformedTargetRegressor(last, func=np.log, inverse_func=np.exp))
    else:
        last = pick(
            linear_model.LogisticRegression(),
            LGBMClassifier(**light),
            XGBClassifier(n_jobs=1, **trees),
            XGBClassifier(**linear),
            ensemble.RandomForestClassifier(**trees),
        )
        last = pick(last, CalibratedClassifierCV(last, cv=2, method=pick("sigmoid", "isotonic")))
    return make_pipeline(front, last), target, dtype


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline_gives_its_estimators_answers(seed):
    np.random.seed(seed)  # noqa: NPY002 (TargetEncoder shuffles its folds with it)
    pipeline, target, dtype = drawn(np.random.default_rng(seed))
    known, unseen = tables(seed, dtype)
    assert_faithful(pipeline.fit(known[COLUMNS], known[target]), known[COLUMNS], unseen[COLUMNS])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline_ships_as_a_wheel(seed, tmp_path):
    pipeline, target, _ = drawn(np.random.default_rng(seed))
    known, unseen = tables(seed, np.float64)
    model = onnxloom.convert(pipeline.fit(known[COLUMNS], known[target]), known[COLUMNS])
    session = onnxloom.InferenceSession(model)
    feeds = table_feeds(required_inputs(parts_of(session).model), unseen[COLUMNS])
    assert_same(shipped_package(model, tmp_path).InferenceSession().run(None, feeds), session.run(None, feeds))
