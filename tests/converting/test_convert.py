"""What the file looks like, what is refused, and the command."""

import joblib
import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from typer.testing import CliRunner
from xgboost import XGBClassifier

import onnxloom
from onnxloom import FeedError, ModelError, RunError
from onnxloom.cli.main import build_app
from onnxloom.converting.rules import category_statistics
from onnxloom.graph.load import load_model
from onnxloom.verification.training_record import TrainingRecord, stored_record
from support.converting import KNOWN, NUMBERS, UNSEEN, WORDS, assert_faithful

LIGHT = {"n_estimators": 5, "verbose": -1, "n_jobs": 1, "min_data_per_group": 5}
CAT = {"iterations": 15, "depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
CATEGORIES = KNOWN[NUMBERS + WORDS].astype(dict.fromkeys(WORDS, "category"))
FILLED = KNOWN[NUMBERS + WORDS].fillna({"town": ""})


def mixed(encoder=None):
    words = make_pipeline(
        SimpleImputer(strategy="most_frequent"), encoder or pre.OneHotEncoder(handle_unknown="ignore")
    )
    return make_pipeline(
        make_column_transformer((SimpleImputer(), NUMBERS), (words, WORDS)),
        LogisticRegression(C=0.1, solver="newton-cg"),
    )


def probabilities(model, rows):
    return onnxloom.score(model, rows).select_dtypes("floating").to_numpy()


def test_the_file_records_its_columns_categories_objective_and_constraints():
    estimator = LGBMClassifier(monotone_constraints=[1, 0, -1, 0, 0], **LIGHT).fit(CATEGORIES, KNOWN["grade"])
    model = onnxloom.convert(estimator, pl.from_pandas(KNOWN))
    assert stored_record(load_model(model)) == TrainingRecord("log_loss", None, (1, 0, -1, 0, 0))
    assert [node.op_type for node in model.graph.node if node.domain] == ["TreeEnsembleClassifier"]
    with pytest.warns(UserWarning, match="'town'.* never seen"):
        scores = onnxloom.score(model, UNSEEN)
    assert list(scores) == ["label", "probabilities_a", "probabilities_b", "probabilities_c"]
    rows = UNSEEN[NUMBERS + WORDS].astype(dict.fromkeys(WORDS, "category"))
    np.testing.assert_allclose(scores.iloc[:, 1:], estimator.predict_proba(rows), atol=1e-6)


def test_only_the_columns_that_are_read_become_inputs_and_a_strict_encoder_stays_strict():
    table = KNOWN.assign(day=pd.Timestamp("2024-01-01"))
    estimator = mixed(pre.OneHotEncoder()).fit(table, KNOWN["grade"])
    model = onnxloom.convert(estimator, table)
    assert [info.name for info in model.graph.input] == NUMBERS + WORDS
    assert list(onnxloom.score(model, KNOWN))[1:] == ["probabilities_a", "probabilities_b", "probabilities_c"]
    with pytest.raises(RunError, match="a known category of"):
        onnxloom.score(model, UNSEEN)


@pytest.mark.parametrize("dtype", [KNOWN.town.dtype, object, float])
@pytest.mark.parametrize("is_words_alone", [False, True])
def test_a_column_of_text_may_be_empty_in_the_table(dtype, is_words_alone):
    steps = SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder(handle_unknown="ignore"), LogisticRegression()
    estimator, names = (make_pipeline(*steps), WORDS) if is_words_alone else (mixed(), NUMBERS + WORDS)
    estimator.fit(KNOWN[names], np.arange(len(KNOWN)) % 3 == 0)
    empty = KNOWN[names].assign(town=np.nan).astype({"town": dtype})
    assert_faithful(estimator, empty, UNSEEN[names])


def test_an_imputer_tells_a_later_step_that_an_empty_column_is_text():
    filling = make_column_transformer((SimpleImputer(strategy="most_frequent"), WORDS))
    estimator = make_pipeline(filling, pre.OneHotEncoder(handle_unknown="ignore")).fit(KNOWN[WORDS])
    assert_faithful(estimator, KNOWN[WORDS].assign(town=np.nan), UNSEEN[WORDS])


@pytest.mark.parametrize("rows", [slice(None), slice(5)])
def test_a_column_of_objects_may_hold_the_gap_of_pandas(rows):
    estimator = pre.OneHotEncoder(handle_unknown="ignore").fit(KNOWN[WORDS].fillna("none"))
    table = KNOWN[WORDS].fillna("none").astype(object)
    table.iloc[rows, 0] = pd.NA
    assert_faithful(estimator, table, UNSEEN[WORDS].fillna("none"))


def test_an_empty_column_that_the_estimator_refuses_is_named():
    estimator = pre.OneHotEncoder().fit(KNOWN[WORDS].fillna("none"))
    with pytest.raises(FeedError, match=r"cannot take the table.* The column 'town' of text has only gaps"):
        onnxloom.convert(estimator, KNOWN[WORDS].assign(town=np.nan))


def with_gaps_as(table, gap):
    rows = table[WORDS].astype(object)
    rows.loc[rows["town"].isna(), "town"] = gap
    return rows


def learning(gap, *steps):
    encoder = pre.OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(*steps, encoder, LogisticRegression()).fit(with_gaps_as(KNOWN, gap), KNOWN["town"].isna())


@pytest.mark.parametrize("gap", [None, "", np.nan])
@pytest.mark.parametrize("imputed", [None, "the gap", "NaN"])
def test_a_table_with_no_gap_gets_the_gaps_of_the_fit(gap, imputed):
    imputer = SimpleImputer(strategy="constant", missing_values=gap if imputed == "the gap" else np.nan)
    estimator = learning(gap, *([imputer] if imputed else []))
    assert_faithful(estimator, KNOWN[WORDS].dropna().astype(object), with_gaps_as(UNSEEN, gap))


def test_gaps_that_passed_an_imputer_in_the_fit_are_not_taken_for_filled():
    estimator = learning(None, SimpleImputer(strategy="constant").set_output(transform="pandas"))
    rows = KNOWN[WORDS].dropna().astype(object)
    # pandas 3 makes NaN of a None between the steps, which hides what the fit had.
    if None in estimator[1].categories_[0].tolist():
        assert_faithful(estimator, rows, with_gaps_as(UNSEEN, None))
    else:
        with pytest.raises(ModelError, match="the fit had gaps that its imputer did not find"):
            onnxloom.convert(estimator, rows)


@pytest.mark.parametrize("gap", [None, np.nan])
def test_an_imputer_may_fill_in_an_empty_text(gap):
    estimator = learning(gap, SimpleImputer(strategy="constant", fill_value=""))
    assert_faithful(estimator, with_gaps_as(KNOWN, gap), with_gaps_as(UNSEEN, gap))


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical])
def test_a_null_of_polars_is_the_none_of_the_fit(kind):
    table = pl.from_pandas(KNOWN[WORDS]).cast(kind)
    estimator = make_pipeline(pre.OneHotEncoder(), LogisticRegression()).fit(table, KNOWN["town"].isna())
    for rows in (table, table.drop_nulls(), table.drop_nulls().to_pandas()):
        model = onnxloom.convert(estimator, rows)
        np.testing.assert_allclose(probabilities(model, KNOWN), estimator.predict_proba(table), atol=1e-6)


