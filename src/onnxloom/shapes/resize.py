"""Resize and Upsample."""

from collections.abc import Sequence

from onnxloom.dims import Size
from onnxloom.opset.axes import positive_axes
from onnxloom.opset.resizing import common_ratio, exact_ratio, rounded_size, scaled_size
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


def _scaled(size: Size, scale: float) -> Size | None:
    """A scale such as 0.7 has no formula: the result depends on how float32 rounds the product."""
    if isinstance(size, int):
        return scaled_size(size, scale)
    ratio = exact_ratio(scale)
    return None if ratio is None else size * ratio.numerator // ratio.denominator


def _by_scales(old: Sequence[Size], scales: Sequence[float] | None) -> Sequence[Size | None]:
    if scales is not None and len(scales) != len(old):
        raise ValueError(f"it has {len(scales)} scales for {len(old)} axes")
    return [None] * len(old) if scales is None else list(map(_scaled, old, scales))


def _by_sizes(old: Sequence[Size], wanted: Sequence[Size | None], policy: str) -> Sequence[Size | None]:
    if len(wanted) != len(old):
        raise ValueError(f"it has {len(wanted)} sizes for {len(old)} axes")
    if policy == "stretch":
        return wanted
    before, after = ([size for size in sizes if isinstance(size, int)] for sizes in (old, wanted))
    if min(len(before), len(after)) < len(old):
        return [None] * len(old)
    return [rounded_size(size, common_ratio(before, after, policy)) for size in before]


def _constant(scales: ShapeResult | None) -> list[float] | None:
    return None if scales is None or scales.array is None else scales.array.ravel().tolist()


@rule("Resize", since=11)
def resize(
    x: ShapeResult,
    roi: ShapeResult | None = None,
    scales: ShapeResult | None = None,
    sizes: ShapeResult | None = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> ShapeResult:
    axes = positive_axes(axes or range(x.rank), x.rank)
    old = [x.dims[axis] for axis in axes]
    if sizes and sizes.is_small and sizes.entries:
        new = _by_sizes(old, sizes.entries, keep_aspect_ratio_policy)
    else:
        new = _by_scales(old, _constant(scales) or None)
    changed = dict(zip(axes, new, strict=True))
    return x.like(changed.get(axis, size) for axis, size in enumerate(x.dims))


@rule("Resize")
@rule("Upsample", since=7)
def upsample(x: ShapeResult, scales: ShapeResult | Sequence[float]) -> ShapeResult:
    return x.like(_by_scales(x.dims, _constant(scales) if isinstance(scales, ShapeResult) else scales))


@rule("Upsample")
def upsample_image(x: ShapeResult, *, height_scale: float, width_scale: float) -> ShapeResult:
    return upsample(x, (1, 1, height_scale, width_scale))
