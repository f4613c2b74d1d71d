"""The expansions of ai.onnx.ml nodes give the answers of the exports' source libraries."""

import numpy as np
import onnx
import pytest

from onnxloom.graph.builder import GraphBuilder, Names, make_node
from onnxloom.graph.model import ML
from onnxloom.passes.expand_ml import expand_ml_node
from onnxloom.values import TensorType
from support.cases import case_folders, case_settings, data_sets, feeds_of
from support.expansion import run_expanded
from support.models import assert_same

CLASSICAL = [f for f in case_folders("exports") if not f.name.startswith(("torch", "quantized", "dict"))]


@pytest.mark.parametrize("folder", CLASSICAL, ids=lambda folder: folder.name)
def test_expanded_export_keeps_its_answers(folder):
    model, settings = onnx.load(folder / "model.onnx"), case_settings(folder)
    inputs, outputs = data_sets(folder)[0]
    for trainable in (False, True):
        got, left = run_expanded(model, feeds_of(model, inputs), trainable)
        assert_same(got, outputs, settings["rtol"], settings["atol"])
        assert set(left) <= {"OneHotEncoder"}


def test_a_node_with_no_expansion_leaves_the_builder_as_it_was():
    node = make_node("FeatureVectorizer", ["a", "b"], ["y"], 1, ML, inputdimensions=[2, 2])
    builder = GraphBuilder({"": 21}, Names())
    kept = builder.constant(1.0)
    types = [TensorType(np.dtype(np.int64), (None, 3)), TensorType(np.dtype(object), (None, 2))]
    assert expand_ml_node(node, builder, types, tree_scores=None) is None
    assert (builder.nodes, list(builder.initializers)) == ([], [kept])
