"""Finds the raw scores behind a classifier's probabilities, so that the loss never takes the log of a rounded 0."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxloom.graph.builder import GraphBuilder
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import PRIVATE, Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.traits import Trait, has_trait
from onnxloom.training.loss.svm import pair_logits
from onnxloom.training.model.outputs import constant_value
from onnxloom.values import Tensor

_RESHAPES = Trait.RESHAPES.value
_MOST_LEVELS = 12


class Logits(NamedTuple):
    """`link` is "softmax", "sigmoid" or "exp": what makes probabilities of the value `name`."""

    name: str
    link: str


def find_logits(graph: Graph, scores: str, builder: GraphBuilder) -> Logits | None:
    """None if `scores` is not seen to be probabilities. New nodes go to `builder`."""
    return _LogitSearch(graph, builder).behind(scores, _MOST_LEVELS)


def find_log_means(graph: Graph, means: str, builder: GraphBuilder) -> str | None:
    """What the Exp that gives `means` reads, if one does."""
    return _LogitSearch(graph, builder).exponent_of(means)


def are_probabilities(scores: Tensor) -> bool:
    """Whether each row is a distribution over several classes, however the graph made it one."""
    rows = scores.reshape(len(scores), -1).astype(np.float64)
    rows = rows[np.isfinite(rows).all(axis=1)]
    return bool(rows[:, 1:].size and (rows >= -1e-6).all() and np.allclose(rows.sum(axis=1), 1, atol=1e-3))


class _LogitSearch:
    def __init__(self, graph: Graph, builder: GraphBuilder) -> None:
        self._graph, self._builder = graph, builder

    def behind(self, name: str, levels: int) -> Logits | None:
        node = self._producer(name)
        if node is None or not levels:
            return None
        first = node.inputs[0] if node.inputs else ""
        if node.is_op("Sigmoid"):
            return Logits(first, "sigmoid")
        if node.is_op("Reciprocal") and (exponent := self._exponent_beside_one(first)):
            return Logits(self._builder.op("Neg", exponent), "sigmoid")
        if node.is_op("Softmax") and attribute_value(node, "axis") != 0:
            return Logits(first, "softmax")
        if node.is_op("Exp") and self._is_log_softmax(first):
            return Logits(first, "softmax")
        if node.is_op("PairwiseCoupling", domain=PRIVATE) and (pairs := self.behind(first, levels - 1)):
            return Logits(pair_logits(self._builder, pairs.name, attribute_value(node, "classes")), "exp")
        if shares := self._divided_by_row_sums(node):
            if (powers := self._producer(shares)) and powers.is_op("Exp"):
                return Logits(powers.inputs[0], "softmax")
            return self.behind(shares, levels - 1)
        if node.is_op("Sub") and self._is_one(first):
            other = self.behind(node.inputs[1], levels - 1)
            return Logits(self._builder.op("Neg", other.name), "sigmoid") if other and other.link == "sigmoid" else None
        if node.is_op("Concat", "Slice", "Gather", *_RESHAPES) or node.op_type == "ArrayFeatureExtractor":
            return self._rearranged(node, levels - 1)
        return None

    def exponent_of(self, name: str) -> str | None:
        node = self._producer(name, _RESHAPES)
        return node.inputs[0] if node and node.is_op("Exp") else None

    def _rearranged(self, node: Node, levels: int) -> Logits | None:
        """Moving probabilities about is moving their logits about."""
        count = len(node.inputs) if node.is_op("Concat") else 1
        parts = [found for name in node.inputs[:count] if (found := self.behind(name, levels))]
        if len(parts) < count or not (node.op_type in _RESHAPES or all(part.link == "sigmoid" for part in parts)):
            return None
        # Casts were stepped over, so the parts may differ in type.
        names = [self._builder.op("Cast", p.name, to=code_of(np.float32)) if count > 1 else p.name for p in parts]
        moved = self._builder.names.fresh("logits")
        inputs = (*names, *node.inputs[count:])
        self._builder.nodes.append(replace(node, inputs=inputs, outputs=(moved,)))
        return Logits(moved, parts[0].link)

    def _producer(self, name: str, through: Collection[str] = ()) -> Node | None:
        """The node that computes `name`, past those that change nothing."""
        while node := self._graph.producers.get(name):
            is_unit_product = node.is_op("Mul") and self._is_one(node.inputs[1])
            if has_trait(node, Trait.COPIES) or node.is_op(*through) or is_unit_product:
                name = node.inputs[0]
            else:
                break
        return node

    def _is_one(self, name: str) -> bool:
        value = constant_value(self._graph, name)
        return value is not None and bool((value == 1).all())

    def _is_log_softmax(self, name: str) -> bool:
        node = self._producer(name)
        total = self._producer(node.inputs[1], _RESHAPES) if node and node.is_op("Sub") else None
        return bool((node and node.is_op("LogSoftmax")) or (total and total.is_op("ReduceLogSumExp")))

    def _exponent_beside_one(self, name: str) -> str | None:
        """The `z` of `exp(z) + 1`."""
        node = self._producer(name)
        for power, one in (node.inputs, node.inputs[::-1]) if node and node.is_op("Add") else ():
            if (powers := self._producer(power)) and powers.is_op("Exp") and self._is_one(one):
                return powers.inputs[0]
        return None

    def _divided_by_row_sums(self, node: Node) -> str | None:
        """The value that `node` scales so that its rows sum to 1."""
        if node.op_type == "Normalizer":
            return node.inputs[0] if attribute_value(node, "norm") == "L1" else None
        if not node.is_op("Div"):
            return None
        shares, sums = map(self._unguarded, node.inputs)
        total = self._producer(sums, _RESHAPES)
        return shares if total and total.is_op("ReduceSum") and total.inputs[0] == shares else None

    def _unguarded(self, name: str) -> str:
        """skl2onnx adds to both sides of a division a term that is zero unless the divisor is."""
        node = self._producer(name)
        guard = self._producer(node.inputs[1], ("Mul",)) if node and node.is_op("Add") else None
        return node.inputs[0] if node and guard and guard.is_op("Not") else name
