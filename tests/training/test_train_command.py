"""`onnxloom train`."""

import json
import signal

import numpy as np
import onnx
import pandas as pd
import pytest
from typer.testing import CliRunner

from onnxloom.cli.main import build_app
from onnxloom.training.fitting.stepper import Stepper
from support.models import parse, run_onnxruntime
from support.training import class_data, initializers, linear_model, regression_data, softmax_model

ZIPPED = """g (float[N,3] x) => (string[N] label, seq(map(string, float)) chances) {
    label, p = ai.onnx.ml.LinearClassifier <classlabels_strings = ["1", "2", "3"], post_transform = "SOFTMAX",
        coefficients = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0], intercepts = [0.0, 0.0, 0.0]> (x)
    chances = ai.onnx.ml.ZipMap <classlabels_strings = ["1", "2", "3"]> (p) }"""
BASIC = "model.onnx data.csv --target t --keep id -o tuned.onnx --engine numpy --learning-rate 0.1 --epochs 20"


def train(arguments):
    return CliRunner().invoke(build_app(), ["train", *arguments.split()])


def write(model, x, y):
    onnx.save(model, "model.onnx")
    pd.DataFrame({"id": range(len(x)), "t": y, **dict(zip("abc", x.T, strict=True))}).to_csv("data.csv", index=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(linear_model(), *regression_data())


def test_a_classifier_with_text_labels_that_look_like_numbers(tmp_path):
    x, y = class_data()
    write(parse(ZIPPED), x, y + 1)
    result = train(f"{BASIC} --plot loss.svg --validation data.csv")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "epoch 20/20" in result.stderr and "Wrote tuned.onnx" in result.stderr
    assert np.mean(run_onnxruntime(onnx.load("tuned.onnx"), {"x": x})[0].astype(int) == y + 1) > 0.9
    assert "validation" in (tmp_path / "loss.svg").read_text()


def test_a_regressor_and_its_report():
    report = json.loads(train(f"{BASIC} --json --quiet --optimizer sgd").stdout)
    assert (report["weights"], report["classes"]) == ({"w": 3, "b": 1}, None)
    np.testing.assert_allclose(initializers(onnx.load("tuned.onnx"))["w"][:, 0], [1, 2, -3], atol=0.1)


def test_integers_for_several_scores_are_classes_in_a_file_of_arrays():
    x, y = class_data()
    onnx.save(softmax_model(), "model.onnx")
    np.savez("data.npz", x=x, t=y)
    report = json.loads(train("model.onnx data.npz --target t -o tuned.onnx --epochs 2 --weights b --json").stdout)
    assert (report["weights"], report["classes"]) == ({"b": 3}, [0, 1, 2])


def test_resuming_gives_the_same_file(tmp_path):
    train(BASIC)
    whole = (tmp_path / "tuned.onnx").read_bytes()
    train(f"{BASIC} --checkpoint run.ckpt --epochs 7")
    assert (tmp_path / "tuned.onnx").read_bytes() != whole
    assert "epoch 7/" not in train(f"{BASIC} --checkpoint run.ckpt --resume").stderr
    assert (tmp_path / "tuned.onnx").read_bytes() == whole


def test_ctrl_c_still_writes_the_model(monkeypatch):
    calls, take_steps = [], Stepper.take_steps

    def interrupted(*arguments):
        calls.append(1)
        return take_steps(*arguments) if len(calls) < 9 else signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Stepper, "take_steps", interrupted)
    assert train(BASIC).exit_code == 130
    assert initializers(onnx.load("tuned.onnx"))["w"][2, 0] < 0


def test_listing_the_weights():
    assert train("model.onnx --list-weights").stdout.splitlines()[2].split() == [
        *("b", "float32[1]", "initializer", "yes", "bias")
    ]
    assert json.loads(train("model.onnx --list-weights --json").stdout)[0]["shape"] == [3, 1]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("model.onnx data.csv -o tuned.onnx", 2, "--target"),
        (f"{BASIC} --resume", 2, "--checkpoint"),
        ("model.onnx data.csv --target price -o tuned.onnx", 1, "price"),
        (f"{BASIC} --weights nothing", 1, "No weight matches"),
        (f"{BASIC} -o absent/tuned.onnx", 1, "folder does not exist"),
        (f"{BASIC} -o data.csv", 1, "would replace"),
        (f"{BASIC} --checkpoint model.onnx", 1, "would replace"),
        (f"{BASIC} --plot loss.doc", 1, "must end in"),
        (f"{BASIC} --optimizer sgd --learning-rate 99 -q", 1, "diverged"),
    ],
)
def test_refusals(tmp_path, arguments, status, message):
    result = train(arguments)
    assert result.exit_code == status
    assert message in result.stderr and "Unexpected" not in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.csv", "model.onnx"]


def test_help_shows_an_example():
    assert "onnxloom train model.onnx data.csv --target" in train("--help").stdout
