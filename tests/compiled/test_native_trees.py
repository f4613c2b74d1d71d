"""The block and walk kernels against a plain walk. `tests/classical` draws more forests for both engines."""

import numpy as np
import pytest

import onnxloom
from support.forests import Branch, Forest, Leaf, random_forest
from support.models import assert_same
from support.native import kernels_run


def check(forest, x, kernel):
    session, want = onnxloom.InferenceSession(forest.model()), forest.expected(x)
    for count in (1, 3, len(x)):
        assert_same(session.run(None, {"X": x[:count]}), [y[:count] for y in want], 2 * np.finfo(forest.dtype).eps, 0)
    assert f"native:{kernel}" in kernels_run(session, {"X": x})


@pytest.mark.parametrize("seed", range(12))
def test_shallow_trees_run_in_blocks(seed):
    forest = random_forest(seed, size=(5, 40, 0.05), aggregate="SUM", n_features=3, votes="tree")
    check(forest, forest.rows(300), "trees in blocks")


@pytest.mark.parametrize("seed", range(6))
def test_deep_trees_are_walked(seed):
    forest = random_forest(seed, size=(30, 4, 0.05))
    for level in range(300):
        forest.trees[0] = Branch(0, "LEQ", level / 64, level % 2 == 0, forest.trees[0], Leaf([(0, level / 64)]))
    check(forest, forest.rows(100), "trees, walked")


@pytest.mark.parametrize("n_features", [7, 8, 9, 255, 256, 700])
def test_the_walk_takes_any_number_of_features(n_features):
    forest = Forest("TreeEnsembleRegressor", np.float32, n_features, 2, "MAX", 0)
    forest.trees = [
        Branch(i, "LEQ", 0.0, i % 2 == 0, Leaf([(i % 2, i / 64)]), Leaf([(0, -1.0)])) for i in range(n_features)
    ]
    check(forest, forest.rows(41), "trees, walked")


@pytest.mark.parametrize(("aggregate", "kernel"), [("SUM", "trees in blocks"), ("MAX", "trees, walked")])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_gap_is_found_among_rows_that_have_none(aggregate, kernel, dtype):
    """Rows with no NaN take a shorter way, where a feature's branches send NaN both ways."""
    settings = {"op_type": "TreeEnsembleRegressor", "n_features": 5, "modes": ("LEQ",), "missing": 0.5, "dtype": dtype}
    forest = random_forest(0, size=(5, 40, 0.05), aggregate=aggregate, votes="tree", **settings)
    x = np.nan_to_num(forest.rows(501))
    check(forest, x, kernel)
    compiled, plain = (onnxloom.InferenceSession(forest.model(), engine=engine) for engine in ("compiled", "numpy"))
    for cell in (*range(5), 1279, 1280, *range(x.size - 5, x.size)):
        gapped = x.copy()
        gapped.flat[cell] = np.nan
        assert_same(compiled.run(None, {"X": gapped}), plain.run(None, {"X": gapped}), 0, 0)


def stumps(operands, mode, dtype=np.float32):
    forest = Forest("TreeEnsemble", dtype, 1, 1, "SUM", 0)
    forest.trees = [
        Branch(0, mode, t, i % 3 == 0, Leaf([(0, i % 7)]), Leaf([(0, -1.0)])) for i, t in enumerate(operands)
    ]
    return forest


@pytest.mark.parametrize("count", [15, 16, 255, 256, 257, 7000])
def test_any_number_of_thresholds_on_one_feature(count):
    x = np.concatenate([np.linspace(-1, count, 120).round(), [np.nan, np.inf, -np.inf, 254, 255, 256, 254.5]])
    check(stumps(np.arange(count, dtype=float).tolist(), "LT"), x.astype(np.float32)[:, None], "symmetric trees")


def test_sets_over_many_categories():
    rng = np.random.default_rng(0)
    sets = [tuple(rng.integers(0, 300, 12).astype(float).tolist()) for _ in range(200)]
    x = np.concatenate([np.arange(-2, 302), [np.nan, 0.5, -0.0]])
    check(stumps(sets, "MEMBER"), x.astype(np.float32)[:, None], "symmetric trees")


def test_a_narrow_input_is_refused_on_every_call():
    model = random_forest(0, n_features=19, size=(6, 20, 0.02), dtype=np.float32).model()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    session = onnxloom.InferenceSession(model)
    session.run(None, {"X": np.zeros((4, 19), np.float32)})
    with pytest.raises(onnxloom.OnnxLoomError, match="feature 18"):
        session.run(None, {"X": np.zeros((4, 18), np.float32)})
