"""A Slice whose axes or steps come from data. Every axis gets a start, a step and a measured length."""

from collections.abc import Sequence

from onnxloom.compiler.formulas import INT64, Expr, Index, Position, index_value, literal
from onnxloom.compiler.lowering.chosen_axes import chosen_axes, count_of
from onnxloom.compiler.lowering.measuring import Entry, check, measured, value_of
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Measure, expect

# A longer step takes no other elements, and its size could overflow.
_LONGEST_STEP = 2**62


def sliced_by_data(
    x: Operand,
    starts: Sequence[Entry],
    ends: Sequence[Entry],
    axes: Sequence[Entry],
    steps: Sequence[Entry],
    measure: Measure,
) -> Operand:
    builder = x.builder
    axes = axes or range(len(starts))
    steps = steps or [1] * len(starts)
    expect(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    are_distinct = count_of(chosen_axes(axes, x.rank)).apply("eq", len(axes))
    check(builder, are_distinct, *(value_of(step).apply("ne", 0) for step in steps))

    def setting(entries: Sequence[Entry], axis: int, default: Expr) -> Expr:
        for place, entry in zip(map(value_of, axes), entries, strict=True):
            default = (
                place.apply("eq", axis).apply("or", place.apply("eq", axis - x.rank)).select(value_of(entry), default)
            )
        return default

    def stored(value: Expr) -> Expr:
        return builder.compute((), lambda _: value).at(())

    shape = []
    lines = []
    for axis, size in enumerate(map(index_value, x.shape)):
        step = setting(steps, axis, literal(1, INT64)).apply("max", -_LONGEST_STEP)
        is_backwards = step < 0
        high = is_backwards.select(size - 1, size)
        bounds = (setting(starts, axis, literal(0, INT64)), 0), (setting(ends, axis, size), -is_backwards.cast(INT64))
        first, last = ((end < 0).select(end + size, end).apply("max", low).apply("min", high) for end, low in bounds)
        distance = is_backwards.select(first - last, last - first)
        length = (distance > 0).select((distance - 1) / step.apply("abs").apply("max", 1) + 1, 0)
        shape.append(measured(length, builder, measure))
        lines.append((stored(first), stored(step)))

    def element(at: Position) -> Expr:
        return x.at([Index.of(first + step * index_value(i)) for i, (first, step) in zip(at, lines, strict=True)])

    return builder.compute(shape, element)
