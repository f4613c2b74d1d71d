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
    Substitution,
    UnsupportedError,
    dense_strides,
    flat_index,
    indices_of,
    literal,
    parts_of,
    product,
    quotient,
    read,
    typical,
)
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.loops.packing import constant_buffer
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
from onnxloom.graph.element_types import HALVES
from onnxloom.graph.model import Node
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import DType, Tensor, dtype_name

Element: TypeAlias = Callable[[Position], Expr]
_Made = TypeVar("_Made")
_MOST_AXES = 12
_NATIVE = frozenset(map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"))) | HALVES


def is_native(dtype: DType | None) -> bool:
    return dtype in _NATIVE


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor as a rule sees it. `value` is its element at `axes`: a literal, an index or a read, perhaps widened.

    `known` may hold its contents. If `limit` is set, its elements are indices from 0 to below that. If `factors` is
    set, it is their product, and a matrix product may apply the second to its result instead.

    Only control flow meets the last two. One with a `true_rank` has only that many of its last axes, and one that
    `is_text` holds the codes of strings.
    """

    builder: Builder
    axes: tuple[Axis, ...]
    value: Expr
    known: ShapeResult = field(default_factory=ShapeResult)
    limit: Size | None = None
    factors: tuple[Operand, Operand] | None = None
    true_rank: Size | None = None
    is_text: bool = False

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def at(self, position: Position) -> Expr:
        """One element. A longer position is aligned at its end, and axes of size 1 ignore theirs: it broadcasts."""
        if not is_native(self.dtype):
            raise UnsupportedError(f"it has no native form for {dtype_name(self.dtype)}")
        if len(position) < self.rank:
            raise UnsupportedError("an input of it has too many axes")
        positions = dict(zip(self.axes, position[len(position) - self.rank :], strict=True))
        for axis in self.axes:
            if axis.size in self.builder.stretched and not positions[axis].spans(axis.size):
                positions[axis] *= minimum(maximum(axis.size - 1, 0), 1)
        return Substitution(positions).expr(self.value)

    def map(self, function: Callable[[Expr], Expr]) -> Operand:
        return self.builder.compute(self.shape, lambda position: function(self.at(position)))

    def view(self, shape: Iterable[Size], source: Callable[[Position], Position]) -> Operand:
        """The elements in another arrangement. `source` gives the old position for each new one."""
        axes = self.builder.new_axes(shape)
        return Operand(
            self.builder,
            axes,
            self.at(source([Index.of(axis) for axis in axes])),
            limit=self.limit,
            is_text=self.is_text,
        )

    def transposed(self, order: Sequence[int]) -> Operand:
        return Operand(
            self.builder, tuple(self.axes[axis] for axis in order), self.value, limit=self.limit, is_text=self.is_text
        )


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

    def assumes(self, condition: ShapeConstraint) -> bool:
        """Whether code may count on it: it is certain, or a guess that holds at typical sizes and not by chance."""
        if (holds := _holds(condition)) is not None:
            return holds
        sizes = (TYPICAL_SYMBOL, 1000 * TYPICAL_SYMBOL) if condition.kind == "equal" else (TYPICAL_SYMBOL,)
        if not self.may_guess or not all(condition.holds(dict.fromkeys(condition.symbols, size)) for size in sizes):
            return False
        self.require(condition, is_guess=True)
        return True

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
        in_place: tuple[Buffer, Buffer] | None = None,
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
        if (start := _start_in_buffer(operand)) is None:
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
        if groups := _split_groups(operand.shape, shape):
            return operand.view(
                shape, lambda at: [flat_index(at[group], dense_strides(shape[group])) for group in groups]
            )
        if product(operand.shape) == 1:
            return operand.view(shape, lambda _: [Index()] * operand.rank)
        if repeated := _with_repeats_joined(operand, shape):
            return repeated
        buffer, start = self.contiguous(operand)
        flat = self.formula(shape, lambda at: read(buffer, [start + flat_index(at, dense_strides(shape))], flat=True))
        return Operand(self, flat.axes, flat.value, limit=operand.limit)


_holds = lru_cache(maxsize=4096)(ShapeConstraint.holds)


def buffer_filled_by(operand: Operand) -> Buffer | None:
    """The buffer of which the operand is all, in order."""
    if _start_in_buffer(operand) != Index():
        return None
    buffer: Buffer = operand.value.detail.buffer
    return buffer if product(buffer.shape) == product(operand.shape) else None


def _start_in_buffer(operand: Operand) -> Index | None:
    if operand.value.op != "read":
        return None
    buffer, indices, flat = operand.value.detail
    index: Index = indices[0] if flat else flat_index(indices, dense_strides(buffer.shape))
    start = index + flat_index([Index.of(axis) for axis in operand.axes], dense_strides(operand.shape)) * -1
    return start if start.terms.keys().isdisjoint(operand.axes) else None


def _split_groups(old: Sequence[Size], new: Sequence[Size]) -> list[slice] | None:
    """For each old axis the new ones that it is cut into, unless the new shape also joins axes."""
    groups, stop = [], 0
    for size in old:
        start = stop
        while product(new[start:stop]) != size:
            if stop == len(new):
                return None
            stop += 1
        groups.append(slice(start, stop))
    return groups


def _with_repeats_joined(operand: Operand, shape: Sequence[Size]) -> Operand | None:
    """A view, if the new shape only joins an axis of copies to the one before, as grouped heads of attention do."""
    used, old = {a for part in parts_of(operand.value) for i in indices_of(part) for a in i.axes}, operand.shape
    copies = [place for place, axis in enumerate(operand.axes[1:-1]) if axis not in used and axis.size != 1]
    if not copies or not isinstance(count := old[(place := copies[0]) + 1], int) or count < 1:
        return None
    joined = (*old[:place], old[place] * count, *old[place + 2 :])
    if [*map(typical, joined)] != [*map(typical, shape)]:
        return None
    # A Reshape's formula differs where its size could be 0, which stands for another.
    if not all(
        a == b or operand.builder.assumes(ShapeConstraint("equal", (a, b))) for a, b in zip(joined, shape, strict=True)
    ):
        return None
    return operand.view(joined, lambda at: [*at[:place], quotient(at[place], count), Index(), *at[place + 1 :]])
