"""The operators of onnxruntime that are no composites."""

import numpy as np

from onnxloom.composites.values import Var
from onnxloom.gradients.registry import Gradients, SweepStep, rules
from onnxloom.graph.model import MICROSOFT
from onnxloom.opset.schemas import attribute_value


@rules("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(step: SweepStep) -> Gradients:
    """The packed weights stay fixed.

    A block is unpacked with the lowest fields of all its bytes first, as vectors do it. The product is far smaller than
    the weights, so that is what is put back in order.
    """
    (a, packed, scales, zeros, groups, *_), g = (*step.inputs, None, None), step.seed()
    depth, columns, bits, size = (attribute_value(step.node, key) for key in ("K", "N", "bits", "block_size"))
    if 0 in packed.shape:  # An omitted projection.
        return (None,)
    blocks, each = -(-depth // size), 8 // bits
    if zeros and zeros.dtype == np.uint8:
        zeros = _first(_fields(zeros.reshape(columns, -1), bits).swap().reshape(columns, -1), blocks)

    def for_each_field(table: Var) -> Var:
        table = table.cast_like(g).reshape(columns, blocks)
        if groups is None:
            return table.unsqueeze(2, 3)
        block_of = _first(groups, depth).pad([0, -depth % size], [0]).reshape(blocks, -1, each)
        return table.op("Gather", block_of.swap(), axis=1)

    fields = _fields(packed.reshape(columns, blocks, -1), bits).cast_like(g)
    weights = (fields - (for_each_field(zeros) if zeros else 1 << (bits - 1))) * for_each_field(scales)
    by_a = (g @ weights.reshape(columns, -1)).reshape(-1, blocks, each, size // each)
    return (_first(by_a.swap().reshape(-1, blocks * size), depth).reshape_like(a),)


def _fields(data: Var, bits: int) -> Var:
    """With a new axis before the last, which counts the fields of a byte from the lowest."""
    shifts = data.tape.constant(np.arange(0, 8, bits)[:, None], np.uint8)
    return data.unsqueeze(-2).op("BitShift", shifts, direction="RIGHT").op("BitwiseAnd", data.like((1 << bits) - 1))


def _first(x: Var, count: int) -> Var:
    """So many along the last axis."""
    return x if x.shape[-1] == count else x.op("Slice", [0], [count], [-1])


@rules("Inverse", domain=MICROSOFT)
def inverse(step: SweepStep) -> Gradients:
    transposed = step.tape.var(step.node.outputs[0]).swap()
    return (-(transposed @ step.seed() @ transposed),)
