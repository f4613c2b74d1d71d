"""MatMulNBits. Its weights stay as small as they come, and are widened as a kernel reads them."""

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Position, index_value, literal, reduced
from onnxloom.compiler.llvm.values import UINT8
from onnxloom.compiler.lowering.casts import cast_to
from onnxloom.compiler.lowering.linalg import matmul
from onnxloom.compiler.lowering.movement import index_into
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.padding import padded
from onnxloom.compiler.lowering.quantization import dequantized
from onnxloom.compiler.lowering.registry import expect, expect_float, expect_shape, lowering, pointwise, validating
from onnxloom.compiler.lowering.rounded_blocks import INT8_LEVEL, rounded_product, rounding_for
from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.block_products import decode_blocks
from onnxloom.values import Tensor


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
    accuracy_level: int,
) -> Operand:
    expect_float(a)
    expect(a.rank, "its input is a scalar")
    builder, packed, steps = a.builder, b.known.array, scales.known.array
    builder.equal(a.shape[-1], K)
    is_stored = packed is not None and steps is not None and (zeros is None or zeros.known.array is not None)
    in_order = groups is None or (
        groups.known.array is not None and np.array_equal(groups.known.array[:K], np.arange(K) // max(block_size, 1))
    )
    if 0 in b.shape and min(K, N) > 0:  # An omitted projection.
        y = builder.formula((*a.shape[:-1], N), lambda _: literal(0, a.dtype))
    elif is_stored and in_order and a.dtype == FLOAT32:
        assert packed is not None and steps is not None
        with validating():
            origins = zeros.known.array if zeros else None
            blocks = decode_blocks(packed, steps, origins, K, N, bits, block_size, weight_prepacked)
        # With float zero points or with groups, onnxruntime multiplies in float32 at any level.
        allows_int8 = accuracy_level == INT8_LEVEL and groups is None and (zeros is None or zeros.dtype == UINT8)
        rounding = rounding_for(builder, *blocks[1:], bits, block_size, allows_int8=allows_int8)
        y = _stored_product(a, *blocks, K, bits) if rounding is None else rounded_product(a, *blocks, bits, rounding)
    else:
        expect(bits in (2, 4, 8) and min(K, N, block_size) > 0 and not weight_prepacked, "its attributes are invalid")
        y = matmul(a, _weights(b, cast_to(scales, a.dtype), zeros, groups, K, N, bits, block_size))
    result = y if bias is None else pointwise(Expr.__add__, y, bias)
    expect_shape(result, y.shape, "bias")
    return result


def _weights(
    b: Operand, scales: Operand, zeros: Operand | None, groups: Operand | None, K: int, N: int, bits: int, size: int
) -> Operand:
    """As a matrix of floats, for weights that are fed, or whose blocks are out of order."""
    builder = b.builder
    blocks = -(-K // size)
    fields = _fields(b, N, blocks * size, bits)
    steps = builder.reshape(scales, (N, blocks))
    if zeros is None:
        zeros = builder.constant(np.array(1 << (bits - 1), UINT8))
    else:
        zeros = _fields(zeros, N, blocks, bits) if zeros.dtype == UINT8 else builder.reshape(zeros, (N, blocks))
    groups = groups or builder.constant(np.arange(K) // size)
    pick = index_into(blocks, groups)

    def element(at: Position) -> Expr:
        block = [at[1], pick(at[:1])]
        return (fields.at(at[::-1]).cast(steps.dtype) - zeros.at(block).cast(steps.dtype)) * steps.at(block)

    return builder.compute((K, N), element)


def _fields(packed: Operand, rows: int, count: int, bits: int) -> Operand:
    """The `count` fields of each row's bytes, lowest bits first, and any that fill its last byte."""
    builder = packed.builder
    each = 8 // bits
    width = -(-count // each)
    data = builder.reshape(packed, (rows, width))

    def field(at: Position) -> Expr:
        return data.at(at[:2]).apply("shr", index_value(at[2] * bits).cast(UINT8)).apply("and", (1 << bits) - 1)

    return builder.reshape(builder.compute((rows, width, each), field), (rows, width * each))


def _stored_product(a: Operand, fields: Tensor, steps: Tensor, origins: Tensor, depth: int, bits: int) -> Operand:
    builder = a.builder
    (columns, _, block_size) = fields.shape
    # Signed weights are quicker to widen, and most have no other zero point.
    middle = 1 << (bits - 1)
    fields = (fields - middle).view(np.int8)
    origins = origins.astype(FLOAT32) - middle
    if origins.min() == origins.max():
        origins = origins[:1, :1]
    rows = padded(a, [*[(0, 0)] * (a.rank - 1), (0, -depth % block_size)], builder.constant(np.zeros((), FLOAT32)))
    weights, factors, centres = map(builder.constant, (fields, steps.astype(FLOAT32), origins))

    def element(at: Position) -> Expr:
        def term(k: Position) -> Expr:
            block = [at[-1], k[0]]
            weight = dequantized(weights.at([*block, k[1]]), factors.at(block), centres.at(block))
            return rows.at([*at[:-1], k[0] * block_size + k[1]]) * weight

        return reduced("add", fields.shape[1:], term)

    return builder.compute((*a.shape[:-1], columns), element)
