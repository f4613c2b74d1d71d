"""Random pipelines, each held to its estimator on rows that it never saw."""

import os

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

import onnxloom
from onnxloom.tables.feeds import required_inputs, table_feeds
from onnxloom.tables.sessions import parts_of
from support.converting import KNOWN, NUMBERS, UNSEEN, WORDS, assert_faithful, table
from support.models import assert_same
from support.shipped import shipped_package

SEEDS = range(int(os.environ.get("ONNXLOOM_RANDOM_PIPELINES", "8")))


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
    front = make_column_transformer(
        (make_pipeline(imputer, curve, scaler), NUMBERS), (words, WORDS), sparse_threshold=pick(0, 1)
    )
    trees, target = {"n_estimators": 4, "max_depth": 4, "random_state": 0}, pick("amount", "late", "band")
    light = trees | {"verbose": -1, "n_jobs": 1}
    if target == "amount":
        last = pick(linear_model.Ridge(), LGBMRegressor(**light), XGBRegressor(n_jobs=1, **trees))
        last = pick(last, TransformedTargetRegressor(last, func=np.log, inverse_func=np.exp))
    else:
        last = pick(
            linear_model.LogisticRegression(),
            LGBMClassifier(**light),
            XGBClassifier(n_jobs=1, **trees),
            ensemble.RandomForestClassifier(**trees),
        )
        last = pick(last, CalibratedClassifierCV(last, cv=2, method=pick("sigmoid", "isotonic")))
    return make_pipeline(front, last), target, pick(np.float64, np.float64, np.float32)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline_gives_its_estimators_answers(seed):
    np.random.seed(seed)  # noqa: NPY002 (TargetEncoder shuffles its folds with it)
    pipeline, target, dtype = drawn(np.random.default_rng(seed))
    known, unseen = (
        table(rows, [seed, rows], towns).astype(dict.fromkeys(NUMBERS, dtype)) for rows, towns in ((300, 6), (200, 9))
    )
    pipeline.fit(known[NUMBERS + WORDS], known[target])
    assert_faithful(pipeline, known[NUMBERS + WORDS], unseen[NUMBERS + WORDS])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_pipeline_ships_as_a_wheel(seed, tmp_path):
    pipeline, target, _ = drawn(np.random.default_rng(seed))
    model = onnxloom.convert(pipeline.fit(KNOWN[NUMBERS + WORDS], KNOWN[target]), KNOWN[NUMBERS + WORDS])
    session = onnxloom.InferenceSession(model)
    feeds = table_feeds(required_inputs(parts_of(session).model), UNSEEN[NUMBERS + WORDS])
    assert_same(shipped_package(model, tmp_path).InferenceSession().run(None, feeds), session.run(None, feeds))
