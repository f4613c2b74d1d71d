"""Nearest and linear Resize, one axis at a time, with the arithmetic of the NumPy kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxloom.compiler.formulas import INT64, Expr, Index, Position, UnsupportedError, index_value
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.elementwise import FLOAT32, FLOAT64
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
    expect(mode in ("nearest", "linear"), f"its mode is {mode!r}")
    expect(nearest_mode in _ROUNDINGS, f"its nearest_mode {nearest_mode!r} is unknown")
    expect(not options.get("antialias") and not options["exclude_outside"], "it sets antialias or exclude_outside")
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
            x = (
                _nearest(x, axis, positions.map(_ROUNDINGS[nearest_mode]))
                if mode == "nearest"
                else _linear(x, axis, positions)
            )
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


def _linear(x: Operand, axis: int, positions: Operand) -> Operand:
    """At a whole position both taps are that pixel, so that no NaN comes in from the next."""
    expect_float(x)
    below, above = (_picker(x, axis, positions.map(_ROUNDINGS[side])) for side in ("floor", "ceil"))
    shares = positions.map(lambda position: position - position.apply("floor"))
    first, second = shares.map(lambda share: (1 - share).cast(x.dtype)), shares.map(lambda share: share.cast(x.dtype))
    return x.builder.compute(
        (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]),
        lambda at: below(at) * first.at([at[axis]]) + above(at) * second.at([at[axis]]),
    )
