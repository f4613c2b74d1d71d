"""Classification losses."""

from onnxloom.shapes.context import Context
from onnxloom.shapes.layout import channels_first, require_shape
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(
    x: ShapeResult, labels: ShapeResult, weights: ShapeResult | None = None, *, reduction: str, context: Context
) -> tuple[ShapeResult, ShapeResult]:
    each = labels.shape
    if x.shape is not None:
        batch, classes, sizes = channels_first(x)
        each = (batch, *sizes)
        require_shape(context, labels, *each)
        require_shape(context, weights, classes)
    return x.like(each if reduction == "none" else ()), x
