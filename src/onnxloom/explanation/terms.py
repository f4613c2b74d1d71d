"""Writes what is explained as a sum of forests and of functions of one column each, if it is such a sum.

Shapley values are linear, so those of the terms add up. The sweep goes back from the target through linear nodes, with
a matrix for each value: the weight of each of its elements in each output.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from onnxloom.explanation.owners import NOBODY, SEVERAL, Probe
from onnxloom.forests.table import TREE_OPERATORS, TreeTable, decode_trees
from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.linear import decode_linear
from onnxloom.kernels.ml.scores import ScoreHead
from onnxloom.kernels.ml.svm import SvmTable, decode_svm
from onnxloom.kernels.ml.trees import tree_head
from onnxloom.opset.ml_attributes import FLOAT64, read_list
from onnxloom.opset.schemas import attribute_value
from onnxloom.values import Tensor, is_float


class NotAdditiveError(Exception):
    """Its text says what mixes the columns."""


class Separate(NamedTuple):
    """Some `elements` of the rows of a value, each a function of one of `players`, and their weights."""

    name: str
    elements: Tensor
    players: Tensor
    weights: Tensor


class Forest(NamedTuple):
    """It reads the value `name`, whose columns belong to `players`."""

    name: str
    players: Tensor
    table: TreeTable
    mixing: Tensor


def find_terms(
    probe: Probe, name: str, mixing: Tensor, has_rows: Callable[[str], bool]
) -> tuple[list[Separate], list[Forest]]:
    """`has_rows` tells the values whose first axis is that of the rows. Raises NotAdditiveError."""
    separate, forests, waiting = list[Separate](), list[Forest](), {name: mixing}

    def settle(name: str) -> Tensor | None:
        """Takes the elements that have one owner as terms, and gives the weights of the rest."""
        weights, owners = waiting.pop(name, None), probe.owners.get(name)
        if weights is None or owners is None:
            return None
        owners = owners.reshape(-1)
        done = (owners == NOBODY) | ((owners != SEVERAL) & has_rows(name))
        if (elements := np.flatnonzero(done & (owners >= 0) & weights.any(axis=1))).size:
            separate.append(Separate(name, elements, owners[elements], weights[elements]))
        rest = np.where(done[:, None], 0, weights)
        return rest if rest.any() else None

    for node in reversed(probe.graph.nodes):
        for position, output in enumerate(node.outputs):
            if (weights := settle(output)) is None:
                continue
            if node.is_op(*TREE_OPERATORS, domain=ML) and position == len(node.outputs) - 1:
                forests.append(_forest(probe, node, weights, has_rows))
                continue
            for source, share in _passed_back(probe, node, position, weights):
                waiting[source] = waiting.get(source, 0) + share
    for source in list(waiting):
        settle(source)
    return separate, forests


def _forest(probe: Probe, node: Node, weights: Tensor, has_rows: Callable[[str], bool]) -> Forest:
    table, source = decode_trees(node), node.inputs[0]
    owners = probe.owners[source].reshape(-1)
    if table.aggregate not in ("SUM", "AVERAGE"):
        raise NotAdditiveError(f"the {node} takes the {table.aggregate} of its trees")
    if (owners[table.feature] == SEVERAL).any() or not has_rows(source) or owners.size != probe[source].shape[-1]:
        raise NotAdditiveError(f"the {node} tests a feature that is made of several columns")
    # All rows agree on a constant feature, so any player can have it.
    return Forest(source, np.maximum(owners, 0), table, _before_head(node, tree_head(node), weights))


def _before_head(node: Node, head: ScoreHead, weights: Tensor) -> Tensor:
    if head.transform != "NONE":
        raise NotAdditiveError(f"the {node} ends in {head.transform}")
    return weights if head.pair_total is None else weights[1:] - weights[:1]


def _passed_back(probe: Probe, node: Node, position: int, weights: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The weights of the node's inputs, from those of one output."""
    varying, result = [name for name in node.reads if name in probe.owners], probe[node.outputs[position]]
    if probe.of_empty.keys() & node.reads:
        raise NotAdditiveError(f"the sizes at the {node} depend on the row's values")
    if not all(isinstance(probe[name], np.ndarray) for name in varying) or not is_float(result.dtype):
        raise NotAdditiveError(f"the {node} mixes several columns")
    for name in dict.fromkeys(varying):
        size = probe[name].size
        places = np.arange(size).reshape(probe[name].shape)
        if (moved := probe.moved(node, {name: places})) is not None:
            yield name, _gathered(weights, moved[position], size)
        elif (slope := _slope(probe, node, name)) is not None:
            scaled = weights * np.broadcast_to(slope, result.shape).reshape(-1, 1)
            yield name, _gathered(scaled, np.broadcast_to(places, result.shape), size)
        elif node.is_op("ReduceSum", "ReduceMean") and (axes := probe.reduced_axes(node)) is not None:
            sums = np.arange(result.size).reshape(places.sum(axes, keepdims=True).shape)
            share = result.size / size if node.op_type == "ReduceMean" else 1
            yield name, weights[np.broadcast_to(sums, places.shape).reshape(-1)] * share
        elif varying == [node.inputs[0]] and position == len(node.outputs) - 1:
            yield name, _through_product(probe, node, weights)
        else:
            raise NotAdditiveError(f"the {node} mixes several columns")


