"""What Resize does to each axis: its new size, and where each result lies. Any of it may come from data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from onnxloom.compiler.formulas import (
    FLOAT32,
    INT64,
    Expr,
    Index,
    Position,
    Shape,
    UnsupportedError,
    index_value,
    literal,
    product,
    typical,
)
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.measuring import Entry, entries_in, is_formula_of, measured, value_of
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Measure, expect
from onnxloom.dims import Size
from onnxloom.opset.resizing import FINEST_EXACT_SCALE

CROP = "tf_crop_and_resize"
# Above any size that a tensor may have, and an exact integer.
_TOO_LONG = 2.0**50


@dataclass(frozen=True, eq=False)
class ResizedAxis:
    """The scale is `numerator` over `denominator`, which is None unless it comes from sizes. All are float64.

    `growth` is a guess at the scale. `start` and `end` bound the part that is cropped.
    """

    axis: int
    old: Size
    new: Size
    numerator: Expr
    denominator: Expr | None
    is_ratio_of_sizes: bool
    growth: float
    start: Expr
    end: Expr

    @property
    def scale(self) -> Expr:
        return self.numerator if self.denominator is None else self.numerator / self.denominator

    @property
    def known_scale(self) -> Fraction | None:
        numbers = self.numerator.number, 1 if self.denominator is None else self.denominator.number
        return None if None in numbers else Fraction(numbers[0]) / Fraction(numbers[1] or 1)

    def has_scale(self, whole: int) -> bool:
        """Whether that is sure to be the scale."""
        return self.known_scale == whole or (self.is_ratio_of_sizes and self.new == self.old * whole)

    @property
    def is_unchanged(self) -> Expr:
        is_whole = self.start.apply("eq", 0).apply("and", self.end.apply("eq", 1))
        return self.scale.apply("eq", 1).apply("and", is_whole)

    def position(self, transformation: str, nearest: bool, at: Position) -> Expr:
        """Where a result lies on the input's axis."""
        index = index_value(at[0]).cast(FLOAT64)
        return self.is_unchanged.select(index, self._transformed(index, transformation, nearest))

    def _transformed(self, index: Expr, transformation: str, nearest: bool) -> Expr:
        last, count = _as_float(self.old - 1), _as_float(self.new)
        match transformation:
            case "asymmetric":
                return self._unscaled(index, nearest)
            case "tf_half_pixel_for_nn":
                return self._unscaled(index + 0.5, nearest)
            case "half_pixel":
                return self._unscaled(index + 0.5, nearest) - 0.5
            case "pytorch_half_pixel":
                return (count > 1).select(self._unscaled(index + 0.5, nearest) - 0.5, index)
            case "half_pixel_symmetric":
                return (index + 0.5 - count / 2) / self.scale + last / 2
            case "align_corners":
                return index * last / (count - 1).apply("max", 1)
            case "tf_crop_and_resize":
                spaced = self.start * last + index * (self.end - self.start) * last / (count - 1)
                return (count > 1).select(spaced, (self.start + self.end) * last / 2)
        raise UnsupportedError(f"its coordinate_transformation_mode {transformation!r} is unknown")

    def _unscaled(self, index: Expr, nearest: bool) -> Expr:
        if self.denominator is not None:
            return index * self.denominator / self.numerator
        # Rounding to float32 undoes the scale's own rounding, which would tip a tie.
        return (index / self.scale).cast(FLOAT32).cast(FLOAT64) if nearest else index / self.scale

    def is_outside(self, position: Expr) -> Expr:
        rounded = position.cast(FLOAT32)
        return (rounded < 0).apply("or", rounded > _as_float(self.old - 1).cast(FLOAT32))

    def clipped(self, position: Expr) -> Expr:
        return position.apply("max", 0).apply("min", _as_float(self.old - 1))


