"""Tree ensembles as a function of their leaf values. The splits stay, so each row's leaves are found once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxloom.errors import GradientError
from onnxloom.forests.table import TreeTable, decode_trees
from onnxloom.forests.walker import TreeWalker
from onnxloom.graph.builder import GraphBuilder, make_node
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Node
from onnxloom.kernels.ml.scores import read_transform
from onnxloom.kernels.registry import Kernel
from onnxloom.training.loss.arithmetic import Arithmetic
from onnxloom.values import Tensor

# Adds the nodes that bring an updated weight back among its valid values.
Projection = Callable[[Arithmetic, str], str]

LEAF_ATTRIBUTES = ("target_weights", "class_weights", "leaf_weights")
_DOMAIN = "onnxloom.training"
_FLOAT64 = np.dtype(np.float64)
_SMALLEST_SHARE = 1e-12


def leaf_scores(
    builder: GraphBuilder, node: Node, x: str, votes: str | None, operators: dict[tuple[str, str], Kernel]
) -> str:
    """The raw scores, from `votes` or else the stored ones. `operators` gains the kernel that finds the leaves."""
    table, calc = decode_trees(node), Arithmetic(builder, _FLOAT64)
    if table.aggregate not in ("SUM", "AVERAGE"):
        raise GradientError(f"The {node} takes the {table.aggregate} of its trees; only sums and averages are trained.")
    leaves, op_type = builder.names.fresh("leaves"), f"Leaves{len(operators)}"
    operators[_DOMAIN, op_type] = partial(_leaves, TreeWalker(table))
    builder.nodes.append(make_node(op_type, [x], [leaves], 1, _DOMAIN))
    values = calc("Cast", votes, to=code_of(_FLOAT64)) if votes else builder.constant(table.vote_weight)
    cells = table.vote_leaf.astype(np.int64) * table.n_targets + table.vote_target
    grid = _summed_into(calc, calc("Reshape", values, calc.integers([-1])), cells, table.n_leaves * table.n_targets)
    picked = calc("Gather", calc("Reshape", grid, calc.integers([table.n_leaves, table.n_targets])), leaves)
    total = calc("ReduceSum", picked, calc.integers([1]), keepdims=0)
    return calc("Div", total, table.roots.size) if table.aggregate == "AVERAGE" else total


def _leaves(walker: TreeWalker, x: Tensor) -> Tensor:
    return walker.leaves(x)


def _summed_into(calc: Arithmetic, values: str, cells: Tensor, size: int) -> str:
    if np.array_equal(cells, np.arange(size)):
        return values
    return calc("ScatterElements", np.zeros(size), calc.integers(cells), values, reduction="add")


def share_projection(node: Node) -> Projection | None:
    """For a forest whose leaves hold class probabilities, what keeps them probabilities."""
    table = decode_trees(node)
    if node.op_type != "TreeEnsembleClassifier" or read_transform(node) != "NONE" or (table.vote_weight < 0).any():
        return None
    if table.n_targets == 1:
        most = max(table.vote_weight.max(), 1 / table.roots.size)
        return lambda calc, votes: calc("Min", calc("Max", votes, 0), most)
    return partial(_with_leaf_totals, table)


def _with_leaf_totals(table: TreeTable, calc: Arithmetic, votes: str) -> str:
    votes = calc("Max", votes, _SMALLEST_SHARE)
    totals = np.bincount(table.vote_leaf, table.vote_weight, table.n_leaves)
    scales = calc("Div", totals, _summed_into(calc, votes, table.vote_leaf, table.n_leaves))
    return calc("Mul", votes, calc("Gather", scales, calc.integers(table.vote_leaf)))