def test_histogram_boosting_that_splits_on_none_is_refused():
    table = with_gaps_as(KNOWN, None)
    estimator = HistGradientBoostingClassifier(categorical_features=WORDS, max_iter=3)
    with pytest.raises(ModelError, match="learned None as a category of column"):
        onnxloom.convert(estimator.fit(table, KNOWN["town"].isna()), table)


@pytest.mark.parametrize(("learned", "given"), [(None, np.nan), ("", np.nan), (np.nan, None)])
def test_a_table_with_other_gaps_than_the_fit_is_refused(learned, given):
    with pytest.raises(ModelError, match="a category of town, which a file cannot tell from a gap of"):
        onnxloom.convert(learning(learned), with_gaps_as(KNOWN, given))


@pytest.mark.parametrize("gap", [None, "", np.nan])
def test_the_command_reads_an_empty_cell_as_the_gap_of_the_fit(gap, tmp_path):
    model, rows, output = (str(tmp_path / name) for name in ("model.joblib", "rows.csv", "model.onnx"))
    joblib.dump(estimator := learning(gap), model)
    KNOWN[WORDS].to_csv(rows, index=False)
    result = CliRunner().invoke(build_app(), ["convert", model, rows, "-o", output])
    assert result.exit_code == 0, result.output
    known = with_gaps_as(KNOWN, gap)
    np.testing.assert_allclose(probabilities(output, known), estimator.predict_proba(known), atol=1e-6)


