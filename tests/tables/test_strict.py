"""`run --strict`."""

import onnx
import pandas as pd
import pytest
from sklearn.preprocessing import OneHotEncoder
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
