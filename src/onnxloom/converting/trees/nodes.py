"""A forest as a TreeEnsembleClassifier or TreeEnsembleRegressor node."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxloom.converting.trees.forest import Forest, Tree
from onnxloom.graph.model import ML
from onnxloom.values import Tensor

_TRANSFORMS = {"logistic": "LOGISTIC", "softmax": "SOFTMAX"}
_Test = tuple[bytes, Any, int, bool]
_FIELDS = ("featureids", "modes", "values", "truenodeids", "falsenodeids", "missing_value_tracks_true")


def tree_node(
    forest: Forest, features: str, outputs: Sequence[str], labels: Mapping[str, Any], double: bool
) -> onnx.NodeProto:
    """With the attribute `labels`, a classifier, which applies the link. A regressor leaves that to its reader."""
    kind, parts, base = "class" if labels else "target", defaultdict[str, list[Any]](list), forest.base
    # onnxruntime takes one column of scores for probabilities unless a weight is negative.
    lone_margin = labels and len(base) == 1 and forest.link == "logistic"
    shift = (
        1.0 + _leaves(forest.trees[0]).min() if lone_margin and min(_leaves(t).min() for t in forest.trees) >= 0 else 0
    )
    for number, (tree, first) in enumerate(zip(forest.trees, forest.first_targets, strict=True)):
        columns = _columns(tree, forest)
        for name, column in zip(_FIELDS, columns, strict=True):
            parts[f"nodes_{name}"] += column
        parts["nodes_treeids"] += [number] * len(columns[0])
        parts["nodes_nodeids"] += range(len(columns[0]))
        leaves, width = np.flatnonzero(tree.left < 0), tree.values.shape[1]
        weights = _leaves(tree) - (0 if number else shift)
        # Most of a linear leaf's slopes are 0.
        rows, targets = np.nonzero((weights != 0) | (np.arange(width) == 0) | (not forest.slopes))
        parts[f"{kind}_treeids"] += [number] * len(rows)
        parts[f"{kind}_nodeids"] += leaves[rows].tolist()
        parts[f"{kind}_ids"] += (first + targets).tolist()
        parts[f"{kind}_weights"] += weights[rows, targets].tolist()
    attributes: dict[str, Any] = dict(parts)
    if base.any() or shift:
        attributes["base_values"] = (base + shift).tolist()
    # The sums are float32 in any case, and leaves of that type are quicker to look up.
    for name in ("nodes_values", "base_values") if double else ():
        if name in attributes:
            attributes[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop(name), np.float64))
    if labels:
        attributes |= {**labels, "post_transform": _TRANSFORMS.get(forest.link, "NONE")}
    else:
        attributes |= {"n_targets": len(base), "post_transform": "NONE"}
    operator = "TreeEnsembleClassifier" if labels else "TreeEnsembleRegressor"
    return helper.make_node(operator, [features], outputs, f"{outputs[-1]}_trees", domain=ML, **attributes)


def _leaves(tree: Tree) -> Tensor:
    return tree.values[tree.left < 0]


def _columns(tree: Tree, forest: Forest) -> list[list[Any]]:
    """The `_FIELDS` of each node. A set or a blank becomes tests for equality, which share the child they lead to.

    Only true edges ever meet at a node, as onnxruntime requires.
    """
    branch = tree.left >= 0
    columns = [
        np.where(branch, tree.feature, 0).tolist(),
        [b"BRANCH_LEQ" if is_branch else b"LEAF" for is_branch in branch.tolist()],
        np.where(branch, tree.threshold, 0).astype(np.float64).tolist(),
        np.where(branch, tree.left, 0).tolist(),
        np.where(branch, tree.right, 0).tolist(),
        (branch & tree.nan_left).astype(int).tolist(),
    ]

    def chain(node: int, tests: list[_Test], otherwise: int) -> None:
        """Each test has a mode, a value, a true child and whether NaN goes there. The first takes `node`'s place."""
        for number, (mode, value, child, takes_nan) in enumerate(tests):
            place = len(columns[0]) if number else node
            following = otherwise if number == len(tests) - 1 else len(columns[0]) + bool(number)
            row: tuple[Any, ...] = (int(tree.feature[node]), mode, float(value), child, following, int(takes_nan))
            for column, cell in zip(columns, row, strict=True):
                column[place : place + 1] = [cell]

    blanks = [] if forest.blank is None or tree.blanks is None else np.flatnonzero(tree.blanks & branch).tolist()
    by_node = {node: forest.other_blanks.get(int(tree.feature[node]), forest.blank) for node in blanks}
    for node in sorted({*tree.sets, *blanks}):
        left, right, nan_left = int(tree.left[node]), int(tree.right[node]), bool(tree.nan_left[node])
        blank = by_node.get(node)
        if node in tree.sets:
            values, go_left = tree.sets[node]
            member, other = (left, right) if go_left else (right, left)
            takes_nan = nan_left == go_left
            if blank is not None:
                values = np.union1d(values, [blank]) if takes_nan else np.setdiff1d(values, [blank])
            tests: list[_Test] = [(b"BRANCH_EQ", value, member, takes_nan) for value in values]
            # An empty set leaves a test that no number passes.
            never: _Test = (b"BRANCH_LT", -np.inf, member, takes_nan)
            chain(node, tests or [never], other)
        elif blank is not None and not np.isnan(blank) and (blank <= tree.threshold[node]) != nan_left:
            is_blank: _Test = (b"BRANCH_EQ", blank, left if nan_left else right, True)
            chain(node, [is_blank, (b"BRANCH_LEQ", tree.threshold[node], left, nan_left)], right)
    return columns
