"""`Explainer`, `Explanation` and `onnxloom explain`, as users meet them."""

import json
import pickle
import re
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import onnxloom
from onnxloom import Explainer, FeedError, ModelError, OnnxLoomError
from onnxloom.cli.main import build_app
from onnxloom.explanation import job
from onnxloom.tables.columns.stored import StoredColumn, store_columns
from support.cases import CASES, data_sets
from support.models import parse
from support.tables import csv_rows, digits_model, saved

pytestmark = pytest.mark.filterwarnings("ignore:The model does not name the columns")

EXAMPLES = CASES.parents[1] / "examples"
# The model gives 100 a + 10 b + c, and the background's mean is 1 in each column.
BACKGROUND = pd.DataFrame({"a": [0.0, 2.0], "b": [0.0, 2.0], "c": [0.0, 2.0]})
ROWS = pd.DataFrame({"id": ["x", "y"], "a": [2.0, 1.0], "b": [0.0, 1.0], "c": [1.0, 8.5]}, index=[7, 9])
VALUES = [[100, -10, 0], [0, 0, 7.5]]


@pytest.fixture(scope="module")
def explainer():
    return Explainer(digits_model(), BACKGROUND, columns=["a", "b", "c"])


def page_data(text):
    return json.loads(re.search(r'id="data">(.*?)</script>', text)[1])


def test_rows_come_in_any_form(explainer):
    matrix, reordered = ROWS[["a", "b", "c"]].to_numpy(), ROWS[["c", "id", "b", "a"]]
    tables = (reordered, pl.from_pandas(reordered), pa.table(reordered), reordered.to_dict("records"))
    for rows in (matrix, matrix.tolist(), {"X": matrix}, pd.DataFrame(matrix), *tables):
        explanation = explainer(rows)
        assert explanation.values.tolist() == VALUES
        assert explanation.base_values.tolist() == [111, 111]
    assert explainer(matrix).feature_names == explanation.feature_names == ["a", "b", "c"]
    assert Explainer(digits_model(), matrix).feature_names == ["X_0", "X_1", "X_2"]


def test_reasons_are_a_table_of_the_rows_kind(explainer):
    reasons = explainer(ROWS, keep="id").reasons(top=2)
    assert reasons.index.tolist() == [7, 9]
    assert list(reasons)[:6] == ["id", "prediction", "base_value", "reason_1", "value_1", "contribution_1"]
    assert reasons.loc[7].tolist() == ["x", 201, 111, "a", "2", 100, "b", "0", -10]
    assert reasons.loc[9, "reason_1":"contribution_1"].tolist() == ["c", "8.5", 7.5]
    assert reasons.loc[9, "reason_2":].isna().all()
    lowering = explainer(pa.table(ROWS)).reasons(top=9, direction="down")
    assert lowering["reason_1"].to_pylist() == ["b", None] and lowering.column_names[-1] == "contribution_3"


def test_no_rows_give_no_reasons(explainer):
    explanation = explainer(ROWS[:0], keep="id")
    assert explanation.values.shape == (0, 3) and explanation.reasons(1).shape == (0, 6)
    assert page_data(explanation.to_html())["count"] == 0


def test_an_undefined_prediction_names_its_column(explainer):
    explanation = explainer(np.array([[5, np.nan, 1]]))
    assert explanation.reasons(1)["reason_1"].to_pylist() == ["b"]
    assert page_data(explanation.to_html())["rows"][0]["values"] == [[400, None, 0]]


def test_reasons_are_for_the_likeliest_class_or_the_one_named():
    folder = CASES / "exports" / "lgbm_multiclass_strings"
    session, x = onnxloom.InferenceSession(folder / "model.onnx", engine="numpy"), data_sets(folder)[0][0][0][:12]
    explanation = Explainer(session, x)(x)
    assert (
        explanation.reasons()["explained_class"].to_pylist()
        == session.run(None, {session.get_inputs()[0].name: x})[0].tolist()
    )
    last = explanation.reasons(1, direction="up", of=explanation.output_names[-1])
    np.testing.assert_array_equal(last["contribution_1"].fill_null(0), explanation.values[..., -1].max(axis=1).clip(0))
    with pytest.raises(OnnxLoomError, match="the classes or targets explained are"):
        explanation.reasons(of="nothing")
    with pytest.raises(ModelError, match="only scores can be explained"):
        Explainer(session, x, output=session.get_outputs()[0].name)


