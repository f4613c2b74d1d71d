"""The products of experts, and MatMulBnb4. Stored weights stay as small as they come, and a routine widens them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, INT64, Buffer, Expr, Position, product, reduced, typical
from onnxloom.compiler.loops.packing import constant_buffer
from onnxloom.compiler.lowering.bodies import function_body
from onnxloom.compiler.lowering.movement import index_into
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import LowerBody, expect, expect_float, lowering
from onnxloom.compiler.lowering.rounded_blocks import (
    INT8_LEVEL,
    Rounding,
    int16_rounding,
    packed_words,
    rounded_rows,
    rounding_for,
)
from onnxloom.compiler.routines.grouped_product import (
    PANEL_VECTORS,
    Format,
    grouped_product_kernel,
    grouping_kernel,
    panel_width,
)
from onnxloom.compiler.routines.rounded_experts import BlockFormat, rounded_experts_kernel, rounded_panel_width
from onnxloom.dims import Size
from onnxloom.graph.model import MICROSOFT, PRIVATE, Node
from onnxloom.kernels.block_products import unpacked
from onnxloom.kernels.experts import zero_points
from onnxloom.opset.codebooks import CODEBOOKS
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import Tensor


@lowering("GroupedProduct", domain=PRIVATE)
def grouped_product(
    x: Operand,
    groups: Operand,
    weights: Operand,
    scales: Operand | None = None,
    zeros: Operand | None = None,
    *,
    bits: int,
    accuracy_level: int,
    node: Node,
    lower_body: LowerBody,
) -> Operand:
    expect_float(x)
    builder, matrices, steps = x.builder, weights.known.array, scales and scales.known.array
    builder.equal(x.shape[0], groups.shape[0])
    depth = builder.equal(x.shape[2], weights.shape[2] * 8 // bits if bits else weights.shape[2])
    if matrices is None or not _suits_routine([x, groups], [weights, scales, zeros]):
        return _through_body(node, lower_body, x, groups, weights, scales, zeros) if bits else _fed(x, groups, weights)
    width = panel_width(builder.target)
    if not isinstance(steps, np.ndarray):
        return _stored_product(x, groups, Format(), _in_panels(matrices, width))
    assert isinstance(depth, int)
    blocks = steps.reshape(*steps.shape[:2], -1)
    origins = None
    if zeros and zeros.known.array is not None:
        origins = np.stack([zero_points(own, bits, steps.shape[1:]) for own in zeros.known.array])
    # As in onnxruntime, only weights with a scale for each block get rounded rows.
    if accuracy_level == INT8_LEVEL and steps.ndim == 3:
        centres = np.zeros(()) if origins is None else origins
        rounding = rounding_for(builder, blocks, centres, bits, depth // blocks.shape[2], allows_int8=True)
        if rounding and bits == 2:  # For these, int8 would give more error than onnxruntime has.
            rounding = int16_rounding(builder.target)
        if rounding:
            return _rounded_product(x, groups, matrices, blocks, origins, bits, rounding)
    offsets = None if origins is None else _in_panels(-blocks * origins, width)
    stored = Format(bits, depth // blocks.shape[2] if blocks.shape[2] > 1 else 0, has_offsets=offsets is not None)
    words = _in_panels(matrices, width, lambda rows: _as_words(unpacked(rows, bits, len(rows)), stored, width))
    return _stored_product(x, groups, stored, words, _in_panels(blocks, width), offsets)


@lowering("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Operand,
    b: Operand,
    largest: Operand,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int,
    node: Node,
    lower_body: LowerBody,
) -> Operand:
    builder, pairs, scales = a.builder, b.known.array, largest.known.array
    if pairs is None or scales is None or not transB or not _suits_routine([a], [b, largest]):
        return _through_body(node, lower_body, a, b, largest)
    width, rows = panel_width(builder.target), product(a.shape[:-1])
    # A block that runs on into the next row is cut into pieces that do not.
    stored = Format(4, math.gcd(K, block_size), has_codebook=True)
    pieces = np.repeat(scales.astype(FLOAT32), block_size // stored.block)[: K * N // stored.block]
    codes = np.stack([pairs >> 4, pairs & 15], -1).reshape(-1)[: K * N]
    words = _in_panels(codes.reshape(1, N, K), width, partial(_as_words, stored=stored, width=width))
    tables = (
        _in_panels(pieces.reshape(1, N, -1), width),
        None,
        constant_buffer(np.array(CODEBOOKS[quant_type], FLOAT32)),
    )
    groups = builder.constant(np.zeros((), INT64)).view((rows, 1), lambda _: ())
    y = _stored_product(builder.reshape(a, (rows, 1, builder.equal(a.shape[-1], K))), groups, stored, words, *tables)
    return builder.reshape(y, (*a.shape[:-1], N))


def _suits_routine(data: list[Operand], tables: list[Operand | None]) -> bool:
    is_stored = all(table.known.array is not None and table.known.array.size for table in tables if table)
    return is_stored and data[0].dtype == FLOAT32 and not data[0].builder.hidden_axes(*data)


def _through_body(node: Node, lower_body: LowerBody, *inputs: Operand | None) -> Operand:
    def known(x: Operand) -> ShapeResult:
        return x.known if x.known.array is not None else ShapeResult.tensor(x.dtype, x.shape)

    body = function_body(node, [known(x) if x else None for x in inputs[: len(node.inputs)]])
    return lower_body(body, [x for x in inputs if x])[0]


def _fed(x: Operand, groups: Operand, weights: Operand) -> Operand:
    """Each row reads its matrix where it lies."""
    pick = index_into(weights.shape[0], groups)

    def element(at: Position) -> Expr:
        return reduced("add", x.shape[2:], lambda k: x.at([*at[:2], *k]) * weights.at([pick(at[:2]), at[2], *k]))

    return x.builder.compute((*groups.shape, weights.shape[1]), element)


def _in_panels(matrices: Tensor, width: int, arranged: Callable[[Tensor], Tensor] = np.transpose) -> Buffer:
    """A constant that is stored `width` rows at a time, as `arranged` makes them. Rows of zeros fill the last panel."""

    def pack(source: Tensor) -> Tensor:
        first = arranged(np.zeros((width, source.shape[2]), source.dtype))
        packed = np.empty((len(source), -(-source.shape[1] // width), *first.shape), first.dtype)
        for matrix, panels in zip(source, packed, strict=True):
            for number, panel in enumerate(panels):
                rows = matrix[number * width : (number + 1) * width]
                panel[...] = arranged(rows if len(rows) == width else np.pad(rows, [(0, width - len(rows)), (0, 0)]))
        return packed

    return replace(constant_buffer(matrices), pack=pack)


def _as_words(fields: Tensor, stored: Format, width: int) -> Tensor:
    """The fields of a panel's rows, as a vector of words for each term."""
    vectors = fields.reshape(PANEL_VECTORS, width // PANEL_VECTORS, -1).astype(stored.word)
    return np.bitwise_or.reduce([vector << number * stored.bits for number, vector in enumerate(vectors)]).T


def _sorted_slots(x: Operand, groups: Operand, n_groups: Size) -> tuple[Buffer, Buffer]:
    """Where each group's slots start, and each slot with its row of `x`."""
    builder, n_slots = x.builder, product(groups.shape)
    expect(groups.dtype == INT64 and x.shape[1] in (1, groups.shape[1]), "its groups do not fit its rows")
    starts, order = builder.new_buffer(INT64, (n_groups + 1,)), builder.new_buffer(INT64, (n_slots, 2))
    # Each call is a single row, so that it is never cut into blocks.
    arguments = (1, n_slots, groups.shape[1] if x.shape[1] == 1 else 1, n_groups, builder.dense(groups), starts, order)
    builder.call("grouping", grouping_kernel(builder.target), arguments, (starts, order), 20 * n_slots + 4 * n_groups)
    return starts, order


def _stored_product(x: Operand, groups: Operand, stored: Format, weights: Buffer, *tables: Buffer | None) -> Operand:
    """`tables` are the scales, the offsets and the codebook, as far as the format has them."""
    builder, (n_groups, columns, _), width = x.builder, weights.shape, panel_width(x.builder.target)
    n_slots, n_panels, depth = product(groups.shape), (columns + width - 1) // width, x.shape[2]
    starts, order = _sorted_slots(x, groups, n_groups)
    result = builder.new_buffer(FLOAT32, (*groups.shape, n_panels * width))
    constants = [table or 0 for table in (weights, *tables, None, None, None)[:4]]
    builder.call(
        "grouped product",
        grouped_product_kernel(builder.target, stored),
        (1, n_groups, n_panels, depth, starts, order, builder.dense(x), result, *constants),
        (result,),
        (n_slots + 2) * n_panels * depth * 2,
        divisible=True,
    )
    return builder.whole(result).view((*groups.shape, columns), lambda at: at)


def _rounded_product(
    x: Operand, groups: Operand, matrices: Tensor, steps: Tensor, origins: Tensor | None, bits: int, rounding: Rounding
) -> Operand:
    builder, width = x.builder, rounded_panel_width(x.builder.target)
    (n_groups, columns, n_blocks), depth = steps.shape, matrices.shape[2] * 8 // bits
    # Where the instruction takes signed bytes, whole ones move down by 128.
    flipped = 128 if rounding.weight_dtype == np.int8 and bits == 8 else 0
    middle = (1 << bits - 1) - flipped
    rows = builder.shared(
        rounded_rows, x, n_blocks, depth // n_blocks, rounding.dtype, float(-middle) if origins is None else -1.0
    )
    n_chunks, chunk = map(typical, rows.parts.shape[-2:])
    zeros = None if origins is None else (origins.astype(np.int16) - flipped).astype(np.int8 if flipped else np.uint8)
    row_words = chunk * rounding.dtype.itemsize // 4
    stored = BlockFormat(bits, rounding.dot, chunk, row_words, n_chunks, None if zeros is None else zeros.dtype)

    def as_words(panel: Tensor) -> Tensor:
        fields = unpacked(panel, bits, width).reshape(width, n_blocks, -1) ^ flipped
        return packed_words(fields, bits, rounding.weight_dtype).reshape(width, -1).T

    n_panels = -(-columns // width)
    slots, result = _sorted_slots(x, groups, n_groups), builder.new_buffer(FLOAT32, (*groups.shape, n_panels * width))
    data = map(builder.dense, (rows.parts, rows.steps, rows.sums))
    weights = _in_panels(matrices, width, as_words), _in_panels(steps, width)
    builder.call(
        "grouped product",
        rounded_experts_kernel(builder.target, stored),
        (
            1,
            n_groups,
            n_panels,
            n_blocks,
            *slots,
            result,
            *data,
            *weights,
            0 if zeros is None else _in_panels(zeros, width),
        ),
        (result,),
        (product(groups.shape) + 4) * (n_panels * depth // 2),
        divisible=True,
    )
    return builder.whole(result).view((*groups.shape, columns), lambda at: at)
