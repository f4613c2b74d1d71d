"""The optimizer steps and the Gradient operator of the training preview domain."""

from onnxloom.kernels.optimizers import TRAINING
from onnxloom.shapes.context import Context
from onnxloom.shapes.elementwise import broadcast_together
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("Adagrad", "Adam", "Momentum", domain=TRAINING)
def step(rate: ShapeResult, turn: ShapeResult, *tensors: ShapeResult, context: Context) -> list[ShapeResult]:
    kinds = 4 if context.node.op_type == "Adam" else 3
    count = len(tensors) // kinds
    updated = []
    for index in range(count):
        x, gradient, *states = tensors[index::count]
        groups = [(x, gradient, *states), *((x, gradient, state) for state in states)]
        updated.append([broadcast_together(x.dtype, group, context) for group in groups])
    return [result for kind in zip(*updated, strict=True) for result in kind]


@rule("Gradient", domain=TRAINING)
def gradient(*point: ShapeResult, n_outputs: int) -> list[ShapeResult]:
    return [x.like(x.shape) for x in point[:n_outputs]]
