"""Object detection: pooling over regions of interest, and suppressing boxes that overlap."""

import functools
import itertools

import numpy as np

from onnxloom.kernels.interpolation import Pixels, Taps, as_index, linear_taps
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widened
from onnxloom.limits import check_tensor_size
from onnxloom.values import Tensor

# Regions are sampled about this many values at a time.
_BLOCK_VALUES = 1 << 19


def _check_regions(x: Tensor, rois: Tensor, columns: int) -> None:
    if x.ndim != 4 or rois.ndim != 2 or rois.shape[1] != columns:
        raise ValueError(f"it needs an input of rank 4, and regions of shape [count, {columns}]")
    if not np.isfinite(rois).all():
        raise ValueError("the regions' corners must be finite")


def _check_images(images: Tensor, count: int, batch: int) -> None:
    if images.shape != (count,) or (count and not 0 <= images.min() <= images.max() < batch):
        raise ValueError(f"each region needs the index of one of the {batch} images")


@kernel("RoiAlign")
@widened
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    _check_regions(x, rois, 4)
    _check_images(images, len(rois), len(x))
    if mode not in ("avg", "max") or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise ValueError(f"the modes {mode!r} and {coordinate_transformation_mode!r} are not both known")
    bins = output_height, output_width
    y = np.zeros(check_tensor_size((len(rois), x.shape[1], *bins), x.dtype), x.dtype)
    aligned = coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - (0.5 if aligned else 0)
    starts, extents = corners[:, [1, 0]], corners[:, [3, 2]] - corners[:, [1, 0]]
    steps = (extents if aligned else np.maximum(extents, 1)) / np.array(bins, x.dtype)
    grids = np.full(steps.shape, sampling_ratio) if sampling_ratio > 0 else as_index(np.ceil(steps))
    pixels = Pixels(x)
    # Regions with as many samples to a bin are computed together.
    for grid in np.unique(grids[(grids > 0).all(1)], axis=0).tolist() if y.size else ():
        members = np.flatnonzero((grids == grid).all(1))
        check_tensor_size((*y.shape[1:], *grid), x.dtype)
        per_block = max(1, _BLOCK_VALUES // (y[0].size * grid[0] * grid[1]))
        for block in np.split(members, range(per_block, len(members), per_block)):
            rows, columns = (
                _bin_taps(starts[block, a], steps[block, a], bins[a], grid[a], x.shape[a + 2]) for a in (0, 1)
            )
            taps = [
                [(index[..., None, None], weight[..., None, None]) for index, weight in rows],
                [(index[:, None, None], weight[:, None, None]) for index, weight in columns],
            ]
            image = images[block].reshape(-1, 1, 1, 1, 1)
            if mode == "avg":
                pooled = pixels.interpolate(image, taps).mean((2, 4))
            else:  # ONNX's own cases take the largest weighted corner, not the largest interpolated value.
                pooled = functools.reduce(np.maximum, pixels.terms(image, taps)).max((2, 4))
            y[block] = np.moveaxis(pooled, -1, 1)
    return y


def _bin_taps(starts: Tensor, steps: Tensor, bins: int, samples: int, size: int) -> Taps:
    """Taps of shape (regions, bins, samples). Up to a pixel outside the image, a sample reads the border."""
    starts, steps = starts[:, None, None], steps[:, None, None]
    within = (np.arange(samples, dtype=steps.dtype) + 0.5) * steps / samples
    positions = starts + np.arange(bins, dtype=steps.dtype)[:, None] * steps + within
    inside = (positions >= -1) & (positions <= size)
    taps = linear_taps(np.clip(positions, 0, size - 1))
    return [(np.where(inside, np.minimum(index, size - 1), -1), weight) for index, weight in taps]


@kernel("MaxRoiPool")
@widened
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: tuple[int, ...], spatial_scale: float) -> Tensor:
    _check_regions(x, rois, 5)
    images = as_index(rois[:, 0])
    _check_images(images, len(rois), len(x))
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ValueError(f"pooled_shape must be two positive numbers, not {list(pooled_shape)}")
    check_tensor_size((len(rois), x.shape[1], *pooled_shape), x.dtype)
    scaled = rois[:, 1:] * spatial_scale
    left, top, right, bottom = np.trunc(scaled + np.copysign(0.5, scaled)).T[:, :, None]
    rows = _bin_members(top, bottom, pooled_shape[0], x.shape[2])[..., None]
    columns = _bin_members(left, right, pooled_shape[1], x.shape[3])[:, :, None]
    pixels, image = Pixels(x), images[:, None, None]
    members = (pixels.at(image, pair) for pair in itertools.product(rows, columns))
    return np.moveaxis(functools.reduce(np.maximum, members), -1, 1)


def _bin_members(first: Tensor, last: Tensor, bins: int, size: int) -> Tensor:
    """Indices of shape (largest bin, regions, bins). A smaller bin repeats its last one, and an empty bin has -1."""
    edges = np.arange(bins + 1, dtype=first.dtype) * (np.maximum(last - first + 1, 1) / bins)
    low = as_index(np.clip(np.floor(edges[:, :-1]) + first, 0, size))
    high = as_index(np.clip(np.ceil(edges[:, 1:]) + first, 0, size))
    offsets = np.arange((high - low).max(initial=1))[:, None, None]
    return np.where(high > low, np.minimum(low + offsets, high - 1), -1)


@kernel("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError("it needs boxes of shape [batch, count, 4] and scores of shape [batch, classes, count]")
    limit, overlap = (0 if value is None else value.item() for value in (most, iou_threshold))
    if not 0 <= overlap <= 1:
        raise ValueError(f"iou_threshold must lie between 0 and 1, not {overlap}")
    one, other = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        one, other = one - other / 2, one + other / 2
    low, high = np.minimum(one, other), np.maximum(one, other)
    eligible = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    selected = []
    for image, label in np.argwhere(eligible.any(2)).tolist():
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _suppress(low[image, ranked], high[image, ranked], overlap, limit)
        selected += [(image, label, index) for index in ranked[kept].tolist()]
    return np.array(selected, np.int64).reshape(-1, 3)


def _suppress(low: Tensor, high: Tensor, overlap: float, limit: int) -> list[int]:
    """The positions that survive, of boxes in order of merit. Each choice depends on those before it."""
    areas = (high - low).prod(1)
    remaining = np.arange(len(low))
    kept: list[int] = []
    while remaining.size and len(kept) < limit:
        best, rest = remaining[0], remaining[1:]
        kept.append(best)
        sides = np.maximum(np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest]), 0)
        shared = sides[:, 0] * sides[:, 1]
        remaining = rest[~(shared / (areas[best] + areas[rest] - shared) > overlap)]
    return kept
