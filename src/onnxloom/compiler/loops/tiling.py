"""The schedule of a nest: which axis fills the vector lanes, and how large a tile stays in registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxloom.compiler.formulas import Buffer, typical
from onnxloom.compiler.loops.nest import NO_BUFFER, Address, Nest

# A float32 accumulator takes about this many terms.
LONGEST_BATCH = 256
# So many bytes of weights fit the second-level cache.
SMALL_WEIGHTS = 192 << 10
# Terms so many elements apart compete for a few sets of a cache, and no hardware prefetcher follows them.
_FAR_APART = 192


@dataclass(frozen=True)
class Tiling:
    """`lanes` neighbouring results along `vector_axis` are computed together, at a cost of about `cycles` in all.

    A reduction takes one of two forms. With a `reduction_axis`, each result is reduced on its own, in vectors of
    `reduction_lanes` along that axis. Otherwise a microkernel accumulates a register tile of `rows` along `row_axis`
    by `vectors` vectors. A panel is the packed operand of a tile's columns; it is `panel_vectors` wide, if that is set.
    The `collapsed_axes` form one loop with `row_axis`. A `sliding_load` gives neighbouring rows the same vectors at
    different terms, as the pixels of a depthwise convolution do.

    With several `streams`, the rows are few, and the `prefetched_load` is read in so many parts side by side, once for
    each `row_block` (`loops.streamed`).

    With no reduction, the loads that are contiguous along `transposed_axis` are transposed in registers.

    `loops.blocking` sets the fields from `precomputed_op` to `unroll`.
    """

    vector_axis: int | None = None
    lanes: int = 1
    reduction_axis: int | None = None
    reduction_lanes: int = 1
    row_axis: int | None = None
    rows: int = 1
    vectors: int = 1
    panel_vectors: int = 0
    collapsed_axes: tuple[int, ...] = ()
    sliding_load: int | None = None
    transposed_axis: int | None = None
    streams: int = 1
    precomputed_op: int | None = None
    prefetched_load: int | None = None
    fed_load: int | None = None
    weights_fit_cache: bool = False
    row_block: int = 0
    unroll: int = 1
    cycles: float = field(default=0, compare=False)

    @property
    def row_axes(self) -> tuple[int, ...]:
        return () if self.row_axis is None else (*self.collapsed_axes, self.row_axis)

    @property
    def panel_width(self) -> int:
        return self.lanes * (self.panel_vectors or self.vectors)


def reuse_axes(nest: Nest, tiling: Tiling) -> list[int]:
    """The outer axes, besides the rows', along which a panel is reused: no vector operand depends on them."""
    axis = tiling.vector_axis
    if axis is None or tiling.row_axis is None:
        return []
    vector_operands = [op for op in nest.body if op.address and nest.varies_along(op, axis)]
    others = (other for other in nest.outer_axes if other != axis and other not in tiling.row_axes)
    return [other for other in others if not any(nest.varies_along(op, other) for op in vector_operands)]


def transposed_loads(nest: Nest, axis: int, across: int) -> list[int]:
    """The loads that are strided along the vector `axis`, and contiguous along `across`."""
    found = []
    for number, op in enumerate(nest.ops):
        if op.name == "load" and op.address and not op.needs:
            strides = op.address.strides
            if strides[across] == 1 and strides[axis] not in (0, 1):
                found.append(number)
    return found


def can_repack(address: Address, nest: Nest, buffers: Sequence[Buffer]) -> bool:
    """Whether this is a constant that can be stored in any order at no cost to a run."""
    if address.buffer == NO_BUFFER or address.indirect:
        return False
    array = buffers[address.buffer].array
    if array is None:
        return False
    sizes = [size for size, stride in zip(nest.sizes, address.strides, strict=True) if stride != 0]
    is_static = all(isinstance(size, int) for size in (*sizes, *address.strides, address.offset))
    return is_static and math.prod(map(typical, sizes)) <= array.size


def is_worth_copying(address: Address, tiling: Tiling) -> bool:
    """Whether all rows share this operand, and would each have to gather it."""
    if tiling.row_axis is None or tiling.vector_axis is None or address.indirect or address.buffer == NO_BUFFER:
        return False
    return address.strides[tiling.row_axis] == 0 and address.strides[tiling.vector_axis] not in (0, 1)


def is_worth_compacting(address: Address, nest: Nest, tiling: Tiling) -> bool:
    """Whether many rows share this operand, and its terms lie so far apart that no hardware prefetcher follows them."""
    if tiling.row_axis is None or tiling.vector_axis is None or address.indirect or len(nest.reduced_axes) != 1:
        return False
    term_stride = address.strides[-1]
    columns = nest.sizes[tiling.vector_axis]
    is_sparse = isinstance(term_stride, int) and isinstance(columns, int)
    is_sparse = is_sparse and typical(term_stride) >= min(2 * typical(columns) + 1, _FAR_APART)
    is_large = min(typical(nest.sizes[tiling.row_axis]), typical(nest.sizes[-1])) >= 128
    return is_sparse and is_large and address.strides[tiling.row_axis] == 0


def is_worth_transposing(address: Address, nest: Nest, tiling: Tiling) -> bool:
    """Whether many panels read this operand of the rows down its columns, as a weight's gradient reads its input."""
    if tiling.row_axis is None or tiling.vector_axis is None or address.indirect or len(nest.reduced_axes) != 1:
        return False
    term_stride = address.strides[-1]
    is_by_column = address.strides[tiling.row_axis] == 1 and isinstance(term_stride, int) and term_stride >= _FAR_APART
    is_large = min(typical(nest.sizes[tiling.vector_axis]), typical(nest.sizes[-1])) >= 128
    return is_by_column and is_large and address.strides[tiling.vector_axis] == 0
