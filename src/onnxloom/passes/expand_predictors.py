"""Linear models, support vector machines, tree ensembles and CDist as standard operators."""

import numpy as np

from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.ml.linear import decode_linear
from onnxloom.kernels.ml.svm import SvmTable, decode_svm
from onnxloom.kernels.ml.trees import base_positions, tree_dtype, tree_head
from onnxloom.opset.ml_attributes import FLOAT32, FLOAT64, score_dtype
from onnxloom.passes.expand_distances import differences
from onnxloom.passes.expansion import Expansion

# Higher powers of a polynomial kernel use Pow, and lower ones Mul.
_HIGHEST_PRODUCT = 8


def linear_model(e: Expansion) -> tuple[str, ...]:
    table = decode_linear(e.node)
    positions = np.arange(table.coefficients.size).reshape(table.coefficients.shape).T
    z = e.op("MatMul", e.rows(len(positions)), e.weight("coefficients", positions))
    if table.intercepts.size:
        z = e.op("Add", z, e.weight("intercepts"))
    return e.finish(table.head, e.result(z), score_dtype(e.node))


def tree_ensemble(e: Expansion) -> tuple[str, ...]:
    head, dtype = tree_head(e.node), tree_dtype(e.node, e.input_dtype())
    z = e.tree_scores(e.builder, e.node, e.rows(dtype=e.input_dtype()))
    if head.base is not None:
        z = e.op("Add", z, e.weight("base_values", base_positions(e.node), FLOAT64))
    wide = np.promote_types(dtype, FLOAT32)
    *label, scores = e.finish(head, e.cast(z, FLOAT64, wide), wide)
    return *label, e.cast(scores, wide, dtype)


def support_vector_machine(e: Expansion) -> tuple[str, ...]:
    table = decode_svm(e.node)
    z, votes = e.op("Add", _weighted_similarities(e, table, e.rows(table.width)), e.weight("rho")), None
    if table.one_class:
        z = e.op("Where", e.op("Greater", z, e.number(0)), e.number(1), e.number(-1))
    if table.class_sizes.size:
        wins = e.op("Cast", e.op("Greater", z, e.number(0)), to=code_of(e.dtype))
        votes = e.op("Add", e.op("MatMul", wins, e.number(table.ballots[0])), e.number(table.ballots[1]))
    if table.prob_a.size:
        chances = e.op("Sigmoid", e.op("Sub", e.op("Mul", z, e.number(-table.prob_a)), e.number(table.prob_b)))
        z = e.foreign_op("PairwiseCoupling", chances, PRIVATE, 1, classes=table.class_sizes.size)
    return e.finish(table.head, e.result(z), score_dtype(e.node), votes)


def _weighted_similarities(e: Expansion, table: SvmTable, x: str) -> str:
    if table.vectors is not None and table.kernel == "LINEAR" and e.supply_weight is None:
        return e.op("MatMul", x, e.number(table.vectors.T @ table.weights))
    return e.op("MatMul", _similarities(e, table, x), e.weight("coefficients", table.weight_positions))


def _similarities(e: Expansion, table: SvmTable, x: str) -> str:
    if table.vectors is None:
        return x
    if table.kernel == "RBF":
        squares = e.reduce("ReduceSumSquare", differences(e, x, e.number(table.vectors)), 2, keepdims=0)
        return e.op("Exp", e.op("Mul", squares, e.number(-table.gamma)))
    products = e.op("MatMul", x, e.number(table.vectors.T))
    if table.kernel == "LINEAR":
        return products
    power = shifted = e.op("Add", e.op("Mul", products, e.number(table.gamma)), e.number(table.coef0))
    if table.kernel == "SIGMOID":
        return e.op("Tanh", shifted)
    if table.degree not in range(1, _HIGHEST_PRODUCT + 1):
        return e.op("Pow", shifted, e.number(table.degree))
    for _ in range(int(table.degree) - 1):
        power = e.op("Mul", power, shifted)
    return power
