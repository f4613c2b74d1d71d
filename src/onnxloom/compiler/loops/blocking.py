"""Cache blocking and software prefetching for a register-tiled reduction. It sets these fields of a tiling:

- `precomputed_op` is an operation, such as the widening of weights, that is computed once for all the rows of a panel.
- `prefetched_load` is the load of weights too large for a cache.
- `fed_load` is that of such weights which are fed, and so cannot be packed ahead. Each panel is gathered when its
  turn comes, as the `precomputed_op`, while the memory of the next is prefetched.
- `row_block` rows go at a time, so that they stay in cache for all the panels. If the `weights_fit_cache`, that is one
  tile of rows.
- `unroll` is the unroll factor of the innermost loop.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from onnxloom.compiler.formulas import Buffer, typical
from onnxloom.compiler.loops.nest import Nest
from onnxloom.compiler.loops.tiling import SMALL_WEIGHTS, Tiling, reuse_axes

# These two fit the second-level cache. A precomputed panel lies on the stack.
_LARGEST_PRECOMPUTED = 256 << 10
_BLOCK_BYTES = 192 << 10
_LEAST_PREFETCHED = 64 << 10
_FEWEST_BLOCK_ROWS = 192
# Each block gathers all the panels again.
_FED_BLOCK_ROWS = 576
_MOST_NARROWED_ROWS = 8
_MEMORY_BYTES_A_CYCLE = 5
# Attention's rows are long, and what they share is not far away.
_BLOCK_ROWS_WITHOUT_WEIGHTS = 24
# Fewer instructions count where two threads share a core. Each unrolled term costs time to compile.
_UNROLL = 4
_FEWEST_UNROLLED_TERMS = 96
# The independent accumulators that one row needs, to hide their latency.
_ROW_VECTORS = 8


def with_fed_weights(nest: Nest, buffers: Sequence[Buffer], tiling: Tiling) -> Tiling:
    """For a nest whose operands are yet to be packed."""
    axis = tiling.vector_axis
    if axis is None or tiling.row_axis is None or tiling.reduction_axis is not None or len(nest.reduced_axes) != 1:
        return tiling
    term, terms, columns = nest.ops[nest.term], nest.sizes[-1], nest.sizes[axis]
    if term.name != "mul" or not (isinstance(terms, int) and isinstance(columns, int)) or terms < tiling.lanes:
        return tiling
    for number in term.args:
        loads = [op for op in nest.needed_by(number) if op.address and nest.varies_along(op, axis)]
        matrices = [op for op in loads if nest.varies_along(op, nest.n_outer)]
        if nest.varying_axes[number] != {axis, nest.n_outer} or len(matrices) != 1:
            continue
        (load,) = matrices
        assert load.address is not None
        strides = load.address.strides[axis], load.address.strides[-1]
        is_plain = load.name == "load" and not load.needs and 1 in strides and all(isinstance(s, int) for s in strides)
        is_fed = is_plain and buffers[load.address.buffer].array is None
        is_large = terms * columns * term.dtype.itemsize > SMALL_WEIGHTS
        for tile in (tiling, _narrowed(tiling)):
            if is_fed and is_large and _is_precomputable(nest, tile, number, terms):
                return replace(tile, precomputed_op=number, fed_load=nest.ops.index(load))
    return tiling


def _narrowed(tiling: Tiling) -> Tiling:
    """Two vectors wide, for a smaller panel."""
    if tiling.vectors <= 2:
        return tiling
    return replace(tiling, vectors=2, rows=min(tiling.rows * tiling.vectors // 2, _MOST_NARROWED_ROWS))


def block_for_cache(nest: Nest, buffers: Sequence[Buffer], tiling: Tiling) -> Tiling:
    if nest.reduction is None or tiling.reduction_axis is not None or tiling.vector_axis is None:
        return tiling
    bytes_by_load = _packed_weight_bytes(nest, buffers)
    weight_bytes = sum(bytes_by_load.values())
    if weight_bytes > _LEAST_PREFETCHED:
        tiling = replace(tiling, prefetched_load=max(bytes_by_load, key=bytes_by_load.__getitem__))
    if tiling.row_axis is None:
        return tiling
    terms = math.prod(map(typical, nest.reduced_sizes))
    row_bytes = 4 * terms
    assert tiling.vector_axis is not None
    operand_bytes = weight_bytes or row_bytes * typical(nest.sizes[tiling.vector_axis])
    is_fed = tiling.fed_load is not None
    precomputed_op = tiling.precomputed_op if is_fed else _precomputed_op(nest, tiling, terms)
    weights_fit_cache = operand_bytes <= SMALL_WEIGHTS and precomputed_op is None
    has_panels = is_fed or any(address.panel for address in nest.addresses)
    if weights_fit_cache:
        # Whole rows are then written one after another.
        rows = tiling.rows
    elif is_fed:
        rows = _FED_BLOCK_ROWS
    elif bytes_by_load or (has_panels and isinstance(nest.sizes[tiling.row_axis], int)):
        rows = max(_BLOCK_BYTES // row_bytes, _FEWEST_BLOCK_ROWS)
    else:
        rows = _BLOCK_ROWS_WITHOUT_WEIGHTS
    is_unrolled = has_panels and terms >= _FEWEST_UNROLLED_TERMS and nest.target.abilities.unrolls_tiles
    return replace(
        tiling,
        precomputed_op=precomputed_op,
        weights_fit_cache=weights_fit_cache,
        row_block=rows // tiling.rows * tiling.rows,
        unroll=_UNROLL if is_unrolled else 1,
    )


def for_one_row(nest: Nest, tiling: Tiling) -> Tiling:
    """Takes several panels side by side. Each result adds the same terms in the same order as in a full tile."""
    # Blocks hide one another's latency, and memory serves one panel quicker than several.
    most_vectors = _ROW_VECTORS if nest.block_sum is None or nest.has_looped_blocks else 1
    vectors = max(most_vectors // tiling.vectors, 1) * tiling.vectors
    return replace(
        tiling, rows=1, vectors=vectors, panel_vectors=tiling.vectors, precomputed_op=None, row_block=0, unroll=1
    )


def waiting_cycles(nest: Nest, buffers: Sequence[Buffer], tiling: Tiling) -> int:
    """For weights that are in no cache. With few rows that is most of the time, and threads can share it."""
    if tiling.prefetched_load is None:
        return 0
    return sum(_packed_weight_bytes(nest, buffers).values()) // _MEMORY_BYTES_A_CYCLE


def _packed_weight_bytes(nest: Nest, buffers: Sequence[Buffer]) -> dict[int, int]:
    """By the number of each load of a constant in panels."""
    found = {}
    for number, op in enumerate(nest.ops):
        if op.address and op.address.panel and buffers[op.address.buffer].array is not None:
            size = typical(buffers[op.address.buffer].nbytes)
            found[number] = size // 2 if op.address.in_nibbles else size
    return found


def _precomputed_op(nest: Nest, tiling: Tiling, terms: int) -> int | None:
    """An operand of the reduction's term that takes work, and is the same for several tiles of rows."""
    worked = (number for number in nest.ops[nest.innermost_term].args if nest.ops[number].name != "load")
    return next((number for number in worked if _is_precomputable(nest, tiling, number, terms)), None)


def _is_precomputable(nest: Nest, tiling: Tiling, number: int, terms: int) -> bool:
    row_axes = [*tiling.row_axes, *reuse_axes(nest, tiling)]
    has_one_tile = math.prod(typical(nest.sizes[axis]) for axis in row_axes) <= tiling.rows
    if has_one_tile or nest.condition is not None or not nest.has_static_reduction:
        return False
    varying = nest.varying_axes[number]
    fits = terms * tiling.panel_width * nest.ops[number].dtype.itemsize <= _LARGEST_PRECOMPUTED
    return tiling.vector_axis in varying and varying.isdisjoint(row_axes) and fits
