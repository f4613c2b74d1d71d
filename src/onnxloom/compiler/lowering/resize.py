"""Resize and Upsample, with the arithmetic of the NumPy kernel. Tables say what each result reads along an axis."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from onnxloom.compiler.formulas import (
    FLOAT32,
    INT64,
    Buffer,
    Expr,
    Index,
    Position,
    Shape,
    index_value,
    literal,
    product,
    reduced,
    typical,
)
from onnxloom.compiler.lowering.channels import lies_in_planes
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.measuring import measured, within_limit
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Measure, Shapes, axes_in, expect, lowering, replaced, result_shape
from onnxloom.compiler.lowering.resized_axes import CROP, ResizedAxis, resized_axes_of
from onnxloom.compiler.routines.resampling import repeating_kernel, resampling_kernel
from onnxloom.dims import Size
from onnxloom.opset.resizing import TIE_RESOLUTION
from onnxloom.values import DType

_ROUNDINGS: dict[str, Callable[[Expr, ResizedAxis], Expr]] = {
    "round_prefer_floor": lambda position, _: (position - 0.5).apply("ceil"),
    "round_prefer_ceil": lambda position, _: (position + 0.5).apply("floor"),
    "floor": lambda position, _: position.apply("floor"),
    "ceil": lambda position, _: position.apply("ceil"),
    # The early forms round down when they enlarge, and up otherwise.
    "": lambda position, resized: (resized.scale < 1).select(position.apply("ceil"), position.apply("floor")),
}
# With these transformations and roundings, a whole scale repeats every pixel that many times.
_REPEATING = {
    *itertools.product(("asymmetric", "tf_half_pixel_for_nn"), ("floor", "")),
    *itertools.product(("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")),
}
_FEW_REPEATS = range(1, 9)
_MOST_UNROLLED_TAPS = 4


class _Taps(NamedTuple):
    """Both tables have a row for each tap, and a column for each result along `axis`. A lone tap has no weight."""

    axis: int
    indices: Operand
    weights: Operand | None = None


@lowering("Resize", since=11)
def resize(
    x: Operand,
    roi: Operand | None = None,
    scales: Operand | None = None,
    sizes: Operand | None = None,
    *,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    shapes: Shapes,
    measure: Measure,
    **options: Any,
) -> Operand:
    expect(nearest_mode and nearest_mode in _ROUNDINGS, f"its nearest_mode {nearest_mode!r} is unknown")
    listed = axes_in(axes or range(x.rank), x.rank)
    region = roi if coordinate_transformation_mode == CROP else None
    resized_axes = resized_axes_of(
        x, listed, region, scales, sizes, keep_aspect_ratio_policy, result_shape(shapes), measure
    )
    return _resized(x, resized_axes, coordinate_transformation_mode, nearest_mode, measure, **options)


@lowering("Resize")
@lowering("Upsample", since=7)
def upsample(x: Operand, scales: Operand | Sequence[float], *, mode: str, shapes: Shapes, measure: Measure) -> Operand:
    factors = scales if isinstance(scales, Operand) else x.builder.constant(np.array(scales, FLOAT32))
    resized_axes = resized_axes_of(x, range(x.rank), None, factors, None, "stretch", result_shape(shapes), measure)
    return _resized(x, resized_axes, "asymmetric", "", measure, mode="linear" if mode == "bilinear" else mode)


@lowering("Upsample")
def upsample_image(
    x: Operand, *, height_scale: float, width_scale: float, mode: str, shapes: Shapes, measure: Measure
) -> Operand:
    return upsample(x, (1, 1, height_scale, width_scale), mode=mode, shapes=shapes, measure=measure)


def _resized(
    x: Operand,
    resized_axes: Sequence[ResizedAxis],
    transformation: str,
    rounding: str,
    measure: Measure,
    *,
    mode: str,
    extrapolation_value: float = 0.0,
    **filtering: Any,
) -> Operand:
    expect(mode in ("nearest", "linear", "cubic"), f"its mode {mode!r} is unknown")
    builder = x.builder
    is_rounded = mode != "nearest" and x.dtype.kind != "f" and bool(resized_axes)
    if 0 in x.shape:
        sizes = dict(enumerate(x.shape)) | {resized.axis: resized.new for resized in resized_axes}
        builder.equal(product(sizes.values()), 0)
        return builder.formula(sizes.values(), lambda _: literal(0, x.dtype))
    if mode == "nearest" and (repeated := _repeated(x, resized_axes, transformation, rounding)):
        return repeated
    taps = dict[ResizedAxis, _Taps]()
    outside = dict[int, Operand]()
    for resized in resized_axes:
        positions = builder.compute([resized.new], partial(resized.position, transformation, mode == "nearest"))
        if transformation == CROP:
            outside[resized.axis] = positions.map(resized.is_outside)
            positions = positions.map(resized.clipped)
        if mode == "nearest":
            taps[resized] = _nearest_tap(resized, positions, rounding)
        else:
            taps[resized] = _filter_taps(
                resized, positions, FLOAT64 if is_rounded else x.dtype, mode, measure, **filtering
            )
    # A routine gathers the pixels of several lines at once.
    in_planes = x.rank > 1 and lies_in_planes(x) and not builder.hidden_axes(x, *(t.indices for t in taps.values()))
    y = x
    for together in _passes(taps, x.rank, joins=in_planes or transformation == CROP):
        is_last = in_planes and together[-1].axis == x.rank - 1
        y = _resampled(y, together, _in_planes if is_last else _as_formula)
    if outside:
        y = _extrapolated(y, outside, extrapolation_value)
    return within_limit(y.map(partial(_rounded, x.dtype)) if is_rounded else y)


def _repeated(x: Operand, resized_axes: Sequence[ResizedAxis], transformation: str, rounding: str) -> Operand | None:
    """The result, if it only repeats each pixel of a plane a few times."""
    factors = {resized.axis: next(filter(resized.has_scale, _FEW_REPEATS), 0) for resized in resized_axes}
    down, across = (factors.pop(axis, 1) for axis in (x.rank - 2, x.rank - 1))
    if factors or down < 1 or across < 2 or x.rank < 2 or not lies_in_planes(x):
        return None
    if (transformation, rounding) not in _REPEATING or x.builder.hidden_axes(x):
        return None
    (*leading, height, width) = x.shape
    builder = x.builder
    y = builder.new_buffer(x.dtype, (*leading, height * down, width * across))
    kernel = repeating_kernel(builder.target, x.dtype, down, across)
    arguments = (product(x.shape[:-1]), width, builder.dense(x), y)
    builder.call("repeat", kernel, arguments, [y], width * down * across // 4, divisible=True)
    return within_limit(builder.whole(y))


def _passes(taps: dict[ResizedAxis, _Taps], rank: int, *, joins: bool) -> list[list[_Taps]]:
    """Shrinking first leaves less work for the other axes. Picking along the last axis costs the most.

    If it `joins` them, the last two axes share a pass where that reads fewer pixels.
    """

    def turn(resized: ResizedAxis) -> tuple[int, bool]:
        grows = resized.growth > 1
        is_last_axis = resized.axis == rank - 1
        return int(np.sign(resized.growth - 1)), grows != is_last_axis

    passes = {resized.axis: [taps[resized]] for resized in sorted(taps, key=turn)}
    growths = {resized.axis: resized.growth for resized in taps}
    # A batch and channels whose sizes come from data mostly stay as they are, and are worth one copy at most.
    pairs = [(0, 1)] if rank > 3 and growths.get(0) == growths.get(1) == 1 else []
    if joins and growths.get(rank - 2, math.inf) <= 1 and rank - 1 in growths:
        pairs.append((rank - 2, rank - 1))
    for first, second in pairs:
        if all(own.indices.shape[0] in (1, 2) for own in (*passes[first], *passes[second])):
            passes[first] += passes.pop(second)
    return list(passes.values())


def _resampled(
    x: Operand, together: Sequence[_Taps], way: Callable[[Operand, Sequence[_Taps], Shape], Operand]
) -> Operand:
    sizes = {taps.axis: taps.indices.shape[1] for taps in together}
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape))
    for axis in sizes:
        x.builder.at_most(1, x.shape[axis], product(shape))
    return way(x, together, shape)


def _in_planes(x: Operand, together: Sequence[_Taps], shape: Shape) -> Operand:
    builder = x.builder
    (*rows, columns) = together
    dtype = x.dtype if columns.weights is None else columns.weights.dtype
    y = builder.new_buffer(dtype, shape)
    pixels = builder.dense(x if x.dtype == dtype else x.map(lambda v: v.cast(dtype)))

    def described(axis: int, indices: Operand, weights: Operand | None) -> list[Buffer | Size]:
        return [
            x.shape[axis],
            shape[axis],
            indices.shape[0],
            builder.dense(indices),
            builder.dense(weights) if weights else 0,
        ]

    row_taps = typical(rows[0].indices.shape[0]) if rows else 0
    column_taps = columns.indices.shape[0]
    kernel = resampling_kernel(builder.target, dtype, row_taps, column_taps if isinstance(column_taps, int) else None)
    tables = [*described(*columns), *(described(*rows[0]) if rows else (shape[-2], shape[-2], 0, 0, 0))]
    work = product(shape[-2:]) * column_taps * max(row_taps, 1)
    builder.call("resample", kernel, (product(shape[:-2]), pixels, y, *tables), [y], work, divisible=True)
    return builder.whole(y)


def _as_formula(x: Operand, together: Sequence[_Taps], shape: Shape) -> Operand:
    def element(remaining: Sequence[_Taps], at: Position) -> Expr:
        if not remaining:
            return x.at(at)
        (axis, indices, weights), *others = remaining

        def term(tap: Position) -> Expr:
            entry = [*tap, at[axis]]
            value = element(others, replaced(at, axis, Index.of(indices.at(entry))))
            return value if weights is None else value.cast(weights.dtype) * weights.at(entry)

        count = indices.shape[0]
        if isinstance(count, int) and count <= _MOST_UNROLLED_TAPS:
            return reduce(Expr.__add__, (term([Index(offset=tap)]) for tap in range(count)))
        return reduced("add", [count], term)

    return x.builder.compute(shape, partial(element, together))


def _extrapolated(y: Operand, outside: dict[int, Operand], value: float) -> Operand:
    def element(at: Position) -> Expr:
        is_outside = reduce(lambda a, b: a.apply("or", b), (flags.at([at[axis]]) for axis, flags in outside.items()))
        return is_outside.select(value, y.at(at))

    return y.builder.compute(y.shape, element)


def _rounded(dtype: DType, value: Expr) -> Expr:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    whole = ((value * TIE_RESOLUTION).apply("round") * (1 / TIE_RESOLUTION)).apply("round")
    return whole.apply("max", low).apply("min", high if float(high) == high else math.nextafter(high, 0)).cast(dtype)


def _pixel(resized: ResizedAxis, place: Expr) -> Expr:
    """Whatever NaN becomes as an integer is kept inside the axis too."""
    return resized.clipped(place).cast(INT64).apply("max", 0).apply("min", index_value(resized.old - 1))


def _nearest_tap(resized: ResizedAxis, positions: Operand, rounding: str) -> _Taps:
    row = positions.view([1, resized.new], lambda at: at[1:])
    return _Taps(resized.axis, row.map(lambda position: _pixel(resized, _ROUNDINGS[rounding](position, resized))))


def cubic_weight(distance: Expr, a: float) -> Expr:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return (distance > 1).select((distance < 2).select(far, 0), near)


def _filter_taps(
    resized: ResizedAxis,
    positions: Operand,
    dtype: DType,
    mode: str,
    measure: Measure,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
) -> _Taps:
    builder = positions.builder
    reach = 1 if mode == "linear" else 2
    sharpness = resized.scale.apply("min", 1) if antialias else literal(1, FLOAT64)
    radius: Size = reach
    if antialias and resized.known_scale is not None:
        radius = math.ceil(reach / min(float(resized.known_scale) or 1, 1))
    elif antialias:
        needed = (index_value(resized.new) > 0).select((reach / sharpness).apply("ceil"), reach)
        radius = measured(needed.cast(INT64), builder, measure)

    def place(at: Position) -> Expr:
        return positions.at(at[1:]).apply("floor") + index_value(at[0] + (1 - radius)).cast(FLOAT64)

    def weight(at: Position) -> Expr:
        distance = (place(at) - positions.at(at[1:])).apply("abs") * sharpness
        share = (1 - distance).apply("max", 0) if mode == "linear" else cubic_weight(distance, cubic_coeff_a)
        is_inside = (place(at) > -1).apply("and", place(at) < index_value(resized.old).cast(FLOAT64))
        return is_inside.select(share, 0) if exclude_outside else share

    def index(at: Position) -> Expr:
        """A tap of no weight reads the nearest pixel, so that it cannot bring in a NaN from further off."""
        return _pixel(resized, weights.at(at).apply("eq", 0).select(positions.at(at[1:]).apply("round"), place(at)))

    def share(at: Position) -> Expr:
        """Where nothing changes, all taps read one pixel. A weight of 0 would make NaN of an infinity."""
        even = 1 / index_value(2 * radius).cast(FLOAT64)
        return resized.is_unchanged.select(even, weights.at(at) / totals.at(at[1:])).cast(dtype)

    weights = builder.compute([2 * radius, resized.new], weight)
    totals = builder.compute([resized.new], lambda at: reduced("add", [2 * radius], lambda t: weights.at([*t, *at])))
    return _Taps(resized.axis, builder.compute(weights.shape, index), builder.compute(weights.shape, share))
