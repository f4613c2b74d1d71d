"""Codes of a few bits, packed into words."""

from collections.abc import Sequence

import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.kernels.gguf_blocks import format_for
from onnxloom.opset.axes import positive_axis
from onnxloom.opset.packing import packing_of
from onnxloom.shapes.context import Context
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("Pack")
def pack(
    x: ShapeResult, *, axis: int, bits: int | None, radix: int | None, group_size: int | None, output_type: int
) -> ShapeResult:
    packing, word = packing_of(bits, radix, group_size), dtype_of(output_type)
    if x.shape is None:
        return x.astype(word)
    axis = positive_axis(axis, x.rank)
    words = packing.words(x.dims[axis], 8 * word.itemsize)
    return ShapeResult.tensor(word, (*x.dims[:axis], words, *x.dims[axis + 1 :]))


@rule("Unpack")
def unpack(
    x: ShapeResult,
    count: ShapeResult,
    *,
    axis: int,
    bits: int | None,
    radix: int | None,
    group_size: int | None,
    context: Context,
) -> ShapeResult:
    packing, axis, codes = packing_of(bits, radix, group_size), positive_axis(axis, x.rank), count.scalar
    if codes is not None and x.dtype is not None:
        context.equal(x.dims[axis], packing.words(codes, 8 * x.dtype.itemsize))
    return ShapeResult.tensor(np.uint8, (*x.dims[:axis], codes, *x.dims[axis + 1 :]))


@rule("DequantizePacked")
def dequantize_packed(
    x: ShapeResult, *, format: str, shape: Sequence[int], output_dtype: int, context: Context
) -> ShapeResult:
    _, stored = format_for(format, shape)
    if x.shape is not None:
        context.equal_shapes(x.shape, [stored])
    return ShapeResult.tensor(dtype_of(output_dtype), shape)