def resized_axes_of(
    x: Operand,
    axes: Sequence[int],
    roi: Operand | None,
    scales: Operand | None,
    sizes: Operand | None,
    policy: str,
    inferred: Shape,
    measure: Measure,
) -> list[ResizedAxis]:
    """For those of `axes` that may change."""
    builder = x.builder
    count = len(axes)
    olds = [x.shape[axis] for axis in axes]
    roi, scales, sizes = (None if given is None or 0 in given.shape else given for given in (roi, scales, sizes))
    ratios: Sequence[tuple[Expr, Expr | None]]
    if sizes is not None:
        builder.equal(0, 0 if scales is None else product(scales.shape))
        builder.equal(count, product(sizes.shape))
        lengths = entries_in(sizes, count)
        ratios = [(_as_float(new), _as_float(old)) for new, old in zip(lengths, olds, strict=True)]
        if policy != "stretch":
            ratio = _common_ratio(lengths, olds, policy)
            ratios = [ratio] * count
            lengths = [_as_length((2 * _as_float(old) * ratio[0] + ratio[1]) / (2 * ratio[1])) for old in olds]
    elif scales is not None:
        ratios = [(scale, None) for scale in _numbers_in(scales, count)]
        lengths = [_scaled_length(old, scale) for old, (scale, _) in zip(olds, ratios, strict=True)]
    else:
        raise UnsupportedError("it needs either scales or sizes")
    bounds = _numbers_in(roi, 2 * count) if roi else [literal(n, FLOAT64) for n in (0, 1) for _ in axes]
    resized_axes = []
    for axis, old, length, ratio, start, end in zip(axes, olds, lengths, ratios, bounds, bounds[count:], strict=False):
        if is_formula_of((inferred[axis],), x, sizes):
            new = inferred[axis]
            growth = typical(inferred[axis]) / max(typical(old), 1)
        else:
            # The batch and the channels mostly stay as they are. Scales mostly enlarge an image.
            new = measured(length, builder, measure)
            growth = 0.5 if sizes else 2
            if axis < 2 < x.rank:
                growth = 1
        resized = ResizedAxis(
            axis, old, new, ratio[0], ratio[1], bool(sizes) and policy == "stretch", growth, start, end
        )
        if not ((resized.has_scale(1) and (start.number, end.number) == (0, 1)) or old == new == 1):
            resized_axes.append(resized)
    return resized_axes


def _as_float(entry: Entry) -> Expr:
    return value_of(entry).cast(FLOAT64)


def _numbers_in(given: Operand, count: int) -> list[Expr]:
    flat = given.builder.reshape(given, [count])
    if given.known.array is not None:
        return [literal(number, FLOAT64) for number in given.known.array.ravel().tolist()]
    return [flat.at([Index(offset=place)]).cast(FLOAT64) for place in range(count)]


def _as_length(number: Expr) -> Expr:
    return (number.apply("abs") < _TOO_LONG).select(number.apply("floor"), -1).cast(INT64)


def _scaled_length(old: Size, scale: Expr) -> Expr:
    """As `opset.resizing.scaled_size` gives it, or -1 for a scale that is not valid."""
    is_exact = (scale * FINEST_EXACT_SCALE).apply("floor").apply("eq", scale * FINEST_EXACT_SCALE)
    rounded = (index_value(old).cast(FLOAT32) * scale.cast(FLOAT32)).cast(FLOAT64)
    return _as_length((scale > 0).select(is_exact.select(_as_float(old) * scale, rounded), math.nan))


def _common_ratio(wanted: Sequence[Entry], olds: Sequence[Size], policy: str) -> tuple[Expr, Expr]:
    """The least or the greatest ratio of the axes that are not empty, or else 1."""
    expect(policy in ("not_larger", "not_smaller"), f"its keep_aspect_ratio_policy {policy!r} is unknown")
    numerator = denominator = literal(0, FLOAT64)
    for new, old in zip(map(_as_float, wanted), map(_as_float, olds), strict=True):
        is_better = (new * denominator).apply("le" if policy == "not_larger" else "ge", numerator * old)
        is_taken = is_better.apply("and", old > 0)
        numerator = is_taken.select(new, numerator)
        denominator = is_taken.select(old, denominator)
    return (denominator > 0).select(numerator, 1), denominator.apply("max", 1)
