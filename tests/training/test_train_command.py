"""`onnxloom train`."""

import errno
import json
import pickle
import re
import signal

import numpy as np
import onnx
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from typer.testing import CliRunner

from onnxloom.cli.main import build_app
from onnxloom.graph.model import ValueInfo
from onnxloom.tables import read
from onnxloom.tables.columns.stored import StoredColumn, store_columns
from onnxloom.tables.reading import csv_file
from onnxloom.training.data import files
from onnxloom.training.data.mixing import MixedParts
from onnxloom.training.data.parts import Parts
from onnxloom.training.data.samples import Checked
from onnxloom.training.fitting.stepper import Stepper
from onnxloom.verification.training_record import TrainingRecord, store_record
from support.models import parse, run_onnxruntime
from support.training import class_data, export_lightgbm, initializers, linear_model, regression_data, softmax_model

ZIPPED = """g (float[N,3] x) => (string[N] label, seq(map(string, float)) chances) {
    label, p = ai.onnx.ml.LinearClassifier <classlabels_strings = ["1", "2", "3"], post_transform = "SOFTMAX",
        coefficients = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0], intercepts = [0.0, 0.0, 0.0]> (x)
    chances = ai.onnx.ml.ZipMap <classlabels_strings = ["1", "2", "3"]> (p) }"""
DEFAULTS = "model.onnx data.csv --target t --keep id -o tuned.onnx --engine numpy --epochs 20"
BASIC = f"{DEFAULTS} --learning-rate 0.1 --no-early-stopping"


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


def test_overfitting_is_warned_of_and_measured():
    write(linear_model(), *(values[:20] for values in regression_data()))
    result = train(f"{BASIC} -q")
    assert "warning: Training 4 numbers on 20 samples" in result.stderr and "Nothing was measured" in result.stderr
    result = train(f"{BASIC} -q --columns a,b,c --early-stopping --validation-fraction 0.25")
    assert "warning" not in result.stderr
    assert re.search(r"On 5 held-out samples, the loss went from \S+ to \S+ and R2 went from", result.stderr)
    report = json.loads(train(f"{BASIC} --json --validation data.csv --anchor 1000 --weights w").stdout)
    assert report["holdout"]["loss_after"] == pytest.approx(report["holdout"]["loss_before"], rel=0.05)


def test_the_defaults_hold_samples_out_and_take_the_recorded_loss():
    store_record(model := linear_model(), TrainingRecord("quantile", 0.9))
    write(model, *regression_data(300))
    report = json.loads(train(f"{DEFAULTS} --json -q").stdout)
    assert (report["loss"], report["holdout"]["samples"]) == ("quantile", 30)
    assert report["best_epoch"] and report["holdout"]["score_after"] > 0.95
    assert json.loads(train(f"{DEFAULTS} --json -q --loss quantile --quantile 0.9").stdout) == report


def test_the_summary_says_when_the_original_is_kept():
    x = regression_data()[0]
    write(linear_model(), x, run_onnxruntime(linear_model(), {"x": x})[0][:, 0] + np.resize([0.01, -0.01], 70))
    assert "Kept the original weights" in train(f"{DEFAULTS} -q --learning-rate 5").stderr
    np.testing.assert_equal(initializers(onnx.load("tuned.onnx")), initializers(linear_model()))


def test_a_category_that_the_model_never_saw_is_told():
    text = """g (string[N,1] city) => (float[N,1] y) {
        code = ai.onnx.ml.LabelEncoder <keys_strings = ["Oslo", "Rome"], values_floats = [1.0, 2.0]> (city)
        y = MatMul(code, w) }"""
    onnx.save(parse(text, w=np.ones((1, 1), np.float32)), "model.onnx")
    pd.DataFrame({"id": 0, "t": 1.5, "city": ["Oslo", "ROME"] * 10}).to_csv("data.csv", index=False)
    result = train(f"{BASIC} -q --json")
    assert "never seen: 'ROME' (10)" in result.stderr and "ROME" in json.loads(result.stdout)["warnings"][0]


def test_a_monotone_forest_of_counts():
    x, y = regression_data(200)
    y = np.round(np.exp(y / 4)).astype(int)
    source = LGBMRegressor(objective="poisson", monotone_constraints=[0, 1, -1], n_estimators=5, verbose=-1, n_jobs=1)
    write(export_lightgbm(source.fit(x, y)), x, y[::-1])
    arguments = f"{BASIC} --json -q --columns a,b,c --epochs 3 --loss tweedie --tweedie-power 1.2 --anchor 0.01"
    (warning,) = json.loads(train(arguments).stdout)["warnings"]
    assert "never fell as column 'b' grew" in warning and "never rose as column 'c' grew" in warning
    kept, named = (json.loads(train(f"{arguments} --monotone {m}").stdout) for m in ("keep", "b=1 --monotone 2=-1"))
    assert kept["warnings"] == named["warnings"] == []
    line = np.zeros((50, 3), np.float32) + np.float32([0, 1, -1]) * np.linspace(-3, 3, 50, dtype=np.float32)[:, None]
    assert (np.diff(run_onnxruntime(onnx.load("tuned.onnx"), {"x": line})[0][:, 0]) >= 0).all()


