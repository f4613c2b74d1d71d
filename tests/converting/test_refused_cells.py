"""A gap or an infinity that the estimator refuses is refused by the file's users too."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
import scipy.sparse
from catboost import CatBoostClassifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import BernoulliNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from typer.testing import CliRunner

import onnxloom
from onnxloom import FeedError
from onnxloom.cli.main import build_app
from support.converting import KNOWN

WHOLE = KNOWN[["miles", "code"]]


def gapless(model):
    stored = json.loads({entry.key: entry.value for entry in model.metadata_props}.get("onnxloom.refused", "{}"))
    return {name: entry["gap"] for name, entry in stored.items() if "gap" in entry}


@pytest.mark.parametrize(
    "estimator", [GradientBoostingClassifier(n_estimators=3), BernoulliNB(), LogisticRegression()], ids=str
)
def test_the_row_and_the_column_are_named(estimator):
    model = onnxloom.convert(estimator.fit(WHOLE, KNOWN["late"]), WHOLE)
    for cell, kind in [(None, "a gap"), (np.inf, "an infinity")]:
        rows = WHOLE[:3].assign(code=[1, 2, cell])
        for table in (rows, rows.to_dict("records")):
            with pytest.raises(FeedError, match=f"row 2 .*column 'code': .* is {kind}"):
                onnxloom.score(model, table)


def test_only_the_columns_that_refuse_are_marked():
    rows = KNOWN[["miles", "code", "band", "note"]]
    front = make_column_transformer(
        (SimpleImputer(), ["miles"]), (StandardScaler(), ["code"]), (CountVectorizer(), "note")
    )
    model = onnxloom.convert(make_pipeline(front, Ridge()).fit(rows, KNOWN["amount"]), rows)
    assert gapless(model) == {"code": [0]}
    assert onnxloom.score(model, rows[:1].assign(miles=None, band=None, note=None)).notna().all(axis=None)
    assert gapless(onnxloom.convert(DecisionTreeClassifier(max_depth=2).fit(WHOLE, KNOWN["late"]), WHOLE)) == {}


def test_a_gap_is_no_new_category_to_catboost():
    rows = KNOWN[["town", "plan"]].fillna("")
    options = {"iterations": 5, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
    model = onnxloom.convert(CatBoostClassifier(cat_features=[0, 1], **options).fit(rows, KNOWN["late"]), rows)
    assert gapless(model) == {"plan": [0]}


@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_a_wide_array(container):
    rows = container(np.random.default_rng(0).integers(3, size=(20, 100)))
    front = make_column_transformer((SimpleImputer(), [41]), remainder="passthrough")
    model = onnxloom.convert(make_pipeline(front, Ridge()).fit(rows, np.arange(20)), rows)
    assert gapless(model) == {"X": [place for place in range(100) if place != 41]}
    with pytest.raises(FeedError, match=r"row 0 .*column 0 of the input 'X': .* is a gap"):
        onnxloom.score(model, [{"X": [np.nan] * 100}])


def test_the_command_stops_or_rejects_the_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnxloom.convert(BernoulliNB().fit(WHOLE, KNOWN["late"]), WHOLE), "model.onnx")
    rows = WHOLE[:3].assign(code=[1, None, 2])
    rows.to_csv("rows.csv", index=False)
    np.save("rows.npy", rows.to_numpy())
    for data in ("rows.csv", "rows.npy"):
        result = CliRunner().invoke(build_app(), ["run", "model.onnx", data])
        assert result.exit_code and "column 'code'" in f"{result.output} {result.exception}"
    CliRunner().invoke(build_app(), ["run", "model.onnx", "rows.csv", "-o", "out.csv", "--rejects", "bad.csv"])
    assert len(pd.read_csv("out.csv")) == 2
    assert pd.read_csv("bad.csv")["rejected_row"].tolist() == [2]
