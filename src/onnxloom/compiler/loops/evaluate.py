"""Writes the instructions that compute a nest's operations at one position, or at a vector of neighbours."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import Any

import numpy as np

from onnxloom.compiler.formulas import dense_strides, typical
from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import BOOL, INT32, INT64, Value, concatenate
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.loops.nest import NO_BUFFER, Address, Nest, Op
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.loops.tiling import Tiling
from onnxloom.compiler.routines.convention import FAULT, GO_ON, argument
from onnxloom.compiler.targets.instructions import add_byte_products, add_dot_products
from onnxloom.dims import Dim, Size

_LARGEST_SHORT_STRIDE = 1 << 20
# How far ahead of its reads a single row asks for its weights.
_FETCHED_BYTES = 1024
# In a position, the number of a row that runs along several axes.
ROW = -1


@dataclass(frozen=True)
class Place:
    """A position, and the `lanes` neighbours along `axis` that start there, of which `mask` picks the real ones.

    `tile_start` is where the current panel of the vector axis begins, and `in_panel` how far the lanes are from there.
    `panel` holds what has been staged. `known` holds values already computed in a block that leads here. `real_lanes`
    counts what a constant mask picks. `is_safe` says that the nest's `risk` is 0 here, and `counts` that its
    `condition` holds.
    """

    position: Mapping[int, Integer] = field(default_factory=dict)
    axis: int | None = None
    lanes: int = 1
    mask: Value | None = None
    real_lanes: int | None = None
    is_safe: bool = False
    counts: bool = False
    tile_start: Integer = 0
    in_panel: int = 0
    panel: Value | None = None
    known: dict[Any, Value] = field(default_factory=dict)

    def at(self, axis: int | None, index: Integer) -> Place:
        return self if axis is None else replace(self, position={**self.position, axis: index})

    def at_all(self, position: Mapping[int, Integer]) -> Place:
        return replace(self, position={**self.position, **position})

    def in_new_block(self) -> Place:
        return replace(self, known={})


class Evaluator:
    """The function's first parameter leads to its arguments: the address of each buffer, the value of each formula in
    `sizes`, and the bits of each scalar."""

    def __init__(self, nest: Nest, writer: Writer, tiling: Tiling) -> None:
        self.nest, self.writer, self.tiling = nest, writer, tiling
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

    def store(self, places: Sequence[Place], reduced: Sequence[Value] = ()) -> None:
        """Computes the results, given the values of the reduction, and stores them.

        Several places are computed as one long vector, so that they hide one another's latency.
        """
        result = self.nest.ops[-1].args[0]
        for place, total in zip(places, reduced, strict=False):
            assert self.nest.reduction is not None
            self.assume(self.nest.reduction, place, total)
        lanes, whole = places[0].lanes, places[0].in_new_block() if len(places) > 1 else places[0]
        for number, op in enumerate(self.nest.ops[:-1]) if len(places) > 1 else ():
            if (op.address or op.name in ("reduce", "checked")) and op in self.nest.epilogue:
                own = [self.value(number, place) for place in places]
                is_shared = not self.nest.moving_axes[number]
                self.assume(number, whole, own[0] if is_shared else concatenate([x.splat(lanes) for x in own]))
        values = self.value(result, whole).splat(lanes * len(places))
        for number, place in enumerate(places):
            self._store(values.part(number * lanes, lanes), place)

    def _store(self, value: Value, place: Place) -> None:
        op = self.nest.ops[-1]
        assert op.address is not None
        base, index, _ = self._locate(op.address, op, place)
        if place.real_lanes is None or (isinstance(index, Value) and index.lanes > 1):
            self.writer.store(value, base, index, place.mask)
            return
        # Masked stores are slow on AMD's processors. For AVX-512, LLVM gets that of one narrowed integer wrong.
        done = 0
        while done < place.real_lanes:
            lanes = 1 << (place.real_lanes - done).bit_length() - 1
            self.writer.store(value.part(done, lanes), base, index + done)
            done += lanes

    def joined(self, total: Value, place: Place) -> Value:
        """`total` with the reduction's term at `place` taken in."""
        assert self.nest.reduction is not None
        reduction = self.nest.ops[self.nest.reduction]
        if (term := self.nest.ops[reduction.args[0]]).name != "only_if":
            return self._joined(reduction.detail, total, reduction.args[0], place)
        joined = self._joined(reduction.detail, total, term.args[1], place)
        return joined if place.counts else self.value(term.args[0], place).splat(total.lanes).select(joined, total)

    def _joined(self, kind: str, total: Value, number: int, place: Place) -> Value:
        term = self.nest.ops[number]
        if kind != "add" or term.name not in ("dot", "byte_dot", *["mul"] * (term.dtype.kind == "f")):
            return OPERATIONS[kind](total, self.value(number, place))
        first, second = (self.value(own, place) for own in term.args[:2])
        if term.name == "byte_dot":
            is_risky = self.nest.risk is not None and not place.is_safe
            return add_byte_products(total, first, second, may_saturate=is_risky)
        return add_dot_products(total, first, second) if term.name == "dot" else multiply_add(first, second, total)

    def value(self, number: int, place: Place) -> Value:
        key = self._key(number, place)
        if key not in place.known:
            op = self.nest.ops[number]
            if place.panel is not None and number == self.tiling.staged:
                place.known[key] = self.writer.load(place.panel, op.dtype, self.place_in_panel(place), place.lanes)
            else:
                place.known[key] = self._compute(op, place)
        return place.known[key]

    def assume(self, number: int, place: Place, value: Value) -> None:
        place.known[self._key(number, place)] = value

    def place_in_panel(self, place: Place) -> Integer:
        strides = dense_strides([*self.nest.sizes[self.nest.n_outer :], self.tiling.panel_width])
        terms = (_scaled(place.position[a], typical(s)) for a, s in zip(self.nest.reduced_axes, strides, strict=False))
        return sum(terms, place.in_panel)

    def _in_panel(self, op: Op, place: Place) -> Value:
        """A pointer to the row of a packed constant's panel that holds the lanes at `place`."""
        assert op.address is not None
        halved = int(op.address.in_nibbles)
        strides = tuple(0 if a == place.axis else s // (1 + halved) for a, s in enumerate(op.address.strides))
        start, _ = self._offsets(op.address._replace(strides=strides), place, short=True)
        first = self.writer.integer(place.tile_start)
        if place.axis is not None and isinstance(self.nest.sizes[place.axis], Dim):
            # The last panel is then taken a vector at a time.
            start, first = start + (lane := first.binary("rem", self.tiling.panel_width)), first - lane
        start = start + _scaled(first >> halved, self.size(op.address.panel))
        return self.writer.element(self._buffers[op.address.buffer], op.dtype, start)

    def panel_of(self, number: int, corner: Place) -> tuple[Value, int]:
        """Where the terms of a packed constant start for this tile, and how many bytes they take."""
        op, first = self.nest.ops[number], {**corner.position, **dict.fromkeys(self.nest.reduced_axes, 0)}
        assert op.address is not None
        terms = math.prod(typical(self.nest.sizes[a]) for a in self.nest.reduced_axes if op.address.strides[a] != 0)
        size = terms * self.tiling.panel_width * op.dtype.itemsize >> op.address.in_nibbles
        return self._in_panel(op, replace(corner, position=first, axis=self.tiling.vector_axis)), size

    def fetch_ahead(self, number: int, place: Place) -> None:
        self.writer.prefetch(self._in_panel(self.nest.ops[number], place), BOOL, _FETCHED_BYTES, level=1)

    def _packed(self, op: Op, place: Place) -> Value:
        """Panels are padded to whole tiles, so no lane needs a mask."""
        assert op.address is not None
        writer, row, lanes = self.writer, self._in_panel(op, place), place.lanes
        if not op.address.in_nibbles:
            return writer.load(row, op.dtype, place.in_panel, lanes)
        word = np.dtype(f"i{min(lanes // 2, 4)}")
        words = writer.load(row, word, place.in_panel // 2 // word.itemsize, max(lanes // 8, 1)).cast(INT32)
        words = words.splat(lanes) if words.lanes == 1 else words.shuffle(words, [lane // 8 for lane in range(lanes)])
        tops = words.binary("shl", writer.vector([28 - 4 * (lane % 8) for lane in range(lanes)], INT32))
        return tops.binary("shr", 28).cast(op.dtype)

    def _key(self, number: int, place: Place) -> tuple[Any, ...]:
        return number, *(place.position.get(axis) for axis in sorted(self.nest.moving_axes[number]))

    def _compute(self, op: Op, place: Place) -> Value:
        writer = self.writer
        if op.name == "literal":
            return writer.constant(np.frombuffer(op.detail, op.dtype)[0].item(), op.dtype)
        if op.name == "scalar":
            return self._scalars[op.detail].cast(np.dtype(f"i{op.dtype.itemsize}")).bits_as(op.dtype)
        if op.address is not None:
            if op.address.buffer == NO_BUFFER:
                start, spread = self._offsets(op.address, place, short=False)
                return writer.integer(start) if spread is None else spread + start
            if op.address.panel:
                return self._packed(op, place)
            base, index, lanes = self._locate(op.address, op, place)
            return writer.load(base, op.dtype, index, lanes, place.mask)
        args = [self.value(number, place) for number in op.args]
        if op.name in ("cast", "narrow"):
            return args[0].cast(op.dtype) if op.name == "cast" else args[0].narrowed(op.dtype)
        return (
            self._checked(args[0], self.size(op.detail), place) if op.name == "checked" else OPERATIONS[op.name](*args)
        )

    def _checked(self, index: Value, size: Integer, place: Place) -> Value:
        """An index counted from the front. One out of range becomes 0, and makes the kernel report a fault."""
        index = (index < 0).select(index + size, index)
        outside = (index < 0) | index.binary("ge", size)
        real = outside & place.mask if place.mask is not None and outside.lanes > 1 else outside
        self.note_fault(real.any())
        return outside.select(0, index)

    def _locate(self, address: Address, op: Op, place: Place) -> tuple[Value, Integer, int]:
        """A pointer, an index or a vector of them, and how many elements they lead to."""
        base = self._buffers[address.buffer]
        moving = [place.axis in self.nest.moving_axes[number] for number, _ in address.indirect]
        if place.axis is not None and address.strides[place.axis] == 1 and not any(moving):
            flat = address._replace(strides=tuple(0 if a == place.axis else s for a, s in enumerate(address.strides)))
            start, _ = self._offsets(flat, place, short=True)
            return base, start + place.position[place.axis], place.lanes
        start, spread = self._offsets(address, place, short=True)
        if spread is None:
            return base, start, 1
        return self.writer.element(base, op.dtype, start), spread, place.lanes

    def _offsets(self, address: Address, place: Place, *, short: bool) -> tuple[Integer, Value | None]:
        """What all lanes share of an address, and what each adds. A `short` vector may be of int32s."""
        start, spread = self.size(address.offset), None
        strides, row_axes = dict(enumerate(address.strides)), self.tiling.row_axes
        if ROW in place.position and all(self.nest.runs_on(address, *pair) for pair in pairwise(row_axes)):
            strides |= {**dict.fromkeys(row_axes, 0), ROW: strides[row_axes[-1]]}
        for axis, stride in strides.items():
            if stride != 0:
                start += _scaled(place.position[axis], self.size(stride))
        terms = [self.value(number, place) * self.size(factor) for number, factor in address.indirect]
        step = 0 if place.axis is None or place.lanes == 1 else self.size(address.strides[place.axis])
        if isinstance(step, Value):
            spread = self.writer.vector(range(place.lanes), INT64) * step
        elif step:
            fits = short and abs(step) < _LARGEST_SHORT_STRIDE and all(term.lanes == 1 for term in terms)
            spread = self.writer.vector(range(0, step * place.lanes, step), INT32 if fits else INT64)
        for term in terms:
            if term.lanes == 1:
                start += term
            else:
                spread = term if spread is None else spread + term
        return start, spread


def _scaled(a: Integer, b: Integer) -> Integer:
    return 0 if 0 in (a, b) else a * b
