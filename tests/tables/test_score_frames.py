import datetime
import decimal

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import onnxloom
from onnxloom import FeedError, RunError
from support.cases import CASES, case_folders, case_settings, data_sets, feeds_of
from support.models import parse
from support.tables import digits_model, echo_model

PIPELINE = CASES / "exports" / "columns_onehot_logreg" / "model.onnx"
PEOPLE = {"age": [41.5, 30], "income": [4e4, 3e4], "visits": [5, 4], "city": ["Quito", "Lyon"], "plan": ["pro", "pro"]}
CLASSICAL = [case for case in case_folders("exports") if not case.name.startswith(("torch", "quantized", "dict"))]


def score(model, table, **options):
    return onnxloom.score(onnxloom.InferenceSession(model, engine="numpy"), table, **options)


def scored(model, cells, **options):
    return score(model, pa.table(cells), **options).to_pydict()


@pytest.mark.parametrize("case", CLASSICAL, ids=lambda case: case.name)
def test_a_real_export_gives_its_answers_as_columns(case):
    model, (inputs, outputs) = onnx.load(case / "model.onnx"), data_sets(case)[0]
    feeds, settings = feeds_of(model, inputs), case_settings(case)
    frame = pd.DataFrame(inputs[0]) if len(feeds) == 1 else pd.DataFrame({k: v[:, 0] for k, v in feeds.items()})
    session = onnxloom.InferenceSession(model, engine="numpy")
    result = onnxloom.score(session, frame)
    for info, want in zip(model.graph.output, outputs, strict=True):
        if isinstance(want, list):
            got, want = result[[f"{info.name}_{label}" for label in want[0]]], pd.DataFrame(want).to_numpy()
        else:
            got = result.loc[:, result.columns.str.startswith(info.name)]
        if want.dtype == object:
            assert got.to_numpy().ravel().tolist() == want.ravel().tolist()
        else:
            np.testing.assert_allclose(got, want.reshape(len(frame), -1), settings["rtol"], settings["atol"])
    assert onnxloom.score(session, frame[:0]).dtypes.to_dict() == result.dtypes.to_dict()


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("labels", [["no", "yes", "über"], [3, 10, 20]], ids=["text", "numbers"])
def test_probabilities_are_named_by_label(labels, zipmap):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier, VotingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.naive_bayes import GaussianNB
    from sklearn.neighbors import KNeighborsClassifier

    x, y = np.random.default_rng(0).normal(size=(30, 2)).astype(np.float32), np.array(labels * 10)
    voters = [("a", LogisticRegression()), ("b", GaussianNB())]
    voting = VotingClassifier(voters, voting="soft", flatten_transform=False)
    for estimator in (LogisticRegression(), RandomForestClassifier(2), GaussianNB(), KNeighborsClassifier(), voting):
        model = to_onnx(estimator.fit(x, y), x[:1], options={id(estimator): {"zipmap": zipmap}})
        result, name = score(model, pd.DataFrame(x)), model.graph.output[1].name
        assert list(result.columns[1:]) == [f"{name}_{label}" for label in labels]
        np.testing.assert_allclose(result.iloc[:, 1:], estimator.predict_proba(x), atol=1e-5)


def test_a_session_with_zipmap_builds_no_dicts_and_is_unchanged(monkeypatch):
    session = onnxloom.InferenceSession(PIPELINE, engine="numpy")
    monkeypatch.setattr(session, "run", None)
    assert onnxloom.score(session, pd.DataFrame(PEOPLE)).shape == (2, 3)
    assert session.get_outputs()[1].type.startswith("seq(map")


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_each_kind_of_table_comes_back_as_itself(make):
    table = make({"a": [1, 4], "id": ["007", "NA"], "b": [2.0, 5.0], "c": ["3", " 6 "]})
    result = onnxloom.score(digits_model(), table, keep=["id"])
    assert type(result) is type(table)
    assert pa.table(result).to_pydict() == {"id": ["007", "NA"], "y": [123, 456]}


def test_a_pandas_index_and_kept_types_survive_and_the_frame_is_untouched():
    kept = {"id": pd.array([2**60 + 1, None, 3], "Int64"), "group": pd.Categorical(["x", "y", "x"])}
    frame = pd.DataFrame({**kept, 0: [1, 2, 3], 1: 0, 2: 0}).set_axis(pd.Index(["b", "a", "b"], name="key"))
    before = frame.copy()
    result = score(digits_model(), frame, keep=["id", "group"], batch_rows=2)
    pd.testing.assert_frame_equal(
        result, frame[["id", "group"]].assign(y=np.float32([100, 200, 300])), check_column_type=False
    )
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas, pa.table], ids=["pandas", "polars", "arrow"])
def test_categorical_and_nullable_columns(convert):
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None], "Int32"),
            "city": pd.Categorical(["007", None]),
            "flag": pd.array([True, None], "boolean"),
            "code": pd.array([12, None], "Int64"),
        }
    )
    result = pa.table(score(echo_model(n="FLOAT", city="STRING", flag="DOUBLE", code="STRING"), convert(frame)))
    np.testing.assert_array_equal([result["out_0"], result["out_2"]], [[1, np.nan], [1, np.nan]])
    assert (result["out_1"].to_pylist(), result["out_3"].to_pylist()) == (["007", ""], ["12", ""])


