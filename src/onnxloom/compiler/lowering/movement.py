"""Operators that rearrange or pick elements. Most become a change of index, and move nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from onnxloom.compiler.formulas import (
    INT64,
    Expr,
    Index,
    Position,
    Shape,
    UnsupportedError,
    index_value,
    literal,
    parts_of,
    product,
)
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.measuring import (
    entries_in,
    is_formula_of,
    keeping_checks,
    measured,
    only_entry,
    provided,
    value_of,
)
from onnxloom.compiler.lowering.operand import Operand, is_native
from onnxloom.compiler.lowering.registry import (
    Integers,
    Measure,
    Shapes,
    axis_in,
    expect,
    expect_shape,
    lowering,
    replaced,
)
from onnxloom.dims import Size, minimum
from onnxloom.values import Tensor, dtype_name

# A table this small is cheaper to choose from than to gather from.
_LARGEST_CHOICE = 4


@lowering("Optional", "OptionalGetElement")
def optional(x: Operand | None = None) -> Operand:
    """An optional that holds a tensor is that tensor."""
    if x is None:
        raise UnsupportedError("it gives no tensor")
    return x


@lowering("OptionalHasElement")
def optional_has_element(x: Operand | None = None, *, builder: Builder) -> Operand:
    return builder.constant(np.array(x is not None))


@lowering("Transpose")
def transpose(x: Operand, *, perm: Sequence[int] | None) -> Operand:
    order = range(x.rank)[::-1] if perm is None else perm
    y, unjoined = x.transposed(order), x.unjoined
    # PyTorch's exporter transposes attention's keys with the batch and the heads joined, and then parts those again.
    if unjoined is None or not 1 < x.rank < unjoined.rank or order[0] != 0:
        return y
    extra = unjoined.rank - x.rank
    if not x.builder.assumes_equal(unjoined.shape[extra + 1 :], x.shape[1:]):
        return y
    return replace(y, unjoined=unjoined.transposed([*range(extra), *(axis + extra for axis in order)]))


def _shift_along(axis: int, offset: Size) -> Callable[[Position], Position]:
    return lambda at: replaced(at, axis, at[axis] + offset)


@lowering("Split")
def split(
    x: Operand, split: Integers = None, *, axis: int = 0, shapes: Shapes, n_outputs: int, measure: Measure
) -> tuple[Operand, ...]:
    axis = axis_in(axis, x.rank)
    if not shapes or not all(is_formula_of(shape, x, split) for shape in shapes):
        sizes = [measured(size, x.builder, measure) for size in entries_in(split, n_outputs)]
        expect(len(sizes) == n_outputs, "it has not one size for each part")
        x.builder.equal(x.shape[axis], sum(sizes))
        shapes = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]
    starts = _starts([shape[axis] for shape in shapes])
    return tuple(x.view(shape, _shift_along(axis, start)) for shape, start in zip(shapes, starts, strict=False))


def _starts(sizes: Sequence[Size]) -> list[Size]:
    starts: list[Size] = [0]
    for size in sizes:
        starts.append(starts[-1] + size)
    return starts


@lowering("Concat")
def concat(*inputs: Operand, axis: int = 1, builder: Builder) -> Operand:
    axis = axis_in(axis, inputs[0].rank)
    expect(all(x.dtype == inputs[0].dtype for x in inputs), "its inputs differ in type")
    parts = [x for x in inputs if x.shape[axis] != 0]
    if len(parts) < 2:
        return (parts or inputs)[0]
    starts = _starts([x.shape[axis] for x in parts])
    columns = enumerate(zip(*(x.shape for x in parts), strict=True))
    shape = [starts[-1] if other == axis else builder.equal(*sizes) for other, sizes in columns]
    return builder.assemble(shape, [(x, _shift_along(axis, start)) for x, start in zip(parts, starts, strict=False)])


def index_into(size: Size, indices: Operand) -> Callable[[Position], Index]:
    """The position that `indices` picks on an axis of `size`. A kernel checks it, unless it is known to fit."""
    expect(indices.dtype.kind == "i", "its indices are not signed integers")
    if not isinstance(size, int) or size == 0:
        # A kernel reads the first element in place of one that is out of range.
        indices.builder.at_most(minimum(product(indices.shape), 1), size)
    if (single := indices.known.scalar) is not None:
        offset = indices.builder.from_front(single, size)
        # The axis may be a view of a longer one, so staying inside the buffer is not enough.
        indices.builder.at_most(0, offset)
        indices.builder.at_most(offset + 1, size)
        return lambda _: Index(offset=offset)
    array = indices.known.array
    fits = indices.limit == size
    if array is not None and array.size and array.min() >= 0:
        indices.builder.at_most(int(array.max()) + 1, size)
        fits = True

    def index(at: Position) -> Index:
        value = indices.at(at).cast(INT64)
        return Index.of(value if fits else Expr("checked", INT64, (value,), size))

    return index


def _picked(x: Operand, position: Position) -> Expr:
    """An axis of one element, or of copies, ignores its index, which would then go unchecked."""
    element = x.at(position)
    checks = [term for index in position for term in index.terms if isinstance(term, Expr) and term.op == "checked"]
    return keeping_checks(element, *(check for check in checks if check not in parts_of(element)))


@lowering("Gather")
def gather(x: Operand, indices: Operand, *, axis: int) -> Operand:
    axis = axis_in(axis, x.rank)
    end = axis + indices.rank
    pick = index_into(x.shape[axis], indices)
    table = x.known.array
    shape: Shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    def source(at: Position) -> Position:
        return [*at[:axis], pick(at[axis:end]), *at[end:]]

    if x.shape[axis] == 0:
        return x.builder.formula(shape, lambda _: literal(0, x.dtype))
    if 0 in shape and 0 not in indices.shape:
        # With nothing to copy, the indices must still be checked.
        x.builder.compute(indices.shape, lambda at: index_value(pick(at)))
    if indices.known.scalar is not None:
        return x.view(shape, source)
    if table is not None and table.ndim == 1 and 0 < table.size <= _LARGEST_CHOICE:
        return x.builder.compute(shape, lambda at: _chosen(table, index_value(pick(at))))
    return replace(x.builder.compute(shape, lambda at: _picked(x, source(at))), limit=x.limit)


def _chosen(table: Tensor, index: Expr) -> Expr:
    expect(is_native(table.dtype), f"it has no native form for {dtype_name(table.dtype)}")
    first, *others = (literal(item, table.dtype) for item in table)
    # With one entry, the index must still be checked.
    numbered = list(enumerate(others, 1)) or [(0, first)]
    return reduce(lambda rest, entry: index.apply("eq", entry[0]).select(entry[1], rest), numbered, first)


@lowering("GatherElements")
def gather_elements(x: Operand, indices: Operand, *, axis: int) -> Operand:
    axis = axis_in(axis, x.rank)
    expect(indices.rank == x.rank, "its indices differ from its data in rank")
    for other in set(range(x.rank)) - {axis}:
        x.builder.at_most(indices.shape[other], x.shape[other])
    pick = index_into(x.shape[axis], indices)
    return x.builder.compute(indices.shape, lambda at: _picked(x, replaced(at, axis, pick(at))))


def tuple_pickers(sizes: Shape, indices: Operand) -> tuple[Operand, list[Callable[[Position], Index]]]:
    """For indices that end in an axis of tuples: a tensor with an element for each tuple, and what each entry picks."""
    depth = indices.shape[-1] if indices.rank else None
    if not isinstance(depth, int) or depth > len(sizes):
        raise UnsupportedError("its indices are not tuples of a constant length that fits its data")

    def entries(number: int) -> Operand:
        return indices.view(indices.shape[:-1], lambda at: [*at, Index(offset=number)])

    tuples = indices.builder.formula(indices.shape[:-1], lambda _: literal(0, INT64))
    return tuples, [index_into(sizes[number], entries(number)) for number in range(depth)]


@lowering("GatherND")
def gather_nd(x: Operand, indices: Operand, *, batch_dims: int = 0) -> Operand:
    tuples, pickers = tuple_pickers(x.shape[batch_dims:], indices)

    def element(at: Position) -> Expr:
        return _picked(x, [*at[:batch_dims], *(pick(at[: tuples.rank]) for pick in pickers), *at[tuples.rank :]])

    return x.builder.compute((*tuples.shape, *x.shape[batch_dims + len(pickers) :]), element)


@lowering("Trilu")
def triangle(x: Operand, k: Integers = None, *, upper: int) -> Operand:
    expect(x.rank >= 2, "its input is no matrix")
    side = "ge" if upper else "le"
    shift = value_of(0 if k is None else only_entry(k, "diagonal"))
    return x.builder.compute(
        x.shape, lambda at: index_value(at[-1] + at[-2] * -1).apply(side, shift).select(x.at(at), 0)
    )


@lowering("ReverseSequence")
def reverse_sequence(x: Operand, lengths: Operand, *, batch_axis: int, time_axis: int) -> Operand:
    expect(x.rank >= 2 and {batch_axis, time_axis} == {0, 1}, "its batch and time are not its first two axes")
    expect_shape(lengths, [x.shape[batch_axis]], "list of lengths")
    longest = index_value(x.shape[time_axis])

    def bounded(length: Expr) -> Expr:
        fitting = length.cast(INT64).apply("max", 0).apply("min", longest)
        return provided(fitting, fitting.apply("eq", length.cast(INT64)))

    def element(at: Position) -> Expr:
        time = index_value(at[time_axis])
        end = ends.at([at[batch_axis]])
        return x.at(replaced(at, time_axis, Index.of((time < end).select(end - 1 - time, time))))

    ends = lengths.map(bounded)
    return x.builder.compute(x.shape, element)
