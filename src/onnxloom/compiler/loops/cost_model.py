"""Chooses a nest's tiling. The costs are rough cycles: they only have to tell a good choice from a bad one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from onnxloom.compiler.formulas import Buffer, typical
from onnxloom.compiler.loops.nest import Address, Nest, Op
from onnxloom.compiler.loops.tiling import (
    LONGEST_BATCH,
    Tiling,
    can_repack,
    is_worth_copying,
    reuse_axes,
    transposed_loads,
)
from onnxloom.dims import Dim, Size
from onnxloom.dims.dim import terms_of

_CYCLES = {
    "exp": 8,
    "exp_nonpositive": 7,
    "log": 14,
    "tanh": 12,
    "erf": 10,
    "erf_plus_one": 8,
    "rough_erf_plus_one": 6,
    **dict.fromkeys(("expm1", "sinh", "cosh", "asin", "acos", "atan"), 12),
    **dict.fromkeys(("sin", "cos", "tan", "log1p", "integer_power", "float_remainder"), 18),
    **dict.fromkeys(("asinh", "acosh", "atanh", "fractional_power"), 30),
    "power": 60,
    "div": 4,
    "sqrt": 6,
    "literal": 0,
    "reduce": 0,
    "only_if": 0,
    "sum_within": 0,
    "dot": 0.55,
    "int16_dot": 0.55,
    "narrow_dot": 0.55,
    "byte_dot": 1,
    "may_saturate": 3,
}
_SIMPLE_CYCLES = 0.4
_CYCLES_PER_GATHERED_LANE = 2
_TRANSPOSE_CYCLES = 3
_ADD_LATENCY = 4
# The processor cannot look far enough ahead to overlap more cycles on one vector with those on the next.
_LONGEST_OVERLAPPED = 6
# A panel should stay in the second-level cache.
_LARGEST_PANEL = 512 << 10
_MOST_TILE_ROWS = 12
_MOST_TILE_VECTORS = 4
# Stands for an unknown number of rows. Most tiles divide it, so none is chosen for dividing a guess.
_ANY_ROWS = 840
_SLIDING_ROWS = 8
_MOST_SLIDING_TAPS = 11
# Two products are under way for each sum, beside a vector of ones.
_BYTE_DOT_REGISTERS = 3
_LONGEST_COLLAPSED_ROW = 40
_FEWEST_COLLAPSED_TERMS = 64
# Each row of a tile over collapsed axes needs a register for its address.
_MOST_COLLAPSED_ROWS = 8


def cycles_of(operation: str) -> float:
    return _CYCLES.get(operation, _SIMPLE_CYCLES)


def interleave_count(ops: Sequence[Op]) -> int:
    """How many vectors to compute side by side, so that they hide one another's latency."""
    cycles = sum(cycles_of(op.name) for op in ops)
    if cycles <= _LONGEST_OVERLAPPED:
        return 1
    return 2 if cycles <= 4 * _LONGEST_OVERLAPPED else 4


def choose_tiling(nest: Nest, buffers: Sequence[Buffer]) -> Tiling:
    return _cheapest(nest, _repackable(nest, buffers))


# The layers of a network repeat a few nests.
@lru_cache(maxsize=512)
def _cheapest(nest: Nest, repackable: frozenset[Address]) -> Tiling:
    return min(_CostModel(nest, repackable).candidates(), key=lambda tiling: tiling.cycles)


def _repackable(nest: Nest, buffers: Sequence[Buffer]) -> frozenset[Address]:
    return frozenset(address for address in nest.addresses if can_repack(address, nest, buffers))


def choose_untiled(nest: Nest, buffers: Sequence[Buffer]) -> Tiling:
    """The best that reduces each result on its own."""
    model = _CostModel(nest, _repackable(nest, buffers))
    candidates = (tiling for tiling in model.candidates() if tiling.reduction_axis is not None)
    return min(candidates, key=lambda tiling: tiling.cycles)


def _loop_length(size: Size) -> int:
    """A typical size leaves no remainder, so a loop over one is weighed at its longest."""
    match terms_of(size):
        case [([atom], 1)] if atom.op == "%":
            return max(typical(atom.args[1]) - 1, 1)
    return typical(size)


