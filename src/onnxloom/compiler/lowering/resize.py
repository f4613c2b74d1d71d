"""Resize, one axis at a time, with the arithmetic of the NumPy kernel."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from onnxloom.compiler.formulas import FLOAT32, INT64, Expr, Index, Position, UnsupportedError, index_value
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.registry import (
    Shapes,
    axes_in,
    expect,
    expect_float,
    lowering,
    replaced,
    result_shape,
    sizes_in,
)
from onnxloom.dims import Size

_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda position: (position - 0.5).apply("ceil"),
    "round_prefer_ceil": lambda position: (position + 0.5).apply("floor"),
    "floor": lambda position: position.apply("floor"),
    "ceil": lambda position: position.apply("ceil"),
}


@lowering("Resize", since=11)
def resize(
    x: Operand,
    _roi: Operand | None = None,
    scales: Operand | None = None,
    sizes: Operand | None = None,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    nearest_mode: str,
    axes: Sequence[int] = (),
    shapes: Shapes,
    **options: Any,
) -> Operand:
    expect(mode in ("nearest", "linear", "cubic"), f"its mode {mode!r} is unknown")
    expect(nearest_mode in _ROUNDINGS, f"its nearest_mode {nearest_mode!r} is unknown")
    expect(not options.get("antialias"), "it sets antialias")
    expect(options.get("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio")
    resized = axes_in(axes or range(x.rank), x.rank)
    by_scale, by_size = (given if given is not None and 0 not in given.shape else None for given in (scales, sizes))
    expect((by_scale is None) != (by_size is None), "it needs either scales or sizes")
    factors: list[float | None] = [None] * len(sizes_in(by_size))
    if by_scale is not None:
        expect(by_scale.known.array is not None, "its scales are not constant")
        factors = by_scale.known.array.ravel().tolist()  # type: ignore[union-attr]
    for axis, factor in zip(resized, factors, strict=True):
        old, new = x.shape[axis], result_shape(shapes)[axis]
        if factor != 1 and (factor is not None or old != new):
            x.builder.at_most(1, old)
            positions = _positions(x, old, new, factor, coordinate_transformation_mode, nearest=mode == "nearest")
            if mode == "nearest":
                x = _nearest(x, axis, positions.map(_ROUNDINGS[nearest_mode]))
            else:
                cubic = partial(_cubic_weight, a=options["cubic_coeff_a"])
                radius, weight = (1, _linear_weight) if mode == "linear" else (2, cubic)
                x = _interpolated(x, axis, positions, radius, weight, options["exclude_outside"])
    return x


def _positions(x: Operand, old: Size, new: Size, scale: float | None, transformation: str, *, nearest: bool) -> Operand:
    """Where each output element lies on the input's axis."""
    before, after = index_value(old).cast(FLOAT64), index_value(new).cast(FLOAT64)

    def unscaled(index: Expr) -> Expr:
        if scale is None:
            return index * before / after
        return (index / scale).cast(FLOAT32).cast(FLOAT64) if nearest else index / scale

    def position(at: Position) -> Expr:
        index = index_value(at[0]).cast(FLOAT64)
        match transformation:
            case "asymmetric":
                return unscaled(index)
            case "tf_half_pixel_for_nn":
                return unscaled(index + 0.5)
            case "half_pixel_symmetric":
                return (index + 0.5 - after / 2) / (after / before if scale is None else scale) + (before - 1) / 2
            case "half_pixel":
                return unscaled(index + 0.5) - 0.5
            case "pytorch_half_pixel":
                return (after > 1).select(unscaled(index + 0.5) - 0.5, index)
            case "align_corners":
                return index * (before - 1) / (after - 1).apply("max", 1)
        raise UnsupportedError(f"its coordinate_transformation_mode is {transformation!r}")

    return x.builder.compute([new], position)


def _picker(x: Operand, axis: int, places: Operand) -> Callable[[Position], Expr]:
    last = index_value(x.shape[axis] - 1)
    indices = places.map(lambda place: place.cast(INT64).apply("max", 0).apply("min", last))
    return lambda at: x.at(replaced(at, axis, Index.of(indices.at([at[axis]]))))


def _nearest(x: Operand, axis: int, places: Operand) -> Operand:
    return x.builder.compute((*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]), _picker(x, axis, places))


def _linear_weight(distance: Expr) -> Expr:
    return 1 - distance


def _cubic_weight(distance: Expr, a: float) -> Expr:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return (distance > 1).select(a * (distance - 1) * (distance - 2) * (distance - 2), near)


def _interpolated(
    x: Operand, axis: int, positions: Operand, radius: int, weight: Callable[[Expr], Expr], exclude_outside: int
) -> Operand:
    """A tap of no weight reads the nearest pixel, so that it cannot bring in a NaN from further off."""
    expect_float(x)
    steps, size = range(1 - radius, radius + 1), index_value(x.shape[axis]).cast(FLOAT64)

    def weight_at(step: int, position: Expr) -> Expr:
        place = position.apply("floor") + step
        share = weight((place - position).apply("abs"))
        return (place > -1).apply("and", place < size).select(share, 0) if exclude_outside else share

    def source(step: int, position: Expr) -> Expr:
        return weight_at(step, position).apply("eq", 0).select(position.apply("round"), position.apply("floor") + step)

    def share(step: int, position: Expr) -> Expr:
        total = reduce(Expr.__add__, (weight_at(other, position) for other in steps))
        return (weight_at(step, position) / total).cast(x.dtype)

    taps = [(_picker(x, axis, positions.map(partial(source, s))), positions.map(partial(share, s))) for s in steps]
    return x.builder.compute(
        (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]),
        lambda at: reduce(Expr.__add__, (pixel(at) * shares.at([at[axis]]) for pixel, shares in taps)),
    )
