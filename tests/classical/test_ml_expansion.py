"""The expansions of ai.onnx.ml nodes give the answers of the exports' source libraries."""

import onnx
import pytest

from support.cases import case_folders, case_settings, data_sets, feeds_of
from support.expansion import run_expanded
from support.models import assert_same

CLASSICAL = [f for f in case_folders("exports") if not f.name.startswith(("torch", "quantized", "dict"))]


@pytest.mark.parametrize("folder", CLASSICAL, ids=lambda folder: folder.name)
def test_expanded_export_keeps_its_answers(folder):
    model, settings = onnx.load(folder / "model.onnx"), case_settings(folder)
    inputs, outputs = data_sets(folder)[0]
    for trainable in (False, True):
        got = run_expanded(model, feeds_of(model, inputs), trainable)
        assert_same(got, outputs, settings["rtol"], settings["atol"])
