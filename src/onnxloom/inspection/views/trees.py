"""Forests as people read them: their sizes, and one tree as rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloom.errors import OnnxLoomError, printable
from onnxloom.forests.table import Mode, TreeTable, decode_trees, tree_labels
from onnxloom.graph.model import Graph, Node
from onnxloom.inspection.scopes import node_label
from onnxloom.inspection.views.view import is_forest
from onnxloom.kernels.registry import invalid_node
from onnxloom.reports import counted, exact_number, stored_number, unescaped

SIGNS = {Mode.LEQ: "<=", Mode.LT: "<", Mode.GTE: ">=", Mode.GT: ">", Mode.EQ: "==", Mode.NEQ: "!=", Mode.MEMBER: "in"}
# Past this depth the indentation stops growing, so that a degenerate tree prints in linear space.
_DEEPEST_INDENT = 60


@dataclass(frozen=True)
class ForestSize:
    """`depth` counts the splits on the longest path."""

    node: str
    operator: str
    trees: int
    depth: int
    splits: int
    leaves: int


def table_of(node: Node) -> TreeTable:
    try:
        return decode_trees(node)
    except ValueError as error:
        raise invalid_node(node, error) from None


def forests_in(graph: Graph) -> list[Node]:
    return [node for inner in graph.walk() for node in inner.nodes if is_forest(node)]


def forest_size(node: Node) -> ForestSize:
    table = table_of(node)
    reached = np.concatenate([table.roots, table.true_child, table.false_child])
    leaves = np.count_nonzero(np.bincount(~reached[reached < 0]))
    depth = int(table.height.max(initial=0))
    return ForestSize(node_label(node), node.op_type, table.roots.size, depth, table.feature.size, int(leaves))


def find_tree(graph: Graph, index: int) -> tuple[Node, int]:
    """The node that holds the model's tree `index`, and the tree's place in that node."""
    first = 0
    for node in forests_in(graph):
        count = table_of(node).roots.size
        if first <= index < first + count:
            return node, index - first
        first += count
    held = f"{counted(first, 'tree')}, numbered from 0" if first else "no trees"
    raise OnnxLoomError(f"There is no tree {index}: the model has {held}.")


class Rules:
    """The trees of one node as nested if and else."""

    def __init__(self, node: Node) -> None:
        table = self._table = table_of(node)
        self.n_trees = table.roots.size
        self._source, self._targets = printable(node.inputs[0] if node.inputs else "x"), _target_names(node, table)
        self._order = np.argsort(table.vote_leaf, kind="stable")
        self._starts = np.searchsorted(table.vote_leaf, np.arange(table.n_leaves + 1), sorter=self._order)

    def lines(self, tree: int) -> Iterator[str]:
        """A branch that several paths share is printed once."""
        table, seen = self._table, set[int]()
        pending: list[tuple[int, int | None]] = [(0, int(table.roots[tree]))]
        while pending:
            depth, code = pending.pop()
            indent = "  " * min(depth, _DEEPEST_INDENT)
            if code is None:
                yield f"{indent}else:"
            elif code < 0:
                yield indent + self._votes(~code)
            elif code in seen:
                yield f"{indent}as at split {code}"
            else:
                seen.add(code)
                yield f"{indent}if {_condition(table, code, self._source)}:  # split {code}"
                pending += [
                    (depth + 1, int(table.false_child[code])),
                    (depth, None),
                    (depth + 1, int(table.true_child[code])),
                ]

    def _votes(self, leaf: int) -> str:
        votes = self._order[self._starts[leaf] : self._starts[leaf + 1]]
        pairs = zip(self._table.vote_target[votes].tolist(), self._table.vote_weight[votes].tolist(), strict=True)
        return ", ".join(self._targets[target] + stored_number(weight) for target, weight in pairs) or "no vote"


def _target_names(node: Node, table: TreeTable) -> Sequence[str]:
    if node.op_type == "TreeEnsembleClassifier":
        # With one score for two classes, it is the second one's.
        return [unescaped(f"class {label!r}: ") for label in tree_labels(node)[-table.n_targets :].tolist()]
    voted = int(table.vote_target.max(initial=0)) + 1
    return [f"target {index}: " for index in range(voted)] if table.n_targets > 1 else [""]


def _condition(table: TreeTable, branch: int, source: str) -> str:
    mode = Mode(table.mode[branch])
    if mode == Mode.MEMBER:
        members = table.members[table.member_start[branch] : table.member_start[branch + 1]]
        operand = f"{{{', '.join(map(stored_number, members.tolist()))}}}"
    else:
        operand = exact_number(table.threshold[branch].item())
    missing = " or is NaN" if table.missing_true[branch] else ""
    return f"{source}[{table.feature[branch]}] {SIGNS[mode]} {operand}{missing}"
