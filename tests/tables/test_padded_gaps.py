"""An empty cell in a file that has a space after each separator."""

import pandas as pd
from skl2onnx import to_onnx
from sklearn.preprocessing import OneHotEncoder
from typer.testing import CliRunner

from onnxloom.cli.main import build_app


def test_it_is_the_encoders_missing_category(tmp_path):
    known = pd.DataFrame({"town": ["Ayr", None]}, dtype=object)
    model = to_onnx(OneHotEncoder(handle_unknown="ignore").fit(known), known[:1])
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "rows.csv").write_text("id, town, term\n1, Ayr, 36\n2, , 60\n")
    paths = [str(tmp_path / name) for name in ("model.onnx", "rows.csv", "scores.csv")]
    assert CliRunner().invoke(build_app(), ["run", *paths[:2], "-o", paths[2]]).exit_code == 0
    assert pd.read_csv(paths[2]).to_numpy().tolist() == [[1, 0], [0, 1]]
