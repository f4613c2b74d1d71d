"""Softmax, LogSoftmax and Hardmax."""

from onnxloom.opset.axes import positive_axis
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: ShapeResult, *, axis: int, opset: int) -> ShapeResult:
    if opset >= 13 or axis != x.rank:
        positive_axis(axis, x.rank)
    return x
