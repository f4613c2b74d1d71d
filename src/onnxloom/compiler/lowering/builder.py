"""Collects the statements of a graph as its nodes are lowered, with the guards that they need."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from onnxloom.compiler.formulas import (
    INT64,
    TYPICAL_SYMBOL,
    Axis,
    Buffer,
    Expr,
    Index,
    Position,
    Shape,
    UnsupportedError,
    dense_strides,
    flat_index,
    indices_of,
    literal,
    parts_of,
    product,
    read,
)
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.loops.packing import constant_buffer
from onnxloom.compiler.lowering.operand import (
    Operand,
    buffer_filled_by,
    is_native,
    split_groups,
    start_in_buffer,
    with_repeats_joined,
)
from onnxloom.compiler.statements import ExternCall, Guard, Measure, Statement, Write
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import (
    Dim,
    ShapeConstraint,
    Size,
    broadcast,
    is_nonnegative,
    maximum,
    minimum,
    symbol,
    symbols_of,
)
from onnxloom.dims.algebra import is_never_one
from onnxloom.graph.model import Node
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import DType, Tensor, dtype_name

Element: TypeAlias = Callable[[Position], Expr]
_Made = TypeVar("_Made")
_MOST_AXES = 12


@dataclass
class LoopFacts:
    """What earlier tries found out about each loop, by its outputs, so that nested loops are lowered in linear time.

    `varying` has the state and the axis of each size that changes from turn to turn. The code so far `is_stale` if
    one was found too late for it. A `sequential` loop cannot run all its turns at once.
    """

    varying: dict[tuple[str, ...], set[tuple[int, int]]] = field(default_factory=dict)
    sequential: set[tuple[str, ...]] = field(default_factory=set)
    is_stale: bool = False


@dataclass
class OpenBlock:
    """A block that is being written, with the guards and the symbols that all its later statements can count on.

    `shared` has what several rules may need, and the first of them computes.
    """

    statements: list[Statement] = field(default_factory=list)
    guards: dict[tuple[ShapeConstraint, Size], Guard] = field(default_factory=dict)
    symbols: dict[str, None] = field(default_factory=dict)
    shared: dict[Hashable, Any] = field(default_factory=dict)


class Builder:
    """Unless it `may_guess`, it writes the general program, which takes all feeds that are valid.

    `blocks` has the graph's own, then that of each branch and loop being lowered, and `turns` has each loop's turn.
    `batch_axes` are those of the loops that run all at once: a buffer that changes along one gets it as a hidden
    leading axis. `stretched` are the sizes that a run may broadcast from 1. A `node` that `decides_size` keeps
    its products in float32, so that a lower precision changes no such size.
    """

    def __init__(self, target: Target, *, may_guess: bool) -> None:
        self.target, self.may_guess = target, may_guess
        self.node = Node("Identity", (), (), {}, 1)
        self.decides_size = False
        self.blocks = [OpenBlock()]
        self.turns: list[Index] = []
        self.batch_axes: list[Axis] = []
        self.stretched = set[Size]()
        self.loops = LoopFacts()
        # A failed attempt takes back what it added to the `tables`, and calls what it added to `undo`.
        self.tables: list[dict[Any, Any]] = []
        self.undo: list[Callable[[], None]] = []
        self._n_symbols = 0

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the body fails, all that it added is taken back."""
        lists: list[list[Any]] = [self.blocks, self.turns, self.batch_axes, *(own.statements for own in self.blocks)]
        tables = [
            *self.tables,
            *(table for block in self.blocks for table in (block.guards, block.symbols, block.shared)),
        ]
        list_lengths, table_lengths, n_undos = [*map(len, lists)], [*map(len, tables)], len(self.undo)
        try:
            yield
        except BaseException:
            for items, length in zip(lists, list_lengths, strict=True):
                del items[length:]
            for table, length in zip(tables, table_lengths, strict=True):
                while len(table) > length:
                    table.popitem()
            while len(self.undo) > n_undos:
                self.undo.pop()()
            raise

    @contextmanager
    def inside(self, block: OpenBlock) -> Iterator[OpenBlock]:
        node = self.node
        self.blocks.append(block)
        try:
            yield block
        finally:
            self.blocks.pop()
            self.node = node

    def add(self, statement: Statement) -> None:
        guarded = next((block.guards for block in reversed(self.blocks) if block.guards), None)
        statement.after = next(reversed(guarded.values())) if guarded else None
        block = self.blocks[-1]
        block.statements.append(statement)
        block.symbols.update(dict.fromkeys(statement.defines()))
        if isinstance(statement, Guard):
            block.guards[statement.condition, statement.elements] = statement

    def shared(self, function: Callable[..., _Made], operand: Operand, *arguments: Hashable) -> _Made:
        """Calls the function once for these arguments in the current block."""
        made, key = self.blocks[-1].shared, (function, operand.value, operand.axes, arguments)
        if key not in made:
            made[key] = function(operand, *arguments)
        return cast(_Made, made[key])

    def knows(self, *sizes: Size) -> bool:
        """Whether every symbol of these has a value here."""
        return all(any(name in block.symbols for block in self.blocks) for name in symbols_of(*sizes))

    def new_symbol(self) -> str:
        self._n_symbols += 1
        return f"m{self._n_symbols - 1}"

    def measure(self, count: Operand) -> Dim:
        """Makes a size of one int64 that a run computes, and that is not negative."""
        if self.batch_axes:
            raise UnsupportedError("a size depends on data inside a loop that runs all at once")
        name = self.new_symbol()
        source = self.copy(self.reshape(count, ()).map(lambda value: value.cast(INT64)))
        self.add(Measure((self.node,), name, source))
        return symbol(name)

    def require(self, condition: ShapeConstraint, elements: Size = 1, *, is_guess: bool = False) -> None:
        """Guards what follows, unless there are no `elements` to compute."""
        if elements == 0 or (holds := _holds(condition)):
            return
        elements = elements if isinstance(elements, Dim) else 1
        if holds is not None and elements == 1:
            raise UnsupportedError(f"it needs {condition.condition}")
        if not any((condition, elements) in block.guards for block in self.blocks):
            self.add(Guard((self.node,), condition, elements, is_guess))

    def assumes(self, *conditions: ShapeConstraint) -> bool:
        """Whether code may count on them: each is certain, or a guess that holds at typical sizes and not by chance."""
        guesses = [condition for condition in conditions if not _holds(condition)]
        if guesses and not (self.may_guess and all(map(_is_likely, guesses))):
            return False
        for condition in guesses:
            self.require(condition, is_guess=True)
        return True

    def assumes_equal(self, first: Sequence[Size], second: Sequence[Size]) -> bool:
        """For two shapes. A Reshape's formula differs where its size could be 0, which stands for another."""
        differing = (pair for pair in zip(first, second, strict=True) if pair[0] != pair[1])
        return len(first) == len(second) and self.assumes(*(ShapeConstraint("equal", pair) for pair in differing))

    def from_front(self, position: Size, size: Size) -> Size:
        """A position on an axis of `size`, where a negative one counts from the back."""
        if is_nonnegative(position) or self.assumes(ShapeConstraint("at_most", (0, position))):
            return position
        if self.assumes(ShapeConstraint("at_most", (position, -1))):
            return position + size
        return position + size * minimum(maximum(-position, 0), 1)

    def at_most(self, low: Size, high: Size, elements: Size = 1) -> None:
        if low != high:
            self.require(ShapeConstraint("at_most", (low, high)), elements)

    def equal(self, first: Size, *others: Size, is_guess: bool = False) -> Size:
        """Guards that the sizes are equal, and gives the plainest."""
        for other in others:
            if other != first:
                self.require(ShapeConstraint("equal", (first, other)), is_guess=is_guess)
                first = min(first, other, key=lambda size: size.weight if isinstance(size, Dim) else 0)
        return first

    def broadcast(self, *shapes: Sequence[Size]) -> Shape:
        """The shape to which `Operand.at` then stretches operands of these."""
        columns = ([s[-axis] for s in shapes if len(s) >= axis] for axis in range(max(map(len, shapes)), 0, -1))
        return tuple(reduce(self._broadcast_sizes, column) for column in columns)

    def _broadcast_sizes(self, first: Size, second: Size) -> Size:
        if first == 1 or second in (1, first):
            return second if first == 1 else first
        stretchable = [size for size in (first, second) if not is_never_one(size)]
        if not stretchable:
            return self.equal(first, second)
        if self.may_guess and _holds(ShapeConstraint("equal", (first, second))) is not False:
            return self.equal(first, second, is_guess=True)
        self.require(ShapeConstraint("broadcast", (first, second)))
        self.stretched.update(stretchable)
        return broadcast(first, second)

    def new_axes(self, shape: Iterable[Size]) -> tuple[Axis, ...]:
        axes = tuple(map(Axis, shape))
        if len(axes) > _MOST_AXES:
            raise UnsupportedError(f"it needs more than {_MOST_AXES} axes")
        for axis in axes:
            self.at_most(0, axis.size)
        return axes

    def whole(self, buffer: Buffer, hidden: Sequence[Axis] = ()) -> Operand:
        axes = tuple(map(Axis, buffer.shape[len(hidden) :]))
        return Operand(self, axes, read(buffer, map(Index.of, (*hidden, *axes))))

    def constant(self, array: Tensor) -> Operand:
        single = array.size == 1 and is_native(array.dtype)
        # A transposed weight is read where it lies.
        order = range(array.ndim) if array.flags.c_contiguous else np.argsort(array.strides)[::-1].tolist()
        operand = self.whole(constant_buffer(array.transpose(order)))
        operand = replace(operand, axes=tuple(operand.axes[order.index(axis)] for axis in range(array.ndim)))
        value = literal(array.reshape(()), array.dtype) if single else operand.value
        return Operand(self, operand.axes, value, ShapeResult.constant(array))

    def formula(self, shape: Iterable[Size], element: Element) -> Operand:
        """A tensor whose elements are literals or indices, and need no statement."""
        axes = self.new_axes(shape)
        return Operand(self, axes, element([Index.of(axis) for axis in axes]))

    def compute(self, shape: Iterable[Size], element: Element) -> Operand:
        """A tensor with a buffer of its own. Its element may hold one reduction."""
        draft = self.formula(shape, element)
        hidden = self.hidden_axes(draft)
        return self.whole(self._stored(draft, hidden), hidden)

    def copy(self, operand: Operand, *, hosts: bool = False) -> Buffer:
        """A new dense buffer that gets the operand's elements here. If it `hosts` them, they may be made in it."""
        buffer = self._stored(operand, self.hidden_axes(operand))
        buffer.dense, buffer.hosts = True, hosts
        return buffer

    def _stored(self, operand: Operand, hidden: Sequence[Axis]) -> Buffer:
        axes = (*hidden, *operand.axes)
        buffer = Buffer(operand.dtype, tuple(axis.size for axis in axes))
        self.write(buffer, [Index.of(axis) for axis in axes], axes, operand.value, whole=True)
        return buffer

    def fill(self, buffer: Buffer, operand: Operand, *leading: Index) -> None:
        """Writes the operand over the buffer, or over its part at the `leading` indices."""
        self.write(buffer, [*leading, *map(Index.of, operand.axes)], operand.axes, operand.value)

    def assemble(
        self, shape: Iterable[Size], pieces: Sequence[tuple[Operand, Callable[[Position], Position]]]
    ) -> Operand:
        """A tensor filled piece by piece. Each comes with a function from its own positions to the result's."""
        operands = [piece for piece, _ in pieces]
        hidden = self.hidden_axes(*operands)
        buffer = Buffer(operands[0].dtype, tuple(axis.size for axis in (*hidden, *self.new_axes(shape))), hosts=True)
        for piece, place in pieces:
            position = [*map(Index.of, hidden), *place([Index.of(axis) for axis in piece.axes])]
            self.write(buffer, position, (*hidden, *piece.axes), piece.value)
        return self.whole(buffer, hidden)

    def write(
        self, target: Buffer, position: Position, axes: Sequence[Axis], value: Expr, *, whole: bool = False
    ) -> None:
        parts = list(parts_of(value, place := read(target, position)))
        if value.dtype != target.dtype:
            raise UnsupportedError("its inputs differ in type")
        for dtype in (part.dtype for part in parts if not is_native(part.dtype)):
            raise UnsupportedError(f"it has no native form for {dtype_name(dtype)}")
        reductions = [part for part in parts if part.op == "reduce"]
        summed = [axis.size for part in reductions for axis in part.detail.axes]
        for size in (*(axis.size for axis in axes), *summed):
            self.at_most(0, size)
        outside = set(parts_of(value, place, into_reductions=False)) if reductions else parts
        for part in (part for part in parts if part.op == "read"):
            (buffer, indices, flat), inner = part.detail, () if part in outside else summed
            for index, size in zip(indices, [product(buffer.shape)] if flat else buffer.shape, strict=True):
                if not index.spans(size):
                    self._guard_bounds(index, size, product((*(axis.size for axis in axes), *inner)))
        self.add(Write((self.node,), target, tuple(position), tuple(axes), value, whole))

    def new_buffer(self, dtype: DType, shape: Iterable[Size]) -> Buffer:
        """Dense memory for a routine's result or its scratch."""
        return Buffer(dtype, tuple(axis.size for axis in self.new_axes(shape)), dense=True)

    def call(
        self,
        label: str,
        kernel: Code,
        arguments: Sequence[Buffer | Size],
        targets: Sequence[Buffer],
        work: Size,
        *,
        best_rows: int = 1,
        divisible: bool = False,
        in_place: tuple[tuple[Buffer, Buffer], ...] = (),
        is_idempotent: bool = False,
    ) -> None:
        """Calls a routine, as `ExternCall` describes."""
        settings = best_rows, divisible, in_place, is_idempotent
        self.add(ExternCall((self.node,), label, kernel, tuple(arguments), tuple(targets), work, *settings))

    def _guard_bounds(self, index: Index, size: Size, elements: Size) -> None:
        """Kernels check nothing, so even an invalid model must be kept inside its buffers."""
        low = high = index.offset
        for axis in index.axes:
            factor = index.terms[axis]
            if is_nonnegative(-factor):
                low += factor * (axis.size - 1)
            else:
                self.at_most(0, factor, elements)
                high += factor * (axis.size - 1)
        if index.is_affine:
            self.at_most(0, low, elements)
            self.at_most(high + 1, size, elements)
        else:
            # An index from data is kept inside its axis, which must then have an element.
            self.at_most(1, size, elements)

    def hidden_axes(self, *operands: Operand) -> list[Axis]:
        if not self.batch_axes:
            return []
        parts = parts_of(*(operand.value for operand in operands))
        used = {axis for part in parts for index in indices_of(part) for axis in index.axes}
        return [axis for axis in self.batch_axes if axis in used]

    def contiguous(self, operand: Operand) -> tuple[Buffer, Index]:
        """A dense buffer that holds the operand's elements in order, and where they start."""
        if (start := start_in_buffer(operand)) is None:
            return self.contiguous(operand.map(lambda value: value))
        buffer: Buffer = operand.value.detail.buffer
        buffer.dense, buffer.hosts = True, False
        return buffer, start

    def dense(self, operand: Operand) -> Buffer:
        """A dense buffer that holds nothing but the operand's elements, hidden axes first."""
        hidden = self.hidden_axes(operand)
        if buffer := buffer_filled_by(Operand(self, (*hidden, *operand.axes), operand.value)):
            buffer.dense, buffer.hosts = True, False
            return buffer
        return self.dense(operand.map(lambda value: value))

    def reshape(self, operand: Operand, shape: Sequence[Size]) -> Operand:
        self.equal(product(operand.shape), product(shape))
        if operand.unjoined and self.assumes_equal(operand.unjoined.shape, shape):
            return operand.unjoined.view(operand.unjoined.shape, list)
        if groups := split_groups(operand.shape, shape):
            return operand.view(
                shape, lambda at: [flat_index(at[group], dense_strides(shape[group])) for group in groups]
            )
        if product(operand.shape) == 1:
            return operand.view(shape, lambda _: [Index()] * operand.rank)
        if repeated := with_repeats_joined(operand, shape):
            return repeated
        buffer, start = self.contiguous(operand)
        flat = self.formula(shape, lambda at: read(buffer, [start + flat_index(at, dense_strides(shape))], flat=True))
        return Operand(self, flat.axes, flat.value, limit=operand.limit, unjoined=operand)


def _is_likely(condition: ShapeConstraint) -> bool:
    sizes = (TYPICAL_SYMBOL, 1000 * TYPICAL_SYMBOL) if condition.kind == "equal" else (TYPICAL_SYMBOL,)
    return _holds(condition) is None and all(condition.holds(dict.fromkeys(condition.symbols, size)) for size in sizes)


_holds = lru_cache(maxsize=4096)(ShapeConstraint.holds)
