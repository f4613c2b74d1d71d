"""Functions and transformers of the user's: narrow types, dates and pandas."""

import joblib
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor
from typer.testing import CliRunner
from xgboost import XGBRegressor

import onnxloom
from onnxloom import FeedError, ModelError
from onnxloom.cli.main import build_app
from support.converting import KNOWN, NUMBERS, UNSEEN, WORDS, assert_faithful

BYTES = pd.DataFrame({"a": np.arange(256), "b": np.arange(256)[::-1] // 3}).astype(np.uint8)


@pytest.mark.parametrize(
    "steps",
    [
        [pre.FunctionTransformer(np.log1p), pre.StandardScaler()],
        [pre.FunctionTransformer(np.sqrt), pre.MinMaxScaler()],
        [pre.FunctionTransformer(np.square)],
        [pre.FunctionTransformer(lambda x: np.log1p(x.assign(c=x["a"] / 2, d=x["a"] - x["b"], e=x["b"] > 9)))],
    ],
)
def test_small_integers_give_float16_and_wrap_around(steps):
    assert_faithful(make_pipeline(*steps).fit(BYTES[::2]), BYTES[::2], BYTES[1::2])


def dated(rows, seed):
    rng = np.random.default_rng(seed)
    ends = [f"{year}-{day}" for year in (1900, 1969, 2000, 2020, 2021, 2100) for day in ("01-01", "02-28", "12-30")]
    days = rng.choice(np.array(ends, "datetime64[s]"), rows) + rng.integers(0, 4 * 86400, rows)
    anytime = np.datetime64("1990-01-01", "s") + rng.integers(0, 10**9, rows)
    return pd.DataFrame({"start": days, "end": anytime, "miles": rng.random(rows)})


def calendar(table):
    start, end = table["start"].dt, table["end"].dt
    names = ["year", "quarter", "month", "day", "hour", "minute", "second"]
    names += ["day_of_week", "day_of_year", "is_month_start", "is_month_end"]
    parts = {f"{name}{n}": getattr(times, name) for name in names for n, times in enumerate((start, end))}
    parts |= {"week": start.isocalendar().week, "weekend": end.day_of_week.isin([5, 6])}
    parts |= {"age": (pd.Timestamp("2024-05-01") - table["end"]).dt.days, "recent": table["end"] > "2005-01-01"}
    parts["hours"] = (table["end"] - table["start"].dt.normalize()) / pd.Timedelta(hours=1)
    return pd.DataFrame(parts, index=table.index).astype(float)


def test_the_parts_of_dates():
    known, unseen = dated(30, 0), dated(500, 1)
    model = assert_faithful(pre.FunctionTransformer(calendar).fit(known), known, unseen)
    np.testing.assert_array_equal(onnxloom.score(model, unseen).iloc[:, :-1], calendar(unseen).iloc[:, :-1])
    assert [info.name for info in model.graph.input] == ["start", "end"]


class Months(TransformerMixin, BaseEstimator):
    def fit(self, table, y=None):
        self.longest_ = table["miles"].max()
        return self

    def transform(self, table):
        table = table.copy()
        table["month"] = pd.to_datetime(table["end"]).dt.month
        table["miles"] = table["miles"] / self.longest_
        return table.drop(columns=["start", "end"])


def monthly(table):
    return make_pipeline(Months(), DecisionTreeRegressor(random_state=0)).fit(table, np.arange(len(table)))


def test_dates_as_text_with_gaps():
    known, unseen = (dated(60, seed).astype({"end": str}) for seed in (0, 1))
    unseen.loc[3, "end"] = None
    estimator = monthly(known)
    model = assert_faithful(estimator, known, unseen)
    records = [{"end": "2024-02-29", "miles": 0.5}]
    assert onnxloom.score(model, records)[0]["prediction"] == estimator.predict(
        pd.DataFrame(records).assign(start=0)[list(known)]
    )
    for cell in ("01/02/2024", 20240102, pd.Timestamp("2024-01-02", tz="Asia/Tokyo")):
        with pytest.raises(FeedError, match=r"column 'end'.* not a date"):
            onnxloom.score(model, [{"end": cell, "miles": 0.5}])


def test_the_commands_read_dates(tmp_path):
    table = dated(60, 0)
    estimator = monthly(table)
    pickle, rows, model, scores = (str(tmp_path / name) for name in ("m.joblib", "rows.csv", "m.onnx", "scores.csv"))
    joblib.dump(estimator, pickle)
    table.to_csv(rows, sep=";", decimal=",", index=False)
    with pytest.warns(UserWarning, match="runs code"):
        result = CliRunner().invoke(build_app(), ["convert", pickle, rows, "-o", model])
    assert result.exit_code == 0, result.output
    result = CliRunner().invoke(build_app(), ["run", model, rows, "--strict", "-o", scores])
    assert result.exit_code == 0, result.output
    np.testing.assert_allclose(pd.read_csv(scores)["prediction"], estimator.predict(table), atol=1e-6)


def test_an_explanation_shows_a_date():
    table = dated(20, 0)
    reasons = onnxloom.Explainer(onnxloom.convert(monthly(table), table), table)(table[:1]).reasons(2)
    assert str(table["end"][0]) in str(reasons.to_numpy().tolist())


def test_a_step_that_takes_dates_as_numbers_is_refused():
    table = dated(20, 0)
    with pytest.raises(ModelError, match=r"StandardScaler.* dates where numbers"):
        onnxloom.convert(make_column_transformer((pre.StandardScaler(), ["end"])).fit(table), table)


def summaries(table):
    coded = table["town"].map({"town 1": 1, "town 2": 0.5})
    totals = table[NUMBERS].sum(axis=1), table[NUMBERS].mean(axis=1), table[NUMBERS].isnull().sum(axis=1)
    return pd.concat([coded, *totals, table["plan"].isin(["basic"])], axis=1).astype(float)


def test_maps_and_sums_along_a_row():
    known, unseen = KNOWN[NUMBERS + WORDS], UNSEEN[NUMBERS + WORDS]
    assert_faithful(pre.FunctionTransformer(summaries).fit(known), known, unseen)


def clock(table):
    angle = 2 * np.pi * table["end"].dt.hour / 24
    return pd.DataFrame({"sin": np.sin(angle), "cos": np.cos(angle), "miles": np.log(table["miles"])})


@pytest.mark.parametrize(
    "booster", [LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1), HistGradientBoostingRegressor(max_iter=5)]
)
def test_a_booster_may_split_between_sines_that_differ_by_rounding(booster):
    known = dated(600, 0)
    estimator = make_pipeline(pre.FunctionTransformer(clock), SimpleImputer(), booster)
    assert_faithful(estimator.fit(known, known["end"].dt.hour), known, dated(200, 1))


@pytest.mark.parametrize("booster", [LGBMRegressor(n_estimators=3, verbose=-1, n_jobs=1), XGBRegressor(n_estimators=3)])
def test_a_booster_may_split_beside_the_zero_that_a_scaler_makes_of_the_median(booster):
    rows = pd.DataFrame(np.random.default_rng(0).integers(0, 7, (301, 6))).add_prefix("x").astype(float)
    curve = pre.QuantileTransformer(n_quantiles=50, output_distribution="normal")
    estimator = make_pipeline(curve, pre.RobustScaler(), booster).fit(rows, (rows == rows.median()).sum(axis=1))
    assert_faithful(estimator, rows, rows[::-1])


def test_sines_of_other_numbers_are_computed():
    rows = pd.DataFrame({"a": [-3, 0, 0.5, 7, 1440, 1441, 1e9, np.nan]})
    assert_faithful(pre.FunctionTransformer(lambda x: np.sin(x / 3)).fit(rows), rows[1:2], rows)


def test_whole_division_of_decimals():
    rows = pd.DataFrame({"a": np.r_[np.arange(-30, 30) / 10, np.nan], "b": np.resize([0.1, -0.3, 0, 2], 61)})
    step = pre.FunctionTransformer(lambda x: x.assign(c=x["a"] // x["b"], d=x["a"] % x["b"], e=x["a"] // 0.1))
    assert_faithful(step.fit(rows), rows[::3], rows)


class Tidied(TransformerMixin, BaseEstimator):
    def fit(self, table, y=None):
        self.medians_, self.shares_ = table[["wind", "age"]].median(), table["town"].value_counts(normalize=True)
        return self

    def transform(self, table):
        result = table[NUMBERS].fillna(self.medians_).assign(one=1, town=table["town"].map(self.shares_))
        result[["low", "high"]] = pd.concat([table[NUMBERS].min(axis=1), table[NUMBERS].max(axis=1)], axis=1)
        result["ratio"] = table["miles"].div(table["wind"].replace(0, np.nan))
        result["adult"] = table["age"].between(18, 65).fillna(False)
        result["long"] = table["miles"].where(table["miles"].gt(50), 0)
        return result.fillna({"town": 0}).astype(float)


def test_what_a_fit_keeps_in_series_and_a_frames_usual_methods():
    known, unseen = KNOWN[NUMBERS + WORDS], UNSEEN[NUMBERS + WORDS]
    assert_faithful(Tidied().fit(known), known, unseen)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.where(x["miles"] > 50, x["late"], x["miles"] < 30),
        lambda x: np.where(x["miles"] > 50, True, False),
        lambda x: np.sqrt(np.where(x["late"], 3, 0) / 2),
        lambda x: x["late"].where(x["miles"] > 50, False).to_numpy(),
        lambda x: x[["miles", "wind"]].div(x["age"], axis=0).replace([np.inf, -np.inf], np.nan).to_numpy(),
        lambda x: np.where(x["late"].abs(), x["miles"].round(-1), np.where(x["code"], 1, 2)),
    ],
)
def test_choices_among_booleans_and_whole_numbers(function):
    step = pre.FunctionTransformer(lambda x: np.column_stack([function(x)]))
    columns = [*NUMBERS, "late", "code"]
    assert_faithful(step.fit(KNOWN[columns]), KNOWN[columns], UNSEEN[columns])
