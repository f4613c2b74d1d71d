"""One validated table for the three tree ensemble operators. Native kernels read it with no bounds checks."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from onnxloom.errors import quoted
from onnxloom.forests.order import heights_of, levels_of, separate_trees, sole_owners
from onnxloom.graph.builder import frozen
from onnxloom.graph.model import Node
from onnxloom.opset.ml_attributes import (
    FLOAT64,
    INT64,
    check_lengths,
    check_range,
    read_choice,
    read_keys,
    read_list,
)
from onnxloom.opset.schemas import attribute_value
from onnxloom.values import Tensor


class Mode(IntEnum):
    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


TREE_OPERATORS = ("TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble")
# In the order of TreeEnsemble's codes.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_LEAF = len(Mode)
_MODE_CODES = {f"BRANCH_{mode.name}": mode.value for mode in Mode if mode != Mode.MEMBER} | {"LEAF": _LEAF}
_ID_LISTS = ("tree", "node", "truenode", "falsenode")
_ID_LIMIT = 2**31 - 1
_MOST_TARGETS = 1 << 24


@dataclass(frozen=True, eq=False)
class TreeTable:
    """A forest, in read-only arrays. A child or root is a branch's index or, if negative, `~leaf`.

    Every branch is reached from the root of exactly one tree, maybe by several paths. A leaf may serve several
    trees, and may have any number of votes. Votes stand in the order of the node's weights. A two-class classifier
    that votes for one class only has one target.
    """

    # One entry for each branch. NaN follows `missing_true`; other values are compared in float64.
    feature: Tensor
    threshold: Tensor
    mode: Tensor
    true_child: Tensor
    false_child: Tensor
    missing_true: Tensor
    tree: Tensor
    height: Tensor
    # The set of branch b is members[member_start[b] : member_start[b + 1]].
    member_start: Tensor
    members: Tensor
    roots: Tensor
    n_leaves: int
    vote_leaf: Tensor
    vote_target: Tensor
    vote_weight: Tensor
    n_targets: int
    aggregate: str
    width: int


class _Encoded(NamedTuple):
    """What the old and the new operators encode differently."""

    rows: Tensor  # where each branch stands in the nodes_* lists
    mode: Tensor
    threshold: Tensor
    children: Tensor
    roots: Tensor
    n_leaves: int
    vote_leaf: Tensor
    vote_target: Tensor
    vote_weight: Tensor


_IN_USE: WeakValueDictionary[Any, TreeTable] = WeakValueDictionary()


def decode_trees(node: Node) -> TreeTable:
    """Raises ValueError if the node is invalid. While a table is held, asking for it again costs nothing."""
    key = (node.op_type, *node.attributes.items())
    table = _IN_USE.get(key)
    if table is None:
        table = _IN_USE[key] = _decode(node)
    return table


def tree_labels(node: Node) -> Tensor:
    return read_keys(node, "classlabels_strings", "classlabels_int64s")


def count_targets(node: Node) -> int:
    """The table's `n_targets`, with the targets that are voted for checked against it."""
    if node.op_type == "TreeEnsembleClassifier":
        ids, count = read_list(node, "class_ids", INT64), tree_labels(node).size
        check_range("class_ids", ids, count, "class labels")
        return 1 if count == 2 and ids.size and ids.min() == ids.max() else count
    name = "leaf_targetids" if node.op_type == "TreeEnsemble" else "target_ids"
    ids = read_list(node, name, INT64)
    count = attribute_value(node, "n_targets", int(ids.max(initial=0)) + 1)
    if not 0 < count <= _MOST_TARGETS:
        raise ValueError(f"n_targets is {count}, and must be from 1 to {_MOST_TARGETS:,}")
    check_range(name, ids, count, "targets")
    return count


def count_features(node: Node) -> int:
    """The table's `width`, without the cost of decoding it."""
    feature = read_list(node, "nodes_featureids", INT64)
    if node.op_type != "TreeEnsemble" and feature.size:
        modes = attribute_value(node, "nodes_modes", ())
        check_lengths(nodes_featureids=feature, nodes_modes=modes)
        # A leaf's feature means nothing.
        if modes[feature.argmax()] == "LEAF":
            feature = feature[_named_modes(node) != _LEAF]
    return int(feature.max(initial=-1)) + 1


