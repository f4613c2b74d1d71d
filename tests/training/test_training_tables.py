"""The estimators read a table as `onnxloom.score` does."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import onnxloom
from onnxloom.estimators import OnnxTransformer
from onnxloom.tables.columns.stored import StoredColumn, store_columns
from support.training import (
    assert_same_weights,
    classifier,
    export,
    linear_model,
    regression_data,
    regressor,
    softmax_model,
)

X, Y = regression_data()
CODES = np.arange(70) % 3
TABLE = pd.DataFrame({"x": X[:, 1], "term": np.array([60, 12, 36])[CODES], "city": np.where(CODES, "Oslo", "Rome")})
FEEDS = {"x": np.c_[CODES, CODES > 0, X[:, 1]].astype(np.float32)}


def named(model):
    columns = [StoredColumn("term", (60, 12, 36)), StoredColumn("city", ("Rome", "Oslo")), StoredColumn("x")]
    store_columns(model, {"x": columns})
    return model


def said(call, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE[["city", "x", "term"]].assign(id=1),
        pl.DataFrame(TABLE.to_dict("list")),
        TABLE.to_dict("records"),
    ],
    ids=["same", "reordered", "polars", "records"],
)
def test_the_stored_names_and_codes_serve_every_method(table):
    fitted = regressor(named(linear_model())).fit(TABLE, Y)
    assert_same_weights(fitted, regressor().fit(FEEDS, Y))
    tuned = fitted.get_trained_onnx()
    want = onnxloom.score(tuned, TABLE).to_numpy()
    for estimator in (fitted, pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_allclose(estimator.predict(table), want[:, 0], atol=1e-6)
    assert fitted.score(table, Y) == fitted.score(FEEDS, Y)
    for transformer in (OnnxTransformer(tuned, engine="numpy"), OnnxTransformer(tuned, engine="numpy").fit(TABLE)):
        np.testing.assert_allclose(pickle.loads(pickle.dumps(transformer)).transform(table), want, atol=1e-6)
    classes = classifier(named(softmax_model())).fit(table, CODES)
    np.testing.assert_array_equal(classes.predict_proba(table), classes.predict_proba(FEEDS))
    np.testing.assert_array_equal(classes.predict(table), classes.predict(FEEDS))


def test_a_dict_may_hold_the_stored_columns():
    store_columns(model := linear_model(), {"x": [StoredColumn(name) for name in "abc"]})
    assert_same_weights(regressor(model).fit(dict(zip("cba", X.T[::-1], strict=True)), Y), regressor().fit(X, Y))


def encoder_for(table):
    front = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["city"]), remainder="passthrough")
    source = make_pipeline(front, Ridge()).fit(table, Y + 5 * table.city.isna())
    return source, export(source, table.dropna())


def test_missing_text_reaches_its_category():
    table = TABLE[["city", "x"]].assign(city=TABLE.city.where(CODES < 2))
    source, model = encoder_for(table)
    fitted = regressor(model, learning_rate=1e-30, max_iter=1).fit(table, source.predict(table))
    assert fitted.loss_curve_[0] < 1e-9
    np.testing.assert_allclose(fitted.predict(table), source.predict(table), atol=1e-4)


def test_the_notices_are_those_of_scoring():
    known = TABLE[["city", "x"]]
    encoded = encoder_for(known)[1]
    unseen, unnamed = known.assign(city=known.city.str.upper()), pd.DataFrame(X, columns=list("abc"))
    for model, table, words in ((encoded, unseen, "OSLO"), (linear_model(), unnamed, "by position")):
        fitted, transformer = regressor(model, anchor=1e-3), OnnxTransformer(model, engine="numpy")
        want = said(onnxloom.score, model, table)
        assert words in want[0]
        assert said(fitted.fit, table, Y) == said(fitted.predict, table) == said(transformer.transform, table) == want


def test_columns_name_what_the_model_does_not():
    table = pd.DataFrame(X, columns=list("abc"))
    with warnings.catch_warnings(action="error"):
        fitted = regressor(columns=list("abc")).fit(table[list("cab")].assign(id=0), Y)
        predicted = pickle.loads(pickle.dumps(fitted)).predict(table)
        transformed = OnnxTransformer(fitted.get_trained_onnx(), columns=list("abc")).transform(table[list("bca")])
    np.testing.assert_array_equal(predicted, regressor().fit(X, Y).predict(X))
    np.testing.assert_allclose(transformed[:, 0], predicted, atol=1e-6)


def test_columns_that_go_by_position_must_keep_the_order_of_the_fit():
    table = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="same order"):
        regressor().fit(table, Y).predict(table[list("cab")])
