"""Operators that make, rearrange or pick elements. Most become a change of index, and move nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from onnxloom.compiler.formulas import INT64, Expr, Index, Position, Shape, index_value, literal, parts_of, product
from onnxloom.compiler.lowering.builder import Builder, Operand, is_native
from onnxloom.compiler.lowering.registry import (
    Integers,
    Shapes,
    axes_in,
    axis_in,
    expect,
    integers_in,
    lowering,
    replaced,
    result_shape,
    sizes_in,
    validating,
)
from onnxloom.dims import ShapeConstraint, Size, maximum, minimum
from onnxloom.limits import MAX_TENSOR_BYTES
from onnxloom.opset.slices import pads_by_axis
from onnxloom.values import Tensor, dtype_name

# A table this small is cheaper to choose from than to gather from.
_LARGEST_CHOICE = 4


@lowering("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(x: Operand, _: Integers = None, *, shapes: Shapes) -> Operand:
    return x.builder.reshape(x, result_shape(shapes))


@lowering("Dropout", since=7)
def dropout(x: Operand, _ratio: object = None, training: Operand | None = None) -> Operand:
    expect(training is None or training.known.scalar == 0, "it may be in training mode")
    return x


@lowering("Transpose")
def transpose(x: Operand, *, perm: Sequence[int] | None) -> Operand:
    return x.transposed(range(x.rank)[::-1] if perm is None else perm)


def _within_limit(x: Operand) -> Operand:
    """A tensor that is never stored must still be refused, not looped over for days."""
    x.builder.at_most(product(x.shape), MAX_TENSOR_BYTES // x.dtype.itemsize)
    return x


@lowering("Expand")
def expand(x: Operand, shape: Operand) -> Operand:
    return _within_limit(x.view(x.builder.broadcast(x.shape, sizes_in(shape)), lambda at: at))


@lowering("Tile", since=6)
def tile(x: Operand, repeats: Operand, *, shapes: Shapes) -> Operand:
    expect(repeats.shape == (x.rank,), "it needs one repeat for each axis")
    paired = [size for pair in zip(sizes_in(repeats), x.shape, strict=True) for size in pair]
    return x.builder.reshape(_within_limit(x.view(paired, lambda at: at[1::2])), result_shape(shapes))


@lowering("ConstantOfShape")
def constant_of_shape(shape: Operand, *, value: Tensor | None, builder: Builder) -> Operand:
    expect(value is None or value.size == 1, "its value is not one number")
    fill = builder.constant(np.zeros((), np.float32) if value is None else value.reshape(()))
    return _within_limit(fill.view(sizes_in(shape), lambda _: ()))


@lowering("Range")
def counting(start: Operand, _limit: Operand, delta: Operand, *, shapes: Shapes, builder: Builder) -> Operand:
    expect(product(start.shape) == product(delta.shape) == 1, "its start or step is not one number")
    (first,), (step,) = sizes_in(start), sizes_in(delta)
    steps = _within_limit(builder.formula(result_shape(shapes), lambda at: index_value(at[0] * step + first)))
    return steps if start.dtype == INT64 else steps.map(lambda value: value.cast(start.dtype))


def _shifted(offsets: Sequence[Size], position: Position) -> Position:
    return [index + offset for index, offset in zip(position, offsets, strict=True)]


def _shift_along(axis: int, offset: Size) -> Callable[[Position], Position]:
    return lambda at: replaced(at, axis, at[axis] + offset)


@lowering("Slice")
def slice_(
    x: Operand,
    starts: Integers,
    _ends: Integers = None,
    axes: Integers = None,
    steps: Integers = None,
    *,
    shapes: Shapes,
) -> Operand:
    firsts = sizes_in(starts)
    sliced = axes_in(integers_in(axes) or range(len(firsts)), x.rank)
    offsets: list[Size] = [0] * x.rank
    factors, strides = [1] * x.rank, integers_in(steps) or [1] * len(firsts)
    expect(len(sliced) == len(firsts) == len(strides), "its lists differ in length")
    for axis, first, step in zip(sliced, firsts, strides, strict=True):
        if x.builder.is_negative(first):
            first = maximum(first + x.shape[axis], 0)
        offsets[axis], factors[axis] = first if step > 0 else minimum(first, x.shape[axis] - 1), step
    # A first or last element has a size such as min(N, 1), which must be a plain 1 to broadcast.
    shape = [1 if x.builder.assumes(ShapeConstraint("equal", (size, 1))) else size for size in result_shape(shapes)]
    return x.view(shape, lambda at: _shifted(offsets, [i * f for i, f in zip(at, factors, strict=True)]))


@lowering("Split")
def split(x: Operand, _: Integers = None, *, axis: int = 0, shapes: Shapes) -> tuple[Operand, ...]:
    axis = axis_in(axis, x.rank)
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


def padded(x: Operand, pads: Sequence[tuple[Size, Size]], fill: Operand) -> Operand:
    if all(pair == (0, 0) for pair in pads):
        return x
    befores = [before for before, _ in pads]
    shape = [size + before + after for size, (before, after) in zip(x.shape, pads, strict=True)]
    pieces = [(x, partial(_shifted, befores))]
    for axis, (before, after) in enumerate(pads):
        for width, start in ((before, 0), (after, before + x.shape[axis])):
            if width != 0:
                border = fill.view((*shape[:axis], width, *shape[axis + 1 :]), lambda _: [Index()] * fill.rank)
                pieces.append((border, partial(_shifted, [start if other == axis else 0 for other in range(x.rank)])))
    return x.builder.assemble(shape, pieces)


def _mirrored(x: Operand, axis: int, before: int, after: int, step: int) -> Operand:
    """With its ends continued backwards or, for a step of 0, repeated."""

    def border(width: int, first: Size) -> list[Operand]:
        shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
        return [x.view(shape, lambda at: replaced(at, axis, at[axis] * step + first))] if width else []

    if before == after == 0:
        return x
    # The guards on a stage's bounds would not notice a view that leaves only its own part of it.
    x.builder.at_most(max(before, after) * -step + 1, x.shape[axis])
    return concat(
        *border(before, before * -step), x, *border(after, x.shape[axis] - 1 + step), axis=axis, builder=x.builder
    )


@lowering("Pad", since=2)
def pad(
    x: Operand, pads: Integers, value: Operand | float | None = None, axes: Integers = None, *, mode: str
) -> Operand:
    with validating():
        amounts = pads_by_axis(integers_in(pads), None if axes is None else integers_in(axes), x.rank)
    expect(mode in ("constant", "edge", "reflect"), f"its mode is {mode!r}")
    expect(all(min(pair) >= 0 for pair in amounts), "a pad is negative")
    if mode != "constant":
        for axis, (before, after) in enumerate(amounts):
            x = _mirrored(x, axis, before, after, step=-1 if mode == "reflect" else 0)
        return x
    fill = value if isinstance(value, Operand) else x.builder.constant(np.array(value or 0, x.dtype))
    expect(product(fill.shape) == 1, "its value is not one number")
    return padded(x, amounts, fill)


def _index_into(size: Size, indices: Operand) -> Callable[[Position], Index]:
    """The position that `indices` picks on an axis of `size`. A kernel checks it, unless it is known to fit."""
    expect(indices.dtype.kind == "i", "its indices are not signed integers")
    if not isinstance(size, int) or size == 0:
        # A kernel reads the first element in place of one that is out of range.
        indices.builder.at_most(minimum(product(indices.shape), 1), size)
    if (single := indices.known.scalar) is not None:
        offset = single + size if indices.builder.is_negative(single) else single
        # The axis may be a view of a longer one, so staying inside the stage is not enough.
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
    checks = {term for index in position for term in index.terms if isinstance(term, Expr) and term.op == "checked"}
    expect(checks.issubset(parts_of(element)), "it picks from an axis whose elements are all the same")
    return element


@lowering("Gather")
def gather(x: Operand, indices: Operand, *, axis: int) -> Operand:
    axis = axis_in(axis, x.rank)
    end, pick, table = axis + indices.rank, _index_into(x.shape[axis], indices), x.known.array
    shape: Shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    def source(at: Position) -> Position:
        return [*at[:axis], pick(at[axis:end]), *at[end:]]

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
    pick = _index_into(x.shape[axis], indices)
    return x.builder.compute(indices.shape, lambda at: _picked(x, replaced(at, axis, pick(at))))


@lowering("Trilu")
def triangle(x: Operand, k: Integers = None, *, upper: int) -> Operand:
    shift, *others = sizes_in(k) or (0,)
    expect(not others, "its diagonal is not one number")
    side = "ge" if upper else "le"
    return x.builder.compute(
        x.shape, lambda at: index_value(at[-1] + at[-2] * -1).apply(side, index_value(shift)).select(x.at(at), 0)
    )
