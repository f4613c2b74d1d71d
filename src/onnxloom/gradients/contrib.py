"""The operators of onnxruntime that are no composites."""

from dataclasses import replace

from onnxloom.composites.values import identity_matrix
from onnxloom.gradients.registry import Gradients, SweepStep, rules
from onnxloom.graph.model import MICROSOFT


@rules("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(step: SweepStep) -> Gradients:
    """The packed weights stay fixed. Multiplying them by an identity matrix unpacks them."""
    node, tape, a = step.node, step.tape, step.inputs[0]
    weights = tape.names.fresh("unpacked")
    units = identity_matrix(a.size(-1), a)
    tape.add(replace(node, inputs=(units.name, *node.inputs[1:5]), outputs=(weights,), name=""))
    return (step.seed() @ tape.var(weights).transpose(1, 0),)


@rules("Inverse", domain=MICROSOFT)
def inverse(step: SweepStep) -> Gradients:
    transposed = step.tape.var(step.node.outputs[0]).swap()
    return (-(transposed @ step.seed() @ transposed),)
