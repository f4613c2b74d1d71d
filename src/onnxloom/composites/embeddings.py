"""onnxruntime's look-ups of embeddings. Only the rows that are picked are dequantized."""

import operator
from functools import reduce

import numpy as np

from onnxloom.composites.quantized import dequantized, unpacked
from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.values import Var, arange, where
from onnxloom.graph.model import MICROSOFT
from onnxloom.opset.axes import positive_axis


def _look_up(ids: Var, segment_ids: Var | None, positions: Var | None, *tables: Var | None) -> list[Var | None]:
    """The rows of the tables of words, positions and segments."""
    if ids.rank != 2 or (segment_ids is None) != (tables[2] is None):
        raise ValueError("it needs a matrix of words, and both the segments and their embeddings or neither")
    indices = ids, positions or arange(ids.size(1)), segment_ids
    return [table and table.op("Gather", picked) for table, picked in zip(tables, indices, strict=True)]


def _normalised(rows: list[Var], gamma: Var, beta: Var, mask: Var | None, ids: Var, epsilon: float) -> Outputs:
    summed = reduce(operator.add, (row.widened() for row in rows))
    y = summed.op("LayerNormalization", gamma.widened(), beta.widened(), epsilon=epsilon)
    lengths = mask.equals(1).cast(np.int32).sum([1]) if mask else ids.like(0).op("Expand", ids.sizes([0]))
    return y.cast_like(gamma), lengths, summed.cast_like(gamma)


@composite("EmbedLayerNormalization", domain=MICROSOFT)
def embed_and_normalize(
    ids: Var,
    segment_ids: Var | None,
    words: Var,
    places: Var,
    segments: Var | None,
    gamma: Var,
    beta: Var,
    mask: Var | None = None,
    positions: Var | None = None,
    *,
    epsilon: float,
) -> Outputs:
    rows = [row for row in _look_up(ids, segment_ids, positions, words, places, segments) if row]
    return _normalised(rows, gamma, beta, mask, ids, epsilon)


@composite("QEmbedLayerNormalization", domain=MICROSOFT)
def embed_quantized(
    ids: Var,
    segment_ids: Var | None,
    words: Var,
    places: Var,
    segments: Var | None,
    gamma: Var,
    beta: Var,
    mask: Var | None,
    *scales_then_zeros: Var | None,
    epsilon: float,
) -> Outputs:
    stored = *_look_up(ids, segment_ids, None, words, places, segments), gamma, beta
    real = []
    for x, scale, zero in zip(stored, scales_then_zeros[:5], scales_then_zeros[5:], strict=True):
        if x and scale and zero:
            real.append(dequantized(x, scale, zero))
        elif x or scale or zero:
            raise ValueError("each quantized tensor must come with a scale and a zero point")
    return _normalised(real[:-2], real[-2], real[-1], mask, ids, epsilon)


@composite("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
    data: Var,
    indices: Var,
    scales: Var,
    zeros: Var | None = None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Var:
    gathered, blocked = (positive_axis(axis, data.rank) for axis in (gather_axis, quantize_axis))
    in_bytes = data.dtype == np.uint8
    per_byte = 8 // bits if in_bytes and bits in (2, 4) else 1
    if block_size < 0 or scales.rank != data.rank or (in_bytes and bits not in (2, 4, 8)):
        raise ValueError("it needs 2, 4 or 8 bits, a block size that is not negative, and scales of its data's rank")
    if per_byte > 1 and not gathered < blocked == data.rank - 1:
        raise ValueError("packed bytes must have their quantize_axis last, and another gather_axis")
    count, indices = data.size(gathered), indices.cast(np.int64)
    indices = where(indices < 0, indices + count, indices)
    rows = indices.op("Clip", 0, count - 1)

    def picked(x: Var, places: Var) -> Var:
        chosen = x.op("Gather", places * 0 if x.shape[gathered] == 1 else places, axis=gathered)
        return unpacked(chosen, per_byte) if x is not scales else chosen

    def for_each_value(x: Var) -> Var:
        """A scale or zero point. A block size of 0 stands for the whole axis."""
        if gathered == blocked:
            return picked(x, rows / block_size if block_size else rows * 0).cast(np.float32)
        axis = blocked + (indices.rank - 1 if blocked > gathered else 0)
        blocks = picked(x, rows).cast(np.float32)
        return blocks.op("Gather", arange(steps.size(axis)) / block_size, axis=axis) if block_size else blocks

    steps = picked(data, rows).cast(np.float32)
    y = (steps - (for_each_value(zeros) if zeros else 2 ** (bits - 1) if in_bytes else 0)) * for_each_value(scales)
    # An index that is out of range gives zeros.
    return where(rows.equals(indices).unsqueeze(*range(gathered + 1 - data.rank, 0)), y, 0).cast_like(scales)
