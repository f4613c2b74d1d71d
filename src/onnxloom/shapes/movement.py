"""Operators that rearrange elements by shapes and attributes alone. Reshape and Slice have their own files."""

import math
from collections.abc import Sequence

import numpy as np

from onnxloom.dims import Size, minimum
from onnxloom.dims.algebra import is_never_one
from onnxloom.opset.axes import positive_axes, positive_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.operands import Integers, constant_ints, entries_of
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import UNKNOWN, ShapeResult, UndecidedError


@rule("Shape")
def shape_of(x: ShapeResult, *, start: int = 0, end: int | None, context: Context) -> ShapeResult:
    if x.shape is None:
        return ShapeResult.tensor(np.int64, [None])
    sizes = x.shape[start:end]
    for size in sizes:
        context.assume_nonnegative(size)
    return ShapeResult.tensor(np.int64, [len(sizes)]).with_values(sizes)


@rule("Size")
def size_of(x: ShapeResult, *, context: Context) -> ShapeResult:
    result = ShapeResult.tensor(np.int64, ())
    if x.shape is None:
        return result
    context.assume_nonnegative(count := math.prod(x.shape))
    return result.with_values(count)


@rule("Flatten")
def flatten(x: ShapeResult, *, axis: int) -> ShapeResult:
    if x.shape is None:
        return x.like((None if axis else 1, None))
    if abs(axis) > x.rank:
        raise ValueError(f"axis {axis} is out of range for rank {x.rank}")
    return x.like((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze")
def squeeze(x: ShapeResult, axes: Integers = None, *, context: Context) -> ShapeResult:
    listed = () if axes is None else constant_ints(axes)
    if listed is not None and not listed:
        kept = [size for size in x.dims if size != 1]
        return x.like(kept if all(map(is_never_one, kept)) else None)
    if listed is None:
        return x.like([None] * (x.rank - 1) if len(entries_of(axes)) == 1 else None)
    removed = {positive_axis(axis, x.rank) for axis in listed}
    for axis in sorted(removed):
        context.equal(x.dims[axis], 1)
    return x.like(size for axis, size in enumerate(x.dims) if axis not in removed)


@rule("Unsqueeze")
def unsqueeze(x: ShapeResult, axes: Integers) -> ShapeResult:
    listed, shape = constant_ints(axes), list(x.dims)
    if listed is None:
        return x.like([None if shape else 1] * (x.rank + len(entries_of(axes))))
    for axis in sorted(positive_axes(listed, x.rank + len(listed))):
        shape.insert(axis, 1)
    return x.like(shape)


@rule("Transpose")
def transpose(x: ShapeResult, *, perm: Sequence[int] | None) -> ShapeResult:
    if perm is None:
        return x.like(x.dims[::-1])
    if x.shape is None:
        return x.like([None] * len(perm))
    if sorted(perm) != list(range(x.rank)):
        raise ValueError(f"perm {list(perm)} is not an order of {x.rank} axes")
    return x.like(x.shape[axis] for axis in perm)


@rule("Concat")
def concat(*inputs: ShapeResult, axis: int = 1, context: Context) -> ShapeResult:
    shapes = [x.shape for x in inputs if x.shape is not None]
    if not shapes:
        raise UndecidedError
    if len(set(map(len, shapes))) > 1:
        raise ValueError("the ranks must be equal")
    axis = positive_axis(axis, len(shapes[0]))
    others = context.equal_shapes(*(shape[:axis] + shape[axis + 1 :] for shape in shapes))
    joined = sum(shape[axis] for shape in shapes) if len(shapes) == len(inputs) else None
    return next((x for x in inputs if x.dtype is not None), inputs[0]).like((*others[:axis], joined, *others[axis:]))


@rule("Split")
def split(
    x: ShapeResult, split: Integers = None, *, axis: int = 0, n_outputs: int, opset: int, context: Context
) -> list[ShapeResult]:
    axis = positive_axis(axis, x.rank)
    whole = x.dims[axis]
    given = (
        (None,) * n_outputs
        if isinstance(split, ShapeResult) and not split.is_small and split.array is None
        else entries_of(split)
    )
    if given:
        if len(given) != n_outputs:
            raise ValueError(f"it makes {len(given)} parts for {n_outputs} outputs")
        parts = [context.data_dependent(0, whole) if part is None else part for part in given]
        if None not in given:
            context.equal(whole, sum(parts))
    elif opset < 18 or whole % n_outputs == 0:
        parts = [context.divisible(whole, n_outputs)] * n_outputs
    else:
        part = (whole + n_outputs - 1) // n_outputs
        parts = [context.clipped(minimum(part, whole - index * part)) for index in range(n_outputs)]
    return [x.like((*x.dims[:axis], part, *x.dims[axis + 1 :])) for part in parts]


@rule("Expand")
def expand(x: ShapeResult, shape: ShapeResult, *, context: Context) -> ShapeResult:
    return x.like(context.broadcast(x.dims, context.sizes_in(shape)))


@rule("Tile", since=6)
def tile(x: ShapeResult, repeats: ShapeResult, *, context: Context) -> ShapeResult:
    counts = context.sizes_in(repeats) if repeats.is_small else (UNKNOWN,) * x.rank
    if len(counts) != x.rank:
        raise ValueError(f"it needs {x.rank} repeats")
    return x.like(size * count for size, count in zip(x.dims, counts, strict=True))


@rule("Tile")
def tile_one_axis(x: ShapeResult, tiles: ShapeResult, axis: ShapeResult) -> ShapeResult:
    if not tiles.ints or not axis.ints:
        return x.like([None] * x.rank)
    tiled = positive_axis(axis.ints[0], x.rank)
    return x.like(size * tiles.ints[0] if index == tiled else size for index, size in enumerate(x.dims))


@rule("Pad", since=2)
def pad(x: ShapeResult, pads: Integers, _: object = None, axes: Integers = None, *, context: Context) -> ShapeResult:
    listed = range(x.rank) if axes is None else constant_ints(axes)
    if listed is None:
        return x.like([None] * x.rank)
    count, shape = len(listed), list[Size | None](x.dims)
    amounts = (None,) * 2 * count if isinstance(pads, ShapeResult) and not pads.is_small else entries_of(pads)
    if len(amounts) != 2 * count:
        raise ValueError(f"{count} axes need {2 * count} pads, not {len(amounts)}")
    for axis, before, after in zip(positive_axes(listed, x.rank), amounts[:count], amounts[count:], strict=True):
        shape[axis] = size = None if before is None or after is None else x.dims[axis] + before + after
        if size is not None and not context.is_nonnegative(size):
            context.at_most(0, size)
    return x.like(shape)


@rule("Pad")
def pad_first_opset(x: ShapeResult, *, paddings: Sequence[int], context: Context) -> ShapeResult:
    return pad(x, paddings, context=context)


@rule("CenterCropPad")
def center_crop_pad(x: ShapeResult, shape: ShapeResult, *, axes: Sequence[int] | None, context: Context) -> ShapeResult:
    changed, targets = positive_axes(range(x.rank) if axes is None else axes, x.rank), context.sizes_in(shape)
    if len(targets) != len(changed):
        raise ValueError(f"it has {len(targets)} sizes for {len(changed)} axes")
    new = dict(zip(changed, targets, strict=True))
    return x.like(new.get(axis, size) for axis, size in enumerate(x.dims))


@rule("DepthToSpace", "SpaceToDepth")
def move_blocks(x: ShapeResult, *, blocksize: int, context: Context) -> ShapeResult:
    if x.rank != 4 or blocksize < 1:
        raise ValueError("it needs an input of rank 4 and a positive blocksize")
    batch, channels, *image = x.dims
    if context.node.op_type == "DepthToSpace":
        return x.like((batch, context.divisible(channels, blocksize**2), *(size * blocksize for size in image)))
    return x.like((batch, channels * blocksize**2, *(context.divisible(size, blocksize) for size in image)))
