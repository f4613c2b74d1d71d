"""Each kind of block table against the NumPy engine, on seeded forests."""

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.llvm.link import link
from onnxloom.compiler.routines.forest import forest_kernel
from onnxloom.compiler.routines.forest_walk import WalkKind
from onnxloom.compiler.targets.target import Target
from onnxloom.forests.block_table import BlockKind, make_block_table
from onnxloom.forests.splits import make_splits
from onnxloom.forests.table import decode_trees
from onnxloom.forests.votes import Tally, votes_by_leaf
from onnxloom.graph.load import load_model
from support.forests import Branch, Leaf, nodes_of, random_forest
from support.models import assert_same
from support.native import kernels_run

# Around a vector of bytes and a block, of either width, and with tails for the walk and for a block.
ROW_COUNTS = (0, 1, 2, 31, 32, 33, 64, 65, 255, 256, 257, 512, 515, 700)


def regrown(seed, n_trees, grow, **settings):
    """`grow(rng, branch, leaf)` makes a tree of a random forest's tests and votes, so with all their modes."""
    rng = np.random.default_rng(seed)
    forest = random_forest(seed, size=(4, n_trees, 0), aggregate="SUM", **settings)
    tests = [node for tree in forest.trees for node in nodes_of(tree) if isinstance(node, Branch)]

    def branch():
        test = tests[rng.integers(len(tests))]
        return lambda true, false: Branch(test.feature, test.mode, test.operand, test.missing_true, true, false)

    def tree_like(tree):
        leaves = [node for node in nodes_of(tree) if isinstance(node, Leaf)]
        return grow(rng, branch, lambda: Leaf(leaves[rng.integers(len(leaves))].votes))

    forest.trees = [tree_like(tree) for tree in forest.trees]
    return forest


def symmetric(least, most):
    def grow(rng, branch, leaf):
        nodes = [leaf() for _ in range(1 << rng.integers(least, most + 1))]
        while len(nodes) > 1:
            nodes = list(map(branch(), nodes[::2], nodes[1::2]))
        return nodes[0]

    return grow


def twiggy(height, most_twigs):
    """A trunk of any shape. Its twigs lack a few branches."""

    def grow(rng, branch, leaf):
        def twig(levels):
            is_leaf = not levels or (levels < height and rng.random() < 0.1)
            return leaf() if is_leaf else branch()(twig(levels - 1), twig(levels - 1))

        nodes = [twig(height) for _ in range(rng.integers(most_twigs // 2, most_twigs) + 1)]
        while len(nodes) > 1:
            joined = branch()(*(nodes.pop(), nodes.pop())[:: rng.choice([1, -1])])
            nodes.insert(rng.integers(len(nodes) + 1) if height else len(nodes), joined)
        return nodes[0]

    return grow


def kind_of(forest):
    table = decode_trees(load_model(forest.model()).graph.nodes[0])
    return make_block_table(make_splits(table, np.dtype(forest.dtype)), votes_by_leaf(table), table.n_targets, 32).kind


def check(forest, kernel):
    compiled, plain = (onnxloom.InferenceSession(forest.model(), engine=e, threads=1) for e in ("compiled", "numpy"))
    x = forest.rows(max(ROW_COUNTS))
    want = plain.run(None, {"X": x})
    for count in ROW_COUNTS:
        assert_same(compiled.run(None, {"X": x[len(x) - count :]}), [y[len(x) - count :] for y in want], 0, 0)
    alone = [compiled.run(None, {"X": row[None]})[-1] for row in x[:100]]
    assert_same([np.concatenate(alone)], [want[-1][:100]], 0, 0)
    assert f"native:{kernel}" in kernels_run(compiled, {"X": x})


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("least", "most", "n_trees"), [(0, 3, 41), (5, 5, 30), (2, 6, 30), (8, 9, 6)])
def test_symmetric_trees(seed, least, most, n_trees):
    forest = regrown(
        10 * most + seed,
        n_trees,
        symmetric(least, most),
        n_features=3,
        n_targets=(1, 1, 3, 17)[seed],
        op_type=("TreeEnsembleRegressor", "TreeEnsemble")[seed % 2],
    )
    check(forest, "symmetric trees")


@pytest.mark.parametrize(("grow", "n_targets"), [(twiggy(0, 16), 1), (twiggy(3, 8), 1), (twiggy(3, 8), 3)])
def test_a_row_has_the_same_bits_alone_as_in_a_block(grow, n_targets):
    settings = {"op_type": "TreeEnsembleRegressor", "dtype": np.float64, "votes": "all", "n_targets": n_targets}
    forest = regrown(0, 30, grow, n_features=3, **settings)
    for leaf in (node for tree in forest.trees for node in nodes_of(tree) if isinstance(node, Leaf)):
        leaf.votes = [(target, weight / 7) for target, weight in leaf.votes]
    session, x = onnxloom.InferenceSession(forest.model()), forest.rows(256)
    together = session.run(None, {"X": x})
    assert "native:trees in blocks" in kernels_run(session, {"X": x})
    assert_same(together, forest.expected(x), 0, 1e-13)
    assert_same(together, [np.concatenate([session.run(None, {"X": row[None]})[0] for row in x])], 0, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_symmetric_trees_that_each_vote_for_one_class(dtype):
    settings = {"op_type": "TreeEnsembleClassifier", "votes": "tree", "n_targets": 4, "missing": 0.5, "dtype": dtype}
    check(regrown(1, 50, symmetric(1, 4), n_features=2, modes=("LEQ", "GT", "EQ"), **settings), "symmetric trees")


def test_one_odd_branch_spoils_the_symmetry():
    forest = regrown(0, 30, symmetric(4, 4), n_features=3, modes=("LEQ",))
    forest.trees[-1].true.false.operand = 0.3125
    check(forest, "trees in blocks")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("height", "most_twigs"), [(0, 16), (1, 16), (2, 8), (3, 1), (3, 8), (3, 40)])
def test_twigs_of_each_height(seed, height, most_twigs):
    modes = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
    forest = regrown(10 * height + seed, 21, twiggy(height, most_twigs), n_features=3, modes=modes)
    assert kind_of(forest).twig_height == height
    check(forest, "trees in blocks")


@pytest.mark.parametrize(
    "target",
    [Target(level, "windows") for level in ("baseline", "avx2", "avx512")] + [Target("neon", "linux")],
    ids=str,
)
@pytest.mark.parametrize(("leaf_bits", "dtype"), [(3, np.float32), (5, np.float32), (7, np.float64)])
def test_kernels_link_for_every_processor(target, leaf_bits, dtype):
    dtype = np.dtype(dtype)
    kind = BlockKind(max(target.vector_bytes, 32), False, leaf_bits, 3, 4, 1, True)
    assert link([forest_kernel(target, dtype, (kind, dtype), WalkKind(Tally.SUM, 8, True))], target).imports.keys() <= {
        "memset"
    }