class _CostModel:
    def __init__(self, nest: Nest, repackable: frozenset[Address]) -> None:
        self.nest = nest
        self.repackable = repackable
        self.sizes = [_loop_length(size) for size in nest.sizes]
        self.results = math.prod(self.sizes[: nest.n_outer])
        self.terms = math.prod(self.sizes[nest.n_outer :])
        self.itemsize = _lane_bytes(nest.body or nest.ops)
        self.lanes = nest.target.vector_bytes // self.itemsize

    def candidates(self) -> Iterator[Tiling]:
        """Among those of equal cost, the first wins."""
        nest, lanes = self.nest, self.lanes
        if nest.fallback is not None:
            # Only the microkernel has one, which it takes a row at a time.
            row_axes = nest.varying_axes[nest.fallback.args[1]]
            columns = (axis for axis in nest.outer_axes if axis not in row_axes)
            yield from map(self._register_tiled, columns)
            return
        for axis in reversed(nest.outer_axes):
            n_vectors = self._vector_count(axis, self.results)
            epilogue = n_vectors * self._cycles(nest.epilogue, axis)
            if nest.body:
                tiled = self._register_tiled(axis)
                yield replace(tiled, cycles=tiled.cycles + epilogue)
            else:
                yield Tiling(axis, lanes, cycles=epilogue)
                yield from self._transposing(axis)
            for reduced in nest.reduced_axes:
                reduction = n_vectors * lanes * 1.5 + self._reduction_cycles(reduced)
                yield Tiling(axis, lanes, reduction_axis=reduced, reduction_lanes=lanes, cycles=reduction + epilogue)
        scalar_epilogue = self.results * self._cycles(nest.epilogue, None)
        for reduced in nest.reduced_axes:
            cycles = self._reduction_cycles(reduced) + self.results * 5 + scalar_epilogue
            yield Tiling(reduction_axis=reduced, reduction_lanes=lanes, cycles=cycles)
        scalar_body = self.results * self.terms * max(self._cycles(nest.body, None), 1.5) if nest.body else 0
        yield Tiling(cycles=scalar_body + scalar_epilogue)

    def _transposing(self, axis: int) -> Iterator[Tiling]:
        nest = self.nest
        for across in nest.outer_axes:
            strided = (nest.ops[number] for number in transposed_loads(nest, axis, across))
            loads = [op for op in strided if self._gathers(op, axis)]
            if loads:
                n_vectors = self._vector_count(across, self._vector_count(axis, self.results)) * self.lanes
                others = [op for op in nest.ops if op not in loads]
                cycles = self._cycles(others, axis) + _TRANSPOSE_CYCLES * len(loads)
                yield Tiling(axis, self.lanes, transposed_axis=across, cycles=n_vectors * cycles)

    def _vector_count(self, axis: int, elements: float) -> float:
        return elements / self.sizes[axis] * math.ceil(self.sizes[axis] / self.lanes)

    def _reduction_cycles(self, axis: int) -> float:
        """Of reducing each result on its own, in vectors along `axis`."""
        return self.results * (self._vector_count(axis, self.terms) * self._cycles(self.nest.body, axis) + 1)

    def _cycles(self, ops: Sequence[Op], axis: int | None) -> float:
        total = 0.0
        for op in ops:
            if axis is not None and op.name != "index" and self._gathers(op, axis):
                total += _CYCLES_PER_GATHERED_LANE * self.lanes
            else:
                total += cycles_of(op.name)
        return total

    def _gathers(self, op: Op, axis: int) -> bool:
        """Whether a vector along `axis` takes a gather or a scatter."""
        address = op.address
        if address is None:
            return False
        if any(axis in self.nest.varying_axes[number] for number, _ in address.indirect):
            return True
        return address.strides[axis] not in (0, 1) and address not in self.repackable

    def _register_tiled(self, axis: int) -> Tiling:
        """The tile that reuses the most loads. Its cycles are those of the reduction alone."""
        row_axis = self._row_axis(axis)
        tiling = Tiling(axis, self.lanes, row_axis=row_axis)
        term_cycles, copy_cycles = self._body_cycles(tiling, axis)
        columns = self.sizes[axis]
        vectors = math.ceil(columns / self.lanes)
        if row_axis is None:
            rows = most_rows = 1
        elif self._collapses_rows(tiling):
            tiling = replace(tiling, collapsed_axes=tuple(reuse_axes(self.nest, tiling)))
            rows = _ANY_ROWS
            most_rows = _MOST_COLLAPSED_ROWS
        else:
            rows = most_rows = _ANY_ROWS if isinstance(self.nest.sizes[row_axis], Dim) else self.sizes[row_axis]

        def cycles_per_term(tile: tuple[int, int]) -> float:
            return _tiled_cycles(rows, vectors, tile, term_cycles)

        tile = min(self._tiles(most_rows, vectors, term_cycles), key=cycles_per_term)
        cycles = cycles_per_term(tile) * self.results / (rows * columns) * self.terms + copy_cycles
        sliding_load = self._sliding_load(tiling)
        if sliding_load is not None:
            fitting_vectors = max(self.nest.target.vector_registers // (2 * _SLIDING_ROWS), 1)
            tile = min(rows, _SLIDING_ROWS), min(vectors, fitting_vectors)
        return replace(tiling, rows=tile[0], vectors=tile[1], sliding_load=sliding_load, cycles=cycles)

    def _body_cycles(self, tiling: Tiling, axis: int) -> tuple[float, float]:
        """Those of one term of one accumulator, and those of packing operands beforehand."""
        nest, row_axis = self.nest, tiling.row_axis
        copy_cycles = 0.0
        per_accumulator = []
        for op in nest.needed_by(nest.innermost_term):
            gathers = self._gathers(op, axis)
            if gathers and op.address and is_worth_copying(op.address, tiling):
                sizes = (size for size, stride in zip(self.sizes, op.address.strides, strict=True) if stride != 0)
                copy_cycles += math.prod(sizes) * _CYCLES_PER_GATHERED_LANE
                continue
            is_reused = op.name == "load" or not (nest.varies_along(op, axis) and nest.varies_along(op, row_axis))
            if row_axis is None or gathers or not is_reused:
                per_accumulator.append(op)
        return max(self._cycles(per_accumulator, axis), 0.5), copy_cycles

    def _sliding_load(self, tiling: Tiling) -> int | None:
        """The pixels of a depthwise convolution, which would otherwise be loaded once for each product."""
        nest, row_axis, axis = self.nest, tiling.row_axis, tiling.vector_axis
        taps = self.sizes[-1]
        if row_axis is None or axis is None or tiling.collapsed_axes or taps > _MOST_SLIDING_TAPS:
            return None
        if self.terms > LONGEST_BATCH or not nest.has_static_reduction:
            return None
        for op in nest.body:
            if op.address is None or op.address.indirect:
                continue
            strides = op.address.strides
            windows_overlap = any(strides[row_axis] == strides[-1] * step for step in range(1, taps))
            if strides[axis] == 1 and strides[-1] != 0 and windows_overlap:
                return nest.ops.index(op)
        return None

    def _collapses_rows(self, tiling: Tiling) -> bool:
        """Otherwise the lines of a small image would each end in a partial tile."""
        if tiling.row_axis is None or self.terms < _FEWEST_COLLAPSED_TERMS or not reuse_axes(self.nest, tiling):
            return False
        size = self.nest.sizes[tiling.row_axis]
        return typical(size) < _LONGEST_COLLAPSED_ROW and (isinstance(size, Dim) or size % 6 != 0)

    def _tiles(self, most_rows: int, most_vectors: int, term_cycles: float) -> Iterator[tuple[int, int]]:
        """The rows and vectors of each tile that fits the registers."""
        nest = self.nest
        assert nest.reduction is not None
        registers_each = max(nest.ops[nest.reduction].dtype.itemsize // self.itemsize, 1)
        # A long body hides the latency of the sum by itself, and needs the registers.
        registers = 2 if term_cycles > _ADD_LATENCY else nest.target.vector_registers // registers_each
        temporaries = 2 if term_cycles > 0.5 else 1
        if any(op.name == "byte_dot" for op in nest.body):
            temporaries += _BYTE_DOT_REGISTERS
        for vectors in range(1, min(most_vectors, _MOST_TILE_VECTORS, registers) + 1):
            panel_bytes = self.terms * vectors * nest.target.vector_bytes
            if vectors > 2 and most_rows > 1 and panel_bytes > _LARGEST_PANEL:
                return
            fitting_rows = (registers - vectors - temporaries) // vectors
            for rows in range(1, max(min(most_rows, _MOST_TILE_ROWS, fitting_rows), 1) + 1):
                yield rows, vectors

    def _row_axis(self, axis: int) -> int | None:
        """An axis whose positions all use the same vector operand."""
        operands: list[Address] = [op.address for op in self.nest.body if op.address and op.address.strides[axis] != 0]
        reusing = [row for row in self.nest.outer_axes if any(operand.strides[row] == 0 for operand in operands)]
        return max(reusing, key=lambda row: (min(self.sizes[row], 4), row), default=None)


def _lane_bytes(ops: Sequence[Op]) -> int:
    """Those of the narrowest float, or else of the widest integer; and at least 4."""
    floats = [op.dtype.itemsize for op in ops if op.dtype.kind == "f"]
    itemsize = min(floats) if floats else max(op.dtype.itemsize for op in ops)
    return max(itemsize, 4)


def _tiled_cycles(all_rows: int, all_vectors: int, tile: tuple[int, int], term_cycles: float) -> float:
    """Of one term for all the results. A tile is bound by its arithmetic, its loads or the latency of an addition."""
    costs = []
    for rows, row_count in _tile_sizes(all_rows, tile[0]):
        for vectors, column_count in _tile_sizes(all_vectors, tile[1]):
            bound = max(rows * vectors * term_cycles, (rows + vectors) / 2, 1.5 * vectors, _ADD_LATENCY)
            overhead = 1 + 0.3 / rows + 0.1 / vectors
            costs.append(row_count * column_count * bound * overhead)
    return sum(costs)


def _tile_sizes(size: int, tile: int) -> Iterator[tuple[int, int]]:
    """The full tiles and the remainder, each with its count."""
    count, remainder = divmod(size, tile)
    yield tile, count
    if remainder:
        yield remainder, 1
