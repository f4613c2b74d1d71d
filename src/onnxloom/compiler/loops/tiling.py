"""Chooses how a nest runs: which axis fills the vector lanes, and how large a tile stays in registers.

The costs are rough cycles. They only have to tell a good choice from a bad one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from onnxloom.compiler.formulas import Buffer, typical
from onnxloom.compiler.loops.nest import NO_BUFFER, Address, Nest, Op
from onnxloom.dims import Dim

_CYCLES = {
    "exp": 8,
    "exp_nonpositive": 7,
    "log": 14,
    "tanh": 12,
    "erf": 10,
    "erf_plus_one": 8,
    **dict.fromkeys(("expm1", "sinh", "cosh", "asin", "acos", "atan"), 12),
    **dict.fromkeys(("sin", "cos", "tan", "log1p", "integer_power", "float_remainder"), 18),
    **dict.fromkeys(("asinh", "acosh", "atanh", "fractional_power"), 30),
    "power": 60,
    "div": 4,
    "sqrt": 6,
    "literal": 0,
    "reduce": 0,
    "only_if": 0,
    "dot": 0.55,
    "byte_dot": 1,
    "may_saturate": 3,
}
_SIMPLE_CYCLES = 0.4
_CYCLES_PER_SCATTERED_LANE, _TURN_CYCLES = 2, 3
_ADD_LATENCY = 4
# The processor cannot look far enough ahead to overlap longer work on one vector with that on the next.
_LONGEST_LONE_CHAIN = 6
# A panel of the operand that all rows share should stay in the second-level cache.
_LARGEST_PANEL = 512 << 10
_MOST_TILE_ROWS, _MOST_TILE_VECTORS = 12, 4
_ANY_ROWS = 840
# A float32 total takes about this many terms.
LONGEST_BATCH = 256
_SLIDING_ROWS, MOST_SLIDING_TAPS = 8, 11
# Two products are under way for each sum, beside a vector of ones.
_BYTE_DOT_REGISTERS = 3
# Each row of a joined tile needs a register for its address.
_LONGEST_JOINED_ROW, _FEWEST_JOINED_TERMS, _MOST_JOINED_ROWS = 40, 64, 8


@dataclass(frozen=True)
class Tiling:
    """`lanes` neighbours along `vector_axis` are computed together.

    If `along` names a reduced axis, each of them is summed on its own, in vectors of `along_lanes` along that axis.
    Otherwise a tile of `rows` along `row_axis` by `vectors` vectors is summed at once. It reads its constants in panels
    of `panel_vectors`, if that differs. Its rows run on along the `joined` axes. If it is `sliding`, that load gives
    neighbouring rows the same vectors at different terms. `loops.caching` sets the other fields.

    With no reduction, the loads whose neighbours lie along `turned_axis` are read in squares, and transposed.
    """

    vector_axis: int | None = None
    lanes: int = 1
    along: int | None = None
    along_lanes: int = 1
    row_axis: int | None = None
    rows: int = 1
    vectors: int = 1
    panel_vectors: int = 0
    joined: tuple[int, ...] = ()
    sliding: int | None = None
    turned_axis: int | None = None
    staged: int | None = None
    streamed: int | None = None
    keeps_all_panels: bool = False
    chunk: int = 0
    unrolled: int = 1
    cycles: float = field(default=0, compare=False)

    @property
    def row_axes(self) -> tuple[int, ...]:
        return () if self.row_axis is None else (*self.joined, self.row_axis)

    @property
    def panel_width(self) -> int:
        return self.lanes * (self.panel_vectors or self.vectors)

    def fewest_rows(self, sums: int) -> int:
        return min(-(-sums // self.vectors), -(-self.rows * 2 // 3))


def sharing_axes(nest: Nest, tiling: Tiling) -> list[int]:
    """The axes besides the rows' along which all that the reduction reads as vectors stays the same."""
    if (axis := tiling.vector_axis) is None or tiling.row_axis is None:
        return []
    vectors = [op for op in nest.body if op.address and nest.moves_along(op, axis)]
    others = (other for other in nest.outer_axes if other != axis and other not in tiling.row_axes)
    return [other for other in others if not any(nest.moves_along(op, other) for op in vectors)]


