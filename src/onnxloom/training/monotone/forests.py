"""The forests that a model's scores rise with, and what their leaves say of each feature."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

import numpy as np

from onnxloom.errors import quoted
from onnxloom.forests.table import TREE_OPERATORS, decode_trees, tree_labels
from onnxloom.graph.model import ML, Graph, Node
from onnxloom.opset.traits import Trait, data_inputs, has_trait
from onnxloom.training.errors import TrainingError
from onnxloom.training.loss.trees import LEAF_ATTRIBUTES
from onnxloom.training.model.flow import downstream
from onnxloom.training.model.outputs import constant_value
from onnxloom.training.model.storage import lifted_attributes
from onnxloom.training.monotone.regions import Regions
from onnxloom.values import Tensor

# A step smaller than this share of the largest leaf is rounding.
_ROUNDING = 1e-6


class MonotoneForest:
    """`weight` names its leaf values, if they are trained."""

    def __init__(self, node: Node, weight: str | None) -> None:
        self.node, self.weight, self.table = node, weight, decode_trees(node)
        # Of two classes, the second's score is the one that is to rise or fall.
        is_pair = node.op_type == "TreeEnsembleClassifier" and tree_labels(node).size == self.table.n_targets == 2
        self.target_signs = np.array([-1, 1]) if is_pair else np.ones(self.table.n_targets, int)

    @cached_property
    def regions(self) -> Regions:
        return Regions(self.table)

    @cached_property
    def directions(self) -> Tensor:
        """For each feature, 1 if every tree of the model as it was given rises with it, -1 if all fall, and else 0."""
        rises, falls = self._moves
        return rises.astype(int) - falls

    def follows(self, directions: Tensor) -> bool:
        """Whether no tree of the model as it was given goes against these."""
        rises, falls = self._moves
        return not (falls[directions > 0].any() or rises[directions < 0].any())

    @cached_property
    def _moves(self) -> tuple[Tensor, Tensor]:
        """For each feature, whether a tree rises with it somewhere, and whether one falls."""
        values = self._leaf_values(self.table.vote_weight)
        rises, falls = np.zeros((2, self.table.width), bool)
        (least, most), rounding = self.regions.extremes(values), _ROUNDING * np.abs(values).max()
        rises[self.regions.categorical] = falls[self.regions.categorical] = True

        def may_be_news(feature: Tensor, below: Tensor, above: Tensor) -> Tensor:
            may_rise = (most[above] - least[below] > rounding).any(axis=1)
            may_fall = (most[below] - least[above] > rounding).any(axis=1)
            return (may_rise & ~rises[feature]) | (may_fall & ~falls[feature])

        for feature, below, above in self.regions.neighbours(may_be_news, through_missing=False):
            steps = values[above] - values[below]
            rises[feature[(steps > rounding).any(axis=1)]] = True
            falls[feature[(steps < -rounding).any(axis=1)]] = True
        return rises, falls

    def rows_against(self, x: Tensor, feature: int, direction: int, votes: Tensor) -> int:
        """For how many rows of `x` a score moves against `direction` somewhere along the feature."""
        values = direction * self._leaf_values(votes.reshape(-1))
        falls = np.max([self.regions.largest_falls(x, feature, column) for column in values.T], axis=0)
        return int((falls > _ROUNDING * np.abs(values).max()).sum())

    def _leaf_values(self, votes: Tensor) -> Tensor:
        values = np.zeros((self.table.n_leaves, self.table.n_targets))
        np.add.at(values, (self.table.vote_leaf, self.table.vote_target), votes)
        return values * self.target_signs


def trained_forests(graph: Graph, homes: Mapping[str, str]) -> list[MonotoneForest]:
    """Those whose leaves are among the lifted weights, whatever follows them."""
    names = {home: name for name, home in homes.items()}
    nodes = (node for node in graph.nodes if node.is_op(*TREE_OPERATORS, domain=ML))
    return [MonotoneForest(node, weight) for node in nodes if (weight := _leaves_of(node, names))]


def _leaves_of(node: Node, names: Mapping[str, str]) -> str | None:
    lifted = lifted_attributes(node)
    return next((names[lifted[key]] for key in LEAF_ATTRIBUTES if key in lifted), None)


def forests_behind(graph: Graph, scores: str, homes: Mapping[str, str]) -> list[MonotoneForest]:
    """Refuses a graph in which the data reaches `scores` in any other way. `homes` are the lifted weights'."""
    names = {home: name for name, home in homes.items()}
    data, trained = downstream(graph.nodes, graph.input_names), downstream(graph.nodes, names)
    forests, pending, seen = [], [scores], {scores}
    while pending:
        node = graph.producers.get(name := pending.pop())
        if node is None:
            raise TrainingError(f"monotone is for forests, and {quoted(name)} reaches the output past any forest.")
        if node.is_op(*TREE_OPERATORS, domain=ML) and name == node.outputs[-1]:
            forests.append(MonotoneForest(node, _leaves_of(node, names)))
            continue
        fresh = [source for source in dict.fromkeys(_rising_inputs(graph, node, data, trained)) if source not in seen]
        seen.update(fresh)
        pending += fresh
    return forests


def _rising_inputs(graph: Graph, node: Node, data: Collection[str], trained: Collection[str]) -> Iterator[str]:
    def is_positive(name: str) -> bool:
        value = None if name in trained else constant_value(graph, name)
        return value is not None and bool((value > 0).all())

    if has_trait(node, Trait.RISES) or (node.is_op("Mul") and any(map(is_positive, node.inputs))):
        yield from (name for name in data_inputs(node) if name in data)
    elif (node.is_op("Div") and is_positive(node.inputs[1])) or (node.is_op("Sub") and node.inputs[1] not in data):
        yield node.inputs[0]
    else:
        raise TrainingError(f"monotone is for outputs that rise with the scores of forests, and the {node} may not.")