@pytest.mark.parametrize("model", [parse(ZIPPED), softmax_model()], ids=["text", "numbers"])
def test_class_weights(model):
    x, y = class_data()
    write(model, x, y + 1)
    assert train(f"{BASIC} --class-weight balanced").exit_code == 0
    assert train(f"{BASIC} --class-weight 1=0 --class-weight 2=0.5").exit_code == 0
    chances = run_onnxruntime(onnx.load("tuned.onnx"), {"x": x})[-1]
    assert np.mean([row["1"] if isinstance(row, dict) else row[0] for row in chances]) < 0.1 < np.mean(y == 0)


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
        (f"{BASIC} --monotone a", 2, "NAME=NUMBER"),
        (f"{BASIC} --monotone a=1 --monotone a=-1", 2, "twice"),
        (f"{BASIC} --monotone z=1", 1, "named 'a', 'b', 'c'"),
        (f"{BASIC} --monotone a=1", 1, "MatMul node"),
        (f"{BASIC} --class-weight balanced", 1, "needs a classifier"),
        (f"{BASIC} --weights nothing", 1, "No weight matches"),
        (f"{BASIC} -o absent/tuned.onnx", 1, "folder does not exist"),
        (f"{BASIC} -o data.csv", 1, "would replace"),
        (f"{BASIC} -o model.onnx --checkpoint run.ckpt", 1, "would replace the model"),
        (f"{BASIC} --plot run.png --checkpoint run.png", 1, "would replace"),
        (f"{BASIC} --loss quantile --quantile 2", 1, "between 0 and 1"),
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


def test_a_table_is_taken_by_the_columns_that_the_model_stores():
    store_columns(model := linear_model(), {model.graph.input[0].name: [StoredColumn(name) for name in "abc"]})
    onnx.save(model, "model.onnx")
    tuned, table = [], pd.read_csv("data.csv")
    for order in ("abc", "cab"):
        table[["id", "t", *order]].to_csv("data.csv", index=False)
        assert train(f"{BASIC} --seed 0 --na missing").exit_code == 0
        tuned.append(onnx.load("tuned.onnx"))
    assert tuned[0] == tuned[1] and tuned[0].metadata_props == model.metadata_props


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(read, "_BATCH_ROWS", 16)
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 512)
    monkeypatch.setattr(files, "_PART_BYTES", 300)


def test_a_large_file_is_read_in_parts_with_a_holdout_and_checkpoints(small_parts):
    x, y = class_data(200)
    # The first parts alone would pass for numbers.
    labels = np.where((y == 2) & (np.arange(200) > 70), "other", y % 2)
    write(softmax_model(), x, labels)
    whole = json.loads(train(f"{DEFAULTS} --epochs 4 --json").stdout)
    assert whole["classes"] == ["0", "1", "other"] and whole["holdout"]["samples"] == 20
    assert whole["holdout"]["loss_after"] < whole["holdout"]["loss_before"]
    assert train(f"{DEFAULTS} --epochs 2 --checkpoint c").exit_code == 0
    resumed = json.loads(train(f"{DEFAULTS} --epochs 4 --checkpoint c --resume --json").stdout)
    assert resumed["loss_curve"] == whole["loss_curve"]


def test_parts_of_a_few_wide_rows_stay_as_small_when_they_are_mixed():
    parts = (({"x": np.full((2, 3), number)}, [np.zeros(2)]) for number in range(9))
    assert [len(feeds["x"]) for feeds, _ in MixedParts(parts, 9)] == [2] * 9