def test_the_columns_and_categories_that_a_model_stores_are_followed():
    model = digits_model()
    store_columns(model, {"X": [StoredColumn("a"), StoredColumn("b", ("low", "mid", "high")), StoredColumn("c")]})
    explainer = Explainer(model, BACKGROUND.assign(b=["low", "high"], label=0)[["label", "c", "b", "a"]])
    for rows in (ROWS.assign(b=["low", "mid"]), ROWS[["a", "b", "c"]].to_numpy()):
        assert explainer(rows).values.tolist() == VALUES
        assert pa.table(explainer(rows).reasons())["value_2"].to_pylist() == ["low", None]


@pytest.mark.parametrize(
    ("background", "message"),
    [
        (np.zeros((0, 3)), "The background cannot be used. It is empty"),
        (BACKGROUND[:0], "The background cannot be used. It is empty"),
        (np.zeros((4, 2)), "The background cannot be used.*dimension 1 must be 3, not 2"),
        (np.zeros(3), "The background cannot be used.*add a leading axis"),
        (ROWS, "The background cannot be used.*takes 3 columns, and the table offers 4"),
        (None, "The background cannot be used.*not a NoneType"),
        (
            np.array([[1, 1, 1], [1, np.nan, 1]]),
            "NaN or infinity for 1 of the background's rows, the first being row 1",
        ),
    ],
)
def test_a_bad_background_is_refused(background, message):
    with pytest.raises(FeedError, match=message):
        Explainer(digits_model(), background)


def test_rows_that_do_not_match_the_background_are_refused(explainer):
    with pytest.raises(FeedError, match="The background has the column 'b', which the rows lack"):
        explainer(ROWS.rename(columns={"b": "z"}))
    open_width = parse("g (float[N, M] x) => (float[N, 1] y) { y = ReduceSum(x, axes) }", axes=np.array([1]))
    with pytest.raises(FeedError, match=r"has the shape \[4\] here and \[3\] in the background"):
        Explainer(open_width, np.ones((2, 3)))(np.ones((2, 4)))


@pytest.mark.parametrize("option", [{"samples": 0}, {"seed": -1}, {"threads": 0}, {"output": "z"}])
def test_bad_options_are_refused(option):
    with pytest.raises(OnnxLoomError, match=next(iter(option))):
        Explainer(digits_model(), np.ones((1, 3)), **option)


def test_later_changes_to_the_callers_arrays_change_nothing():
    background, rows = np.ones((2, 3), np.float32), np.full((1, 3), 2, np.float32)
    explainer = Explainer(parse("g (float[N, 3] x) => (float[N, 3] y) { y = Hardmax(x) }"), background)
    before = explainer(rows)
    background[:, 1], rows[:] = 9, 7
    np.testing.assert_array_equal(explainer(rows - 5).values, before.values)
    assert page_data(before.to_html())["rows"][0]["cells"] == ["2", "2", "2"]


def test_explainers_and_explanations_pickle():
    table = pd.read_csv(EXAMPLES / "wine.csv", index_col="id")
    explainer = Explainer(EXAMPLES / "wine.onnx", table[::9], columns=list(table))
    explanation = explainer(table[:5])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(explainer))(table[:5]).values, explanation.values)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(explanation)).reasons(), explanation.reasons())


@pytest.mark.parametrize("make", [pd.DataFrame, pl.from_pandas, pa.table, lambda table: table.to_dict("records")])
def test_pickles_hold_no_column_that_was_not_asked_for(make):
    table = make(ROWS.assign(ssn="SECRET"))
    explainer = Explainer(digits_model(), table, columns=["a", "b", "c"])
    for keep in ((), "id"):
        explanation = explainer(table, keep)
        for data in map(pickle.dumps, (explainer, explanation)):
            assert b"SECRET" not in data and b"ssn" not in data
        again = pickle.loads(pickle.dumps(explanation))
        assert again.to_html() == explanation.to_html() and str(again.reasons()) == str(explanation.reasons())


