"""Missing marks, stored columns, notices, rejects and records."""

import csv
import gc
import io
import re
import warnings
import weakref
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import onnxloom
from onnxloom import FeedError, ModelError
from onnxloom.cli.main import build_app
from onnxloom.graph.load import load_model
from onnxloom.tables.columns.stored import METADATA_KEY, StoredColumn, store_columns
from onnxloom.tables.feeds import required_inputs
from onnxloom.tables.read import read_feeds
from onnxloom.tables.reading import csv_blocks, csv_file
from support.cases import CASES
from support.tables import csv_rows, digits_model, echo_model, saved

PIPELINE = CASES / "exports" / "columns_onehot_logreg" / "model.onnx"
PERSON = {"age": 41.5, "income": 4e4, "visits": 5, "city": "Oslo", "plan": "pro"}
NAMED = load_model(echo_model(a="FLOAT", city="STRING")).graph.inputs


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def session(model):
    return onnxloom.InferenceSession(model, engine="numpy")


def read(text, inputs=NAMED, **options):
    Path("data.csv").write_bytes(text.encode())
    return {name: value.ravel().tolist() for name, value in read_feeds(inputs, "data.csv", **options).items()}


def run(model, *arguments, status=0):
    """The rows printed, or the error, and the warnings."""
    path = model if isinstance(model, Path) else saved(model, Path())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = CliRunner().invoke(build_app(), ["run", str(path), *arguments, "--engine", "numpy"])
    assert result.exit_code == status, result.stderr
    return result.stderr if status else csv_rows(result.stdout), [str(warning.message) for warning in caught]


def knowing_model():
    model = digits_model()
    store_columns(
        model, {"X": [StoredColumn("Age"), StoredColumn("term", (36, 60)), StoredColumn("grade", ("B", "A"))]}
    )
    return model


def test_a_bare_na_is_missing_where_text_is_quoted():
    feeds = read('"","a","city"\n"1",1.5,"NA"\n"2",NA,NA\n"3",2,""\n"","",""\nNA,NA,NA\n')
    np.testing.assert_equal(feeds, {"a": [1.5, np.nan, 2, np.nan], "city": ["NA", "", "", ""]})
    assert read('"a","city"\n1,Lyon\n2,NA\n')["city"] == ["Lyon", "NA"]
    assert read('a,city\n1,"x, y"\n2,NA\n')["city"] == ["x, y", "NA"]


