"""Range."""

from onnxloom.gradients.registry import Gradients, rule
from onnxloom.gradients.values import Var, arange


@rule("Range")
def range_(g: Var, y: Var, start: Var, limit: Var, delta: Var) -> Gradients:
    return g.sum().reshape_like(start), None, (g * arange(y.size(0)).cast_like(g)).sum().reshape_like(delta)
