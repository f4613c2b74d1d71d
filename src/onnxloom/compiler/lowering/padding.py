"""Pad. Constant amounts are copied in as borders, and any others by working out each element's source."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import Expr, Index, Position, index_value, product
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.measuring import Entry, entries_in, measured, provided, value_of, within_limit
from onnxloom.compiler.lowering.movement import concat
from onnxloom.compiler.lowering.registry import Integers, Measure, axes_in, expect, integers_in, lowering, replaced
from onnxloom.dims import Size, is_nonnegative


def _shifted(offsets: Sequence[Size], position: Position) -> Position:
    return [index + offset for index, offset in zip(position, offsets, strict=True)]


def padded(x: Operand, pads: Sequence[tuple[Size, Size]], fill: Operand, bare_axis: int | None = None) -> Operand:
    """The borders along a `bare_axis` are left unwritten."""
    if all(pair == (0, 0) for pair in pads):
        return x
    befores = [before for before, _ in pads]
    shape = [size + before + after for size, (before, after) in zip(x.shape, pads, strict=True)]
    pieces = [(x, partial(_shifted, befores))]
    for axis, (before, after) in enumerate(pads):
        for width, start in ((before, 0), (after, before + x.shape[axis])):
            if width != 0 and axis != bare_axis:
                border = fill.view((*shape[:axis], width, *shape[axis + 1 :]), lambda _: [Index()] * fill.rank)
                pieces.append((border, partial(_shifted, [start if other == axis else 0 for other in range(x.rank)])))
    return x.builder.assemble(shape, pieces)


def padded_in_order(x: Operand, pads: Sequence[tuple[Size, Size]], fill: Operand, order: Sequence[int]) -> Operand:
    """In dense memory of its own, which has the axes in that order."""
    y = padded(x.transposed(order).map(lambda value: value), [pads[axis] for axis in order], fill)
    x.builder.dense(y).hosts = True
    return y.transposed([order.index(axis) for axis in range(x.rank)])


def stored_in_order(x: Operand, order: Sequence[int]) -> Operand:
    return padded_in_order(x, [(0, 0)] * x.rank, x, order)


@lowering("Pad", since=2)
def pad(
    x: Operand,
    pads: Integers,
    value: Operand | float | None = None,
    axes: Integers = None,
    *,
    mode: str,
    measure: Measure,
) -> Operand:
    amounts, listed = entries_in(pads), range(x.rank) if axes is None else axes_in(integers_in(axes), x.rank)
    expect(len(amounts) == 2 * len(listed), "it needs two pads for each axis")
    expect(mode in ("constant", "edge", "reflect", "wrap"), f"its mode {mode!r} is unknown")
    absent = not isinstance(value, Operand) or 0 in value.shape
    number = value if isinstance(value, int | float) else 0
    fill = value if isinstance(value, Operand) and not absent else x.builder.constant(np.array(number, x.dtype))
    expect(product(fill.shape) == 1, "its value is not one number")
    borders: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, before, after in zip(listed, amounts, amounts[len(listed) :], strict=False):
        if isinstance(before, Expr) or isinstance(after, Expr):
            size = measured(index_value(x.shape[axis]) + value_of(before) + value_of(after), x.builder, measure)
            x = _picked_along(x, axis, before, after, size, mode, fill)
        elif is_nonnegative(before) and is_nonnegative(after) and mode == "constant":
            borders[axis] = before, after
        elif isinstance(before, int) and isinstance(after, int) and _can_mirror(x.shape[axis], before, after, mode):
            x = _mirrored(x, axis, before, after, step=-1 if mode == "reflect" else 0)
        else:
            x = _picked_along(x, axis, before, after, x.shape[axis] + before + after, mode, fill)
    return within_limit(padded(x, borders, fill))


def _can_mirror(size: Size, before: int, after: int, mode: str) -> bool:
    once = mode == "edge" or (mode == "reflect" and (not isinstance(size, int) or max(before, after) < size))
    return before == after == 0 or (once and min(before, after) >= 0)


def _mirrored(x: Operand, axis: int, before: int, after: int, step: int) -> Operand:
    """With its ends continued backwards or, for a step of 0, repeated."""

    def border(width: int, first: Size) -> list[Operand]:
        shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
        return [x.view(shape, lambda at: replaced(at, axis, at[axis] * step + first))] if width else []

    if before == after == 0:
        return x
    # The guards on a buffer's bounds would not notice a view that leaves only its own part of it.
    x.builder.at_most(max(before, after) * -step + 1, x.shape[axis])
    return concat(
        *border(before, before * -step), x, *border(after, x.shape[axis] - 1 + step), axis=axis, builder=x.builder
    )


def _picked_along(x: Operand, axis: int, before: Entry, after: Entry, size: Size, mode: str, fill: Operand) -> Operand:
    """A negative pad crops, and the other end is then continued from what is left."""
    builder, front, back = x.builder, value_of(before), value_of(after)
    builder.at_most(1, x.shape[axis])
    last, first = index_value(x.shape[axis] - 1), (-front).apply("max", 0)
    kept = last + 1 - first + back.apply("min", 0)

    def source(at: Position) -> Expr:
        """-1 stands for the constant."""
        place = index_value(at[0]) - front.apply("max", 0)
        if mode == "constant":
            return (place > -1).apply("and", place < kept).select((first + place).apply("min", last), -1)
        if mode == "edge":
            place = place.apply("max", 0).apply("min", kept - 1)
        else:
            period = (kept if mode == "wrap" else 2 * kept - 2).apply("max", 1)
            place = (place.apply("rem", period) + period).apply("rem", period)
            place = (place < kept).select(place, period - place)
        return provided((first + place).apply("min", last), kept > 0)

    sources = builder.compute([size], source)

    def element(at: Position) -> Expr:
        place = sources.at([at[axis]])
        picked = x.at(replaced(at, axis, Index.of(place.apply("max", 0))))
        return (place < 0).select(fill.at([Index()] * fill.rank), picked) if mode == "constant" else picked

    return builder.compute((*x.shape[:axis], size, *x.shape[axis + 1 :]), element)
