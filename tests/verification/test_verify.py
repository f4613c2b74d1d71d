"""Real exports beside their estimators. onnxruntime is the judge of each repair."""

import json
import warnings

import numpy as np
import onnx
import onnxmltools
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType
from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm
from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
from skl2onnx import to_onnx, update_registered_converter
from skl2onnx._supported_operators import sklearn_operator_name_map
from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from xgboost import XGBClassifier

import onnxloom
from onnxloom import FeedError, OnnxLoomError
from onnxloom.converting.trees.thresholds import before_scaling, float32_thresholds
from onnxloom.verification.answers import Answers, Pairing

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.integers(0, 6, 900), RNG.normal(size=(900, 3))]).astype(np.float32)
SCORE = X[:, 0] % 2 + X[:, 1] + X[:, 2] * X[:, 3] + RNG.normal(size=900) / 2
TWO, THREE = (SCORE > 0.5) * 1, np.digitize(SCORE, [0, 1])
GAPS = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
ZEROS = np.where(RNG.random(X.shape) < 0.2, 0, GAPS)
DECIMALS = np.round(X.astype(np.float64) * [1, 3, 10, 2] + [0, 11, 50, 3], 1)
FRAME = pd.DataFrame(X, columns=["term", "int rate", "c", "d"])
TERMS = FRAME.assign(term=pd.Categorical(X[:, 0].astype(int) * 12))
GRADES = FRAME.assign(term=pd.Categorical(np.array(list("fedcba"))[X[:, 0].astype(int)]))
FIT, SEEN, UNSEEN = slice(300), slice(300, 600), slice(600, None)
FOREST = {"n_estimators": 4, "random_state": 0}
LIGHT = {"n_estimators": 5, "verbose": -1, "n_jobs": 1, "min_data_per_group": 5}
HIST = {"max_iter": 5, "random_state": 0}


def exported(estimator, rows, target, dtype=np.float32):
    estimator.fit(rows[FIT], target[FIT])
    library = type(estimator).__module__.partition(".")[0]
    if library == "sklearn":
        return to_onnx(estimator, X[:1].astype(dtype))
    return getattr(onnxmltools, f"convert_{library}")(estimator, initial_types=[("X", FloatTensorType([None, 4]))])


def session(model):
    return onnxloom.InferenceSession(model, engine="numpy")


def verify(model, *arguments, **options):
    return onnxloom.verify(session(model), *arguments, **options)


def gaps_in_onnxruntime(model, estimator, rows):
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": rows.astype(np.float32)})
    if len(outputs) == 1:
        return np.abs(outputs[0].ravel() - estimator.predict(rows)), None
    scores = pd.DataFrame(outputs[1]).to_numpy()
    return np.abs(scores - estimator.predict_proba(rows)).max(1), outputs[0] != estimator.predict(rows)


def repaired(report):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = report.repair()
    onnx.checker.check_model(model)
    return model


MENDABLE = {
    "forest": (
        RandomForestClassifier(min_samples_leaf=5, **FOREST),
        GAPS,
        np.array(["no", "yes"])[TWO],
        "missing_values",
    ),
    "categories": (HistGradientBoostingClassifier(categorical_features=[0], **HIST), GAPS, THREE, "categories"),
    "zeros": (LGBMClassifier(zero_as_missing=True, **LIGHT), ZEROS, TWO, "missing_values"),
    "link": (HistGradientBoostingRegressor(loss="poisson", **HIST), X, THREE, "trees"),
    "sigmoid": (LGBMClassifier(sigmoid=2, **LIGHT), GAPS, TWO, "trees"),
    "square root": (LGBMRegressor(reg_sqrt=True, **LIGHT), X, SCORE, "trees"),
    "linear leaves": (LGBMRegressor(linear_tree=True, **LIGHT), GAPS, SCORE, "trees"),
    "scaler": (make_pipeline(MinMaxScaler(), RandomForestRegressor(**FOREST)), DECIMALS, SCORE, "rounding"),
    "vote": (VotingRegressor([("a", RandomForestRegressor(max_depth=4, **FOREST))]), GAPS, SCORE, "missing_values"),
    "xgboost": (XGBClassifier(n_jobs=1, **FOREST), GAPS, THREE, None),
    "boosted": (GradientBoostingClassifier(**FOREST), DECIMALS, TWO, None),
}


