"""LinearRegressor and LinearClassifier."""

from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.linear import decode_linear
from onnxloom.opset.ml_attributes import score_dtype
from onnxloom.shapes.context import Context
from onnxloom.shapes.ml.scores import predictions, rows_and_columns
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("LinearRegressor", "LinearClassifier", domain=ML)
def linear_model(x: ShapeResult, *, node: Node, context: Context) -> tuple[ShapeResult, ...]:
    table, (rows, columns) = decode_linear(node), rows_and_columns(x)
    (targets, width), labels = table.coefficients.shape, table.head.labels
    context.equal(columns, width)
    return predictions(rows, targets if labels is None else labels.size, score_dtype(node), labels)
