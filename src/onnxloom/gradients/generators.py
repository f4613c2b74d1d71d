"""Range."""

from onnxloom.composites.values import Var, arange
from onnxloom.gradients.registry import Gradients, rule


@rule("Range")
def range_(g: Var, y: Var, start: Var, limit: Var, delta: Var) -> Gradients:
    return g.sum().reshape_like(start), None, (g * arange(y.size(0)).cast_like(g)).sum().reshape_like(delta)
