"""Linear models, support vector machines and tree ensembles."""

from dataclasses import replace

import numpy as np

from onnxloom.composites.ml.distances import differences
from onnxloom.composites.ml.operands import (
    Trained,
    as_rows,
    element_type,
    features,
    foreign_op,
    numbers,
    weight,
    working,
)
from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.values import Var, concat, where
from onnxloom.forests.table import TREE_OPERATORS
from onnxloom.graph.model import ML, PRIVATE, Node
from onnxloom.kernels.ml.linear import decode_linear
from onnxloom.kernels.ml.scores import ZERO_SCORE, ScoreHead
from onnxloom.kernels.ml.svm import SvmTable, decode_svm
from onnxloom.kernels.ml.trees import base_positions, tree_dtype, tree_head
from onnxloom.opset.ml_attributes import FLOAT32, FLOAT64, score_dtype

# Higher powers of a polynomial kernel use Pow, and lower ones Mul.
_HIGHEST_PRODUCT = 8


@composite("LinearClassifier", "LinearRegressor", domain=ML)
def linear_model(x: Var, *, node: Node, trained: Trained) -> Outputs:
    table, rows = decode_linear(node), as_rows(working(x, node))
    positions = np.arange(table.coefficients.size).reshape(table.coefficients.shape).T
    z = rows @ weight(node, "coefficients", rows, trained, positions)
    if table.intercepts.size:
        z = z + weight(node, "intercepts", z, trained)
    return _finished(table.head, z.cast(score_dtype(node)))


@composite(*TREE_OPERATORS, domain=ML)
def tree_ensemble(x: Var, *, node: Node, trained: Trained) -> Outputs:
    head, dtype = tree_head(node), tree_dtype(node, element_type(x))
    z = _raw_scores(as_rows(features(x, element_type(x))), node)
    if head.base is not None:
        z = z + weight(node, "base_values", z, trained, base_positions(node))
    *label, scores = _finished(head, z.cast(np.promote_types(dtype, FLOAT32)))
    return *label, scores.cast(dtype)


def _raw_scores(rows: Var, node: Node) -> Var:
    """In the private domain, a tree ensemble gives its scores in float64, with no base values and no transform."""
    tape, name = rows.tape, rows.tape.names.fresh("scores")
    tape.add(replace(node, domain=PRIVATE, inputs=(rows.name,), outputs=(name,)))
    tape.facts.declare(name, FLOAT64, (rows.shape[0], None))
    return tape.var(name)


@composite("SVMClassifier", "SVMRegressor", domain=ML)
def support_vector_machine(x: Var, *, node: Node, trained: Trained) -> Outputs:
    table, rows = decode_svm(node), as_rows(working(x, node))
    if table.vectors is not None and table.kernel == "LINEAR" and not trained:
        z = rows @ numbers(table.vectors.T @ table.weights, rows)
    else:
        z = _similarities(table, rows) @ weight(node, "coefficients", rows, trained, table.weight_positions)
    z = z + weight(node, "rho", z, trained)
    if table.one_class:
        z = where(z > 0, z.like(1), -1)
    votes = None
    if table.class_sizes.size:
        votes = (z > 0).cast_like(z) @ numbers(table.ballots[0], z) + numbers(table.ballots[1], z)
    if table.prob_a.size:
        chances = (z * numbers(-table.prob_a, z) - numbers(table.prob_b, z)).op("Sigmoid")
        z = foreign_op(chances, "PairwiseCoupling", PRIVATE, classes=table.class_sizes.size)
    return _finished(table.head, z.cast(score_dtype(node)), votes)


def _similarities(table: SvmTable, x: Var) -> Var:
    if table.vectors is None:
        return x
    if table.kernel == "RBF":
        squares = differences(x, numbers(table.vectors, x)).reduce("ReduceSumSquare", [2])
        return squares.op("Mul", -table.gamma).op("Exp")
    products = x @ numbers(table.vectors.T, x)
    if table.kernel == "LINEAR":
        return products
    power = shifted = products.op("Mul", table.gamma).op("Add", table.coef0)
    if table.kernel == "SIGMOID":
        return shifted.op("Tanh")
    if table.degree not in range(1, _HIGHEST_PRODUCT + 1):
        return shifted.op("Pow", table.degree)
    for _ in range(int(table.degree) - 1):
        power = power * shifted
    return power


def _finished(head: ScoreHead, z: Var, ranking: Var | None = None) -> tuple[Var, ...]:
    """As `ScoreHead.finish`, for scores `z` that have their base values."""
    if head.pair_total is not None:
        z = concat([head.pair_total - z if head.pair_total else -z, z], axis=1)
    scores = _transformed(head.transform, z)
    if head.labels is None:
        return (scores,)
    best = (ranking or z).op("ArgMax", axis=1, keepdims=0)
    return z.tape.constant(head.labels, head.labels.dtype).op("Gather", best), scores


def _transformed(transform: str, z: Var) -> Var:
    if transform == "NONE":
        return z
    if transform == "LOGISTIC":
        return z.op("Sigmoid")
    if transform == "SOFTMAX":
        return z.op("Softmax", axis=1)
    if transform == "PROBIT":
        return foreign_op(z, "Probit", PRIVATE)
    is_zero = z.op("Abs").op("LessOrEqual", ZERO_SCORE)
    masked = where(is_zero, float(np.finfo(element_type(z)).min), z)
    return where(is_zero, 0, masked.op("Softmax", axis=1))