def _gathered(weights: Tensor, sources: Tensor, size: int) -> Tensor:
    # The spare last row takes what comes from nobody.
    found = np.zeros((size + 1, weights.shape[1]))
    np.add.at(found, sources.reshape(-1), weights)
    return found[:-1]


def _slope(probe: Probe, node: Node, name: str) -> Tensor | float | None:
    """That of an element-wise node in its input `name`, if it is constant."""
    count, others = node.inputs.count(name), [other for other in node.inputs if other != name]
    if node.is_op("Add", "Sum", "Mean", "Cast", "Neg"):
        return count * {"Mean": 1 / len(node.inputs), "Neg": -1}.get(node.op_type, 1)
    if node.is_op("CastLike", "Dropout") and len(node.inputs) < 3:
        return float(node.inputs[0] == name)
    if node.is_op("Sub"):
        return (node.inputs[0] == name) - (node.inputs[1] == name)
    if node.is_op("Scaler", domain=ML):
        scale = read_list(node, "scale", FLOAT64)
        return scale if scale.size else 1
    if node.is_op("Mul", "Div") and others and others[0] not in probe.owners:
        other = probe[others[0]].astype(np.float64)
        return other if node.op_type == "Mul" else 1 / other if node.inputs[0] == name and other.all() else None
    return None


def _through_product(probe: Probe, node: Node, weights: Tensor) -> Tensor:
    """For a node that multiplies the rows of its first input by a constant matrix."""
    if node.is_op("LinearRegressor", "LinearClassifier", domain=ML) and probe[node.inputs[0]].size:
        table = decode_linear(node)
        matrix, weights = table.coefficients.T, _before_head(node, table.head, weights)
    elif node.is_op("SVMRegressor", "SVMClassifier", domain=ML) and _is_linear(svm := decode_svm(node)):
        matrix = svm.weights if svm.vectors is None else svm.vectors.T.astype(np.float64) @ svm.weights
        weights = _before_head(node, svm.head, weights)
    elif node.is_op("MatMul") and probe[node.inputs[1]].ndim <= 2:
        matrix = probe[node.inputs[1]].reshape(len(probe[node.inputs[1]]), -1)
    elif node.is_op("Gemm") and not attribute_value(node, "transA"):
        matrix = probe[node.inputs[1]].astype(np.float64) * attribute_value(node, "alpha")
        matrix = matrix.T if attribute_value(node, "transB") else matrix
    else:
        raise NotAdditiveError(f"the {node} mixes several columns")
    stacked = weights.reshape(-1, matrix.shape[1], weights.shape[1])
    return (matrix.astype(np.float64) @ stacked).reshape(-1, weights.shape[1])


def _is_linear(svm: SvmTable) -> bool:
    return (svm.vectors is None or svm.kernel == "LINEAR") and not svm.one_class and not svm.prob_a.size
