"""Axes that come from data. Each axis of the tensor gets a flag, and sizes that depend on the flags are measured."""

from collections.abc import Sequence
from functools import reduce

from onnxloom.compiler.formulas import BOOL, INT64, Expr, Shape, index_value, literal, product
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.measuring import Entry, check, measured, value_of
from onnxloom.compiler.lowering.registry import Measure
from onnxloom.dims import Size


def chosen_axes(axes: Sequence[Entry], rank: int) -> list[Expr]:
    """Whether each axis is among `axes`. It is a fault if one of those is out of range."""
    places = [Expr("checked", INT64, (value_of(axis),), rank) for axis in axes]
    return [_any([place.apply("eq", axis) for place in places]) for axis in range(rank)]


def _any(flags: Sequence[Expr]) -> Expr:
    return reduce(lambda first, second: first.apply("or", second), flags, literal(False, BOOL))


def count_of(flags: Sequence[Expr]) -> Expr:
    return sum((flag.cast(INT64) for flag in flags), literal(0, INT64))


def around_axis(
    shape: Shape, is_chosen: Sequence[Expr], builder: Builder, measure: Measure, *conditions: Expr
) -> tuple[Size, ...]:
    """The elements in the axes before the one that is chosen, in that one, and in those after it."""
    sizes = [literal(0, INT64)] * 3
    for axis, flag in enumerate(is_chosen):
        own = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
        sizes = [flag.select(index_value(new), old) for new, old in zip(own, sizes, strict=True)]
    return tuple(measured(size, builder, measure, *conditions) for size in sizes)


def without_axes(
    shape: Shape, is_chosen: Sequence[Expr], count: int, builder: Builder, measure: Measure, *conditions: Expr
) -> Shape:
    """The sizes of the axes that are left. It is a fault unless `count` are chosen."""
    sizes = []
    for place in range(len(shape) - count):
        size = literal(0, INT64)
        for axis in range(place, place + count + 1):
            is_it = is_chosen[axis].apply("not").apply("and", count_of(is_chosen[:axis]).apply("eq", axis - place))
            size = is_it.select(index_value(shape[axis]), size)
        sizes.append(size)
    check(builder, count_of(is_chosen).apply("eq", count), *conditions)
    return tuple(measured(size, builder, measure) for size in sizes)


def with_new_axes(shape: Shape, is_new: Sequence[Expr], builder: Builder, measure: Measure) -> Shape:
    """`shape` with a size of 1 put in for each flag that holds."""
    sizes = []
    for place, flag in enumerate(is_new):
        size = literal(1, INT64)
        old_axis = place - count_of(is_new[:place])
        for axis, old in enumerate(shape):
            size = old_axis.apply("eq", axis).select(index_value(old), size)
        sizes.append(flag.select(1, size))
    check(builder, count_of(is_new).apply("eq", len(is_new) - len(shape)))
    return tuple(measured(size, builder, measure) for size in sizes)
