"""Each kind of step, held to its estimator."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRanker, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRanker, LGBMRegressor
from sklearn import ensemble, linear_model
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA, FactorAnalysis, FastICA, KernelPCA
from sklearn.dummy import DummyClassifier
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.feature_selection import RFE, SelectKBest
from sklearn.impute import IterativeImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier, MultiOutputRegressor, RegressorChain
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import SVC, SVR, LinearSVC, NuSVC, OneClassSVM
from xgboost import XGBClassifier, XGBRanker, XGBRegressor

import onnxloom
from support.converting import KNOWN, NUMBERS, UNSEEN, WORDS, assert_faithful

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
LIGHT, XGB = {"n_estimators": 6, "verbose": -1, "n_jobs": 1, "min_data_per_group": 5}, {"n_estimators": 5, "n_jobs": 1}
CAT = {"iterations": 25, "depth": 4, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
SMALL = {"n_estimators": 5, "max_depth": 4, "random_state": 0}
TWO_TARGETS = np.column_stack([KNOWN["late"], KNOWN["band"] == 1]) * 1
Logistic, Ridge = linear_model.LogisticRegression, linear_model.Ridge


def numbers(table):
    return table[NUMBERS]


def plain(table):
    return table[NUMBERS + WORDS]


def categorical(table):
    return plain(table).astype(dict.fromkeys(WORDS, "category"))


def known_categories(table):
    return categorical(table[table["code"] <= 6])


def filled(table):
    return table[[*WORDS, *NUMBERS, "code"]].fillna({"town": "none"})


def fractions(table):
    return numbers(table).assign(code=table["code"] - 1.4)


def check(estimator, form, target, **options):
    estimator.fit(form(KNOWN), KNOWN[target] if isinstance(target, str | list) else target, **options)
    return assert_faithful(estimator, form(KNOWN), form(UNSEEN))


def piped(last):
    front = make_pipeline(SimpleImputer(), pre.StandardScaler())
    encoder = pre.OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(make_column_transformer((front, NUMBERS), (encoder, WORDS)), last)


FORESTS = {
    "rf": (LGBMClassifier(boosting_type="rf", subsample=0.7, subsample_freq=1, **LIGHT), categorical, "grade"),
    "square root": (LGBMRegressor(reg_sqrt=True, **LIGHT), numbers, "amount"),
    "linear leaves": (LGBMClassifier(linear_tree=True, **LIGHT), numbers, "band"),
    "softplus": (LGBMRegressor(objective="cross_entropy_lambda", **LIGHT), numbers, "late"),
    "one against all": (LGBMClassifier(objective="multiclassova", sigmoid=2, **LIGHT), numbers, "band"),
    "fractional codes": (LGBMRegressor(**LIGHT), fractions, "amount", {"categorical_feature": ["code"]}),
    "lightgbm ranker": (LGBMRanker(**LIGHT), numbers, "band", {"group": [50] * 8}),
    "xgboost ranker": (XGBRanker(**XGB), numbers, "band", {"qid": np.arange(400) // 50}),
    "xgboost categories": (XGBClassifier(enable_categorical=True, **XGB), known_categories, "late"),
    "several labels": (XGBClassifier(**XGB), numbers, TWO_TARGETS),
    "vector leaves": (XGBRegressor(multi_strategy="multi_output_tree", **XGB), numbers, ["amount", "band"]),
    "hinge": (XGBClassifier(objective="binary:hinge", **XGB), numbers, "late"),
    "raw logits": (XGBClassifier(objective="binary:logitraw", **XGB), numbers, "late"),
    "softmax": (XGBClassifier(objective="multi:softmax", booster="dart", **XGB), numbers, "band"),
    "linear classes": (XGBClassifier(booster="gblinear", **XGB), numbers, "band"),
    "linear counts": (
        XGBRegressor(booster="gblinear", objective="count:poisson", missing=1.15078, **XGB),
        lambda table: table[["wind"]],
        "amount",
    ),
    "gamma": (XGBRegressor(objective="reg:gamma", **XGB), numbers, "amount"),
    "catboost categories": (CatBoostClassifier(cat_features=[*WORDS, "code"], **CAT), filled, "late"),
    "combinations": (CatBoostClassifier(cat_features=[*WORDS, "code"], **CAT | {"iterations": 210}), filled, "grade"),
    "lossguide": (CatBoostRegressor(grow_policy="Lossguide", cat_features=WORDS, **CAT), filled, "amount"),
    "uncertainty": (CatBoostRegressor(loss_function="RMSEWithUncertainty", nan_mode="Max", **CAT), numbers, "amount"),
    "catboost labels": (CatBoostClassifier(loss_function="MultiLogloss", **CAT), numbers, TWO_TARGETS),
    "catboost ranker": (CatBoostRanker(**CAT), numbers, "band", {"group_id": np.arange(400) // 50}),
    "histograms": (ensemble.HistGradientBoostingClassifier(max_iter=4), categorical, "grade"),
    "targets": (ensemble.ExtraTreesRegressor(**SMALL), numbers, ["amount", "band"]),
}


@pytest.mark.parametrize("name", FORESTS)
@pytest.mark.thorough
def test_forests(name):
    estimator, form, target, *options = FORESTS[name]
    check(estimator, form, target, **dict(*options))


def test_lightgbm_parts_gaps_from_infinity():
    estimator = LGBMRegressor(**LIGHT).fit(numbers(KNOWN), KNOWN["wind"].isna())
    assert_faithful(estimator, numbers(KNOWN), numbers(UNSEEN).replace(0.0, np.inf))


def test_catboost_keeps_its_own_threshold():
    estimator = CatBoostClassifier(**CAT).fit(numbers(KNOWN), KNOWN["late"])
    estimator.set_probability_threshold(0.4)
    assert_faithful(estimator, numbers(KNOWN), numbers(UNSEEN))


def test_a_bag_whose_members_lack_a_class():
    bag = ensemble.BaggingClassifier(make_pipeline(GaussianNB()), n_estimators=3, max_samples=40, random_state=0)
    check(imputed(bag), numbers, KNOWN["band"].mask(KNOWN.index < 1, -1))
    assert any(len(member.classes_) < 4 for member in bag.estimators_)


@pytest.mark.parametrize("target", ["late", "band"])
def test_a_calibration_gets_the_very_bits_of_xgboosts_scores(target):
    estimator = CalibratedClassifierCV(
        XGBClassifier(n_estimators=12, n_jobs=1), cv=2, method="isotonic", ensemble=False
    )
    estimator.fit(numbers(KNOWN), KNOWN[target])
    (member,) = estimator.calibrated_classifiers_
    # A step of one float32 at each row's own score.
    for column, curve in zip(
        member.estimator.predict_proba(numbers(KNOWN)).T[::-1], member.calibrators[::-1], strict=False
    ):
        knots = np.unique(np.r_[column, np.nextafter(column, np.float32(0))])
        curve.fit(knots.astype(np.float64), np.linspace(0.1, 0.9, len(knots)))
    assert_faithful(estimator, numbers(KNOWN), numbers(KNOWN))


def ratios(table):
    return table.assign(pace=table["miles"] / (table.age + 1), calm=(table["wind"] < 3).astype(int)).fillna(0)


def imputed(*steps):
    return make_pipeline(SimpleImputer(), *steps)


NUMERIC_STEPS = {
    "scalers": make_union(pre.RobustScaler(), pre.MinMaxScaler(clip=True), pre.MaxAbsScaler(), "passthrough"),
    "indicator": SimpleImputer(strategy="median", add_indicator=True),
    "frame function": pre.FunctionTransformer(ratios),
    "array function": imputed(
        pre.FunctionTransformer(lambda x: np.hstack([np.log1p(x), np.clip(x[:, :1] ** 2, 9, 900)]))
    ),
    "quantiles": make_union(*(pre.QuantileTransformer(output_distribution=kind) for kind in ("uniform", "normal"))),
    "splines": imputed(
        make_union(*(pre.SplineTransformer(extrapolation=e) for e in ("constant", "linear", "periodic")))
    ),
    "straight splines": imputed(pre.SplineTransformer(degree=1, extrapolation="linear")),
    "gaps in splines": pre.SplineTransformer(
        degree=2, extrapolation="continue", include_bias=False, handle_missing="zeros"
    ),
    "bins": imputed(make_union(pre.KBinsDiscretizer(7), pre.KBinsDiscretizer(encode="ordinal", strategy="uniform"))),
    "powers": pre.PowerTransformer(),
    "products": imputed(pre.Normalizer(), pre.PolynomialFeatures(), SelectKBest(k=5), PCA(2)),
}


@pytest.mark.parametrize("name", NUMERIC_STEPS)
def test_steps_for_numbers(name):
    check(NUMERIC_STEPS[name], numbers, "band")


def test_a_spline_is_exactly_zero_at_its_last_knot():
    """After a sparse step, XGBoost takes a zero for a gap, and 1e-17 for a number."""
    rows = np.random.default_rng(0).gamma(2, 9, (50, 12))
    step = make_union(*(pre.SplineTransformer(degree=degree) for degree in (1, 2, 3))).fit(rows)
    (got,) = onnxloom.InferenceSession(onnxloom.convert(step, rows)).run(None, {"X": rows})
    np.testing.assert_array_equal(got == 0, step.transform(rows) == 0)


ENCODERS = {
    "imputed": make_pipeline(
        SimpleImputer(strategy="most_frequent", add_indicator=True), pre.OneHotEncoder(handle_unknown="ignore")
    ),
    "constant": make_pipeline(
        SimpleImputer(strategy="constant", fill_value="?"), pre.OneHotEncoder(handle_unknown="ignore", drop="first")
    ),
    "rare": pre.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=30, drop="if_binary"),
    "ordinal": pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, max_categories=4),
    "target": pre.TargetEncoder(),
}


@pytest.mark.parametrize("gap", [np.nan, None])
@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(name, gap):
    def form(table):
        return table[WORDS if name == "constant" else [*WORDS, "code", "wind"]].assign(
            town=table["town"].where(table["town"].notna(), gap)
        )

    check(ENCODERS[name], form, "band")


TEXTS = {
    "stop words": TfidfVectorizer(ngram_range=(1, 3), stop_words="english", sublinear_tf=True),
    "pattern": CountVectorizer(token_pattern=r"\S+", lowercase=False, binary=True, ngram_range=(2, 2)),
    "within words": TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), norm="l1"),
    "short words": CountVectorizer(analyzer="char_wb", ngram_range=(5, 5)),
    "characters": CountVectorizer(analyzer="char", ngram_range=(1, 2)),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text(name):
    check(make_column_transformer((TEXTS[name], "note")), lambda table: table[["note"]], "late")


@pytest.mark.parametrize("analyzer", ["word", "char_wb"])
def test_greek_and_turkish_capitals_become_pythons_small_letters(analyzer):
    known = pd.DataFrame({"note": ["οδος οδοσ σας", "İstanbul istanbul ılık"]})  # noqa: RUF001
    unseen = pd.DataFrame({"note": ["ΟΔΟΣ", "ΣΑΣ ΟΔΟΣ. Σ", "ΟΔΟΣΣ ΟΔΟΣ'Α", "", "İSTANBUL İİ", "ISTANBUL"]})  # noqa: RUF001
    assert_faithful(make_column_transformer((CountVectorizer(analyzer=analyzer), "note")).fit(known), known, unseen)


@pytest.mark.parametrize("method", ["unicode", "ascii"])
def test_accents_are_stripped(method):
    known = pd.DataFrame({"note": ["Café naïve \N{LATIN SMALL LIGATURE FI}n", "Straße 한국 x² ok"]})
    unseen = pd.DataFrame({"note": ["", "CAFE\N{COMBINING ACUTE ACCENT} fin", "ß", "straße\n한국 x2 òk", "plain cafe"]})
    step = make_column_transformer((CountVectorizer(strip_accents=method), "note")).fit(known)
    assert onnxloom.score(assert_faithful(step, known, unseen), {"note": ""})["features_0"] == 0


def test_a_dotted_capital_is_no_plain_i_in_an_english_vocabulary():
    known, unseen = (
        pd.DataFrame({"note": ["istanbul", "stanbul"]}),
        pd.DataFrame({"note": ["İstanbul", "Istanbul", ""]}),
    )
    assert_faithful(make_column_transformer((CountVectorizer(), "note")).fit(known), known, unseen)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_first_of_two_classes_with_equal_votes_wins(classes):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(1040, 2)), columns=["a", "b"])
    estimator = ensemble.ExtraTreesClassifier(random_state=0).fit(rows[:40], rng.integers(classes, size=40))
    assert (np.diff(np.sort(estimator.predict_proba(rows))[:, -2:]) == 0).sum() > 3
    assert_faithful(estimator, rows[:40], rows)


@pytest.mark.parametrize("step", [pre.Binarizer(), pre.KBinsDiscretizer(3)], ids=str)
def test_a_gap_that_a_step_refuses_does_not_pass_for_a_number(step):
    known = KNOWN[["miles"]]
    model = onnxloom.convert(step.fit(known), known)
    assert np.isnan(onnxloom.InferenceSession(model).run(None, {"X": np.full((2, 1), np.nan)})).all()


@pytest.mark.filterwarnings("ignore:.*Early stopping", "ignore:Skipping features")
@pytest.mark.parametrize(
    "options", [{"add_indicator": True}, {"keep_empty_features": True, "n_nearest_features": 2, "max_value": 12}]
)
def test_gaps_are_filled_by_regressions_in_turn(options):
    known, unseen = (table.assign(empty=np.nan)[["empty", "code", *NUMBERS]] for table in (KNOWN, UNSEEN))
    imputer = IterativeImputer(max_iter=3, tol=0, random_state=0, **options).fit(known)
    assert_faithful(imputer, known, unseen.assign(miles=unseen["miles"].mask(unseen.index < 50)))


def test_a_given_term_outside_the_ngram_range_is_not_counted():
    vectorizer = CountVectorizer(vocabulary=["bag", "not late"])
    check(make_column_transformer((vectorizer, "note")), lambda table: table[["note"]], "late")


forest, boosted = (
    ensemble.RandomForestClassifier(**SMALL),
    ensemble.GradientBoostingClassifier(loss="exponential", **SMALL),
)
normal = pre.QuantileTransformer(n_quantiles=50, output_distribution="normal")
LAST_STEPS = {
    "sigmoid": (CalibratedClassifierCV(LinearSVC(), cv=2), "grade"),
    "isotonic": (CalibratedClassifierCV(boosted, cv=2, method="isotonic"), "late"),
    "isotonic classes": (CalibratedClassifierCV(LGBMClassifier(**LIGHT), cv=2, method="isotonic"), "band"),
    "isotonic xgboost": (CalibratedClassifierCV(XGBClassifier(**XGB), cv=2, method="isotonic"), "late"),
    "temperature": (CalibratedClassifierCV(forest, cv=2, method="temperature"), "late"),
    "soft vote": (
        ensemble.VotingClassifier([("a", forest), ("b", GaussianNB())], voting="soft", weights=[2, 1]),
        "grade",
    ),
    "hard vote": (ensemble.VotingClassifier([("a", Logistic()), ("b", SVC()), ("c", "drop")]), "grade"),
    "stack": (
        ensemble.StackingClassifier([("a", XGBClassifier(**XGB)), ("b", LinearSVC())], cv=2, passthrough=True),
        "late",
    ),
    "stacked regressors": (ensemble.StackingRegressor([("a", LGBMRegressor(**LIGHT)), ("b", SVR())], cv=2), "amount"),
    "search": (GridSearchCV(Logistic(), {"C": [0.1, 1]}, cv=2), "grade"),
    "bag": (ensemble.BaggingClassifier(n_estimators=3, max_features=0.6, random_state=0), "band"),
    "against the rest": (OneVsRestClassifier(LGBMClassifier(**LIGHT)), "grade"),
    "each target": (MultiOutputRegressor(XGBRegressor(**XGB)), ["amount", "band"]),
    "threshold": (FixedThresholdClassifier(Logistic(), threshold=0.3), "late"),
    "tuned threshold": (TunedThresholdClassifierCV(Logistic(), cv=2), "late"),
    "logarithm": (TransformedTargetRegressor(Ridge(), func=np.log1p, inverse_func=np.expm1), "amount"),
    "normal target": (TransformedTargetRegressor(Ridge(), transformer=normal), "amount"),
    "power target": (TransformedTargetRegressor(Ridge(), transformer=pre.PowerTransformer("box-cox")), "amount"),
    "poisson": (linear_model.PoissonRegressor(), "amount"),
    "network": (MLPClassifier((5,), max_iter=5, random_state=0), "grade"),
    "weighted votes": (ensemble.AdaBoostClassifier(n_estimators=4, random_state=0), "late"),
    "boosted boosters": (ensemble.AdaBoostRegressor(LGBMRegressor(**LIGHT), n_estimators=3, random_state=0), "amount"),
    "one against one": (OneVsOneClassifier(LGBMClassifier(**LIGHT)), "band"),
    "chain": (RegressorChain(Ridge(), order=[1, 0]), ["amount", "band"]),
    "stack as a step": (make_pipeline(ensemble.StackingRegressor([("a", Ridge())], cv=2), Ridge()), "amount"),
    "threshold on votes": (
        FixedThresholdClassifier(ensemble.RandomForestClassifier(10, random_state=0), threshold=0.7),
        "late",
    ),
    "support vectors": (SVC(C=7, probability=True, random_state=0), "grade"),
    "support vectors of two classes": (SVC(kernel="poly", probability=True, random_state=0), "late"),
    "broken ties": (NuSVC(nu=0.2, kernel="sigmoid", break_ties=True), "band"),
    "pairs of classes": (SVC(kernel="linear", decision_function_shape="ovo"), "grade"),
    "support of one class": (OneClassSVM(), "late"),
    "kernel ridge": (KernelRidge(kernel="rbf"), ["amount", "band"]),
    "kernel features": (
        make_pipeline(
            make_union(
                Nystroem(n_components=5, random_state=0),
                RBFSampler(random_state=0),
                KernelPCA(2, kernel="poly", random_state=0),
            ),
            Ridge(),
        ),
        "amount",
    ),
    "factors": (make_pipeline(make_union(FastICA(2, random_state=0), FactorAnalysis(2)), Ridge()), "amount"),
    "probabilities that tie at 1": (linear_model.SGDClassifier(loss="modified_huber", random_state=0), "grade"),
    "svms against the rest": (OneVsRestClassifier(SVC(probability=True, random_state=0)), "band"),
    "soft vote of forests": (
        ensemble.VotingClassifier(
            [(name, ensemble.ExtraTreesClassifier(10, random_state=len(name))) for name in ("a", "bb")], voting="soft"
        ),
        "band",
    ),
    "network of labels": (MLPClassifier((5,), max_iter=5, random_state=0), TWO_TARGETS),
    "poisson network": (MLPRegressor(loss="poisson", hidden_layer_sizes=(5,), max_iter=5, random_state=0), "amount"),
    "each label": (MultiOutputClassifier(XGBClassifier(**XGB)), TWO_TARGETS),
    "chain of labels": (ClassifierChain(Logistic(), order=[1, 0]), TWO_TARGETS),
    "chain of probabilities": (ClassifierChain(Logistic(), chain_method="predict_proba"), TWO_TARGETS),
    "forest of labels": (ensemble.RandomForestClassifier(10, random_state=0), TWO_TARGETS),
    "neighbours of labels": (KNeighborsClassifier(4, algorithm="kd_tree"), TWO_TARGETS),
    "elimination": (RFE(Logistic(), n_features_to_select=9), "grade"),
    "prior": (DummyClassifier(), "grade"),
    "clusters": (KMeans(3, random_state=0), "late"),
    "outliers": (ensemble.IsolationForest(n_estimators=3, max_features=0.7, contamination=0.1, random_state=0), "late"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", LAST_STEPS)
def test_wrappers_and_other_models(name):
    last, target = LAST_STEPS[name]
    check(piped(last), plain, target)
