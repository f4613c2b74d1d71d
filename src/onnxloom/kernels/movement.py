"""Operators that rearrange elements by shapes and attributes alone."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.operands import Integers, check_same_dtype, chosen, integers, zero_of
from onnxloom.kernels.registry import kernel
from onnxloom.limits import check_tensor_size
from onnxloom.opset.axes import positive_axes, positive_axis
from onnxloom.opset.slices import even_parts, pads_by_axis, slice_index
from onnxloom.values import Tensor, as_scalar, single

_PAD_MODES: dict[str, Any] = {mode: mode for mode in ("constant", "reflect", "edge", "wrap")}


@kernel("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None) -> Tensor:
    return np.array(x.shape[start:end], np.int64)


@kernel("Size")
def size_of(x: Tensor) -> Tensor:
    return np.array(x.size, np.int64)


@kernel("Reshape")
def reshape(x: Tensor, shape: Integers = None, *, allowzero: int = 0) -> Tensor:
    sizes = asked = integers(shape)
    if 0 in asked and not allowzero:
        if 0 in asked[x.ndim :]:
            raise ValueError(f"a 0 in {list(asked)} copies an axis that the input lacks")
        sizes = tuple(size or x.shape[axis] for axis, size in enumerate(asked))
    if min(sizes, default=0) < -1 or sizes.count(-1) > 1:
        raise ValueError(f"the shape {list(asked)} may have one -1, and no other negative size")
    try:
        return x.reshape(sizes)
    except ValueError:
        raise ValueError(f"{x.size} elements do not fit the shape {list(asked)}") from None


@kernel("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@kernel("Squeeze")
def squeeze(x: Tensor, axes: Integers = None) -> Tensor:
    if axes is None or not np.size(axes):
        return x.squeeze()
    removed = tuple({positive_axis(axis, x.ndim) for axis in integers(axes)})
    for axis in removed:
        if x.shape[axis] != 1:
            raise ValueError(f"axis {axis} has size {x.shape[axis]}, not 1")
    return x.squeeze(removed)


@kernel("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    added, shape = integers(axes), list(x.shape)
    for axis in sorted(positive_axes(added, x.ndim + len(added))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@kernel("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None) -> Tensor:
    if perm is None:
        return x.T
    if sorted(perm) != list(range(x.ndim)):
        raise ValueError(f"perm {list(perm)} is not an order of {x.ndim} axes")
    return x.transpose(perm)


@kernel("Concat")
def concat(*inputs: Tensor, axis: int = 1) -> Tensor:
    check_same_dtype(*inputs)
    axis = positive_axis(axis, inputs[0].ndim)
    try:
        return np.concatenate(inputs, axis)
    except ValueError:
        raise ValueError(f"the shapes must be equal except on axis {axis}") from None


@kernel("Split")
def split(x: Tensor, split: Integers = None, *, axis: int = 0, n_outputs: int, opset: int) -> tuple[Tensor, ...]:
    axis = positive_axis(axis, x.ndim)
    # The first opset gives the sizes the element type of the data.
    sizes = integers(split.astype(np.int64) if opset == 1 and isinstance(split, np.ndarray) else split)
    if not sizes and opset < 18 and x.shape[axis] % n_outputs:
        raise ValueError(f"axis {axis} of size {x.shape[axis]} has no {n_outputs} equal parts")
    if (count := len(sizes) or n_outputs) != n_outputs:
        raise ValueError(f"it makes {count} parts for {n_outputs} outputs")
    return tuple(parts_of(x, sizes or even_parts(x.shape[axis], n_outputs), axis))


def parts_of(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"the parts {list(sizes)} do not make up axis {axis} of size {x.shape[axis]}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(slice(None),) * axis + (slice(start, end),)] for start, end in bounds]


@kernel("Slice")
def slice_(x: Tensor, starts: Integers, ends: Integers, axes: Integers = None, steps: Integers = None) -> Tensor:
    return x[slice_index(x.shape, integers(starts), integers(ends), integers(axes), integers(steps))]


@kernel("Prefix", domain=PRIVATE)
def prefix(x: Tensor, length: Tensor, *, axis: int) -> Tensor:
    """The first `length` places along an axis. Unlike a Slice it never clamps, so its size is a plain formula."""
    axis, count = positive_axis(axis, x.ndim), length.item()
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"it needs {count} places along axis {axis}, which has {x.shape[axis]}")
    return x[(*[slice(None)] * axis, slice(count))]


@kernel("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    asked, sizes = integers(shape), []
    for size, target in itertools.zip_longest(reversed(x.shape), reversed(asked), fillvalue=1):
        if size != target and 1 not in (size, target):
            raise ValueError(f"the shape {list(x.shape)} does not broadcast with {list(asked)}")
        sizes.append(target if size == 1 else size)
    return np.broadcast_to(x, check_tensor_size(reversed(sizes), x.dtype))


@kernel("Tile", since=6)
def tile(x: Tensor, repeats: Integers) -> Tensor:
    counts = integers(repeats)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeats must be {x.ndim} counts of 0 or more, not {list(counts)}")
    shape = check_tensor_size((size * count for size, count in zip(x.shape, counts, strict=True)), x.dtype)
    return np.empty_like(x, shape=shape) if 0 in shape else np.tile(x, counts)


@kernel("Tile")
def tile_one_axis(x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    tiled = positive_axis(int(single(axis, "axis")), x.ndim)
    return tile(x, [int(single(tiles, "count")) if index == tiled else 1 for index in range(x.ndim)])


@kernel("Pad", since=2)
def pad(x: Tensor, pads: Integers, value: Tensor | float | None = None, axes: Integers = None, *, mode: str) -> Tensor:
    widths = pads_by_axis(integers(pads), None if axes is None else integers(axes), x.ndim)
    shape = check_tensor_size((size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)), x.dtype)
    if x.ndim == 0:
        return x
    kept = x[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)]
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    if chosen(_PAD_MODES, mode, "mode") != "constant" and 0 not in shape:
        if kept.size == 0:
            raise ValueError(f"an empty axis cannot be padded in the mode {mode!r}")
        return np.pad(kept, added, _PAD_MODES[mode])
    result = np.empty_like(x, shape=shape, order="C")
    result[...] = _fill_value(value, x)
    if kept.size:
        result[tuple(slice(front, front + size) for size, (front, _) in zip(kept.shape, added, strict=True))] = kept
    return result


def _fill_value(value: Tensor | float | None, x: Tensor) -> Any:
    if isinstance(value, int | float):
        return value
    return zero_of(x.dtype) if value is None or value.size == 0 else as_scalar(value, "constant value")


@kernel("Pad")
def pad_first_opset(x: Tensor, *, paddings: Sequence[int], value: float, mode: str) -> Tensor:
    return pad(x, paddings, value, mode=mode)


@kernel("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None) -> Tensor:
    changed, targets = positive_axes(range(x.ndim) if axes is None else axes, x.ndim), integers(shape)
    if len(targets) != len(changed):
        raise ValueError(f"it has {len(targets)} sizes for {len(changed)} axes")
    growth = [target - x.shape[axis] for axis, target in zip(changed, targets, strict=True)]
    before = [amount // 2 if amount > 0 else -(-amount // 2) for amount in growth]
    after = [amount - front for amount, front in zip(growth, before, strict=True)]
    return pad(x, before + after, None, changed, mode="constant")


def _image_shape(x: Tensor, blocksize: int) -> tuple[int, ...]:
    if x.ndim != 4 or blocksize < 1:
        raise ValueError("it needs an input of rank 4 and a positive blocksize")
    return x.shape


@kernel("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(x, blocksize)
    depth, rest = divmod(channels, blocksize**2)
    if rest:
        raise ValueError(f"{channels} channels do not fill blocks of {blocksize} by {blocksize}")
    layouts = {
        "DCR": ((blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)),
    }
    blocks, order = chosen(layouts, mode, "mode")
    spread = x.reshape(batch, *blocks, height, width).transpose(order)
    return spread.reshape(batch, depth, height * blocksize, width * blocksize)


@kernel("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = _image_shape(x, blocksize)
    if height % blocksize or width % blocksize:
        raise ValueError(f"an image of {height} by {width} does not divide into blocks of {blocksize}")
    rows, columns = height // blocksize, width // blocksize
    order = chosen({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize).transpose(order)
    return blocks.reshape(batch, channels * blocksize**2, rows, columns)
