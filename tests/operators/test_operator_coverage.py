"""Every version of every operator runs and has shapes, and the docs say so."""

import runpy
from pathlib import Path

import pytest
from onnx import defs

from onnxloom.kernels.registry import kernel
from onnxloom.opset.contrib import CONTRIB
from onnxloom.opset.functions import composites
from onnxloom.shapes.registry import rule

# Gradient nodes are replaced by standard ones at load.
REPLACED = {("ai.onnx.preview.training", "Gradient", 1)}


@pytest.mark.parametrize(("registry", "exempt"), [(kernel, REPLACED), (rule, set())], ids=["kernel", "shape rule"])
def test_every_schema_version_has_an_entry_or_a_body(registry, exempt):
    bodiless = [
        (schema.domain, schema.name, schema.since_version)
        for schema in defs.get_all_schemas_with_history()
        if not (schema.has_function or schema.has_context_dependent_function)
    ]
    keys = (*bodiless, *((*key, 1) for key in CONTRIB))
    assert {key for key in keys if not registry.lookup(*key) and not composites.lookup(*key)} == exempt


def test_the_operator_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "operator_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["current_page"](), "Run scripts/operator_table.py"
