"""What the rules of regressors and classifiers share."""

from onnxloom.dims import Size
from onnxloom.graph.model import PRIVATE
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import UNKNOWN, ShapeResult
from onnxloom.values import DType, Tensor


def rows_and_columns(x: ShapeResult) -> tuple[Size, Size]:
    """Of a matrix, or of a vector taken as one row."""
    if x.shape is None:
        return UNKNOWN, UNKNOWN
    if x.rank not in (1, 2):
        raise ValueError("it takes a matrix, or one row")
    return x.dims[0] if x.rank == 2 else 1, x.dims[-1]


def predictions(rows: Size, n_scores: int, dtype: DType | None, labels: Tensor | None) -> tuple[ShapeResult, ...]:
    """The scores, after the label if there are `labels`."""
    scores = ShapeResult.tensor(dtype, (rows, n_scores))
    return (scores,) if labels is None else (ShapeResult.tensor(labels.dtype, (rows,)), scores)


@rule("Probit", domain=PRIVATE)
def probit(z: ShapeResult) -> ShapeResult:
    return z
