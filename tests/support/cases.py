"""The case folders under tests/cases: a model, its data sets, and a case.json with tolerances."""

import json
from pathlib import Path

import onnx
from onnx import numpy_helper

CASES = Path(__file__).parent.parent / "cases"


def case_folders(*kinds):
    return [path.parent for kind in kinds for path in sorted((CASES / kind).glob("*/case.json"))]


def case_settings(folder):
    return json.loads((folder / "case.json").read_text())


def data_sets(folder):
    """The inputs and the expected outputs of each data set, as lists."""
    return [(_values(data, "input"), _values(data, "output")) for data in sorted(folder.glob("test_data_set_*"))]


def feeds_of(model, inputs):
    stored = {tensor.name for tensor in model.graph.initializer}
    return dict(zip([info.name for info in model.graph.input if info.name not in stored], inputs, strict=True))


def _values(folder, stem):
    paths = sorted(folder.glob(f"{stem}_*"), key=lambda path: int(path.stem.split("_")[1]))
    return [
        json.loads(path.read_text()) if path.suffix == ".json" else numpy_helper.to_array(onnx.load_tensor(path))
        for path in paths
    ]