def _decode(node: Node) -> TreeTable:
    n_targets = count_targets(node)
    feature, missing = (read_list(node, f"nodes_{name}", INT64) for name in ("featureids", "missing_value_tracks_true"))
    if missing.size:
        check_lengths(nodes_featureids=feature, nodes_missing_value_tracks_true=missing)
    layout = _by_position(node, feature) if node.op_type == "TreeEnsemble" else _by_id(node, feature)
    if not layout.roots.size:
        raise ValueError("it has no trees")
    children, roots = layout.children, layout.roots
    levels = levels_of(children)
    height = heights_of(children, levels)
    kept: Any = slice(None)
    tree = sole_owners(children, roots, levels)
    if tree is None:
        kept, tree, children, roots = separate_trees(children, roots, levels)
    rows = layout.rows[kept]
    feature = feature[rows]
    check_range("nodes_featureids", feature, _ID_LIMIT, "features at most")
    member_start, members = _member_sets(node, layout.mode, kept)
    is_classifier = node.op_type == "TreeEnsembleClassifier"
    return TreeTable(
        feature=frozen(feature, np.int32),
        threshold=frozen(layout.threshold[kept]),
        mode=frozen(layout.mode[kept], np.uint8),
        true_child=frozen(children[0].astype(np.int32)),
        false_child=frozen(children[1].astype(np.int32)),
        missing_true=frozen(missing[rows] if missing.size else np.zeros(rows.size), bool),
        tree=frozen(tree, np.int32),
        height=frozen(height[kept]),
        member_start=frozen(member_start, np.int32),
        members=frozen(members),
        roots=frozen(roots, np.int32),
        n_leaves=layout.n_leaves,
        vote_leaf=frozen(layout.vote_leaf, np.int32),
        vote_target=frozen(np.minimum(layout.vote_target, n_targets - 1), np.int32),
        vote_weight=frozen(layout.vote_weight),
        n_targets=n_targets,
        aggregate="SUM" if is_classifier else read_choice(node, "aggregate_function", _AGGREGATES),
        width=count_features(node),
    )


