"""onnxruntime's rotary embeddings, as the standard one."""

from collections.abc import Sequence

import numpy as np

from onnxloom.composites.attention import merge_heads, split_heads
from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var, arange, check_shape, differs, where
from onnxloom.graph.model import MICROSOFT

# GPT-NeoX's: the longest wavelength, over 2 pi.
_BASE = 10000.0


def rotated(heads: Var, positions: Var, cos: Var, sin: Var, interleaved: int, size: int | None = None) -> Var:
    """`positions` has one for each token, or only the first of them all. `size` is that of the part that turns."""
    if positions.rank < 2:
        positions = positions.reshape(1, 1) + arange(heads.size(2))
    return heads.op("RotaryEmbedding", cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=size)


def rotated_with_no_table(heads: Var, first: Var, size: int) -> Var:
    """By the usual angles, for tokens that count up from `first`."""
    frequencies = heads.tape.constant(_BASE ** (-np.arange(0, size, 2) / size), np.float64)
    angles = (arange(heads.size(2)) + first).cast(np.float64).unsqueeze(0, 2) * frequencies
    cos, sin = (angles.op(name).cast_like(heads) for name in ("Cos", "Sin"))
    return heads.op("RotaryEmbedding", cos, sin, rotary_embedding_dim=size)


def _narrowed(table: Var, heads: Var, size: int) -> Var:
    """onnxruntime reads a table that is as wide as half a head in rows of only the length that it needs."""
    if not size or not differs(table.shape[-1], size // 2):
        return table
    if table.rank != 2 or table.shape[1] < size // 2 or differs(heads.shape[3], 2 * table.shape[1]):
        raise ValueError("its caches must be half as wide as a head, or as its rotary_embedding_dim")
    rows = table.sizes([0])
    return table.reshape(-1).op("Slice", [0], rows * (size // 2)).reshape(rows, size // 2)


@composite("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Var, positions: Var, cos: Var, sin: Var, *, interleaved: int, num_heads: int, rotary_embedding_dim: int
) -> Var:
    if x.rank != 3 or rotary_embedding_dim:
        heads = split_heads(x, num_heads)
    else:
        heads = x.reshape(0, 0, x.sizes([2]) / (size := cos.sizes([1]) * 2), size).swap(1, 2)
    cos, sin = (_narrowed(table, heads, rotary_embedding_dim) for table in (cos, sin))
    y = rotated(heads, positions, cos, sin, interleaved, rotary_embedding_dim)
    return merge_heads(y) if x.rank == 3 else y


def _axis_of_each_angle(sections: Sequence[int], layout: int) -> list[int]:
    """0 for time, 1 for height and 2 for width."""
    if len(sections) != 3 or min(sections) < 0 or layout not in (0, 1):
        raise ValueError(
            "it needs an mrope_section of three numbers that are not negative, and an mrope_layout of 0 or 1"
        )
    if layout == 0:
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    return [place % 3 if place // 3 < sections[place % 3] else 0 for place in range(sum(sections))]


@composite("MRotaryEmbedding", domain=MICROSOFT)
def three_axis_rotary_embedding(
    x: Var,
    positions: Var,
    cos: Var,
    sin: Var,
    *,
    interleaved: int,
    mrope_layout: int,
    mrope_section: Sequence[int],
    num_heads: int,
    rotary_embedding_dim: int,
    scale: float,
) -> Var:
    heads, half = split_heads(x, num_heads), sum(mrope_section)
    if differs(rotary_embedding_dim or heads.shape[3], 2 * half):
        raise ValueError("its mrope_section must add up to half of its rotary_embedding_dim, or else of a head")
    check_shape(positions, "position_ids", 3, heads.shape[0], heads.shape[2])
    check_shape(cos, "cos_cache", None, half)
    check_shape(sin, "sin_cache", None, half)
    axes = x.tape.integers(_axis_of_each_angle(mrope_section, mrope_layout))
    # Gather would count a negative position from the end.
    positions = where(positions < 0, cos.size(0), positions)

    def angles(table: Var) -> Var:
        time, height, width = (table.op("Gather", positions.take(axis)).widened() for axis in range(3))
        return where(axes.equals(0), time, where(axes.equals(1), height, width)) * scale

    settings = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
    y = heads.widened().op("RotaryEmbedding", angles(cos), angles(sin), **settings).cast_like(x)
    return merge_heads(y) if x.rank == 3 else y