@pytest.mark.parametrize("case", MENDABLE)
def test_the_rows_and_the_cause_are_found_and_the_repair_holds_on_other_rows(case):
    estimator, rows, target, kind = MENDABLE[case]
    model = exported(estimator, rows, target)
    report, (gaps, flips) = verify(model, estimator, rows[SEEN]), gaps_in_onnxruntime(model, estimator, rows[SEEN])
    assert report.rows.tolist() == np.flatnonzero(gaps > 1e-4).tolist() and report.ok == (kind is None)
    assert report.flipped.tolist() == ([] if flips is None else np.flatnonzero(flips).tolist())
    assert {cause.kind for cause in report.causes} == {kind} - {None}
    assert {row for cause in report.causes for row in cause.rows} == set(report.rows)
    gaps, flips = gaps_in_onnxruntime(repaired(report), estimator, rows[UNSEEN])
    assert gaps.max() < 1e-5 and not np.any(flips)


@pytest.mark.parametrize(
    ("estimator", "frame"),
    [
        (LGBMClassifier(**LIGHT), TERMS),
        (LGBMClassifier(**LIGHT), GRADES),
        (HistGradientBoostingClassifier(**HIST), GRADES),
    ],
)
def test_the_repaired_file_knows_its_columns(estimator, frame):
    model = repaired(verify(exported(estimator, frame, TWO), estimator, frame[SEEN]))
    shuffled = frame[UNSEEN].iloc[:, ::-1].astype({"term": object}).assign(note="x")
    got = onnxloom.score(session(model), shuffled).iloc[:, -1]
    np.testing.assert_allclose(got, estimator.predict_proba(frame[UNSEEN])[:, 1], atol=1e-6)
    assert verify(model, estimator, pl.from_pandas(shuffled.astype({"term": frame["term"].cat.categories.dtype}))).ok


def test_a_reordered_table_and_category_codes_are_told_apart_and_rows_are_named():
    estimator = LGBMClassifier(**LIGHT)
    model, table = exported(estimator, TERMS, TWO), TERMS[SEEN].assign(id=[f"<{n}>" for n in range(300)])
    assert [cause.kind for cause in verify(model, estimator, table, keep="id").causes] == ["categories"]
    report = verify(model, estimator, table.iloc[:, ::-1], keep="id")
    assert [cause.kind for cause in report.causes] == ["column_order", "categories"]
    first = json.loads(report.to_json())["differences"][0]
    assert first["keep"] == {"id": f"<{first['row']}>"} and first["row"] == report.rows[0]
    assert f"on {len(report.rows)} of 300 rows" in report.to_text() and "&lt;" in report._repr_html_()


def test_the_branch_of_a_column_transformer_is_blamed():
    frame = GRADES.rename(columns={"int rate": "b"})
    frame["term"] = frame["term"].astype(object).where(~np.isnan(GAPS[:, 0]), np.nan)
    columns = ColumnTransformer(
        [("num", StandardScaler(), ["b", "c", "d"]), ("cat", OneHotEncoder(handle_unknown="ignore"), ["term"])]
    )
    pipeline = make_pipeline(columns, LogisticRegression()).fit(frame[FIT], TWO[FIT])
    model = to_onnx(pipeline, frame.dropna()[:1])
    report = verify(model, pipeline, frame[SEEN])
    assert report.ok
    # In the repaired file, empty text is the gap in every runtime.
    feeds = {name: frame[SEEN][[name]].fillna("").to_numpy() for name in frame}
    scores = onnxruntime.InferenceSession(repaired(report).SerializeToString()).run(None, feeds)[1]
    np.testing.assert_allclose(pd.DataFrame(scores), pipeline.predict_proba(frame[SEEN]), atol=1e-5)
    (categories,) = (a.strings for node in model.graph.node for a in node.attribute if a.name == "cats_strings")
    categories[-1] = b"lost"
    report = verify(model, pipeline, frame[SEEN])
    (cause,) = report.causes
    assert (cause.kind, cause.step) == (
        "missing_values",
        "cat (OneHotEncoder) in columntransformer (ColumnTransformer)",
    )
    assert cause.rows.tolist() == np.flatnonzero(frame["term"][SEEN].isna()).tolist()


def test_a_step_that_was_changed_is_found_and_no_cause_is_made_up():
    pipeline = make_pipeline(StandardScaler(), PCA(4), LogisticRegression())
    model = exported(pipeline, GAPS[~np.isnan(GAPS).any(1)], TWO)
    pipeline["pca"].components_ = pipeline["pca"].components_[::-1]
    report = verify(model, pipeline, X[SEEN])
    assert [(cause.kind, cause.step) for cause in report.causes] == [("unknown", "pca (PCA)")]
    with pytest.warns(UserWarning, match=r"could not mend \d+ of 300 rows: \d+ at pca \(PCA\) \(unknown\)"):
        report.repair()