def turned_loads(nest: Nest, axis: int, across: int) -> list[int]:
    """The loads whose neighbours in memory lie `across` the vectors."""
    strides = (
        (number, op.address.strides)
        for number, op in enumerate(nest.ops)
        if op.name == "load" and op.address and not op.needs
    )
    return [number for number, own in strides if own[across] == 1 and own[axis] not in (0, 1)]


def cycles_of(operation: str) -> float:
    return _CYCLES.get(operation, _SIMPLE_CYCLES)


def chain_length(ops: Sequence[Op]) -> int:
    """1 for work that the processor overlaps with that on the next vector by itself, and otherwise 2 or 4."""
    cycles = sum(cycles_of(op.name) for op in ops)
    return 1 if cycles <= _LONGEST_LONE_CHAIN else 2 if cycles <= 4 * _LONGEST_LONE_CHAIN else 4


def choose_tiling(nest: Nest, buffers: Sequence[Buffer]) -> Tiling:
    return min(_Chooser(nest, buffers).candidates(), key=lambda tiling: tiling.cycles)


def choose_untiled(nest: Nest, buffers: Sequence[Buffer]) -> Tiling:
    """The best that sums each result on its own."""
    candidates = (tiling for tiling in _Chooser(nest, buffers).candidates() if tiling.along is not None)
    return min(candidates, key=lambda tiling: tiling.cycles)


def can_repack(address: Address, nest: Nest, buffers: Sequence[Buffer]) -> bool:
    """Whether this is a constant that can be stored in any order at no cost to a run."""
    if address.buffer == NO_BUFFER or address.indirect or (array := buffers[address.buffer].array) is None:
        return False
    sizes = [size for size, stride in zip(nest.sizes, address.strides, strict=True) if stride != 0]
    static = all(isinstance(size, int) for size in (*sizes, *address.strides, address.offset))
    return static and math.prod(map(typical, sizes)) <= array.size


def is_worth_copying(address: Address, tiling: Tiling) -> bool:
    """Whether all rows share this operand, and would each gather it from scattered places."""
    if tiling.row_axis is None or tiling.vector_axis is None or address.indirect or address.buffer == NO_BUFFER:
        return False
    return address.strides[tiling.row_axis] == 0 and address.strides[tiling.vector_axis] not in (0, 1)


def is_worth_compacting(address: Address, nest: Nest, tiling: Tiling) -> bool:
    """Whether many rows share this operand, and its own lie so far apart that no prefetcher follows them."""
    if tiling.row_axis is None or tiling.vector_axis is None or address.indirect or len(nest.reduced_axes) != 1:
        return False
    step, columns = address.strides[-1], nest.sizes[tiling.vector_axis]
    is_spread = isinstance(step, int) and isinstance(columns, int) and step > 2 * columns
    are_many = min(typical(nest.sizes[tiling.row_axis]), typical(nest.sizes[-1])) >= 128
    return is_spread and are_many and address.strides[tiling.row_axis] == 0


