"""The operators of onnxruntime that are no composites."""

from dataclasses import replace

from onnxloom.composites.values import Var, identity_matrix
from onnxloom.gradients.registry import Gradients, Step, expansion, rules
from onnxloom.graph.model import MICROSOFT


@expansion("CDist", domain=MICROSOFT)
def cdist(a: Var, b: Var, *, metric: str) -> Var:
    if metric not in ("euclidean", "sqeuclidean"):
        raise ValueError(f"the metric {metric!r} has no gradient")
    return (a.unsqueeze(1) - b).reduce("ReduceL2" if metric == "euclidean" else "ReduceSumSquare", [2])


@rules("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(step: Step) -> Gradients:
    """The packed weights stay fixed. Multiplying them by an identity matrix unpacks them."""
    node, tape, a = step.node, step.tape, step.inputs[0]
    weights = tape.names.fresh("unpacked")
    units = identity_matrix(a.size(-1), a)
    tape.add(replace(node, inputs=(units.name, *node.inputs[1:5]), outputs=(weights,), name=""))
    return (step.seed() @ tape.var(weights).transpose(1, 0),)
