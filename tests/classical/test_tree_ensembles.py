"""The tree ensemble operators against a plain walk, and the table that they share."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnxloom
from onnxloom.forests.table import decode_trees
from onnxloom.forests.walker import leaves_reached
from onnxloom.graph.load import load_model
from support.expansion import run_expanded
from support.forests import OPERATORS, Branch, Forest, Leaf, random_forest
from support.models import assert_same, run, run_onnxruntime, single_node

ENGINES = ("numpy", "compiled")
X = np.array([[0.0], [1.0]], np.float32)
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}


def regressor(x=X, **changes):
    votes = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]}
    return single_node("TreeEnsembleRegressor", [x], 3, "ai.onnx.ml", **(STUMP | votes | {"n_targets": 1} | changes))


def two_classes(**changes):
    votes = {"class_treeids": [0, 0], "class_nodeids": [1, 2], "class_ids": [0, 0], "classlabels_int64s": [7, 9]}
    return single_node("TreeEnsembleClassifier", [X], 3, "ai.onnx.ml", 2, **(STUMP | votes | changes))


def by_position(x=X, **changes):
    attributes = {
        "n_targets": 1,
        "tree_roots": [0],
        "nodes_featureids": [0, 0],
        "nodes_modes": np.array([0, 0], np.uint8),
        "nodes_splits": np.array([0.5, 1.5], x.dtype),
        "nodes_truenodeids": [0, 1],
        "nodes_trueleafs": [1, 1],
        "nodes_falsenodeids": [1, 2],
        "nodes_falseleafs": [0, 1],
        "leaf_targetids": [0, 0, 0],
        "leaf_weights": np.array([1, 10, 100], x.dtype),
    } | changes
    attributes = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
    return single_node("TreeEnsemble", [x], 5, "ai.onnx.ml", **attributes)


def table_of(model):
    return decode_trees(load_model(model).graph.nodes[0])


def check_against_walk(forest, counts, engines=ENGINES):
    x = forest.rows(max(counts))
    want = forest.expected(x)
    for engine in engines:
        session = onnxloom.InferenceSession(forest.model(), engine=engine)
        for count in counts:
            got = session.run(None, {"X": x[:count]})
            assert_same(got, [output[:count] for output in want], 4 * np.finfo(forest.dtype).eps, 1e-15)


@pytest.mark.parametrize("seed", range(90))
@pytest.mark.thorough
def test_random_forest_agrees_with_a_plain_walk(seed):
    check_against_walk(random_forest(seed), (0, 1, 7, 150))


@pytest.mark.parametrize("op_type", OPERATORS)
def test_over_255_thresholds_on_a_feature(op_type):
    forest = random_forest(1, op_type=op_type, n_features=2, modes=("LEQ", "GT"), coarse=0, size=(6, 20, 0))
    table = table_of(forest.model())
    assert np.unique(table.threshold[table.feature == 0]).size > 255
    check_against_walk(forest, (1, 300))


@pytest.mark.parametrize("seed", range(0, 40, 2))
def test_the_plain_walk_agrees_with_onnxruntime(seed):
    # onnxruntime sends NaN down the true side of every NEQ, and may drop the base value of a target with no vote.
    modes = ("LEQ", "LT", "GTE", "GT")
    forest = random_forest(seed, op_type="TreeEnsembleRegressor", dtype=np.float32, modes=modes, votes="all")
    x = forest.rows(40)
    assert_same(run_onnxruntime(forest.model(), {"X": x}), forest.expected(x))


@pytest.mark.parametrize("seed", range(12))
def test_expansion_agrees_with_a_plain_walk(seed):
    forest = random_forest(seed)
    x = forest.rows(20)
    assert_same(run_expanded(forest.model(), {"X": x}, trainable=seed % 2), forest.expected(x))


@pytest.mark.parametrize("op_type", ["TreeEnsembleRegressor", "TreeEnsemble"])
def test_a_tree_deeper_than_the_recursion_limit(op_type):
    tree = Leaf([(0, -1.0)])
    for level in range(3000):
        tree = Branch(0, "GT", level / 64, False, Leaf([(0, level / 64)]), tree)
    forest = Forest(op_type, np.float32, 1, 1, "SUM", seed=0, trees=[tree])
    assert table_of(forest.model()).height.max() == 3000
    check_against_walk(forest, (1, 20))


@pytest.mark.parametrize("seed", range(20))
def test_table_keeps_its_promises(seed):
    forest = random_forest(seed)
    table = table_of(forest.model())
    children = np.stack([table.true_child, table.false_child])
    below = np.where(children < 0, 0, table.height[np.maximum(children, 0)])
    assert (table.height == 1 + below.max(axis=0)).all()
    assert (table.tree[np.maximum(children, 0)] == table.tree)[children >= 0].all()
    assert (table.tree[table.roots[table.roots >= 0]] == np.flatnonzero(table.roots >= 0)).all()
    leaves = leaves_reached(table, forest.rows(9))
    assert leaves.shape == (9, len(forest.trees))
    assert 0 <= leaves.min() <= leaves.max() < table.n_leaves


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("roots", "want"), [([0, 0, 1], [12, 30]), ([1], [10, 10])])
def test_trees_may_share_branches_or_leave_some_unused(roots, want, engine):
    assert run(*by_position(tree_roots=roots), engine)[0].ravel().tolist() == want


@pytest.mark.parametrize("engine", ENGINES)
def test_input_types_and_a_single_row(engine):
    assert_same(run(*by_position(X.astype(np.float16)), engine), [np.array([[1], [10]], np.float16)])
    assert_same(run(*regressor(X.astype(np.int64)), engine), [np.array([[1], [2]], np.float32)])
    assert_same(run(*regressor(X[1]), engine), [np.array([[2]], np.float32)])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_vote_for_a_branch_is_ignored(engine):
    assert run(*regressor(target_nodeids=[0, 2]), engine)[0].tolist() == [[0], [2]]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("changes", "labels", "scores"),
    [
        ({"class_weights": [0.5, 0.75]}, [7, 9], [[0.5, 0.5], [0.25, 0.75]]),
        ({"class_weights": [-1.0, 0.25]}, [7, 9], [[1, -1], [-0.25, 0.25]]),
        ({"class_weights": [0.0, 0.25], "post_transform": "LOGISTIC"}, [7, 9], [[0.5, 0.5], [0.437824, 0.562177]]),
        ({"class_weights": [-1.0, 2.0], "base_values": [-3.0]}, [7, 7], [[4, -4], [1, -1]]),
        ({"class_weights": [-1.0, 2.0], "base_values": [0.0, 2.0], "class_ids": [1, 1]}, [9, 9], [[-1, 1], [-4, 4]]),
        ({"class_weights": [0.25, -2.0], "class_ids": [0, 1]}, [7, 7], [[0.25, 0], [0, -2]]),
    ],
)
def test_two_class_conventions(changes, labels, scores, engine):
    assert_same(run(*two_classes(**changes), engine), [np.array(labels), np.array(scores, np.float32)])


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (regressor(nodes_falsenodeids=[0, 0, 0]), "cycle"),
        (regressor(nodes_truenodeids=[5, 0, 0]), "node 5 of tree 0, which is missing"),
        (regressor(nodes_truenodeids=[-1, 0, 0]), "negative"),
        (regressor(nodes_nodeids=[0, 1, 1]), "more than once"),
        (regressor(nodes_featureids=[2**31, 0, 0]), "nodes_featureids"),
        (regressor(nodes_modes=["BRANCH_MEMBER", "LEAF", "LEAF"]), "unknown mode"),
        (regressor(nodes_missing_value_tracks_true=[1]), "has 1 entries"),
        (regressor(target_treeids=[0, 1]), "a vote is for node 2 of tree 1"),
        (regressor(target_ids=[0, 1]), "target_ids holds 1"),
        (regressor(target_weights=[1.0]), "target_weights has 1"),
        (regressor(n_targets=2**40), "n_targets"),
        (regressor(base_values=[1.0, 2.0]), "base_values"),
        (regressor(aggregate_function="MEDIAN"), "aggregate_function"),
        (regressor(post_transform="CUBE"), "post_transform"),
        (two_classes(class_weights=[1.0, 1.0], classlabels_strings=["a", "b"]), "exactly one"),
        (by_position(nodes_trueleafs=[1, 0], nodes_truenodeids=[0, 0]), "cycle"),
        (by_position(nodes_falsenodeids=[2, 2]), "there are 2 nodes"),
        (by_position(nodes_truenodeids=[3, 1]), "there are 3 leaves"),
        (by_position(tree_roots=[2]), "tree_roots"),
        (by_position(nodes_modes=np.array([0, 7], np.uint8)), "nodes_modes"),
        (by_position(nodes_modes=np.array([0, 6], np.uint8)), "membership_values"),
        (by_position(aggregate_function=4), "aggregate_function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_table_is_refused_at_load(case, cause):
    for engine in ENGINES:
        with pytest.raises(onnxloom.ModelError, match=cause):
            onnxloom.InferenceSession(case[0], engine=engine)