def _by_position(node: Node, feature: Tensor) -> _Encoded:
    names = ("modes", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    lists = {f"nodes_{name}": read_list(node, f"nodes_{name}", INT64) for name in names}
    threshold, weight = read_list(node, "nodes_splits", FLOAT64), read_list(node, "leaf_weights", FLOAT64)
    target, roots = read_list(node, "leaf_targetids", INT64), read_list(node, "tree_roots", INT64)
    check_lengths(nodes_featureids=feature, nodes_splits=threshold, **lists)
    check_lengths(leaf_targetids=target, leaf_weights=weight)
    check_range("nodes_modes", lists["nodes_modes"], len(Mode), "modes")
    check_range("tree_roots", roots, feature.size, "nodes")
    children = np.empty((2, feature.size), INT64)
    for row, side in zip(children, ("true", "false"), strict=True):
        ids, is_leaf = lists[name := f"nodes_{side}nodeids"], lists[f"nodes_{side}leafs"] != 0
        check_range(name, ids[is_leaf], weight.size, "leaves")
        check_range(name, ids[~is_leaf], feature.size, "nodes")
        row[:] = np.where(is_leaf, ~ids, ids)
    rows, leaves = np.arange(feature.size), np.arange(weight.size)
    return _Encoded(rows, lists["nodes_modes"], threshold, children, roots, weight.size, leaves, target, weight)


def _by_id(node: Node, feature: Tensor) -> _Encoded:
    prefix = "class" if node.op_type == "TreeEnsembleClassifier" else "target"
    nodes = {f"nodes_{name}ids": read_list(node, f"nodes_{name}ids", INT64) for name in _ID_LISTS}
    votes = {f"{prefix}_{name}ids": read_list(node, f"{prefix}_{name}ids", INT64) for name in ("tree", "node", "")}
    mode, threshold = _named_modes(node), read_list(node, "nodes_values", FLOAT64)
    weight = read_list(node, f"{prefix}_weights", FLOAT64)
    check_lengths(nodes_featureids=feature, nodes_modes=mode, nodes_values=threshold, **nodes)
    check_lengths(**votes, **{f"{prefix}_weights": weight})
    (trees, ids, true_ids, false_ids), (vote_trees, vote_ids, target) = nodes.values(), votes.values()

    index = _NodeIndex(trees, ids)
    rows, leaf_rows = np.flatnonzero(mode != _LEAF), np.flatnonzero(mode == _LEAF)
    code = np.empty(mode.size, np.int32)
    code[rows], code[leaf_rows] = np.arange(rows.size), ~np.arange(leaf_rows.size)
    child_rows = np.stack([index.find(trees[rows], side[rows], "a branch leads to") for side in (true_ids, false_ids)])
    vote_leaf = ~code[index.find(vote_trees, vote_ids, "a vote is for")]
    # Old converters wrote votes for branches too. They go to a leaf that no row reaches.
    strays = vote_leaf < 0
    vote_leaf[strays] = leaf_rows.size
    n_leaves = leaf_rows.size + int(strays.any())
    roots = code[index.roots(child_rows)]
    return _Encoded(rows, mode[rows], threshold[rows], code[child_rows], roots, n_leaves, vote_leaf, target, weight)


def _named_modes(node: Node) -> Tensor:
    try:
        return np.frombuffer(bytes(map(_MODE_CODES.__getitem__, attribute_value(node, "nodes_modes", ()))), np.uint8)
    except KeyError as error:
        raise ValueError(f"nodes_modes holds the unknown mode {quoted(error.args[0])}") from None


class _NodeIndex:
    """Finds where a node stands in the nodes_* lists, from its tree id and node id."""

    def __init__(self, trees: Tensor, ids: Tensor) -> None:
        keys = self._keys_of(trees, ids)
        self._trees, self._order = trees, np.argsort(keys, kind="stable")
        # The spare last key matches nothing, and stops every search.
        self._keys = np.append(keys[self._order], np.iinfo(np.int64).max)
        for row in self._order[self._keys[1:] == self._keys[:-1]][:1]:
            raise ValueError(f"node {ids[row]} of tree {trees[row]} is listed more than once")

    @staticmethod
    def _keys_of(trees: Tensor, ids: Tensor) -> Tensor:
        check_range("a list of tree ids", trees, _ID_LIMIT, "ids at most")
        check_range("a list of node ids", ids, _ID_LIMIT, "ids at most")
        return (trees << 32) | ids

    def find(self, trees: Tensor, ids: Tensor, who: str) -> Tensor:
        keys = self._keys_of(trees, ids)
        places = np.searchsorted(self._keys, keys)
        for at in np.flatnonzero(self._keys[places] != keys)[:1]:
            raise ValueError(f"{who} node {ids[at]} of tree {trees[at]}, which is missing")
        return self._order[places]

    def roots(self, child_rows: Tensor) -> Tensor:
        """In each tree, the node with the lowest id of those that are no child."""
        is_child = np.zeros(self._order.size, bool)
        is_child[child_rows] = True
        free = self._order[~is_child[self._order]]
        if self._order.size and not free.size:
            raise ValueError("its trees have a cycle: every node is a child, so none is a root")
        return free[np.unique(self._trees[free], return_index=True)[1]]


def _member_sets(node: Node, mode: Tensor, kept: Any) -> tuple[Tensor, Tensor]:
    """The offsets and members of the branches `kept`."""
    values, has_set = read_list(node, "membership_values", FLOAT64), mode == Mode.MEMBER
    if values.size and not np.isnan(values[-1]):
        values = np.append(values, np.nan)
    ends = np.flatnonzero(np.isnan(values))
    if ends.size != has_set.sum() and (has_set.any() or values.size > ends.size):
        raise ValueError(f"membership_values holds {ends.size} sets, and {has_set.sum()} nodes test membership")
    starts, sizes = np.zeros((2, mode.size), INT64)
    if has_set.any():
        sizes[has_set] = np.diff(ends, prepend=-1) - 1
        starts[has_set] = ends - sizes[has_set]
    return np.append(0, np.cumsum(sizes[kept])), values[spans(starts[kept], sizes[kept])]


def spans(starts: Tensor, sizes: Tensor) -> Tensor:
    """The ranges that begin at `starts` and have `sizes`, end to end."""
    positions = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
    return positions + np.arange(positions.size)
