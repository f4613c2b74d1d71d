"""SVMRegressor, SVMClassifier and the coupling of pairwise probabilities."""

from onnxloom.graph.model import ML, PRIVATE, Node
from onnxloom.kernels.ml.svm import decode_svm
from onnxloom.opset.ml_attributes import score_dtype
from onnxloom.shapes.context import Context
from onnxloom.shapes.ml.scores import predictions, rows_and_columns
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("SVMRegressor", "SVMClassifier", domain=ML)
def support_vector_machine(x: ShapeResult, *, node: Node, context: Context) -> tuple[ShapeResult, ...]:
    table, (rows, columns) = decode_svm(node), rows_and_columns(x)
    context.equal(columns, table.width)
    return predictions(rows, table.n_scores, score_dtype(node), table.head.labels)


@rule("PairwiseCoupling", domain=PRIVATE)
def couple_pairs(wins: ShapeResult, *, classes: int, context: Context) -> ShapeResult:
    rows, pairs = rows_and_columns(wins)
    context.equal(pairs, classes * (classes - 1) // 2)
    return wins.like((rows, classes))
