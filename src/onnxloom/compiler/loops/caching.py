"""Fits a tiled reduction to the caches: what its rows share, in which order they go, and what is fetched ahead.

`staged` is an operation, such as the widening of weights, that is computed once for all the rows of a panel. `streamed`
is the load of weights too large for a cache. Rows go `chunk` at a time, so that they stay in cache for all the panels.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from onnxloom.compiler.formulas import Buffer, typical
from onnxloom.compiler.loops.nest import Nest
from onnxloom.compiler.loops.tiling import Tiling, sharing_axes

# These fit the second-level cache. A staged panel lies on the stack.
_SMALL_WEIGHTS, _LARGEST_STAGED, _CHUNK_BYTES = 192 << 10, 256 << 10, 192 << 10
_LEAST_STREAMED = 64 << 10
# Attention's rows are long, and what they share is not far away.
_FEWEST_CHUNK_ROWS, _UNPACKED_CHUNK_ROWS = 192, 24
# Fewer instructions count where two threads share a core. Each unrolled term costs time to compile.
_UNROLLED, _FEWEST_UNROLLED_TERMS = 4, 96
# The sums side by side that one row needs, to hide their latency.
_ROW_VECTORS = 8


def fitted(nest: Nest, buffers: Sequence[Buffer], tiling: Tiling) -> Tiling:
    if nest.reduction is None or tiling.along is not None or (axis := tiling.vector_axis) is None:
        return tiling
    packed = {n: op.address for n, op in enumerate(nest.ops) if op.address and op.address.panel}
    loads = {
        n: typical(buffers[a.buffer].nbytes) >> a.in_nibbles
        for n, a in packed.items()
        if buffers[a.buffer].array is not None
    }
    weights = sum(loads.values())
    tiling = replace(tiling, streamed=max(loads, key=loads.__getitem__) if weights > _LEAST_STREAMED else None)
    if tiling.row_axis is None:
        return tiling
    terms = math.prod(map(typical, nest.sizes[nest.n_outer :]))
    weights = weights or 4 * terms * typical(nest.sizes[axis])
    staged, row_bytes = _staged(nest, tiling, terms), 4 * terms
    is_small = weights <= _SMALL_WEIGHTS and staged is None
    rows = max(_CHUNK_BYTES // row_bytes, _FEWEST_CHUNK_ROWS) if loads else _UNPACKED_CHUNK_ROWS
    # With all the weights in cache, whole rows are written one after another.
    chunk = tiling.rows * (1 if is_small else rows // tiling.rows)
    tiling = replace(tiling, unrolled=_UNROLLED if packed and terms >= _FEWEST_UNROLLED_TERMS else 1)
    return replace(tiling, staged=staged, keeps_all_panels=is_small, chunk=chunk)


def for_one_row(tiling: Tiling) -> Tiling:
    """Several panels side by side. Each result adds the same terms in the same order as in a full tile."""
    vectors = max(_ROW_VECTORS // tiling.vectors, 1) * tiling.vectors
    return replace(tiling, rows=1, vectors=vectors, panel_vectors=tiling.vectors, staged=None, chunk=0, unrolled=1)


def _staged(nest: Nest, tiling: Tiling, terms: int) -> int | None:
    assert nest.reduction is not None and tiling.row_axis is not None
    row_axes = [*tiling.row_axes, *sharing_axes(nest, tiling)]
    if math.prod(typical(nest.sizes[axis]) for axis in row_axes) <= tiling.rows:
        return None
    for number in nest.ops[nest.ops[nest.reduction].args[0]].args * (nest.condition is None):
        op, moving = nest.ops[number], nest.moving_axes[number]
        fits = terms * tiling.panel_width * op.dtype.itemsize <= _LARGEST_STAGED
        is_static = all(isinstance(size, int) for size in nest.sizes[nest.n_outer :])
        if op.name != "load" and tiling.vector_axis in moving and moving.isdisjoint(row_axes) and fits and is_static:
            return number
    return None
