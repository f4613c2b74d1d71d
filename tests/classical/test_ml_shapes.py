"""The shape rules of the classical and text operators against what their kernels return."""

import numpy as np
import pytest

import onnxloom
from support.forests import random_forest
from support.ml_nodes import NUMERIC_FAMILIES, OTHER_FAMILIES, ml_node
from support.models import run

DATA_DEPENDENT = ("StringNormalizer", "StringSplit", "Tokenizer")


def with_named_sizes(model, feeds):
    """Names every size of the model's inputs, and gives the sizes that the feeds have."""
    sizes = {}
    for info in model.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            dim.dim_param = f"{info.name}_{axis}"
            sizes[dim.dim_param] = feeds[info.name].shape[axis]
    return sizes


def check_exact(model, feeds):
    sizes = with_named_sizes(model, feeds)
    shapes = onnxloom.infer_shapes(model).resolve(sizes)
    for info, value in zip(model.graph.output, run(model, feeds), strict=True):
        result = shapes[info.name]
        if isinstance(value, list):
            assert (result.kind, result.length) == (onnxloom.OnnxKind.SEQUENCE, len(value))
        elif model.graph.node[0].op_type in DATA_DEPENDENT:
            assert (result.dtype, result.shape[:-1]) == (value.dtype, value.shape[:-1])
            assert result.is_compatible(value)
        else:
            assert (result.dtype, result.shape) == (value.dtype, value.shape)


@pytest.mark.parametrize("draw", [*NUMERIC_FAMILIES, *OTHER_FAMILIES], ids=lambda draw: draw.__name__)
def test_rule_gives_the_shape_that_runs(draw):
    for seed in range(12):
        check_exact(*draw(np.random.default_rng(seed)))


def test_tree_rules_give_the_shapes_that_run():
    for seed in range(12):
        forest = random_forest(seed, size=(3, 4, 0.1))
        check_exact(forest.model(), {"X": forest.rows(seed % 3)})


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Scaler", {"scale": [1.0] * 3}),
        ("Imputer", {"imputed_value_floats": [1.0] * 3}),
        ("LinearRegressor", {"coefficients": [1.0] * 6, "targets": 2}),
        ("SVMRegressor", {"coefficients": [1.0], "n_supports": 1, "support_vectors": [1.0] * 3, "rho": [0.0]}),
        ("ZipMap", {"classlabels_int64s": [1, 2, 3]}),
    ],
)
def test_a_table_fixes_the_width(op_type, attributes):
    model, feeds = ml_node(op_type, [np.ones((2, 3), "f")], **attributes)
    with_named_sizes(model, feeds)
    assert onnxloom.infer_shapes(model).allowed("x0_1") == {3}


def test_trees_need_their_highest_feature():
    forest = random_forest(0, n_features=5, size=(6, 3, 0))
    model = forest.model()
    with_named_sizes(model, {"X": forest.rows(1)})
    shapes = onnxloom.infer_shapes(model)
    assert shapes.resolve({"X_1": 6})["X"].shape[1] == 6
    with pytest.raises(onnxloom.ShapeError):
        shapes.resolve({"X_1": 4})
