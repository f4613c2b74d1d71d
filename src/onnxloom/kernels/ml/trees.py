"""TreeEnsembleRegressor, TreeEnsembleClassifier and TreeEnsemble."""

import numpy as np

from onnxloom.forests.table import TREE_OPERATORS, count_targets, decode_trees, tree_labels
from onnxloom.forests.walker import TreeWalker
from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.scores import ScoreHead, read_transform
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.opset.ml_attributes import FLOAT32, FLOAT64, INT64, read_list, score_dtype
from onnxloom.values import DType, Tensor


def tree_head(node: Node) -> ScoreHead:
    """What turns the node's raw scores into its outputs."""
    transform, n_targets = read_transform(node), count_targets(node)
    labels = tree_labels(node) if node.op_type == "TreeEnsembleClassifier" else None
    pair_total = None
    if labels is not None and labels.size > n_targets:
        # Forests store the second class's probability, and boosted trees its margin.
        shares = transform in ("NONE", "PROBIT") and (read_list(node, "class_weights", FLOAT64) >= 0).all()
        pair_total = float(shares)
    base = read_list(node, "base_values", FLOAT64)
    return ScoreHead(transform, base[base_positions(node)] if base.size else None, labels, pair_total)


def base_positions(node: Node) -> Tensor:
    """Which of the node's base values each target takes."""
    size, n_targets = read_list(node, "base_values", FLOAT64).size, count_targets(node)
    if size in (1, n_targets):
        return np.arange(n_targets) % size
    if node.op_type == "TreeEnsembleClassifier" and size == tree_labels(node).size:
        return read_list(node, "class_ids", INT64)[:1]
    raise ValueError(f"base_values has {size} entries for {n_targets} targets")


def tree_dtype(node: Node, given: DType) -> DType:
    """The type of the node's scores, for an input of the type `given`."""
    return given if node.op_type == "TreeEnsemble" and given.kind == "f" else score_dtype(node)


@kernel_factory(*TREE_OPERATORS, domain=ML)
def tree_ensemble(*, node: Node) -> Kernel:
    walker, head = TreeWalker(decode_trees(node)), tree_head(node)

    def run(x: Tensor) -> tuple[Tensor, ...]:
        dtype = tree_dtype(node, x.dtype)
        *label, scores = head.finish(walker.scores(x), np.promote_types(dtype, FLOAT32))
        return *label, scores.astype(dtype, copy=False)

    return run