@pytest.mark.parametrize(
    ("estimator", "target", "kind"),
    [
        (CalibratedClassifierCV(LogisticRegression(), method="isotonic", cv=2), TWO, "interpolation"),
        (KNeighborsClassifier(weights="distance"), TWO, "weights"),
    ],
)
def test_causes_outside_forests(estimator, target, kind):
    assert verify(exported(estimator, DECIMALS, target), estimator, DECIMALS[SEEN][:60]).causes[0].kind == kind


def test_rtol_allows_for_large_results():
    estimator = LinearRegression()
    assert verify(exported(estimator, X, SCORE * 1e5 + 1e6), estimator, X[SEEN], rtol=1e-5).ok


@pytest.mark.parametrize(("size", "offset"), [(1e-6, 0), (1e-12, 0), (1, 0), (5e4, 3e5), (1e6, 0), (1, 1e4)])
@pytest.mark.parametrize("estimator", [LinearRegression(), LGBMRegressor(**LIGHT | {"n_estimators": 40})])
def test_the_tolerance_follows_the_size_of_the_outputs(estimator, size, offset):
    flipped, slightly_off, faithful = (exported(estimator, X, offset + k * size * SCORE) for k in (-1, 1.05, 1))
    for rows in (X[SEEN], X[:1]):
        assert verify(faithful, estimator, rows).ok
    for wrong in (flipped, slightly_off):
        assert not verify(wrong, estimator, X[SEEN]).ok


def test_each_target_has_its_own_tolerance_and_a_wild_row_widens_none():
    estimator, targets = LinearRegression(), np.column_stack([SCORE * 1e6, SCORE * 1e-6])
    wrong, faithful = (exported(estimator, X, targets * signs) for signs in ([1, -1], [1, 1]))
    rows = np.vstack([X[SEEN], np.full((1, 4), 1e9, np.float32)])
    assert verify(faithful, estimator, rows).ok
    assert len(verify(wrong, estimator, rows).rows) == len(rows)


def test_atol_alone_is_the_whole_tolerance():
    estimator = LinearRegression()
    report = verify(exported(estimator, DECIMALS, SCORE * 1e6), estimator, DECIMALS[SEEN][:60], atol=1e-4)
    assert report.rows.tolist() == np.flatnonzero(report.gaps > 1e-4).tolist() and report.causes[0].kind == "rounding"


def test_a_wrong_label_counts_although_the_scores_agree():
    estimator = LinearSVC()
    model = exported(estimator, X, TWO)
    assert verify(model, estimator, X[SEEN]).ok
    estimator.predict = lambda rows: (estimator.decision_function(rows) > 0.5) * 1
    report, margins = verify(model, estimator, X[SEEN]), estimator.decision_function(X[SEEN])
    assert report.flipped.tolist() == np.flatnonzero((margins > 0) & (margins <= 0.5)).tolist()
    assert [cause.kind for cause in report.causes] == ["labels"]


def test_trees_that_onnx_cannot_hold_are_left_and_said_to_be():
    estimator = GradientBoostingClassifier(**FOREST)
    model = exported(estimator, X, TWO)
    estimator.set_params(init=LogisticRegression()).fit(X, TWO)
    with pytest.warns(UserWarning, match="not rewritten, because it starts from an estimator of its own"):
        verify(model, estimator, X[SEEN]).repair()


def test_a_random_forest_of_lightgbm_gets_its_third_class_back():
    estimator = LGBMClassifier(boosting_type="rf", subsample=0.7, subsample_freq=1, **LIGHT)
    report = verify(exported(estimator, X, THREE), estimator, X[SEEN])
    assert [(cause.kind, len(cause.rows)) for cause in report.causes] == [("trees", 300)]
    assert gaps_in_onnxruntime(repaired(report), estimator, X[UNSEEN])[0].max() < 1e-5


def test_a_file_that_lacks_an_imputers_indicators_is_explained():
    pipeline = make_pipeline(SimpleImputer(add_indicator=True), LinearRegression())
    report = verify(exported(pipeline, GAPS, SCORE), pipeline, GAPS[SEEN])
    assert [(c.kind, c.step) for c in report.causes] == [("missing_values", "simpleimputer (SimpleImputer)")]
    assert "add_indicator" in report.to_text() and len(json.loads(report.to_json())["rows"]) == 300
    with pytest.warns(UserWarning, match="could not mend 300 of 300"):
        report.repair()


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"sublinear_tf": True}, "term_frequency"), ({"stop_words": ["the"], "ngram_range": (1, 2)}, "tokens")],
)
def test_causes_in_the_counts_of_words(options, kind):
    texts = np.array(["cat cat the dog", "the cat sat", "dog the dog dog", "sat the cat"] * 3, object)
    pipeline = make_pipeline(TfidfVectorizer(**options), LogisticRegression()).fit(texts, [0, 1, 1, 0] * 3)
    assert [cause.kind for cause in verify(to_onnx(pipeline, texts[:1]), pipeline, list(texts)).causes] == [kind]