def test_an_unused_column_is_never_converted():
    frame = pd.DataFrame({"junk": [object(), {1}], "a": [1, "2.5"], "b": [decimal.Decimal("0.5"), None]})
    np.testing.assert_array_equal(score(echo_model(a="FLOAT", b="FLOAT"), frame), [[1, 0.5], [2.5, np.nan]])


@pytest.mark.parametrize(
    ("name", "column"),
    [("age__years_", "age (years)"), ("age", " AGE "), ("_2020", "2020"), ("gr__e", "Größe"), ("a_b", "a  b")],
)
def test_names_match_loosely_in_any_order(name, column):
    result = scored(echo_model(**{name: "FLOAT", "other": "FLOAT"}), {"id": [0], "other": [2], column: [1]})
    assert result == {"out_0": [1], "out_1": [2]}


def test_names_that_differ_in_case_or_punctuation_stay_apart():
    model = echo_model(a="FLOAT", A="FLOAT", price="FLOAT", price__="FLOAT")
    result = scored(model, {"price %": [4], "A": [2], "Price": [3], "a": [1]})
    assert list(result.values()) == [[1], [2], [3], [4]]


def test_columns_choose_order_and_rename():
    table = {"a": [1], "b": [2], "c": [3], "d": [4]}
    assert scored(digits_model(), table, columns=["D", "a", "b"], keep="a") == {"a": [1], "y": [412]}
    assert scored(echo_model(x="FLOAT", y="FLOAT"), table, columns=["c", "a"]) == {"out_0": [3], "out_1": [1]}


def test_wide_inputs_take_lists_numbered_columns_or_the_rest():
    model = echo_model(v=("FLOAT", 2), city="STRING")
    want = {"out_0_0": [1], "out_0_1": [2], "out_1": ["x"]}
    assert scored(model, {"city": ["x"], "id": [9], "v": [[1, 2]]}) == want
    assert scored(model, {"v_1": [2], "id": [9], "city": ["x"], "v_0": [1]}) == want
    assert scored(model, {"p": [1], "city": ["x"], "q": [2]}) == want
    assert score(digits_model(), pd.DataFrame({"x": [np.ones(3)], "id": 1}))["y"].tolist() == [111]


def test_columns_fill_an_image_and_a_lone_column_fills_a_vector():
    result = scored(echo_model(image=("FLOAT", 2, 2)), {name: [value] for value, name in enumerate("abcd")})
    assert result == {f"out_0_{value}": [value] for value in range(4)}
    assert scored(echo_model(X=("STRING",)), {"review": ["good"]}) == {"out_0": ["good"]}


@pytest.mark.parametrize("batch", [1, 2])
def test_a_model_exported_for_a_fixed_batch_takes_any_number_of_rows(batch):
    assert scored(digits_model(batch), {"a": [1, 2, 3], "b": [0] * 3, "c": [0] * 3}) == {"y": [100, 200, 300]}


