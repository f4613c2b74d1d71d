"""Reshape and Slice, which only change an index. A size that no formula tells is measured."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from onnxloom.compiler.formulas import Expr, Index, index_value, product
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.chosen_axes import chosen_axes, with_new_axes, without_axes
from onnxloom.compiler.lowering.measuring import Entry, entries_in, is_formula_of, measured, only_entry, value_of
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import (
    Integers,
    Measure,
    Shapes,
    axes_in,
    axis_in,
    expect,
    integers_in,
    lowering,
    result_shape,
)
from onnxloom.compiler.lowering.strided_slices import sliced_by_data
from onnxloom.dims import ShapeConstraint, Size, maximum, minimum
from onnxloom.dims.algebra import is_never_one
from onnxloom.graph.model import PRIVATE


@lowering("Flatten")
def flatten(x: Operand, *, shapes: Shapes) -> Operand:
    return x.builder.reshape(x, result_shape(shapes))


@lowering("Squeeze")
def squeeze(x: Operand, axes: Integers = None, *, shapes: Shapes, measure: Measure) -> Operand:
    listed = entries_in(axes)
    if not listed and not shapes:
        return _without_ones(x)
    if all(isinstance(axis, int) for axis in listed):
        return x.builder.reshape(x, result_shape(shapes))
    is_chosen = chosen_axes(listed, x.rank)
    pairs = zip(is_chosen, x.shape, strict=True)
    are_ones = (flag.select(index_value(size), 1).apply("eq", 1) for flag, size in pairs)
    return x.builder.reshape(x, without_axes(x.shape, is_chosen, len(listed), x.builder, measure, *are_ones))


def _without_ones(x: Operand) -> Operand:
    """Only a run shows which sizes are 1. They move to the front, where the true rank leaves them out."""
    shape: list[Size] = []
    rank: Size = 0
    for size in (size for size in x.shape if size != 1):
        stays = 1 if is_never_one(size) else minimum(maximum(size - 1, 1 - size), 1)
        pairs = zip([*shape, size], [1, *shape], strict=True)
        shape = [stays * kept + (1 - stays) * shifted for kept, shifted in pairs] if shape else [size]
        rank += stays
    return replace(x.builder.reshape(x, shape), true_rank=rank)


@lowering("Unsqueeze")
def unsqueeze(x: Operand, axes: Integers, *, shapes: Shapes, measure: Measure) -> Operand:
    listed = entries_in(axes)
    if all(isinstance(axis, int) for axis in listed):
        return x.builder.reshape(x, result_shape(shapes))
    return x.builder.reshape(x, with_new_axes(x.shape, chosen_axes(listed, x.rank + len(listed)), x.builder, measure))


@lowering("Reshape")
def reshape(x: Operand, shape: Integers = None, *, allowzero: int = 0, shapes: Shapes, measure: Measure) -> Operand:
    builder, inferred = x.builder, result_shape(shapes)
    if is_formula_of(inferred, x, shape):
        return builder.reshape(x, inferred)
    asked = entries_in(shape)
    sizes = [
        _copied(entry, x.shape[axis] if axis < x.rank else -2, builder) if not allowzero else entry
        for axis, entry in enumerate(asked)
    ]
    if -1 in sizes:
        # The others are measured first, so that this one stays a formula of them.
        others = [measured(size, builder, measure) for size in sizes if size != -1]
        builder.at_most(1, product(others))
        others.insert(sizes.index(-1), product(x.shape) // product(others))
        return builder.reshape(x, others)
    values = list(map(value_of, sizes))
    known = reduce(Expr.__mul__, (value.apply("eq", -1).select(1, value) for value in values))
    rest = index_value(product(x.shape)) / known.apply("max", 1)
    single = reduce(Expr.__add__, (value.apply("eq", -1).cast(rest.dtype) for value in values)) < 2
    remains = (known > 0).apply("and", single).select(rest, -1)
    sizes = [size.apply("eq", -1).select(remains, size) if isinstance(size, Expr) else size for size in sizes]
    return builder.reshape(x, [measured(size, builder, measure) for size in sizes])


def _copied(entry: Entry, old: Size, builder: Builder) -> Entry:
    """A 0 stands for the old size."""
    if isinstance(entry, Expr):
        return entry.apply("eq", 0).select(index_value(old), entry)
    if isinstance(entry, int) or builder.assumes(ShapeConstraint("at_most", (1, entry))):
        return old if entry == 0 else entry
    return _copied(index_value(entry), old, builder)


@lowering("Slice")
def slice_(
    x: Operand,
    starts: Integers,
    ends: Integers,
    axes: Integers = None,
    steps: Integers = None,
    *,
    shapes: Shapes,
    measure: Measure,
) -> Operand:
    if not all(isinstance(entry, int) for entry in (*entries_in(axes), *entries_in(steps))):
        return sliced_by_data(x, entries_in(starts), entries_in(ends), entries_in(axes), entries_in(steps), measure)
    builder, firsts, lasts, shape = x.builder, entries_in(starts), entries_in(ends), list(result_shape(shapes))
    sliced, strides = axes_in(integers_in(axes) or range(len(firsts)), x.rank), integers_in(steps) or [1] * len(firsts)
    expect(len(sliced) == len(firsts) == len(lasts) == len(strides), "its lists differ in length")
    expect(0 not in strides, "a step is 0")
    offsets, factors = [Index()] * x.rank, [1] * x.rank
    for axis, first, last, step in zip(sliced, firsts, lasts, strides, strict=True):
        size, factors[axis] = x.shape[axis], step
        if isinstance(first, Expr) or isinstance(last, Expr):
            clamped, length = _clamped(value_of(first), value_of(last), step, index_value(size))
            shape[axis] = measured(length, builder, measure)
            if isinstance(first, Expr):
                # As a size, so that the guards on bounds see it.
                offsets[axis] = Index(offset=measured(clamped.apply("max", 0), builder, measure))
                continue
        if (start := builder.from_front(first, size)) != first:
            start = maximum(start, 0)
        offsets[axis] = Index(offset=start if step > 0 else minimum(start, size - 1))
    return x.view(
        _with_plain_ones(shape, builder),
        lambda at: [index * factor + offset for index, factor, offset in zip(at, factors, offsets, strict=True)],
    )


@lowering("Prefix", domain=PRIVATE)
def prefix(x: Operand, length: Operand, *, axis: int, measure: Measure) -> Operand:
    axis, size = axis_in(axis, x.rank), measured(only_entry(length, "length"), x.builder, measure)
    x.builder.at_most(size, x.shape[axis])
    return x.view((*x.shape[:axis], size, *x.shape[axis + 1 :]), lambda at: at)


def _with_plain_ones(shape: Sequence[Size], builder: Builder) -> list[Size]:
    """A first or last element has a size such as min(N, 1), which must be a plain 1 to broadcast."""
    return [1 if builder.assumes(ShapeConstraint("equal", (size, 1))) else size for size in shape]


def _clamped(first: Expr, last: Expr, step: int, size: Expr) -> tuple[Expr, Expr]:
    """Where a slice starts, and its length."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    start, end = (
        (given < 0).select(given + size, given).apply("max", least).apply("min", high)
        for given, least in ((first, 0), (last, low))
    )
    distance = end - start if step > 0 else start - end
    return start, (distance > 0).select((distance - 1) / min(abs(step), 2**62) + 1, 0)
