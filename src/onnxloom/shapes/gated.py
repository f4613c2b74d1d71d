"""Gated linear units."""

from onnxloom.shapes.context import Context
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("GeGLU", "SwiGLU")
def gated(gate: ShapeResult, value: ShapeResult, *, context: Context) -> ShapeResult:
    shapes = [operand.shape for operand in (gate, value) if operand.shape is not None]
    return gate.like(context.equal_shapes(*shapes) if shapes else None)