def test_a_full_temporary_folder_is_named(small_parts, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(softmax_model(), *class_data(200))
    monkeypatch.setattr(pickle, "dump", no_room)
    result = train(DEFAULTS)
    assert result.exit_code and "temporary folder: No space left on device" in result.stderr


def test_each_part_of_a_large_table_that_is_sorted_by_its_target_has_every_class(small_parts, monkeypatch):
    x, y = class_data(300)
    x, y = x[y.argsort()], np.sort(y)
    write(softmax_model(), x, y)
    parts, in_order = [], Parts.in_order

    def recording(self, rng):
        found = [*in_order(self, rng)]
        parts.extend(part for part in found if rng is not None and isinstance(part, Checked))
        return iter(found)

    monkeypatch.setattr(Parts, "in_order", recording)
    assert train(f"{DEFAULTS} --epochs 1 --no-early-stopping").exit_code == 0
    assert len(parts) > 5 and all(set(part.y.tolist()) == {0, 1, 2} for part in parts)
    rows, labels = np.concatenate([part.rows["x"] for part in parts]), np.concatenate([part.y for part in parts])
    np.testing.assert_allclose(np.sort(rows[:, 0]), np.sort(x[:, 0]), rtol=1e-6)
    np.testing.assert_array_equal(rows.argmax(axis=1), labels)


@pytest.mark.parametrize(("save", "order"), [(np.savez, "C"), (np.savez_compressed, "F")])
def test_a_large_npz_is_read_in_parts_with_rows_from_all_over_it(small_parts, save, order):
    images, labels = np.arange(600.0).reshape(100, 2, 3), np.repeat(["a", "b"], 50)
    save("images.npz", x=np.asarray(images, order=order), t=labels)
    parts = [*read.read_labelled([ValueInfo("x")], "images.npz", ["t"], part_bytes=1000)]
    assert len(parts) == 6 and all(set(part_labels) == {"a", "b"} for _, (part_labels,) in parts)
    found = np.concatenate([feeds["x"] for feeds, _ in parts])
    rows = found[:, 0, 0].argsort()
    np.testing.assert_array_equal(found[rows], images)
    np.testing.assert_array_equal(np.concatenate([targets[0] for _, targets in parts])[rows], labels)
    save("empty.npz", x=np.empty((100, 0), order=order), t=labels)
    parts = read.read_labelled([ValueInfo("x")], "empty.npz", ["t"], part_bytes=400)
    assert [feeds["x"].shape for feeds, _ in parts] == [(50, 0)] * 2

    x, y = class_data(200)
    onnx.save(softmax_model(), "model.onnx")
    command = "model.onnx data.npz --target t -o tuned.onnx --engine numpy --epochs 2 --json"
    save("data.npz", x=np.asarray(x, order=order), t=y)
    holdout = json.loads(train(command).stdout)["holdout"]
    assert holdout["samples"] == 20 and holdout["loss_after"] < holdout["loss_before"]
    for targets, cause in ((y[1:], "one entry for each sample"), (y.astype(object), "pickled objects")):
        save("data.npz", x=x, t=targets)
        assert cause in " ".join(train(command).output.split())


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_column_of_weights(request, in_parts):
    if in_parts:
        request.getfixturevalue("small_parts")
    x, y = regression_data()
    write(linear_model(), x, y)
    report = json.loads(train(f"{BASIC} --sample-weight id --learning-rate 1e-30 --epochs 1 --json").stdout)
    errors = run_onnxruntime(linear_model(), {"x": x})[0][:, 0] - y
    assert report["loss_curve"] == [pytest.approx(np.average(errors**2, weights=range(70)) / 2, rel=1e-5)]


def test_a_missing_target_is_called_that():
    write(softmax_model(), *class_data())
    result = train(f"{BASIC} --target absent")
    assert "no column 'absent', which `target` names" in " ".join(result.output.split())


def test_a_new_head_takes_its_classes_from_the_target():
    x, y = class_data()
    write(softmax_model(scale=1), x, y // 2 + 5)
    assert train(f"{DEFAULTS} --head mean --output-name z").exit_code == 0
    assert np.mean(run_onnxruntime(onnx.load("tuned.onnx"), {"x": x})[0] == y // 2 + 5) > 0.8


@pytest.mark.parametrize("classes", [None, ["a", " b", "c"]])
def test_spaces_around_a_label_make_no_new_class(classes):
    x, y = class_data()
    labels = np.array(["a", "b", "c"], object)[y]
    model = parse(ZIPPED.replace('["1", "2", "3"]', json.dumps(classes))) if classes else softmax_model()
    reports = []
    for written in (labels, np.where(np.arange(len(y)) % 7, labels, labels + " ")):
        write(model, x, written)
        reports.append(json.loads(train(f"{BASIC} --json --quiet --epochs 2").stdout))
    assert reports[0] == reports[1] and reports[0]["classes"] == (classes or ["a", "b", "c"])


def test_a_language_models_labels_are_shifted_as_a_collators():
    ids = np.arange(120).reshape(30, 4) % 7
    text = "g (int64[N,T] input_ids) => (float[N,T,7] y) { y = Gather(scores, input_ids) }"
    onnx.save(parse(text, scores=np.zeros((7, 7), np.float32)), "model.onnx")
    np.savez("data.npz", input_ids=ids, labels=ids)
    assert train("model.onnx data.npz --target labels -o tuned.onnx --engine numpy --epochs 3").exit_code == 0
    assert initializers(onnx.load("tuned.onnx"))["scores"].argmax(axis=1).tolist() == [1, 2, 3, 4, 5, 6, 0]


def test_a_label_for_each_token():
    x = np.arange(120).reshape(30, 4) % 7
    text = "g (int64[N,T] x) => (float[N,T,2] y) { y = Gather(scores, x) }"
    onnx.save(parse(text, scores=np.zeros((7, 2), np.float32)), "model.onnx")
    np.savez("data.npz", x=x, t=x % 2)
    assert train("model.onnx data.npz --target t -o tuned.onnx --engine numpy --epochs 3").exit_code == 0
    assert initializers(onnx.load("tuned.onnx"))["scores"].argmax(axis=1).tolist() == [0, 1, 0, 1, 0, 1, 0]
