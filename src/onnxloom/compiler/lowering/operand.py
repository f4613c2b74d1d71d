"""A tensor as a lowering rule sees it, and how it lies in its buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from onnxloom.compiler.formulas import (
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
    parts_of,
    product,
    quotient,
)
from onnxloom.dims import (
    Size,
    maximum,
    minimum,
)
from onnxloom.graph.element_types import HALVES
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import DType, dtype_name

if TYPE_CHECKING:
    from onnxloom.compiler.lowering.builder import Builder

_NATIVE = frozenset(map(np.dtype, ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"))) | HALVES


def is_native(dtype: DType | None) -> bool:
    return dtype in _NATIVE


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor as a rule sees it. `value` is its element at `axes`: a literal, an index or a read, perhaps widened.

    `known` may hold its contents. If `limit` is set, its elements are indices from 0 to below that. If `factors` is
    set, it is their product, and a matrix product may apply the second to its result instead. If `unjoined` is set,
    it has the same elements in the same order, from before a reshape joined some of its axes.

    Only control flow meets the last two. One with a `true_rank` has only that many of its last axes, and one that
    `is_text` holds the codes of strings.
    """

    builder: Builder
    axes: tuple[Axis, ...]
    value: Expr
    known: ShapeResult = field(default_factory=ShapeResult)
    limit: Size | None = None
    factors: tuple[Operand, Operand] | None = None
    unjoined: Operand | None = None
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


def buffer_filled_by(operand: Operand) -> Buffer | None:
    """The buffer of which the operand is all, in order."""
    if start_in_buffer(operand) != Index():
        return None
    buffer: Buffer = operand.value.detail.buffer
    return buffer if product(buffer.shape) == product(operand.shape) else None


def start_in_buffer(operand: Operand) -> Index | None:
    if operand.value.op != "read":
        return None
    buffer, indices, flat = operand.value.detail
    index: Index = indices[0] if flat else flat_index(indices, dense_strides(buffer.shape))
    start = index + flat_index([Index.of(axis) for axis in operand.axes], dense_strides(operand.shape)) * -1
    return start if start.terms.keys().isdisjoint(operand.axes) else None


def split_groups(old: Sequence[Size], new: Sequence[Size]) -> list[slice] | None:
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


def with_repeats_joined(operand: Operand, shape: Sequence[Size]) -> Operand | None:
    """A view, if the new shape only joins an axis of copies to the one before, as grouped heads of attention do."""
    used, old = {a for part in parts_of(operand.value) for i in indices_of(part) for a in i.axes}, operand.shape
    copies = [place for place, axis in enumerate(operand.axes[1:-1]) if axis not in used and axis.size != 1]
    if not copies or not isinstance(count := old[(place := copies[0]) + 1], int) or count < 1:
        return None
    joined = (*old[:place], old[place] * count, *old[place + 2 :])
    if not operand.builder.assumes_equal(joined, shape):
        return None
    return operand.view(joined, lambda at: [*at[:place], quotient(at[place], count), Index(), *at[place + 1 :]])
