"""`run --strict`."""

import onnx
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from typer.testing import CliRunner

import onnxloom
from onnxloom.cli.main import build_app


@pytest.mark.parametrize("output", [None, "scores.csv", "scores.parquet"])
def test_a_notice_fails_the_job_and_nothing_is_written(output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    known = pd.DataFrame({"town": ["Ayr", "Bath"]})
    onnx.save(onnxloom.convert(OneHotEncoder(handle_unknown="ignore").fit(known), known), "model.onnx")

    def run(towns):
        pd.DataFrame({"id": [1, 2], "town": towns}).to_csv("rows.csv", index=False)
        return CliRunner().invoke(build_app(), ["run", "model.onnx", "rows.csv", "--strict", "-o", output or "-"])

    failed = run(["Ayr", "Cork"])
    assert failed.exit_code == 1 and "never seen: 'Cork'" in failed.stderr and not failed.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "rows.csv"]
    passed = run(["Bath", "Ayr"])
    assert passed.exit_code == 0
    assert (tmp_path / output).exists() if output else len(passed.stdout.splitlines()) == 3


KNOWN = pd.DataFrame({"town": ["Ayr", "Bath", "Ayr", None] * 5, "term": [36, 60, 12, 12] * 5, "miles": range(20)})
IGNORING = OneHotEncoder(handle_unknown="ignore")
STEPS = {
    "encoder": make_column_transformer((IGNORING, ["town", "term"])),
    "imputed": make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="most_frequent"), IGNORING), ["town"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), IGNORING), ["miles", "term"]),
    ),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("output", ["scores.csv", "scores.npz", "parts"])
def test_a_new_number_or_word_in_a_converted_pipeline_keeps_the_earlier_result(name, output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    known = KNOWN.astype({"town": "str"})
    onnx.save(onnxloom.convert(STEPS[name].fit(known), known), "model.onnx")

    def run(rows):
        rows.to_csv("rows.csv", index=False)
        return CliRunner().invoke(build_app(), ["run", "model.onnx", "rows.csv", "--strict", "-o", output])

    def written():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.name != "rows.csv"}

    assert run(known).exit_code == 0
    before = written()
    for column, value in (("town", "Cork"), ("term", 48)):
        failed = run(known.assign(**{column: value}))
        assert failed.exit_code == 1 and f"'{column}', 20 rows have a category" in failed.stderr
        assert written() == before


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_number_that_is_clipped_before_its_encoder_is_no_new_category():
    known = KNOWN[["miles"]]
    steps = make_pipeline(FunctionTransformer(lambda table: table.clip(upper=2)), OneHotEncoder()).fit(known)
    assert onnxloom.score(onnxloom.convert(steps, known), known).sum().tolist() == [1, 1, 18]
