"""com.microsoft's CDist."""

from onnxloom.graph.model import MICROSOFT
from onnxloom.shapes.context import Context
from onnxloom.shapes.ml.scores import rows_and_columns
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("CDist", domain=MICROSOFT)
def pairwise_distances(a: ShapeResult, b: ShapeResult, *, context: Context) -> ShapeResult:
    if any(x.shape is not None and x.rank != 2 for x in (a, b)):
        raise ValueError("it takes two matrices")
    (rows, width), (points, other_width) = rows_and_columns(a), rows_and_columns(b)
    context.equal(width, other_width)
    return a.like((rows, points))