def test_a_pickled_explainer_holds_no_column_that_the_model_takes_and_drops():
    text = "g (float[N, 3] x, string[N, 1] ssn) => (float[N, 2] y) { p = Gather <axis = 1> (x, picks) y = Softsign(p) }"
    salary = np.float32(54321.5)
    feeds = {"x": np.float32([[0, salary, 1], [1, salary, 3]]), "ssn": np.full((2, 1), "SECRET", object)}
    data = pickle.dumps(Explainer(parse(text, picks=np.array([0, -1])), feeds))
    assert b"SECRET" not in data and salary.tobytes() not in data
    np.testing.assert_allclose(pickle.loads(data)(feeds).values[1], [[0.25, 0], [0, 0], [0, 0.125], [0, 0]], atol=1e-12)


def test_explainers_of_format_1_open_and_those_of_a_newer_one_are_refused(explainer):
    stored = pickle.loads((CASES.parent / "fixtures" / "explainers_format_1.pickle").read_bytes())
    assert [old.method for old, _, _ in stored] == ["linear", "tree", "sampled"]
    for old, rows, values in stored:
        np.testing.assert_allclose(old(rows).values, values, atol=1e-6)
        assert b"SECRET" not in pickle.dumps(old)
    with pytest.raises(OnnxLoomError, match="newer onnxloom"):
        Explainer.__new__(Explainer).__setstate__(explainer.__getstate__() | {"format": 3})


def test_a_softmax_of_format_1_has_its_link_for_the_page():
    old = pickle.loads((CASES.parent / "fixtures" / "softmax_explainer_format_1.pickle").read_bytes())
    assert page_data(old(np.ones((1, 3), np.float32)).to_html())["link"] == "SOFTMAX"


def test_shap_draws_a_waterfall():
    import matplotlib.pyplot as plt
    import shap

    plt.switch_backend("agg")
    model = digits_model()
    store_columns(model, {"X": [StoredColumn("a"), StoredColumn("b", ("low", "mid", "high")), StoredColumn("c")]})
    explanation = Explainer(model, BACKGROUND.to_numpy())(ROWS.assign(b=["low", "mid"])).to_shap()
    shap.plots.waterfall(explanation[0], show=False)
    assert {"2 = a", "low = b"} <= {label.get_text() for label in plt.gcf().axes[0].get_yticklabels()}
    plt.close("all")