def test_a_column_may_bear_the_name_of_an_output():
    table = KNOWN[["town", "plan"]].set_axis(["label", "_x"], axis=1)
    estimator = make_pipeline(pre.OneHotEncoder(), LogisticRegression()).fit(table, KNOWN["late"])
    np.testing.assert_allclose(probabilities(onnxloom.convert(estimator, table), table), estimator.predict_proba(table))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, lambda x: x.astype(np.float32)])
def test_arrays(form):
    rows = KNOWN[NUMBERS].fillna(0).to_numpy()
    estimator = make_pipeline(pre.MaxAbsScaler(), XGBClassifier(n_estimators=3, n_jobs=1)).fit(
        form(rows), KNOWN["late"]
    )
    session = onnxloom.InferenceSession(onnxloom.convert(estimator, form(rows)[:50]))
    got = session.run(["probabilities"], {"X": rows.astype(form(rows).dtype)})[0]
    np.testing.assert_allclose(got, estimator.predict_proba(form(rows)), atol=1e-6)


def test_a_list_of_texts():
    texts = KNOWN["note"].tolist()
    estimator = make_pipeline(TfidfVectorizer(), Ridge()).fit(texts, KNOWN["amount"])
    session, new = onnxloom.InferenceSession(onnxloom.convert(estimator, texts)), ["", "LATE café!"]
    np.testing.assert_allclose(
        session.run(None, {"x0": np.array(new, object)[:, None]})[0][:, 0], estimator.predict(new)
    )


class Unknown(TransformerMixin, BaseEstimator):
    def fit(self, x, y=None):
        self.n_features_in_ = x.shape[1]
        return self

    def transform(self, x):
        return np.sort(x)


class OffByOne(pre.StandardScaler):
    def transform(self, x):
        return super().transform(x) + 1


class WrongBeyondTheData(pre.MinMaxScaler):
    def transform(self, x):
        return super().transform(x).clip(max=1.001)


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (Unknown(), r"pipeline__unknown \(Unknown\) in columntransformer .* no converter is known"),
        (OffByOne(), r"offbyone \(OffByOne\) in columntransformer .* would differ .* on 400 of 400 rows"),
        (WrongBeyondTheData(), r"\(WrongBeyondTheData\) .* if the column 'miles' held .* \(unseen number\)"),
        (pre.FunctionTransformer(lambda x: x - x.mean()), r"\(FunctionTransformer\) .* mixes rows"),
        (pre.FunctionTransformer(np.arctan), "calls arctan"),
    ],
)
def test_a_step_that_cannot_be_converted_is_refused_by_name(step, said):
    front = make_column_transformer((make_pipeline(SimpleImputer(), step), NUMBERS))
    estimator = make_pipeline(front, Ridge()).fit(KNOWN, KNOWN["amount"])
    with pytest.raises(ModelError, match=said):
        onnxloom.convert(estimator, KNOWN)


def test_a_rare_category_of_catboost_is_found_in_a_long_table():
    table = FILLED.assign(town=FILLED["town"].mask(FILLED.index == 1, "rare"))
    estimator = CatBoostClassifier(cat_features=WORDS, **CAT).fit(table, KNOWN["late"])
    assert_faithful(estimator, table, pd.concat([table[:5], UNSEEN[NUMBERS + WORDS].fillna({"town": ""})]))


@pytest.mark.parametrize("most_combinations", [0, 1000])
def test_a_table_that_lacks_a_category_of_catboost_is_refused(monkeypatch, most_combinations):
    monkeypatch.setattr(category_statistics, "_MOST_COMBINATIONS", most_combinations)
    estimator = CatBoostClassifier(cat_features=WORDS, **CAT).fit(FILLED, KNOWN["late"])
    with pytest.raises(ModelError, match=r"CatBoostClassifier.* lacks categories .* in 'town'\."):
        onnxloom.convert(estimator, FILLED[FILLED["town"] != "town 2"])
    assert_faithful(estimator, FILLED, FILLED.assign(plan="new"))


def test_catboosts_categories_are_also_found_among_small_numbers_and_declared_ones():
    table = FILLED.assign(code=KNOWN["code"]).astype({"town": "category"})
    estimator = CatBoostClassifier(cat_features=[*WORDS, "code"], **CAT).fit(table, KNOWN["late"])
    assert_faithful(estimator, table[table["code"] < 3], table)


