"""Writes the instructions that compute a nest's operations at one position, or at a vector of neighbours."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import Any

import numpy as np

from onnxloom.compiler.formulas import dense_strides, typical
from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import BOOL, FLOAT64, INT32, INT64, Value, concatenate
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.loops.nest import NO_BUFFER, Address, Nest, Op
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.loops.tiling import Tiling
from onnxloom.compiler.routines.convention import FAULT, GO_ON, argument
from onnxloom.compiler.targets.instructions import (
    add_byte_products,
    add_dot_products,
    add_halves,
    add_int16_products,
    add_pair_sums,
)
from onnxloom.dims import Dim, Size

_LARGEST_SHORT_STRIDE = 1 << 20
# How far ahead of its reads a product of few rows prefetches its matrix.
_PREFETCH_DISTANCE = 1024
# In a position, the number of a row along collapsed axes.
ROW = -1


@dataclass(frozen=True)
class Point:
    """A point of the iteration space, and the `lanes` neighbours along `axis` that start there.

    `mask` picks the active lanes, and `active_lanes` counts them if that is a constant. `known` has the values that
    were computed in a block which dominates this one. `cannot_saturate` says that the nest's `saturation_flag` is 0
    here, and `condition_holds` that its `condition` does. `tile_start` is where the current panel begins on the vector
    axis, and `panel_offset` how far the lanes are from there. `panel` holds the tiling's `precomputed_op`.
    """

    position: Mapping[int, Integer] = field(default_factory=dict)
    axis: int | None = None
    lanes: int = 1
    mask: Value | None = None
    active_lanes: int | None = None
    cannot_saturate: bool = False
    condition_holds: bool = False
    tile_start: Integer = 0
    panel_offset: Integer = 0
    panel: Value | None = None
    known: dict[Any, Value] = field(default_factory=dict)

    def at(self, axis: int | None, index: Integer) -> Point:
        return self if axis is None else replace(self, position={**self.position, axis: index})

    def at_all(self, position: Mapping[int, Integer]) -> Point:
        return replace(self, position={**self.position, **position})

    def in_new_block(self) -> Point:
        return replace(self, known={})


class Evaluator:
    """Evaluates a nest's operations in one function, whose first parameter points to the kernel's arguments.

    Those are the address of each buffer, the value of each formula in `sizes`, and the bits of each scalar.
    """

    def __init__(self, nest: Nest, writer: Writer, tiling: Tiling) -> None:
        self.nest = nest
        self.writer = writer
        self.tiling = tiling
        sizes = [*nest.sizes, *(op.detail for op in nest.ops if op.name == "checked")]
        for address in nest.addresses:
            sizes += [*address.strides, address.offset, address.panel, *(factor for _, factor in address.indirect)]
        self.sizes = tuple(dict.fromkeys(size for size in sizes if isinstance(size, Dim)))
        n_buffers = 1 + max(address.buffer for address in nest.addresses)
        arguments = (argument(writer, position) for position in count())
        self._buffers = [writer.pointer(next(arguments)) for _ in range(n_buffers)]
        self._sizes = {size: next(arguments) for size in self.sizes}
        self._scalars = [next(arguments) for op in nest.ops if op.name == "scalar"]
        self._faulty = self.writer.variable(self.writer.constant(0, BOOL))

    def note_fault(self, happened: Value) -> None:
        self._faulty.set(self._faulty.get() | happened)

    def finish(self) -> None:
        self.writer.ret(self._faulty.get().select(self.writer.integer(FAULT), GO_ON))

    def size(self, size: Size) -> Integer:
        return size if isinstance(size, int) else self._sizes[size]

    def store(self, points: Sequence[Point], reduced: Sequence[Value] = ()) -> None:
        """Computes the results, given the values of the reduction, and stores them.

        Several points are computed as one long vector, so that they hide one another's latency.
        """
        result = self.nest.ops[-1].args[0]
        for point, total in zip(points, reduced, strict=False):
            assert self.nest.reduction is not None
            self.assume(self.nest.reduction, point, self._without_hidden_terms(total, point))
        lanes = points[0].lanes
        joint = points[0] if len(points) == 1 else self._joint_point(points)
        values = self.value(result, joint).splat(lanes * len(points))
        for number, point in enumerate(points):
            self._store(values.part(number * lanes, lanes), point)

    def _without_hidden_terms(self, total: Value, point: Point) -> Value:
        """`total` as the nest's `sum_within` has it."""
        if self.nest.sum_within is None:
            return total
        is_nan, result = total.binary("ne", total), self.writer.variable(total)
        with self.writer.when(is_nan.any()):
            sums = [self._sum_within(part) for part in self._parts_in_panels(point)]
            result.set(is_nan.select(concatenate(sums).cast(total.dtype), total))
        return result.get()

    def _parts_in_panels(self, point: Point) -> Iterator[Point]:
        """An epilogue's point, cut into points at which packed operands can be loaded."""
        if point.axis is None or not any(address.panel for address in self.nest.addresses):
            yield point
            return
        lanes = math.gcd(point.lanes, self.tiling.panel_width)
        for offset in range(0, point.lanes, lanes):
            column = self.writer.integer(point.position[point.axis] + offset)
            in_panel = column.binary("rem", self.tiling.panel_width)
            mask = None if point.mask is None else point.mask.part(offset, lanes)
            part = replace(point, lanes=lanes, mask=mask, tile_start=column - in_panel, panel_offset=in_panel)
            yield part.at(point.axis, column)

    def _sum_within(self, point: Point) -> Value:
        assert self.nest.sum_within is not None
        writer, (axis,) = self.writer, self.nest.reduced_axes
        point = point.in_new_block()
        first, last = (self.value(bound, point).cast(INT64) for bound in self.nest.sum_within.args[1:])
        total = writer.variable(writer.constant(0, FLOAT64).splat(point.lanes))
        with writer.loop(0, self.size(self.nest.sizes[axis])) as index:
            term = self.value(self.nest.term, point.at(axis, index).in_new_block()).cast(FLOAT64)
            counts = first.binary("le", index) & last.binary("ge", index)
            total.set(counts.splat(point.lanes).select(total.get() + term, total.get()))
        return total.get()

    def _joint_point(self, points: Sequence[Point]) -> Point:
        """A point at which each input of the epilogue is known: as its vectors at all the `points`, concatenated."""
        joint = points[0].in_new_block()
        for number, op in enumerate(self.nest.ops[:-1]):
            is_input = op.address is not None or op.name in ("reduce", "checked")
            if is_input and op in self.nest.epilogue:
                values = [self.value(number, point) for point in points]
                if self.nest.varying_axes[number]:
                    self.assume(number, joint, concatenate([value.splat(joint.lanes) for value in values]))
                else:
                    self.assume(number, joint, values[0])
        return joint

    def _store(self, value: Value, point: Point) -> None:
        op = self.nest.ops[-1]
        assert op.address is not None
        base, index, _ = self._locate(op.address, op, point)
        if point.active_lanes is None or (isinstance(index, Value) and index.lanes > 1):
            self.writer.store(value, base, index, point.mask)
            return
        # Masked stores are slow on AMD's processors. For AVX-512, LLVM gets that of one narrowed integer wrong.
        done = 0
        while done < point.active_lanes:
            lanes = 1 << ((point.active_lanes - done).bit_length() - 1)
            self.writer.store(value.part(done, lanes), base, index + done)
            done += lanes

    def accumulate(self, total: Value, point: Point) -> Value:
        """`total`, combined with the reduction's term at `point`."""
        assert self.nest.reduction is not None
        reduction = self.nest.ops[self.nest.reduction]
        term = self.nest.ops[self.nest.term]
        if term.name != "only_if":
            return self._accumulate(reduction.detail, total, self.nest.term, point)
        condition, operand = term.args
        combined = self._accumulate(reduction.detail, total, operand, point)
        if point.condition_holds:
            return combined
        return self.value(condition, point).splat(total.lanes).select(combined, total)

    def _accumulate(self, kind: str, total: Value, number: int, point: Point) -> Value:
        """A product is fused with the addition that follows it."""
        term = self.nest.ops[number]
        is_product = term.name in ("dot", "int16_dot", "byte_dot") or (term.name == "mul" and term.dtype.kind == "f")
        if kind != "add" or not is_product:
            return OPERATIONS[kind](total, self.value(number, point))
        first, second = (self.value(operand, point) for operand in term.args[:2])
        if term.name == "mul":
            return multiply_add(first, second, total)
        if term.name == "dot":
            return add_dot_products(total, first, second)
        if term.name == "int16_dot":
            return add_int16_products(total, first, second)
        may_saturate = self.nest.saturation_flag is not None and not point.cannot_saturate
        return add_byte_products(total, first, second, may_saturate=may_saturate)

    def add_to_block(self, block: Value | None, point: Point) -> Value:
        """Goes on with the integer sum of the nest's `block_sum`, or starts it.

        A "narrow_dot" multiplies bytes so small that a block's products can be added up as int16s.
        """
        number = self.nest.innermost_term
        term = self.nest.ops[number]
        if term.name == "narrow_dot":
            return add_pair_sums(block, *(self.value(operand, point) for operand in term.args))
        return self.value(number, point) if block is None else self._accumulate("add", block, number, point)

    def add_block(self, total: Value, block: Value, point: Point) -> Value:
        assert self.nest.block_sum is not None
        term, shift, factor = self.nest.block_sum.args
        if self.nest.ops[term].name == "narrow_dot":
            block = add_halves(0, block)
        return multiply_add(block.cast(total.dtype) + self.value(shift, point), self.value(factor, point), total)

    def value(self, number: int, point: Point) -> Value:
        key = self._key(number, point)
        if key not in point.known:
            op = self.nest.ops[number]
            if point.panel is not None and number == self.tiling.precomputed_op:
                point.known[key] = self.writer.load(point.panel, op.dtype, self.index_in_panel(point), point.lanes)
            else:
                point.known[key] = self._compute(op, point)
        return point.known[key]

    def assume(self, number: int, point: Point, value: Value) -> None:
        point.known[self._key(number, point)] = value

    def index_in_panel(self, point: Point) -> Integer:
        """Where the precomputed panel has the lanes at `point`."""
        strides = dense_strides([*self.nest.reduced_sizes, self.tiling.panel_width])
        index: Integer = point.panel_offset
        for axis, stride in zip(self.nest.reduced_axes, strides, strict=False):
            index += _scaled(point.position[axis], typical(stride))
        return index

    def _panel_row(self, op: Op, point: Point) -> Value:
        """A pointer to the row of a packed operand's panel that holds the lanes at `point`."""
        address = op.address
        assert address is not None
        per_element = 2 if address.in_nibbles else 1
        strides = tuple(stride // per_element for stride in _without_axis(address, point.axis).strides)
        start, _ = self._offsets(address._replace(strides=strides), point, short=True)
        first_column = self.writer.integer(point.tile_start)
        if point.axis is not None and isinstance(self.nest.sizes[point.axis], Dim):
            # The last panel is then taken a vector at a time.
            lane = first_column.binary("rem", self.tiling.panel_width)
            start += lane
            first_column -= lane
        if address.in_nibbles:
            first_column >>= 1
        start += _scaled(first_column, self.size(address.panel))
        return self.writer.element(self._buffers[address.buffer], op.dtype, start)

    def panel_of(self, number: int, corner: Point) -> tuple[Value, int]:
        """Where this tile's panel of a packed constant starts, and how many bytes it takes."""
        nest = self.nest
        op = nest.ops[number]
        assert op.address is not None
        terms = math.prod(typical(nest.sizes[axis]) for axis in nest.reduced_axes if op.address.strides[axis] != 0)
        size = terms * self.tiling.panel_width * op.dtype.itemsize
        if op.address.in_nibbles:
            size //= 2
        first_term = replace(corner, axis=self.tiling.vector_axis).at_all(dict.fromkeys(nest.reduced_axes, 0))
        return self._panel_row(op, first_term), size

    def pointer_to(self, number: int, point: Point) -> Value:
        """To the element that a load takes in the first lane of a `point`."""
        op = self.nest.ops[number]
        assert op.address is not None
        base, index, _ = self._locate(op.address, op, point)
        return self.writer.element(base, op.dtype, index)

    def prefetch(self, number: int, point: Point) -> None:
        """Ahead of a load whose lanes are neighbours."""
        op = self.nest.ops[number]
        assert op.address is not None
        start = self._panel_row(op, point) if op.address.panel else self.pointer_to(number, point)
        self.writer.prefetch(start, BOOL, _PREFETCH_DISTANCE, level=1)

    def _load_packed(self, op: Op, point: Point) -> Value:
        """Panels are padded to full tiles, so no lane needs a mask."""
        assert op.address is not None
        writer, lanes = self.writer, point.lanes
        row = self._panel_row(op, point)
        if not op.address.in_nibbles:
            return writer.load(row, op.dtype, point.panel_offset, lanes)
        # Each lane gets the word with its nibble, shifts that to the top, and shifts it back with its sign.
        assert isinstance(point.panel_offset, int)
        word = np.dtype(f"i{min(lanes // 2, 4)}")
        words = writer.load(row, word, point.panel_offset // 2 // word.itemsize, max(lanes // 8, 1)).cast(INT32)
        words = words.splat(lanes) if words.lanes == 1 else words.shuffle(words, [lane // 8 for lane in range(lanes)])
        shifts = writer.vector([28 - 4 * (lane % 8) for lane in range(lanes)], INT32)
        return ((words << shifts) >> 28).cast(op.dtype)

    def _key(self, number: int, point: Point) -> tuple[Any, ...]:
        return number, *(point.position.get(axis) for axis in sorted(self.nest.varying_axes[number]))

    def _compute(self, op: Op, point: Point) -> Value:
        writer = self.writer
        if op.name == "literal":
            return writer.constant(np.frombuffer(op.detail, op.dtype)[0].item(), op.dtype)
        if op.name == "scalar":
            return self._scalars[op.detail].cast(np.dtype(f"i{op.dtype.itemsize}")).bits_as(op.dtype)
        if op.address is not None:
            if op.address.buffer == NO_BUFFER:
                start, lane_offsets = self._offsets(op.address, point, short=False)
                return writer.integer(start) if lane_offsets is None else lane_offsets + start
            if op.address.panel:
                return self._load_packed(op, point)
            base, index, lanes = self._locate(op.address, op, point)
            return writer.load(base, op.dtype, index, lanes, point.mask)
        if op.name == "sum_within":
            return self.value(op.args[0], point)
        args = [self.value(number, point) for number in op.args]
        if op.name == "cast":
            return args[0].cast(op.dtype)
        if op.name == "narrow":
            return args[0].narrowed(op.dtype)
        if op.name == "checked":
            return self._checked(args[0], self.size(op.detail), point)
        return OPERATIONS[op.name](*args)

    def _checked(self, index: Value, size: Integer, point: Point) -> Value:
        """An index counted from the front. One out of range becomes 0, and makes the kernel report a fault."""
        index = (index < 0).select(index + size, index)
        outside = (index < 0) | index.binary("ge", size)
        faulty = outside
        if point.mask is not None and outside.lanes > 1:
            faulty &= point.mask
        self.note_fault(faulty.any())
        return outside.select(0, index)

    def _locate(self, address: Address, op: Op, point: Point) -> tuple[Value, Integer, int]:
        """A pointer, an index or a vector of them, and how many elements they lead to."""
        base = self._buffers[address.buffer]
        is_gathered = any(point.axis in self.nest.varying_axes[number] for number, _ in address.indirect)
        if point.axis is not None and address.strides[point.axis] == 1 and not is_gathered:
            start, _ = self._offsets(_without_axis(address, point.axis), point, short=True)
            return base, start + point.position[point.axis], point.lanes
        start, lane_offsets = self._offsets(address, point, short=True)
        if lane_offsets is None:
            return base, start, 1
        return self.writer.element(base, op.dtype, start), lane_offsets, point.lanes

    def _offsets(self, address: Address, point: Point, *, short: bool) -> tuple[Integer, Value | None]:
        """The uniform part of an address, and what each lane adds to it. A `short` vector may be of int32s."""
        row_axes = self.tiling.row_axes
        strides = dict(enumerate(address.strides))
        if ROW in point.position and all(self.nest.can_collapse(address, *pair) for pair in pairwise(row_axes)):
            strides |= {**dict.fromkeys(row_axes, 0), ROW: strides[row_axes[-1]]}
        start = self.size(address.offset)
        for axis, stride in strides.items():
            if stride != 0:
                start += _scaled(point.position[axis], self.size(stride))
        terms = [self.value(number, point) * self.size(factor) for number, factor in address.indirect]
        step = 0 if point.axis is None or point.lanes == 1 else self.size(address.strides[point.axis])
        lane_offsets = None
        if isinstance(step, Value):
            lane_offsets = self.writer.vector(range(point.lanes), INT64) * step
        elif step:
            fits = short and abs(step) < _LARGEST_SHORT_STRIDE and all(term.lanes == 1 for term in terms)
            lane_offsets = self.writer.vector(range(0, step * point.lanes, step), INT32 if fits else INT64)
        for term in terms:
            if term.lanes == 1:
                start += term
            else:
                lane_offsets = term if lane_offsets is None else lane_offsets + term
        return start, lane_offsets


def _without_axis(address: Address, left_out: int | None) -> Address:
    strides = tuple(0 if axis == left_out else stride for axis, stride in enumerate(address.strides))
    return address._replace(strides=strides)


def _scaled(a: Integer, b: Integer) -> Integer:
    return 0 if 0 in (a, b) else a * b
