"""Pad and CenterCropPad. What is left after cropping is copied in between borders."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.formulas import INT64, Expr, Index, Position, index_value, product
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.measuring import Entry, entries_in, measured, provided, value_of, within_limit
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Integers, Measure, axes_in, expect, lowering
from onnxloom.dims import Size, is_nonnegative, maximum, minimum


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
    expect(mode in ("constant", "edge", "reflect", "wrap"), f"its mode {mode!r} is unknown")
    absent = not isinstance(value, Operand) or 0 in value.shape
    number = value if isinstance(value, int | float) else 0
    fill = value if isinstance(value, Operand) and not absent else x.builder.constant(np.array(number, x.dtype))
    x.builder.equal(product(fill.shape), 1)
    return _cropped_and_padded(x, _by_axis(x, pads, axes), mode, fill, measure)


@lowering("Pad")
def pad_first_opset(x: Operand, *, paddings: Sequence[int], value: float, mode: str, measure: Measure) -> Operand:
    return pad(x, paddings, value, mode=mode, measure=measure)


@lowering("CenterCropPad")
def center_crop_pad(x: Operand, shape: Operand, *, axes: Sequence[int] | None, measure: Measure) -> Operand:
    changed = range(x.rank) if axes is None else axes_in(axes, x.rank)
    targets = entries_in(shape, len(changed))
    expect(len(changed) == len(targets), "it needs a size for each axis")
    amounts: list[tuple[Entry, Entry]] = [(0, 0)] * x.rank
    for axis, target in zip(changed, targets, strict=True):
        growth = measured(target, x.builder, measure) - x.shape[axis]
        before = maximum(growth, 0) // 2 - maximum(-growth, 0) // 2
        amounts[axis] = before, growth - before
    return _cropped_and_padded(x, amounts, "constant", x.builder.constant(np.zeros((), x.dtype)), measure)


def _by_axis(x: Operand, pads: Integers, axes: Integers) -> list[tuple[Entry, Entry]]:
    """What is added before and after each axis."""
    listed = list[Entry](range(x.rank)) if axes is None else entries_in(axes)
    amounts = entries_in(pads, 2 * len(listed))
    expect(len(amounts) == 2 * len(listed), "it needs two pads for each axis")
    pairs = list(zip(amounts, amounts[len(listed) :], strict=False))
    known = [axis for axis in listed if isinstance(axis, int)]
    if len(known) == len(listed):
        given = dict(zip(axes_in(known, x.rank), pairs, strict=True))
        return [given.get(axis, (0, 0)) for axis in range(x.rank)]
    numbers = [Expr("checked", INT64, (value_of(axis),), x.rank) for axis in listed]
    are_distinct = [first.apply("ne", second) for first, second in itertools.combinations(numbers, 2)]

    def amount(axis: int, side: int) -> Expr:
        terms = (
            own.apply("eq", axis).select(value_of(pair[side]), 0) for own, pair in zip(numbers, pairs, strict=True)
        )
        return provided(reduce(Expr.__add__, terms), *are_distinct)

    return [(amount(axis, 0), amount(axis, 1)) for axis in range(x.rank)]


class _Cut(NamedTuple):
    """`kept` elements of an axis, from `start` on, get borders of `before` and `after`."""

    start: Size
    kept: Size
    before: Size
    after: Size


def _cut(x: Operand, size: Size, before: Entry, after: Entry, measure: Measure) -> _Cut:
    """A negative pad crops, and may also take from what the other end adds."""
    if isinstance(before, Expr) or isinstance(after, Expr):
        own = index_value(size)
        front = value_of(before)
        back = value_of(after)
        total = measured(own + front + back, x.builder, measure)
        start, kept, added = (
            measured(entry, x.builder, measure)
            for entry in (
                (-front).apply("max", 0).apply("min", own),
                (own + front.apply("min", 0) + back.apply("min", 0)).apply("max", 0),
                front.apply("max", 0).apply("min", index_value(total)),
            )
        )
    elif is_nonnegative(before) and is_nonnegative(after):
        return _Cut(0, size, before, after)
    else:
        total = size + before + after
        start = maximum(-before, 0)
        kept = maximum(size - start + minimum(after, 0), 0)
        added = minimum(maximum(before, 0), total)
    return _Cut(start, kept, added, total - kept - added)


def _cropped_and_padded(
    x: Operand, amounts: Sequence[tuple[Entry, Entry]], mode: str, fill: Operand, measure: Measure
) -> Operand:
    cuts = [_cut(x, size, *pair, measure) for size, pair in zip(x.shape, amounts, strict=True)]
    y = x.view([cut.kept for cut in cuts], partial(_shifted, [cut.start for cut in cuts]))
    if mode == "constant":
        return within_limit(padded(y, [(cut.before, cut.after) for cut in cuts], fill))
    axes = [axis for axis, cut in enumerate(cuts) if (cut.before, cut.after) != (0, 0)]
    # Each side and corner takes a kernel, so a copy serves two axes at most.
    for first in range(0, len(axes), 2):
        y = _continued(y, {axis: cuts[axis] for axis in axes[first : first + 2]}, mode)
    return within_limit(y)


class _Strip(NamedTuple):
    """`width` elements of a padded axis, from `start` on. `source` gives the old index of each."""

    start: Size
    width: Size
    source: Callable[[Index], Index]


def _continued(x: Operand, cuts: Mapping[int, _Cut], mode: str) -> Operand:
    def strips(axis: int) -> list[_Strip]:
        """The middle comes first, and so decides the order in memory."""
        size = x.shape[axis]
        (_, _, before, after) = cuts.get(axis, _Cut(0, 0, 0, 0))
        ends = [(first, width) for first, width in ((-before, before), (size, after)) if width != 0]
        borders = (_Strip(before + first, width, _border(x.builder, size, first, width, mode)) for first, width in ends)
        return [_Strip(before, size, lambda index: index), *borders]

    def piece(own: Sequence[_Strip]) -> tuple[Operand, Callable[[Position], Position]]:
        part = x.view([strip.width for strip in own], lambda at: [s.source(i) for s, i in zip(own, at, strict=True)])
        return part, partial(_shifted, [strip.start for strip in own])

    by_axis = list(map(strips, range(x.rank)))
    shape = [sum(strip.width for strip in own) for own in by_axis]
    for axis in cuts:
        x.builder.at_most(1, x.shape[axis], product(shape))
    return x.builder.assemble(shape, list(map(piece, itertools.product(*by_axis))))


def _border(builder: Builder, size: Size, first: Size, width: Size, mode: str) -> Callable[[Index], Index]:
    """For the elements from `first` on, which lie past one end of an axis of `size`."""
    is_behind = first == size
    if mode == "edge":
        return lambda _: Index(offset=size - 1 if is_behind else 0)
    if is_nonnegative(size - 1 - width):
        if mode == "wrap":
            return lambda index: index + (0 if is_behind else size - width)
        return lambda index: index * -1 + (size - 2 if is_behind else width)

    def source(at: Position) -> Expr:
        period = index_value(size if mode == "wrap" else 2 * size - 2).apply("max", 1)
        place = (index_value(at[0] + first).apply("rem", period) + period).apply("rem", period)
        return (place < index_value(size)).select(place, period - place)

    sources = builder.compute([width], source)
    return lambda index: Index.of(sources.at([index]))