def test_bad_arguments_are_refused():
    estimator = mixed().fit(KNOWN[NUMBERS + WORDS], KNOWN["late"])
    for model, table, said in [
        (estimator, KNOWN[:0], "no rows"),
        (estimator, KNOWN[NUMBERS], "no column 'town'"),
        (mixed(), KNOWN, "not fitted"),
    ]:
        with pytest.raises(FeedError, match=said):
            onnxloom.convert(model, table)


SAVED = {
    "model.joblib": (mixed(), KNOWN[NUMBERS + WORDS], joblib.dump),
    "model.txt": (LGBMClassifier(**LIGHT), CATEGORIES, lambda model, path: model.booster_.save_model(path)),
    "model.ubj": (
        XGBClassifier(n_estimators=4, n_jobs=1, enable_categorical=True),
        CATEGORIES,
        XGBClassifier.save_model,
    ),
    "model.cbm": (CatBoostClassifier(cat_features=WORDS, **CAT), FILLED, CatBoostClassifier.save_model),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_command_takes_a_pickle_or_a_boosters_own_file(name, tmp_path, recwarn):
    estimator, table, save = SAVED[name]
    save(estimator.fit(table, KNOWN["band"]), str(tmp_path / name))
    KNOWN[KNOWN.columns[::-1]].to_csv(tmp_path / "rows.csv", sep=";", decimal=",", index=False)
    arguments = ["convert", str(tmp_path / name), str(tmp_path / "rows.csv"), "-o", str(tmp_path / "model.onnx")]
    result = CliRunner().invoke(build_app(), arguments)
    assert result.exit_code == 0, result.output
    assert any("runs code" in str(warning.message) for warning in recwarn) == (name == "model.joblib")
    got = probabilities(onnx.load(tmp_path / "model.onnx"), KNOWN)
    np.testing.assert_allclose(got, estimator.predict_proba(table), atol=1e-6)


@pytest.mark.parametrize("kind", [bool, str])
def test_the_command_tells_catboosts_booleans_from_their_words(kind, tmp_path):
    table = KNOWN[["miles", "late"]].astype({"late": kind})
    estimator = CatBoostClassifier(cat_features=["late"], **CAT).fit(table, KNOWN["band"])
    model, rows, output = (str(tmp_path / name) for name in ("model.cbm", "rows.csv", "model.onnx"))
    estimator.save_model(model)
    table.to_csv(rows, index=False)
    result = CliRunner().invoke(build_app(), ["convert", model, rows, "-o", output])
    assert result.exit_code == 0, result.output
    np.testing.assert_allclose(probabilities(onnx.load(output), table), estimator.predict_proba(table), atol=1e-6)


@pytest.mark.parametrize("ordered", ["plan", "code"])
def test_the_command_finds_lightgbms_ordered_categories_if_they_are_text(ordered, tmp_path):
    table = KNOWN[["miles", ordered, "town"]].astype({ordered: pd.CategoricalDtype(ordered=True), "town": "category"})
    estimator = LGBMClassifier(**LIGHT).fit(table, KNOWN["band"])
    model, rows, output = (str(tmp_path / name) for name in ("model.txt", "rows.csv", "model.onnx"))
    estimator.booster_.save_model(model)
    table.to_csv(rows, index=False)
    result = CliRunner().invoke(build_app(), ["convert", model, rows, "-o", output])
    if ordered == "code":
        assert result.exit_code == 1 and "which columns had ordered categories" in result.output
    else:
        np.testing.assert_allclose(probabilities(onnx.load(output), table), estimator.predict_proba(table), atol=1e-6)


def test_the_command_names_a_cell_that_a_booster_cannot_take(tmp_path):
    model, rows, output = (str(tmp_path / name) for name in ("model.txt", "rows.csv", "model.onnx"))
    LGBMClassifier(**LIGHT).fit(CATEGORIES, KNOWN["late"]).booster_.save_model(model)
    CATEGORIES.assign(miles="(12)").to_csv(rows, index=False)
    result = CliRunner().invoke(build_app(), ["convert", model, rows, "-o", output])
    assert result.exit_code == 1 and "column 'miles': '(12)' is not a number" in result.output


def test_the_command_unpickles_only_what_is_named_as_a_pickle(tmp_path):
    joblib.dump(Ridge().fit(KNOWN[["miles"]], KNOWN["amount"]), tmp_path / "model.txt")
    result = CliRunner().invoke(
        build_app(), ["convert", str(tmp_path / "model.txt"), "rows.csv", "-o", str(tmp_path / "m.onnx")]
    )
    assert result.exit_code == 1 and "ends in .joblib" in result.output and not (tmp_path / "m.onnx").exists()
