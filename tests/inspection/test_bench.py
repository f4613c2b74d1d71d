"""`onnxloom bench` reports; what it measures is no test's business."""

import json
from pathlib import Path

import onnx
import pytest
from typer.testing import CliRunner

import onnxloom
from onnxloom.cli.main import build_app
from onnxloom.graph.load import load_model
from onnxloom.inspection.bench import bench, made_up_feeds
from support.models import parse

EXAMPLES = Path(__file__).parents[2] / "examples"


def command(*arguments):
    return CliRunner().invoke(build_app(), ["bench", *map(str, arguments), "--seconds", "0"])


def test_a_table_is_timed_whole_and_row_by_row_beside_onnxruntime():
    report = json.loads(command(EXAMPLES / "wine.onnx", EXAMPLES / "wine.csv", "--keep", "id", "--json").stdout)
    assert list(report["shapes"].values()) == [[178, 13]] and report["notes"] == []
    assert [timing["case"] for timing in report["timings"]] == ["batch", "one row"]
    assert all(timing["onnxloom"] > 0 and timing["onnxruntime"] > 0 for timing in report["timings"])


def test_made_up_data_for_a_model_with_a_fixed_batch(tmp_path):
    onnx.save(parse("g (float[4, K] X, string[4] S) => (float[4, K] Y) { Y = Relu(X) }"), tmp_path / "model.onnx")
    text = command(tmp_path / "model.onnx", "--threads", 1).stdout
    assert "X [4, 64], S [4]" in text and "batch" in text and "one row" not in text


def test_answers_that_differ_are_pointed_out():
    model = load_model(parse("g (float[N] X) => (float[N] Y) { Y = RandomNormalLike(X) }"))
    assert "different values" in str(bench(model, made_up_feeds(model.graph.inputs, 5), 1, 0))


def test_no_data_is_made_up_for_a_sequence():
    model = load_model(parse("g (seq(float[N]) X) => (int64 Y) { Y = SequenceLength(X) }"))
    with pytest.raises(onnxloom.FeedError, match="Give a DATA file"):
        made_up_feeds(model.graph.inputs, None)