class _Chooser:
    def __init__(self, nest: Nest, buffers: Sequence[Buffer]) -> None:
        self.nest, self.buffers = nest, buffers
        self.sizes = [typical(size) for size in nest.sizes]
        self.points = math.prod(self.sizes[: nest.n_outer])
        self.terms = math.prod(self.sizes[nest.n_outer :])
        ops = nest.body or nest.ops
        floats = [op.dtype.itemsize for op in ops if op.dtype.kind == "f"]
        self.itemsize = max(min(floats, default=max(op.dtype.itemsize for op in ops)), 4)
        self.lanes = nest.target.vector_bytes // self.itemsize

    def candidates(self) -> Iterator[Tiling]:
        nest = self.nest
        scalar_epilogue = self.points * self._cycles(nest.epilogue, None)
        for axis in reversed(nest.outer_axes):
            tiling = Tiling(axis, self.lanes)
            epilogue = self._vector_count(axis, self.points) * self._cycles(nest.epilogue, axis)
            tiling = self._tiled(tiling) if nest.body else tiling
            yield replace(tiling, cycles=tiling.cycles + epilogue)
            yield from () if nest.body else self._turned(axis)
            for along in nest.reduced_axes:
                sums = self._vector_count(axis, self.points) * self.lanes * 1.5 + self._along_cycles(along)
                yield Tiling(axis, self.lanes, along, self.lanes, cycles=sums + epilogue)
        for along in nest.reduced_axes:
            cycles = self._along_cycles(along) + self.points * 5 + scalar_epilogue
            yield Tiling(along=along, along_lanes=self.lanes, cycles=cycles)
        body = self.points * self.terms * max(self._cycles(nest.body, None), 1.5) if nest.body else 0
        yield Tiling(cycles=body + scalar_epilogue)

    def _turned(self, axis: int) -> Iterator[Tiling]:
        nest = self.nest
        for across in nest.outer_axes:
            if loads := [nest.ops[n] for n in turned_loads(nest, axis, across) if self._is_far(nest.ops[n], axis)]:
                vectors = self._vector_count(across, self._vector_count(axis, self.points)) * self.lanes
                cycles = self._cycles([op for op in nest.ops if op not in loads], axis) + _TURN_CYCLES * len(loads)
                yield Tiling(axis, self.lanes, turned_axis=across, cycles=vectors * cycles)

    def _is_far(self, op: Op, axis: int) -> bool:
        return op.address is not None and self._is_scattered(op.address, axis)

    def _vector_count(self, axis: int, elements: float) -> float:
        return elements / self.sizes[axis] * math.ceil(self.sizes[axis] / self.lanes)

    def _along_cycles(self, along: int) -> float:
        return self.points * (self._vector_count(along, self.terms) * self._cycles(self.nest.body, along) + 1)

    def _cycles(self, ops: Sequence[Op], axis: int | None) -> float:
        lanes = 1 if axis is None else self.lanes
        total = 0.0
        for op in ops:
            if axis is not None and op.name != "index" and op.address and self._is_scattered(op.address, axis):
                total += _CYCLES_PER_SCATTERED_LANE * lanes
            else:
                total += cycles_of(op.name)
        return total

    def _is_scattered(self, address: Address, axis: int) -> bool:
        if any(axis in self.nest.moving_axes[number] for number, _ in address.indirect):
            return True
        return address.strides[axis] not in (0, 1) and not can_repack(address, self.nest, self.buffers)

    def _tiled(self, tiling: Tiling) -> Tiling:
        """With the tile that shares the most loads, and the cycles of the reduction."""
        axis = tiling.vector_axis
        assert axis is not None
        tiling = replace(tiling, row_axis=self._row_axis(axis))
        copies, steady = 0.0, []
        for op in self.nest.body:
            if op.address and self._is_scattered(op.address, axis) and is_worth_copying(op.address, tiling):
                moving = (size for size, stride in zip(self.sizes, op.address.strides, strict=True) if stride != 0)
                copies += math.prod(moving) * _CYCLES_PER_SCATTERED_LANE
            elif (
                tiling.row_axis is None
                or (op.address and self._is_scattered(op.address, axis))
                or (
                    op.name != "load" and self.nest.moves_along(op, axis) and self.nest.moves_along(op, tiling.row_axis)
                )
            ):
                steady.append(op)
        step = max(self._cycles(steady, axis), 0.5)
        rows, columns = 1 if tiling.row_axis is None else self.sizes[tiling.row_axis], self.sizes[axis]
        vectors = math.ceil(columns / self.lanes)
        # No tile should be chosen for dividing a guess.
        rows = _ANY_ROWS if tiling.row_axis is not None and isinstance(self.nest.sizes[tiling.row_axis], Dim) else rows
        if self._joins_rows(tiling):
            tiling, rows = replace(tiling, joined=tuple(sharing_axes(self.nest, tiling))), _ANY_ROWS

        def tile_cycles(tile: tuple[int, int]) -> float:
            return sum(
                row_count
                * column_count
                * max(r * v * step, (r + v) / 2, 1.5 * v, _ADD_LATENCY)
                * (1 + 0.3 / r + 0.1 / v)
                for r, row_count in _pieces(rows, tile[0])
                for v, column_count in _pieces(vectors, tile[1])
            )

        best = min(self._tiles(min(rows, _MOST_JOINED_ROWS) if tiling.joined else rows, vectors, step), key=tile_cycles)
        cycles = tile_cycles(best) * self.points / (rows * columns) * self.terms + copies
        if (sliding := self._sliding(tiling)) is not None:
            tiling = replace(tiling, sliding=sliding)
            best = min(rows, _SLIDING_ROWS), min(vectors, self.nest.target.vector_registers // (2 * _SLIDING_ROWS))
        return replace(tiling, rows=best[0], vectors=best[1], cycles=cycles)

    def _sliding(self, tiling: Tiling) -> int | None:
        """The pixels of a depthwise convolution, which would otherwise be loaded once for each product."""
        nest, row, axis, taps = self.nest, tiling.row_axis, tiling.vector_axis, self.sizes[-1]
        if row is None or axis is None or tiling.joined or taps > MOST_SLIDING_TAPS:
            return None
        if self.terms > LONGEST_BATCH or not all(isinstance(size, int) for size in nest.sizes[nest.n_outer :]):
            return None
        loads = ((op, op.address.strides) for op in nest.body if op.address and not op.address.indirect)
        found = (op for op, s in loads if s[axis] == 1 and s[-1] != 0 and s[row] in (s[-1] * n for n in range(1, taps)))
        return next(map(nest.ops.index, found), None)

    def _joins_rows(self, tiling: Tiling) -> bool:
        """The lines of a small image would each end in a part of a tile."""
        if tiling.row_axis is None or self.terms < _FEWEST_JOINED_TERMS or not sharing_axes(self.nest, tiling):
            return False
        size = self.nest.sizes[tiling.row_axis]
        return typical(size) < _LONGEST_JOINED_ROW and (isinstance(size, Dim) or size % 6 != 0)

    def _tiles(self, rows: int, vectors: int, step: float) -> Iterator[tuple[int, int]]:
        nest = self.nest
        assert nest.reduction is not None
        width = max(nest.ops[nest.reduction].dtype.itemsize // self.itemsize, 1)
        # A long body hides the latency of the sum by itself, and needs the registers.
        most = 2 if step > _ADD_LATENCY else nest.target.vector_registers // width
        for v in range(1, min(vectors, _MOST_TILE_VECTORS, most) + 1):
            if v > 2 and rows > 1 and self.terms * v * nest.target.vector_bytes > _LARGEST_PANEL:
                return
            spare = v + 1 + (step > 0.5) + _BYTE_DOT_REGISTERS * any(op.name == "byte_dot" for op in nest.body)
            for r in range(1, max(min(rows, _MOST_TILE_ROWS, (most - spare) // v), 1) + 1):
                yield r, v

    def _row_axis(self, axis: int) -> int | None:
        """An axis whose positions all use the same vector operand."""
        operands = [op.address for op in self.nest.body if op.address and op.address.strides[axis] != 0]
        shared = [row for row in self.nest.outer_axes if any(a.strides[row] == 0 for a in operands)]
        return max(shared, key=lambda row: (min(self.sizes[row], 4), row), default=None)


def _pieces(size: int, piece: int) -> list[tuple[int, int]]:
    """The sizes that `size` is cut into, each with its count."""
    return [(piece, size // piece), *([(size % piece, 1)] if size % piece else [])]
