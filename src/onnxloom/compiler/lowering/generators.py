"""Operators that make a large tensor of a small one. Their sizes may come from data."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain, zip_longest

import numpy as np

from onnxloom.compiler.formulas import INT64, Expr, Index, Position, index_value
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.casts import native_type
from onnxloom.compiler.lowering.chosen_axes import chosen_axes
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.measuring import (
    Entry,
    entries_in,
    is_formula_of,
    measured,
    only_element,
    within_limit,
)
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import (
    Measure,
    Shapes,
    axis_in,
    expect,
    expect_kind,
    expect_shape,
    lowering,
    result_shape,
)
from onnxloom.dims import Size
from onnxloom.values import Tensor


@lowering("Expand")
def expand(x: Operand, shape: Operand, *, builder: Builder, measure: Measure) -> Operand:
    def stretched(size: Size, asked: Entry) -> Size:
        if not isinstance(asked, Expr):
            return builder.broadcast([size], [asked])[0]
        own = index_value(size)
        wanted = measured(asked.apply("eq", 1).select(own, asked), builder, measure)
        return builder.broadcast([size], [wanted])[0]

    pairs = zip_longest(x.shape[::-1], entries_in(shape)[::-1], fillvalue=1)
    return within_limit(x.view([stretched(*pair) for pair in pairs][::-1], lambda at: at))


@lowering("Tile", since=6)
def tile(x: Operand, repeats: Operand, *, measure: Measure) -> Operand:
    expect_shape(repeats, [x.rank], "list of repeats")
    return _tiled(x, entries_in(repeats, x.rank), measure)


@lowering("Tile")
def tile_one_axis(x: Operand, tiles: Operand, axis: Operand, *, measure: Measure) -> Operand:
    count = only_element(tiles, "count").cast(INT64)
    place = only_element(axis, "axis").cast(INT64)
    return _tiled(x, [flag.select(count, 1) for flag in chosen_axes([place], x.rank)], measure)


def _tiled(x: Operand, repeats: Sequence[Entry], measure: Measure) -> Operand:
    pairs = list(zip((measured(count, x.builder, measure) for count in repeats), x.shape, strict=True))
    # Only the axes that are repeated get another.
    sizes = [[size] if count == 1 else [count, size] for count, size in pairs]
    ends = list(accumulate(map(len, sizes)))
    copies = within_limit(x.view(chain(*sizes), lambda at: [at[end - 1] for end in ends]))
    return x.builder.reshape(copies, [count * size for count, size in pairs])


@lowering("ConstantOfShape")
def constant_of_shape(shape: Operand, *, value: Tensor | None, builder: Builder, measure: Measure) -> Operand:
    expect(value is None or value.size == 1, "its value is not one number")
    fill = builder.constant(np.zeros((), np.float32) if value is None else value.reshape(()))
    return within_limit(fill.view([measured(size, builder, measure) for size in entries_in(shape)], lambda _: ()))


@lowering("EyeLike")
def eye_like(x: Operand, *, dtype: int | None, k: int) -> Operand:
    expect(x.rank == 2, "its input is no matrix")
    result = x.dtype if dtype is None else native_type(dtype)
    return x.builder.compute(x.shape, lambda at: index_value(at[1] + at[0] * -1).apply("eq", k).cast(result))


@lowering("Range")
def counting(
    start: Operand, limit: Operand, delta: Operand, *, shapes: Shapes, builder: Builder, measure: Measure
) -> Operand:
    expect_kind(start, "fi")
    expect(start.dtype == limit.dtype == delta.dtype, "its inputs differ in type")
    first = only_element(start, "start")
    last = only_element(limit, "limit")
    step = only_element(delta, "delta")
    wide = FLOAT64 if start.dtype.kind == "f" else INT64
    shape = result_shape(shapes)
    if not is_formula_of(shape, start, limit, delta):
        count, valid = _count(first, last, step)
        shape = (measured(count, builder, measure, valid),)
    if (offset := start.known.scalar) is None or (factor := delta.known.scalar) is None:
        steps = builder.compute(shape, lambda at: first.cast(wide) + step.cast(wide) * index_value(at[0]).cast(wide))
    else:
        steps = builder.formula(shape, lambda at: index_value(at[0] * factor + offset))
    return within_limit(steps if start.dtype == wide else steps.map(lambda value: value.cast(start.dtype)))


def _count(first: Expr, last: Expr, step: Expr) -> tuple[Expr, Expr]:
    """The length of a range, and whether there is such a range."""
    if first.dtype.kind == "f":
        count = ((last - first).cast(FLOAT64) / step.cast(FLOAT64)).apply("ceil")
        finite = (count.apply("abs") < 2.0**62).apply("and", step.apply("abs") < math.inf)
        return finite.select(count, 0).cast(INT64).apply("max", 0), finite
    first, last, step = (bound.cast(INT64) for bound in (first, last, step))
    # As unsigned numbers, no distance overflows.
    low = (step < 0).select(last, first)
    high = (step < 0).select(first, last)
    unsigned = np.dtype(np.uint64)
    whole = (high - low - 1).cast(unsigned) / step.apply("abs").cast(unsigned).apply("max", 1)
    return (low < high).select(whole.cast(INT64) + 1, 0), step.apply("ne", 0)


@lowering("OneHot")
def one_hot(indices: Operand, depth: Operand, values: Operand, *, axis: int, opset: int, measure: Measure) -> Operand:
    builder = indices.builder
    axis = axis_in(axis, indices.rank + 1)
    given = only_element(depth, "depth").cast(INT64)
    classes = depth.known.ints[0] if depth.known.ints else depth.known.scalar
    classes = measured(given, builder, measure) if classes is None else classes
    pair = builder.reshape(values, [2])

    def element(at: Position) -> Expr:
        hot = indices.at([*at[:axis], *at[axis + 1 :]]).cast(INT64)
        if opset >= 11 and indices.dtype.kind != "u":
            hot = (hot < 0).select(hot + index_value(classes), hot)
        off, on = (pair.at([Index(offset=position)]) for position in range(2))
        return hot.apply("eq", index_value(at[axis])).select(on, off)

    return within_limit(builder.compute((*indices.shape[:axis], classes, *indices.shape[axis:]), element))