def test_made_up_rows_show_what_the_table_does_not():
    frame = GRADES[["term", "c"]].astype({"term": object})
    encoder = OneHotEncoder(handle_unknown="ignore")
    columns = ColumnTransformer([("cat", encoder, ["term"]), ("num", "passthrough", ["c"])], sparse_threshold=0)
    pipeline = make_pipeline(columns, RandomForestRegressor(**FOREST)).fit(frame[FIT], SCORE[FIT])
    model = to_onnx(pipeline, frame[:1])
    (zeros,) = (a for node in model.graph.node for a in node.attribute if a.name == "zeros")
    zeros.i = 0
    report = verify(model, pipeline, frame[SEEN])
    assert report.ok and "never seen before" in report.to_text()
    found = {(finding["column"], finding["kind"]) for finding in json.loads(report.to_json())["made_up"]}
    assert found == {("term", "unseen category"), ("term", "gap"), ("c", "gap")}


def test_made_up_rows_lie_on_thresholds():
    estimator = HistGradientBoostingRegressor(**HIST)
    report = verify(exported(estimator, X.astype(np.float64), SCORE), estimator, X[SEEN].astype(np.float64))
    assert {finding.kind for finding in report.made_up} == {"threshold"}
    assert not verify(onnxloom.convert(estimator, DECIMALS), estimator, DECIMALS).made_up


def test_bad_arguments_are_refused():
    estimator = LogisticRegression()
    model = exported(estimator, FRAME, TWO)
    for arguments, options, error, said in [
        ((estimator, FRAME[:0]), {}, FeedError, "no rows"),
        ((estimator, FRAME.drop(columns="c")), {}, FeedError, "no column 'c', which the estimator was fitted on"),
        ((estimator, FRAME), {"keep": ["id"]}, FeedError, "no column 'id', which `keep` names"),
        ((estimator, X[:, :3]), {}, FeedError, "takes 4 columns, and the array has 3"),
        ((estimator, GAPS), {}, FeedError, "The estimator cannot take the table.*NaN"),
        ((estimator, "data.csv"), {}, FeedError, "must be in memory"),
        ((LogisticRegression(), X), {}, FeedError, "not fitted"),
        ((LogisticRegression().fit(X, THREE), X), {}, OnnxLoomError, "Is this the estimator"),
        ((FRAME.values, estimator), {}, OnnxLoomError, "must be a fitted model"),
        ((estimator, X), {"atol": -1}, OnnxLoomError, "atol must be"),
    ]:
        with pytest.raises(error, match=said):
            verify(model, *arguments, **options)


def test_thresholds_split_every_float32_as_the_estimator_does():
    exact = RNG.normal(size=(500, 1)) * 10
    scaler = StandardScaler().fit(DECIMALS[:, 2:3])
    for within, limits in (
        (lambda x: x <= exact, float32_thresholds(exact, True)),
        (lambda x: scaler.transform(x) <= exact, before_scaling(scaler.transform, exact, np.dtype("f4")).astype("f4")),
    ):
        assert within(limits).all() and not within(np.nextafter(limits, np.float32("inf"))).any()


def test_a_sparse_step_makes_xgboost_miss_zeros():
    from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
    from skl2onnx import update_registered_converter
    from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes as shapes

    update_registered_converter(XGBClassifier, "Xgb", shapes, convert_xgboost, options={"nocl": [0], "zipmap": [0, 1]})
    columns = ColumnTransformer(
        [("cat", OneHotEncoder(), [0]), ("num", StandardScaler(), [1, 2, 3])], sparse_threshold=1
    )
    pipeline = make_pipeline(columns, XGBClassifier(n_jobs=1, **FOREST)).fit(DECIMALS[FIT], TWO[FIT])
    report = verify(to_onnx(pipeline, X[:1], target_opset={"": 18, "ai.onnx.ml": 3}), pipeline, DECIMALS[SEEN])
    assert (report.causes[0].kind, report.causes[0].step) == ("missing_values", "xgbclassifier (XGBClassifier)")
    assert gaps_in_onnxruntime(repaired(report), pipeline, DECIMALS[UNSEEN])[0].max() < 1e-5


