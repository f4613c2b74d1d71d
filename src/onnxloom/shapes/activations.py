"""Activation functions."""

from onnxloom.shapes.context import Context
from onnxloom.shapes.elementwise import unary
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult

rule("Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "Gelu", "Shrink")(unary)
rule("Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Softplus", "Softsign", "Mish")(unary)


@rule("PRelu")
def prelu(x: ShapeResult, slope: ShapeResult, *, opset: int, context: Context) -> ShapeResult:
    # Before opset 7, a slope may also be one value a channel.
    if opset >= 7 and x.shape is not None and slope.shape is not None:
        context.broadcast_to(slope.shape, x.shape)
    return x