def test_a_dict_vectorizer_takes_columns():
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
    from sklearn.feature_extraction import DictVectorizer

    rows = [{"city": "Lyon", "age": 3.0}, {"city": "Quito", "age": 5.0}]
    vectorizer = DictVectorizer(sparse=False).fit(rows)
    model = to_onnx(vectorizer, initial_types=[("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))])
    for frame in (pd.DataFrame(rows), pd.DataFrame(rows).astype(str)):
        np.testing.assert_array_equal(score(model, frame), vectorizer.transform(rows))


@pytest.mark.parametrize(
    ("kind", "cells", "values"),
    [
        ("FLOAT", [" 1.5", "+2", "\N{MINUS SIGN}3", "1e2", "True", "1,234.5"], [1.5, 2, -3, 100, 1, 1234.5]),
        ("FLOAT", ["", "NA", " ", "nan", "-inf"], [np.nan] * 4 + [-np.inf]),
        ("INT64", ["007", "100", "3.0", "+4", str(2**63 - 1)], [7, 100, 3, 4, 2**63 - 1]),
        ("UINT64", [str(2**64 - 1)], [2**64 - 1]),
        ("INT8", [1.0, -128.0], [1, -128]),
        ("BOOL", ["TRUE", "false", "1"], [True, False, True]),
        ("BFLOAT16", [1.5], [1.5]),
        ("STRING", [True, False], ["True", "False"]),
    ],
)
def test_the_inputs_type_decides_the_cast(kind, cells, values):
    np.testing.assert_equal(scored(echo_model(x=kind), {"x": cells})["out_0"], values)


@pytest.mark.parametrize(
    ("kind", "good", "bad", "said"),
    [
        ("FLOAT", "1", "12 kg", "'12 kg' is not a number"),
        ("FLOAT", "1", "1,234", "'1,234' is not a number with a decimal point"),
        ("FLOAT", 1.0, 1e50, r"'1e\+50' is too large for float32"),
        ("INT64", "1", "2.5", "'2.5' does not fit int64"),
        ("INT64", "1", "9" * 20, "'9+' is too large"),
        ("INT64", 1, None, "an empty cell is missing, and int64 has no NaN"),
        ("UINT8", 1, -1, "'-1' does not fit uint8"),
        ("BOOL", 1, 2, "'2' is neither true nor false"),
        ("FLOAT", None, datetime.date(2020, 1, 2), "'2020-01-02' is of type date32"),
        (("FLOAT", 2), [1, 2], [1], r"'\[1\]' is not a list of 2 values"),
    ],
)
def test_a_bad_cell_is_refused_with_its_row_column_and_value(kind, good, bad, said):
    with pytest.raises(FeedError, match=rf"row 105 \(counting from 0\), column 'X ': {said}"):
        scored(echo_model(x=kind), {"X ": [good] * 105 + [bad, good]}, batch_rows=100)


def test_a_bad_cell_in_pandas_is_named_by_its_index():
    with pytest.raises(FeedError, match=r"row 1 \(index 'bob'\), column 'x': 'oops'"):
        score(echo_model(x="FLOAT"), pd.DataFrame({"x": [1, "oops"]}, index=["ann", "bob"]))


@pytest.mark.parametrize(
    ("model", "names", "options", "said"),
    [
        (digits_model(), ["id", "a", "b", "c"], {}, "takes 3 columns.*offers 4: 'id', 'a', 'b', 'c'"),
        (digits_model(), ["a", "b", "c"], {"keep": ["id"]}, "no column 'id'"),
        (digits_model(), ["y", "a", "b", "c"], {"keep": ["y"]}, "more than one column named 'y'.*prefix"),
        (echo_model(age="FLOAT", b="FLOAT"), ["age", "AGE", "b"], {}, "fits the input 'age': 'age', 'AGE'"),
        (echo_model(age="FLOAT", b="FLOAT"), ["years", "b"], {}, "input 'age'. The columns are 'years', 'b'"),
        (echo_model(a="FLOAT", b="FLOAT"), ["b", "z"], {"columns": ["b", "z"]}, "input 'a'"),
        (parse("g (float x) => (float y) { y = Neg(x) }"), ["x"], {}, "rows cannot fill"),
    ],
)
def test_columns_that_do_not_fit_are_refused(model, names, options, said):
    with pytest.raises(FeedError, match=said):
        scored(model, {name: [1] for name in names}, **options)


def test_what_is_not_a_table_is_refused():
    with pytest.raises(FeedError, match=r"not a LazyFrame. Call its collect"):
        score(digits_model(), pl.DataFrame({"a": [1]}).lazy())


def test_outputs_choose_values_and_prefix_renames_them():
    model = parse("g (float[N,1] x) => (float[N,1] y, float[1,1] sum) { h = Neg(x) y = Abs(h) sum = ReduceSum(x) }")
    with pytest.raises(RunError, match=r"'sum' is float32\[1,1\].*outputs"):
        scored(model, {"x": [1, 2]})
    assert scored(model, {"x": [1, 2]}, outputs=["h", "y"], prefix="m_") == {"m_h": [-1, -2], "m_y": [1, 2]}


def test_a_row_that_fails_inside_the_model_is_named():
    frame = pd.concat([pd.DataFrame(PEOPLE)] * 5, ignore_index=True)
    frame.loc[7, "visits"] = 17
    with pytest.raises(RunError, match=r"row 7 .*OneHotEncoder.*17") as caught:
        score(PIPELINE, frame)
    assert caught.value.operator == "OneHotEncoder"


def test_a_near_miss_of_a_category_warns():
    with pytest.warns(UserWarning, match=r"row 1 .*'city': the model knows 'Lyon' but not 'lyon '"):
        score(PIPELINE, pd.DataFrame(PEOPLE | {"city": ["Oslo", "lyon "]}))


def test_batches_are_scored_lazily_and_fit_the_schema():
    batch, taken = pa.record_batch({"id": ["a", "b"], **PEOPLE}), []

    def source():
        for part in (batch, batch[:0], batch[1:]):
            taken.append(part)
            yield part

    results = onnxloom.score_batches(PIPELINE, source(), keep=["id"])
    first = next(results)
    assert len(taken) == 1
    assert [len(part) for part in results] == [0, 1]
    assert first.schema == onnxloom.score_schema(PIPELINE, batch.schema, keep=["id"])
    assert first.equals(onnxloom.score(PIPELINE, batch, keep=["id"]))