def test_a_booster_stands_for_its_estimator():
    estimator = LGBMClassifier(zero_as_missing=True, **LIGHT)
    model = exported(estimator, ZEROS, TWO)
    report = verify(model, estimator.booster_, ZEROS[SEEN])
    assert report.rows.tolist() == np.flatnonzero(gaps_in_onnxruntime(model, estimator, ZEROS[SEEN])[0] > 1e-4).tolist()
    assert gaps_in_onnxruntime(repaired(report), estimator, ZEROS[UNSEEN])[0].max() < 1e-5


def test_words_with_accents_are_split_differently():
    texts = np.array(["a naïve cat", "the cat sat", "the dog isn't", "naïve dog"] * 3, object)
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [0, 1, 1, 0] * 3)
    report = verify(to_onnx(pipeline, texts[:1]), pipeline, list(texts[:4]))
    assert [(cause.kind, cause.rows.tolist()) for cause in report.causes] == [("tokens", [0, 3])]


def test_outputs_for_each_class_are_joined_and_those_without_rows_are_named():
    forest = RandomForestClassifier(**FOREST).fit(GAPS[FIT], TWO[FIT])
    report = verify(to_onnx(forest, X[:1], options={"zipmap": "columns"}), forest, GAPS[SEEN])
    assert report.rows.tolist() == verify(to_onnx(forest, X[:1]), forest, GAPS[SEEN]).rows.tolist() != []
    assert verify(repaired(report), forest, GAPS[UNSEEN]).ok
    forest.fit(X[FIT], np.column_stack([TWO, THREE])[FIT])
    report = verify(to_onnx(forest, X[:1], options={"zipmap": False}), forest, X[SEEN])
    assert "Not compared: the output 'probabilities'" in report.to_text()


@pytest.mark.parametrize("scaled", [False, True])
def test_the_reversed_scores_of_a_binary_svc_are_named_and_mended(scaled):
    estimator = make_pipeline(StandardScaler(), SVC()) if scaled else SVC()
    report = verify(exported(estimator, X, TWO), estimator, X[SEEN])
    assert [cause.kind for cause in report.causes] == ["sign"]
    labels, scores = onnxruntime.InferenceSession(report.repair().SerializeToString()).run(None, {"X": X[UNSEEN]})
    np.testing.assert_array_equal(labels, estimator.predict(X[UNSEEN]))
    np.testing.assert_allclose(pd.DataFrame(scores)[1], estimator.decision_function(X[UNSEEN]), atol=1e-4)


@pytest.fixture
def boosters_registered(monkeypatch):
    options = {"nocl": [True, False], "zipmap": [True, False, "columns"]}
    for kind, write in ((XGBClassifier, convert_xgboost), (LGBMClassifier, convert_lightgbm)):
        monkeypatch.setitem(sklearn_operator_name_map, kind, kind.__name__)
        update_registered_converter(
            kind, kind.__name__, calculate_linear_classifier_output_shapes, write, options=options
        )


@pytest.mark.usefixtures("boosters_registered")
def test_long_decimals_that_xgboost_splits_at_are_mended_behind_a_scaler():
    rows = np.round(X.astype(np.float64) * 3) * 1.15078123
    estimator = make_pipeline(StandardScaler(), XGBClassifier(n_estimators=5, n_jobs=1)).fit(rows[FIT], TWO[FIT])
    report = verify(to_onnx(estimator, X[:1], target_opset={"": 18, "ai.onnx.ml": 3}), estimator, rows[SEEN])
    assert not report.ok
    assert gaps_in_onnxruntime(report.repair(), estimator, rows[UNSEEN])[0].max() < 1e-5


@pytest.mark.usefixtures("boosters_registered")
@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_a_calibration_of_the_wrong_scores_is_named(method):
    estimator = CalibratedClassifierCV(LGBMClassifier(**LIGHT), cv=2, method=method).fit(X[FIT], TWO[FIT])
    report = verify(to_onnx(estimator, X[:1], target_opset={"": 18, "ai.onnx.ml": 3}), estimator, X[SEEN])
    assert report.causes[0].kind == "calibration"
    assert "unknown" not in [cause.kind for cause in report.causes]


def test_another_label_where_both_sides_tie_exactly_is_a_difference():
    pairing, scores = Pairing("p", "predict_proba", 2, "label", atol=1e-4), np.full((2, 2), 0.5)
    want, rounded = Answers(scores, np.array([[1], [1]])), scores + np.array([[0, 0], [1e-7, 0]])
    assert pairing.differ(Answers(rounded, np.array([[0], [0]])), want).tolist() == [True, False]
