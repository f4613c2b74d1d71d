"""Data frames as feeds, ids in reports, and saved answers as libraries write them."""

import json
import re

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from typer.testing import CliRunner

import onnxloom
from onnxloom.cli.main import build_app
from onnxloom.tables.columns.stored import StoredColumn, store_columns
from support.inspection import scaled_tree
from support.models import parse


def with_ids(x):
    frame = pd.DataFrame(x).add_prefix("f")
    frame.insert(3, "id", [f"loan-{row}" for row in range(len(x))])
    return frame


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_frames_are_feeds_and_their_ids_name_the_rows(convert):
    model, x, answers = scaled_tree()
    frame = convert(with_ids(x))
    report = onnxloom.check_precision(model, frame, keep="id")
    assert report.findings == onnxloom.check_precision(model, {"X": x}).findings
    assert re.search(r"56  loan-56 ", str(report)) and report.to_dict()["kept"]["56"] == {"id": "loan-56"}
    assert "loan-7, loan-29" in str(onnxloom.compare(model, frame, engines=["numpy"], expected=answers, keep=["id"]))
    trace = onnxloom.InferenceSession(model, engine="numpy").trace(frame, columns=[f"f{at}" for at in range(10)])
    np.testing.assert_array_equal(trace["X"], x.astype(np.float32))


def test_what_is_no_frame_is_refused():
    model, x, _ = scaled_tree()
    for feeds, keep, message in ((x, (), "not a ndarray"), ({"X": x}, "id", "are a dict"), (with_ids(x), (), "keep")):
        with pytest.raises(onnxloom.FeedError, match=message):
            onnxloom.check_precision(model, feeds, keep=keep)


def test_lists_of_rows_are_cut_between_numbers():
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    x = np.float32(np.arange(30_000) % 1000 == 999)
    report = onnxloom.compare(model, {"x": x}, engines=["numpy"], expected=x)
    rows = [str(row) for row in range(999, 30_000, 1000)]
    assert str(report).endswith(f"{', '.join(rows[:10])} and 20 more")
    assert report.to_text(None).endswith(", ".join(rows))


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(build_app(), line.split())


def test_precision_shows_the_ids_of_a_file(invoke):
    model, x, _ = scaled_tree()
    onnx.save(model, "tree.onnx")
    with_ids(x).to_csv("rows.csv", index=False)
    assert re.search(r"56  loan-56 ", invoke("precision tree.onnx rows.csv --keep id").stdout)


def classifier(labels):
    key = "strings" if isinstance(labels[0], str) else "int64s"
    kind, listed = key[:-1], json.dumps(labels)
    return parse(f"""g (float[N,1] x) => ({kind}[N] label, seq(map({kind}, float)) probability) {{
        label, p = ai.onnx.ml.LinearClassifier<coefficients = [-1.0, 1.0], intercepts = [0.0, 0.0],
            classlabels_{key.replace("int64s", "ints")} = {listed}, post_transform = "LOGISTIC">(x)
        probability = ai.onnx.ml.ZipMap<classlabels_{key} = {listed}>(p) }}""")


X = np.float32([[-2], [0.5], [1], [3]])
SECOND = 1 / (1 + np.exp(-X[:, 0].astype(float)))


def tables_of(second, labels):
    both = np.column_stack([1 - second, second])
    named = pd.DataFrame(both, columns=labels)
    return {
        "one column": pd.DataFrame({"score": second}),
        "numbered": pd.DataFrame(both),
        "named, in another order": named.iloc[:, ::-1].add_prefix("p_"),
        "the first class": named.iloc[:, :1].add_prefix("probability_"),
        "with labels and ids": named.add_prefix("p_").assign(label=np.take(labels, SECOND > 0.5), id=range(4)),
    }


@pytest.mark.parametrize("labels", [[0, 1], [3, 7], ["bad", "good"]], ids=str)
@pytest.mark.parametrize("layout", tables_of(SECOND, [0, 1]))
def test_probabilities_answer_a_zipmap(labels, layout, invoke):
    onnx.save(classifier(labels), "model.onnx")
    rows = pd.DataFrame({"id": range(4), "x": X[:, 0]})
    rows.to_csv("rows.csv", index=False)
    for second, wrong in ((SECOND, []), (SECOND + np.array([0, 0, 0.01, 0]), [2])):
        table = tables_of(second, labels)[layout]
        table.to_csv("answers.csv", index=False)
        result = invoke("compare model.onnx rows.csv --keep id --engines numpy --expected answers.csv --json")
        in_python = onnxloom.compare("model.onnx", rows, engines=["numpy"], expected=table, keep="id").to_dict()
        for report in (json.loads(result.stdout), in_python):
            assert (report["outputs"][-1]["name"], report["outputs"][-1]["rows"]) == ("probability", wrong)
            assert report["ok"] == (not wrong)


@pytest.mark.parametrize("labels", [[0, 1], ["bad", "good"]], ids=str)
def test_an_array_or_a_bare_column_answers_the_output_that_it_fits(labels, invoke):
    onnx.save(classifier(labels), "model.onnx")
    np.save("x.npy", X)
    predicted, both = np.take(labels, SECOND > 0.5), np.column_stack([1 - SECOND, SECOND])
    for answer, output in ((predicted, "label"), (SECOND, "probability"), (both, "probability")):
        np.save("answer.npy", answer)
        pd.DataFrame(answer).to_csv("answer.csv", index=False, header=False)
        for name in ("answer.npy", "answer.csv"):
            report = json.loads(invoke(f"compare model.onnx x.npy --engines numpy --expected {name} --json").stdout)
            assert report["ok"] and [entry["name"] for entry in report["outputs"]] == [output]
    assert onnxloom.compare("model.onnx", {"x": X}, engines=["numpy"], expected=[predicted, pd.Series(SECOND)]).ok


def test_reports_follow_the_columns_that_a_model_stores(invoke):
    model, x, _ = scaled_tree()
    named = onnx.ModelProto.FromString(model.SerializeToString())
    store_columns(named, {"X": [StoredColumn(f"f{at}") for at in range(10)]})
    onnx.save(named, "named.onnx")
    shuffled, want = with_ids(x).iloc[:, ::-1], onnxloom.check_precision(model, {"X": x}).rows
    shuffled.to_csv("rows.csv", index=False)
    assert onnxloom.check_precision(named, shuffled).rows == want
    assert json.loads(invoke("precision named.onnx rows.csv --na NA --json").stdout)["rows"] == want
    trace = onnxloom.InferenceSession(named, engine="numpy").trace(shuffled)
    np.testing.assert_array_equal(trace["X"], x.astype(np.float32))
