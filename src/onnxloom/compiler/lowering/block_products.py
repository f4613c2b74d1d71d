"""MatMulNBits. Its weights stay as small as they come, and are widened as a kernel reads them."""

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Position, UnsupportedError, reduced
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.padding import padded
from onnxloom.compiler.lowering.quantization import dequantized
from onnxloom.compiler.lowering.registry import expect, lowering, pointwise, validating
from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.block_products import decode_blocks


@lowering("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Operand,
    b: Operand,
    scales: Operand,
    zeros: Operand | None = None,
    groups: Operand | None = None,
    bias: Operand | None = None,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    weight_prepacked: int,
) -> Operand:
    builder, packed, steps = a.builder, b.known.array, scales.known.array
    if packed is None or steps is None or (zeros is not None and zeros.known.array is None):
        raise UnsupportedError("its weights are not constant")
    expect(a.dtype == FLOAT32 and a.rank and packed.size, "it is no product of float32 rows")
    with validating():
        fields, steps, origins = decode_blocks(
            packed, steps, zeros.known.array if zeros else None, K, N, bits, block_size, weight_prepacked
        )
    if groups is not None:
        in_order = groups.known.array is not None and np.array_equal(groups.known.array[:K], np.arange(K) // block_size)
        expect(in_order, "its blocks are not in order")
    builder.equal(a.shape[-1], K)
    # Signed weights are quicker to widen, and most have no other zero point.
    middle = 1 << bits - 1
    fields, origins = (fields - middle).view(np.int8), origins.astype(FLOAT32) - middle
    if origins.min() == origins.max():
        origins = origins[:1, :1]
    rows = padded(a, [*[(0, 0)] * (a.rank - 1), (0, -K % block_size)], builder.constant(np.zeros((), FLOAT32)))
    weights, factors, centres = map(builder.constant, (fields, steps.astype(FLOAT32), origins))

    def element(at: Position) -> Expr:
        def term(k: Position) -> Expr:
            block = [at[-1], k[0]]
            weight = dequantized(weights.at([*block, k[1]]), factors.at(block), centres.at(block))
            return rows.at([*at[:-1], k[0] * block_size + k[1]]) * weight

        return reduced("add", fields.shape[1:], term)

    y = builder.compute((*a.shape[:-1], N), element)
    result = y if bias is None else pointwise(Expr.__add__, y, bias)
    expect(result.shape == y.shape, "its bias is larger than the product")
    return result