def test_marks_of_ones_own():
    feeds = read("a;city\n-999,0;?\n?;NA\n1,5;-999\n", na=["?", "-999"])
    np.testing.assert_equal(feeds, {"a": [np.nan, np.nan, 1.5], "city": ["", "NA", ""]})
    pd.DataFrame({"id": [-9, 1], "a": [-9, 2], "b": np.float32([3, -9])}).to_parquet("data.parquet")
    rows, _ = run(echo_model(a="FLOAT", b="FLOAT"), "data.parquet", "--na=-9", "--keep=id")
    assert rows[1:] == [["-9", "nan", "3"], ["1", "2", "nan"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("seed", range(4))
def test_a_file_is_cut_only_between_rows(monkeypatch, seed, encoding):
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(csv_blocks, "_BLOCKS_AT_A_TIME", 1)
    rng = np.random.default_rng(seed)
    cells = ['5" disk', '"a\nb"', '"\n"', '""', '"a,""\n"",b"', '",\r\n,"', '"""\n"""', 'x""', "é", '"a"b"c', '"a,"']
    ends = ["\r", "\r\n"] if seed % 2 else ["\n"]
    text = "a,city\n" + "".join(f"{n},{rng.choice(cells)}{rng.choice(ends)}" for n in range(400))
    Path("data.csv").write_bytes(text.encode(encoding))
    want = [row[1] for row in csv.reader(io.StringIO(text, newline=""))][1:]
    assert read_feeds(NAMED, "data.csv", encoding=encoding)["city"].ravel().tolist() == want


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_stored_names_and_codes_are_followed(make):
    table = make({"grade": ["A", "B", None], "id": [0, 0, 0], "term": [60, 36, 36], "age": [3, 4, 5]})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        np.testing.assert_array_equal(onnxloom.score(session(knowing_model()), table)["y"], [311, 400, np.nan])


def test_stored_columns_in_files_and_records():
    Path("data.csv").write_text("Loans\n\ngrade,term,note,Age\nA,60.0,x,3\nC,36,y,4\nC,48,y,4\n")
    rows, said = run(knowing_model(), "data.csv")
    assert rows == [["y"], ["311"], ["nan"], ["nan"]]
    assert "'term', 1 row has a category that the model has never seen: 48 (1)" in said[0] and "'C' (2)" in said[1]
    assert onnxloom.score(session(knowing_model()), {"term": 60, "grade": "A", "Age": 3}) == {"y": 311}
    inputs = required_inputs(load_model(knowing_model()))
    assert read("3,60,A\n4,36,B\n", inputs)["X"] == [3, 1, 1, 4, 0, 0]
    assert read("r,q,p\nA,60,3\n", inputs, columns=["p", "q", "r"])["X"] == [3, 1, 1]
    assert read("grade,term,Age\nA,60,3\n", inputs, columns=["grade", "term", "Age"])["X"] == [3, 1, 1]
    for header, options in (("years,term,grade", {}), ("term,years,grade", {"columns": ["term", "years", "grade"]})):
        with pytest.raises(FeedError, match="takes the column 'Age', which the table lacks"):
            read(f"{header}\n3,60,A\n", inputs, **options)


@pytest.mark.parametrize("text", ["{", "[1]", '{"X": [{"name": 1}]}', '{"X": [{"name": "a"}]}'])
def test_damaged_metadata_is_refused(text):
    model = digits_model()
    onnx.helper.set_model_props(model, {METADATA_KEY: text})
    with pytest.raises(ModelError, match="metadata"):
        onnxloom.score(session(model), {"a": 1, "b": 2, "c": 3})


@pytest.mark.parametrize(
    ("header", "options", "warns"),
    [("c,a,b\n", [], True), ("c,a,b\n", ["--columns=a,b,c"], False), ("", [], False), ("x1,x2,x3\n", [], False)],
)
def test_a_header_that_is_taken_by_position_gets_one_notice(header, options, warns):
    Path("data.csv").write_text(header + "1,2,3\n4,5,6\n")
    _, said = run(digits_model(), "data.csv", "data.csv", "--batch-rows=1", *options)
    assert ["by position: 'c', 'a', 'b'" in text for text in said] == [True] * warns


def test_unseen_categories_are_counted_over_the_whole_job():
    cities = ["Oslo", "Atlantis", "NA", "Atlantis", None, "pro"]
    pd.DataFrame([PERSON | {"city": city} for city in cities]).to_csv("data.csv", index=False)
    rows, (said,) = run(PIPELINE, "data.csv", "data.csv", "--batch-rows=2")
    assert len(rows) == 13
    assert "'city', 8 rows have a category that the model has never seen: 'Atlantis' (4), 'NA' (2), 'pro' (2)." in said
    assert "If 'NA' marks a missing value" in said


@pytest.mark.parametrize(
    ("last", "evidence"),
    [("Grand total,,1,", "says 'Grand total'"), (",12,15,18.01", "sums"), (",12,,", "sums"), ("z,12,1,1", None)],
)
def test_a_last_row_of_totals_warns(last, evidence):
    Path("data.csv").write_text(f"id,a,b,c\nw,1,2,3\nx,4,5,6\ny,7,8,9\n{last}\n")
    rows, said = run(digits_model(), "data.csv", "--columns=a,b,c")
    assert len(rows) == 5
    assert [evidence in text and "row 4" in text for text in said] == [True] * bool(evidence)


@pytest.mark.parametrize("name", ["bad.csv", "bad.parquet"])
def test_rejects_hold_each_bad_row_and_the_job_goes_on(name):
    lines = ["id,age,income,visits,city,plan"] + [f"{n},40,1e4,5,Oslo,pro" for n in range(1, 13)]
    bad = {
        2: "2,old,x,5,Oslo,pro",
        3: "3,40",
        6: "6,40,1e4,,Oslo,pro",
        9: "9,40,1e4,17,Oslo,pro",
        12: "12,1,2,3,4,5,6",
    }
    Path("data.csv").write_text("\n\n ,\n".join(bad.get(n, line) for n, line in enumerate(lines)))
    rows, said = run(PIPELINE, "data.csv", "--keep=id", "--rejects", name, "--batch-rows=4")
    assert [int(row[0]) for row in rows[1:]] == [1, 4, 5, 7, 8, 10, 11]
    rejects = (pd.read_csv if name.endswith("csv") else pd.read_parquet)(name)
    assert rejects["rejected_row"].tolist() == list(bad) and rejects["age"][0] == "old"
    reasons = [
        "'age': 'old' is not a number",
        "2 cells where the table has 6 columns: '3,40'",
        "missing",
        "17",
        "7 cells",
    ]
    assert all(part in reason for part, reason in zip(reasons, rejects["rejected_reason"], strict=True))
    assert said[-1].startswith("Rejected 5 of 12 rows")


def test_rejects_replace_nothing_and_cannot_hide_a_failed_job():
    Path("data.csv").write_text("a,b,c\n1,x,3\n")
    Path("out.csv").write_text("earlier")
    assert "Rejected 1 of 1 row" in run(digits_model(), "data.csv", "--rejects=bad.csv", "-oout.csv", status=1)[0]
    assert "would replace the data" in run(digits_model(), "data.csv", "--rejects=data.csv", status=1)[0]
    assert "would replace the rejects" in run(digits_model(), "data.csv", "--rejects=out.csv", "-oout.csv", status=1)[0]
    assert Path("out.csv").read_text() == "earlier"
    Path("data.csv").write_text("a,b,c\n1,2,3\n")
    run(digits_model(), "data.csv", "--rejects=bad.csv")
    assert len(csv_rows(Path("bad.csv").read_text())) == 1


def test_a_job_that_rejects_most_rows_fails():
    Path("data.csv").write_text("a,b,c\n1,2,3\n" + "1,x,3\n" * 99)
    Path("out.csv").write_text("earlier")
    arguments = "data.csv", "--rejects=bad.csv", "-oout.csv"
    assert "Rejected 99 of 100 rows" in run(digits_model(), *arguments, status=1)[0]
    assert Path("out.csv").read_text() == "earlier" and len(pd.read_csv("bad.csv")) == 99
    assert "--max-rejected 0.98" in run(digits_model(), *arguments, "--max-rejected=0.98", status=1)[0]
    run(digits_model(), *arguments, "--max-rejected=0.99")
    assert Path("out.csv").read_text() == "y\n123\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("width", "text", "place", "want"),
    [
        (2, "a,b|1,0|,||3,0|,|", "2 rows .* after row 1", ["1", "nan", "3", "nan"]),
        (2, "|,|1,0|3,0", "1 row .* at the top", ["nan", "1", "3"]),
        (1, 'a|1|""||3|', "1 row .* after row 2", ["1", "nan", "nan", "3"]),
        (1, "|1|3", "1 row .* at the top", ["nan", "1", "3"]),
    ],
)
def test_a_row_of_gaps_is_reported_or_scored(width, text, place, want, end):
    Path("data.csv").write_bytes(text.replace("|", end).encode())
    model, options = echo_model(X=("FLOAT", width)), ["--columns=a,b"] if text.startswith("a,b") else []
    rows, (said,) = run(model, "data.csv", *options)
    assert re.match(f"Skipped {place}", said) and len(rows) - 1 + int(place[0]) == len(want)
    rows, said = run(model, "data.csv", "--empty-rows", *options)
    assert ([row[0] for row in rows[1:]], said) == (want, [])


def test_a_line_end_that_is_cut_in_two_makes_no_empty_row(monkeypatch):
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(csv_blocks, "_BLOCKS_AT_A_TIME", 1)
    text, inputs = "".join(f"{n}\r\n" for n in range(500)), load_model(echo_model(X="FLOAT")).graph.inputs
    assert read(text, inputs, empty_rows=True)["X"] == list(range(500))
    with pytest.raises(FeedError, match=r"row 502 \(line 502\)"):
        read(text + "\r\nx\r\n", inputs, empty_rows=True)


@pytest.mark.parametrize(
    ("lines", "options", "skipped", "notice"),
    [
        (["I loved this film", "dull", "42"], [], 0, "is read as data"),
        (["Great!", "dull"], [], 0, "is read as data"),
        (["red", "blue", "red"], [], 0, "is read as data"),
        (["review", "dull"], [], 1, "'review', is read as its header"),
        (["review"], [], 1, "'review', is read as its header"),
        (["good", "bad", "review", "dull"], ["--columns=review"], 3, "as a title: 'good', 'bad'"),
        (["review", "dull"], ["--columns=review"], 1, None),
        (["How was your stay?", "dull"], ["--header"], 1, None),
        (["good", "dull"], ["--no-header"], 0, None),
    ],
)
def test_no_line_of_a_text_file_vanishes_unreported(lines, options, skipped, notice):
    Path("data.txt").write_text("\n".join(lines))
    rows, said = run(echo_model(X="STRING"), "data.txt", *options)
    assert [row[0] for row in rows[1:]] == lines[skipped:]
    assert [notice in text for text in said] == [True] * bool(notice)


@pytest.mark.parametrize("gap", [None, np.nan])
@pytest.mark.parametrize("encoder", ["OneHotEncoder", "TargetEncoder"])
def test_missing_text_reaches_the_category_that_it_was_trained_as(encoder, gap):
    from skl2onnx import to_onnx
    from sklearn import preprocessing
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline

    cells = {"city": ["Oslo", gap, "Rome"] * 10, "wall": ["None", "Stone"] * 15}
    table = pd.DataFrame(cells, dtype=object)
    front = make_column_transformer((getattr(preprocessing, encoder)(), ["city", "wall"]))
    pipeline = make_pipeline(front, LinearRegression()).fit(table, [0.5, 10.5, 3.5] * 10)
    model, want = to_onnx(pipeline, table[:1]), pipeline.predict(table)
    table.to_csv("data.csv", index=False)
    rows, said = run(model, "data.csv")
    scored = [onnxloom.score(session(model), form) for form in (table, table.to_dict("records"))]
    for got in (np.float64(rows[1:]), *map(pd.DataFrame, scored)):
        np.testing.assert_allclose(np.ravel(got), want, atol=1e-4)
    assert not said
    explanation = onnxloom.Explainer(session(model), table)(table)
    np.testing.assert_allclose(explanation.predictions, want, atol=1e-4)


@pytest.mark.parametrize("key", ["incme", "Income", "income "])
def test_a_misspelt_key_is_refused_and_an_absent_one_is_a_gap(key):
    model, sound = session(echo_model(age="FLOAT", income="FLOAT")), {"age": 1, "income": 2}
    with pytest.raises(FeedError, match=f"'{key}'"):
        onnxloom.score(model, [sound, {"age": 1, key: 2}])
    named = digits_model()
    store_columns(named, {"X": [StoredColumn("age"), StoredColumn("income"), StoredColumn("debt")]})
    for debt in (3, "3"):
        with pytest.raises(FeedError, match=f"row 1 .* the key '{key}' where others have 'income'"):
            onnxloom.score(session(named), [sound | {"debt": debt}, {"age": 1, key: 2, "debt": debt}])
    with pytest.warns(UserWarning, match="lack the key 'income'.* have 'note'"):
        scored = onnxloom.score(model, [sound | {"income2": 0}, {"age": 1, "income2": 0, "note": "x"}])
    np.testing.assert_equal([row["out_1"] for row in scored], [2, np.nan])


@pytest.mark.parametrize("change", [{}, {"age": "41.5"}, {"age": np.float32(41.5), "visits": 5.0}, {"income": None}])
def test_records_give_what_a_frame_gives(change):
    model, records = session(PIPELINE), [PERSON | {"id": 7} | change, {"id": 8} | PERSON | {"city": "Lyon"}]
    want = onnxloom.score(model, pd.DataFrame(records), keep="id").to_dict("records")
    np.testing.assert_equal(onnxloom.score(model, records, keep="id"), want)
    np.testing.assert_equal(onnxloom.score(model, records[0], keep="id"), want[0])
    assert onnxloom.score(model, []) == []


def test_records_are_refused_and_warned_of_like_tables():
    model = session(PIPELINE)
    for change, said in (({"age": "old"}, "not a number"), ({"age": 1e50}, "too large"), ({"visits": 2.5}, "not fit")):
        with pytest.raises(FeedError, match=f"row 1 .*{said}"):
            onnxloom.score(model, [PERSON, PERSON | change])
    with pytest.warns(UserWarning, match="never seen: 'Atlantis'"):
        onnxloom.score(model, PERSON | {"city": "Atlantis"})
    wide = session(echo_model(v=("FLOAT", 2), city="STRING"))
    assert onnxloom.score(wide, {"v": [1, 2], "city": "x"}) == {"out_0_0": 1, "out_0_1": 2, "out_1": "x"}


def test_scoring_does_not_keep_a_session_alive():
    model = session(echo_model(a="FLOAT"))
    onnxloom.score(model, {"a": 1})
    reference, model = weakref.ref(model), None
    gc.collect()
    assert reference() is None


def test_polars_integers_of_128_bits():
    table = pl.DataFrame(
        {"id": [2**100, 1], "a": [2**62 + 1, 2], "v": [[1, 2], [3, 4]]},
        {"id": pl.Int128, "a": pl.Int128, "v": pl.List(pl.Int128)},
    )
    result = onnxloom.score(session(echo_model(a="INT64", v=("FLOAT", 2))), table, keep="id")
    assert result.row(0) == (2**100, 2**62 + 1, 1, 2)
    with pytest.raises(FeedError, match=r"column 'id'.*too large"):
        onnxloom.score(session(echo_model(id="INT64")), table)