def test_to_shap_says_what_it_needs(explainer, monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(OnnxLoomError, match="pip install shap"):
        explainer(ROWS).to_shap()


def test_text_stays_text_in_the_page(explainer):
    text = "</script><img src=x onerror=alert(1)> $style"
    page = explainer(ROWS.assign(id=text), keep="id").to_html(title=text)
    assert "<img" not in page and not re.search("https?:", page)
    assert page_data(page)["rows"][0]["ids"] == [text]


@pytest.fixture
def explain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(digits_model(), tmp_path)
    ROWS.to_csv("rows.csv", index=False)
    BACKGROUND.assign(label=1)[["label", "c", "b", "a"]].to_csv("train.csv", index=False)

    def run(line):
        return CliRunner().invoke(build_app(), ["explain", "model.onnx", *line.split()])

    return run


def test_the_command_writes_reasons_and_a_page(explain, tmp_path):
    result = explain("rows.csv --background train.csv --keep id --top 1 -o out.csv --html out.html")
    assert result.exit_code == 0 and "Method: linear" in result.output
    _, *rows = csv_rows((tmp_path / "out.csv").read_text())
    assert [(row[0], row[3], float(row[5])) for row in rows] == [("x", "a", 100), ("y", "c", 7.5)]
    data = page_data((tmp_path / "out.html").read_text())
    assert (data["means"], data["base"], data["features"]) == ([[50, 5, 3.75]], [111], ["a", "b", "c"])


def test_a_number_is_shown_alike_however_it_is_spelled(explain, tmp_path):
    (tmp_path / "rows.csv").write_text('id,a,b,c\nx,"1,065.0",0,1\ny,1065.0,0,1\n')
    assert explain("rows.csv --background train.csv --keep id --top 1 -o out.csv").exit_code == 0
    assert [row[4] for row in csv_rows((tmp_path / "out.csv").read_text())] == ["value_1", "1065", "1065"]


def test_reasons_hold_no_formula(explain, tmp_path):
    names = {"a": "=a"}
    ROWS.assign(id="@x").rename(columns=names).to_csv("rows.csv", index=False)
    BACKGROUND.rename(columns=names).to_csv("train.csv", index=False)
    assert explain("rows.csv --background train.csv --keep id --top 2 -o out.csv").exit_code == 0
    assert csv_rows((tmp_path / "out.csv").read_text())[1] == ["'@x", "201", "111", "'=a", "2", "100", "b", "0", "-10"]


def test_files_stream_in_order_and_the_page_keeps_the_first_rows(explain, tmp_path, monkeypatch):
    monkeypatch.setitem(job._BATCH_ROWS, "linear", 3)
    table = pd.DataFrame({"id": range(200), "a": np.arange(200.0), "b": 1.0, "c": 1.0})
    table[:15].to_parquet("part1.parquet", index=False)
    table[15:][["c", "a", "b", "id"]].to_csv("part2.csv", index=False)
    result = explain("part* --background train.csv --keep id --threads 3 -o out.parquet --html p.html --html-rows 20")
    assert result.exit_code == 0, result.output
    assert pq.read_table("out.parquet")["prediction"].to_pylist() == [100 * a + 11 for a in range(200)]
    data = page_data((tmp_path / "p.html").read_text())
    assert data["count"] == 200 and [row["ids"] for row in data["rows"]] == [[str(n)] for n in range(20)]
    assert data["means"][0][0] == pytest.approx(100 * np.abs(np.arange(200) - 1).mean())


def test_a_long_background_is_drawn_from_evenly(explain, monkeypatch):
    monkeypatch.setattr(job, "_READ_ROWS", 500)
    pd.DataFrame({"a": 0.0, "b": 0.0, "c": np.arange(4000.0)}).to_parquet("long.parquet", row_group_size=500)
    with pytest.warns(UserWarning, match="1,000 rows, drawn at random from 4,000"):
        assert explain("rows.csv --background long.parquet --keep id -o out.csv").exit_code == 0
    assert pd.read_csv("out.csv")["base_value"][0] == pytest.approx(2000, abs=100)


@pytest.mark.parametrize(
    "files", ["x.npy --background b.npy", "bare.csv --background b.csv", "x.csv --background none.csv"]
)
def test_arrays_and_tables_with_no_header_go_by_position(explain, files):
    rows = ROWS.drop(columns="id")
    np.save("x.npy", rows.to_numpy())
    np.save("b.npy", BACKGROUND.to_numpy())
    for name, table in {"x": rows, "bare": rows, "b": BACKGROUND, "none": BACKGROUND}.items():
        table.to_csv(f"{name}.csv", index=False, header=len(name) == 1)
    assert explain(f"{files} -o out.csv").exit_code == 0
    assert pd.read_csv("out.csv")["contribution_1"].tolist() == [100, 7.5]


def test_a_bad_cell_can_be_set_aside(explain, tmp_path):
    (tmp_path / "rows.csv").write_text("id,a,b,c\nx,oops,0,1\ny,1,1,8.5\n")
    with pytest.warns(UserWarning, match="Rejected 1 of 2 rows"):
        assert explain("rows.csv --background train.csv --keep id -o out.csv --rejects bad.csv").exit_code == 0
    assert pd.read_csv("out.csv")["id"].tolist() == ["y"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--background empty.csv", "The background cannot be used. It is empty"),
        ("--background other.csv", "The background cannot be used. 'other.csv': There is no column 'b'"),
        ("--background train.csv -o train.csv", "would replace 'train.csv'"),
        ("--background train.csv --html rows.csv", "would replace 'rows.csv'"),
        ("--background train.csv -o same.csv --html same.csv", "would replace 'same.csv'"),
        ("--background train.csv --of 7 --html p.html", "`of` is '7'"),
    ],
)
def test_the_command_refuses_and_loses_nothing(explain, tmp_path, options, message):
    BACKGROUND[:0].to_csv("empty.csv", index=False)
    BACKGROUND.rename(columns={"b": "z"}).to_csv("other.csv", index=False)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = explain(f"rows.csv --keep id {options}")
    assert result.exit_code == 1 and message in result.output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
