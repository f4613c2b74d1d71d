"""MaxPool, AveragePool and LpPool."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxloom.compiler.formulas import (
    INT64,
    Expr,
    Position,
    dense_strides,
    flat_index,
    index_value,
    literal,
    neutral,
    product,
    reduced,
)
from onnxloom.compiler.lowering.channels import lies_in_planes
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.powers import power
from onnxloom.compiler.lowering.registry import expect, expect_float, lowering, pointwise
from onnxloom.compiler.lowering.windows import count_of, is_vast, slid_over, taps_of, windows_of, within_reach
from onnxloom.compiler.routines.pooling import LONGEST_SPAN, LONGEST_STRIDE, pooling_kernel
from onnxloom.dims import Size
from onnxloom.opset.windows import Window

# The number of a pixel that is padding.
_NO_PIXEL = np.iinfo(INT64).max


def pool_windows(kernel: Sequence[Size], geometry: dict[str, Any]) -> tuple[Window, ...]:
    return windows_of(kernel, 1, geometry | {"pools": True})


def _taps_within_reach(x: Operand, windows: Sequence[Window]) -> list[Size]:
    return [within_reach(window, size).kernel for window, size in zip(windows, x.shape[2:], strict=True)]


def _pooled(kind: str, x: Operand, windows: Sequence[Window], divisors: Operand | None = None) -> Operand:
    if _suits_the_routine(x, windows):
        return _pooled_in_planes(kind, x, windows, divisors)
    source, counts = x.builder.shared(slid_over, x, tuple(windows), neutral(kind, x.dtype))
    kernel = _taps_within_reach(x, windows)
    y = x.builder.compute(
        (*x.shape[:2], *counts),
        lambda at: reduced(kind, kernel, lambda k: source.at([*at[:2], *taps_of(windows, at[2:], k)])),
    )
    return y if divisors is None else pointwise(Expr.__truediv__, y, divisors)


def _suits_the_routine(x: Operand, windows: Sequence[Window]) -> bool:
    """A formula's vectors run along the channels, and so need many of them, side by side."""
    if x.dtype.kind != "f" or x.builder.hidden_axes(x) or not all(isinstance(w.kernel, int) for w in windows):
        return False
    is_short = windows[-1].span <= LONGEST_SPAN and windows[-1].stride <= LONGEST_STRIDE
    return is_short and not any(map(is_vast, windows)) and lies_in_planes(x)


def _pooled_in_planes(kind: str, x: Operand, windows: Sequence[Window], divisors: Operand | None) -> Operand:
    builder = x.builder
    sizes = x.shape[2:]
    pixels = x.builder.dense(x)
    counts = list(map(count_of, windows, sizes))
    axes = zip(windows, sizes, counts, strict=True)
    geometry = [number for window, size, count in axes for number in (size, count, window.padding(size)[0])]
    y = builder.new_buffer(x.dtype, (*x.shape[:2], *counts))
    kernel = pooling_kernel(builder.target, x.dtype, kind, tuple(windows), divisors is not None)
    arguments = (product(x.shape[:2]), pixels, y, 0 if divisors is None else builder.dense(divisors), *geometry)
    builder.call("pool", kernel, arguments, [y], product(sizes), divisible=True)
    return builder.whole(y)


@lowering("MaxPool")
def max_pool(
    x: Operand, *, kernel_shape: Sequence[int], storage_order: int = 0, n_outputs: int, **geometry: Any
) -> tuple[Operand, ...]:
    windows = pool_windows(kernel_shape, geometry)
    y = _pooled("max", x, windows)
    return (y,) if n_outputs == 1 else (y, _indices_of_maxima(x, y, windows, bool(storage_order)))


def _indices_of_maxima(x: Operand, y: Operand, windows: Sequence[Window], column_major: bool) -> Operand:
    """Of equal pixels the first counts. A window of nothing but padding gives the index before its plane."""
    builder = x.builder
    sizes = x.shape[2:]
    numbered = builder.compute((1, 1, *sizes), lambda at: index_value(flat_index(at[2:], dense_strides(sizes))))
    (numbers, _) = slid_over(numbered, windows, _NO_PIXEL)
    firsts = first_maxima(x, y, windows, lambda place, _: numbers.at(place), _NO_PIXEL)

    def index(at: Position) -> Expr:
        first = firsts.at(at)
        number = _in_column_major(first, sizes) if column_major else first
        return (first < _NO_PIXEL).select(number, -1) + index_value(flat_index(at[:2], dense_strides(x.shape)[:2]))

    return builder.compute(y.shape, index)


def first_maxima(
    x: Operand, y: Operand, windows: Sequence[Window], number: Callable[[Position, Position], Expr], none: float
) -> Operand:
    """For each window, the least `number(place, taps)` of the padded pixels that are NaN or its maximum in `y`."""
    (source, _) = x.builder.shared(slid_over, x, tuple(windows), neutral("max", x.dtype))

    def candidate(at: Position, taps: Position) -> Expr:
        place = [*at[:2], *taps_of(windows, at[2:], taps)]
        pixel = source.at(place)
        return pixel.apply("eq", y.at(at)).apply("or", pixel.apply("ne", pixel)).select(number(place, taps), none)

    return x.builder.compute(y.shape, lambda at: reduced("min", _taps_within_reach(x, windows), partial(candidate, at)))


def _in_column_major(number: Expr, sizes: Sequence[Size]) -> Expr:
    result = literal(0, INT64)
    for axis in reversed(range(len(sizes))):
        size = index_value(sizes[axis]).apply("max", 1)
        result += number.apply("rem", size) * index_value(product(sizes[:axis]))
        number /= size
    return result


@lowering("AveragePool")
def average_pool(x: Operand, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **geometry: Any) -> Operand:
    expect_float(x)
    windows = pool_windows(kernel_shape, geometry)
    counts = list(map(count_of, windows, x.shape[2:]))
    counts_all = count_include_pad and any(window.dilation > 1 for window in windows)

    def counted(places: Position) -> Expr:
        count = index_value(1)
        for window, size, place in zip(windows, x.shape[2:], places, strict=True):
            before, after = window.padding(size)
            edges = (0, before + size + after) if count_include_pad else (before, before + size)
            low, high = (_taps_before(window, index_value(place * -window.stride + edge)) for edge in edges)
            count *= window.kernel if counts_all else high - low
        return count.apply("max", 1).cast(x.dtype)

    return _pooled("add", x, windows, x.builder.compute(counts, counted))


def _taps_before(window: Window, distance: Expr) -> Expr:
    """How many taps lie less than `distance` from the first."""
    return ((distance.apply("max", 0) + (window.dilation - 1)) / window.dilation).apply("min", window.kernel)


@lowering("LpPool")
def lp_pool(x: Operand, *, p: float, kernel_shape: Sequence[int] | None, **geometry: Any) -> Operand:
    expect_float(x)
    expect(p > 0, "its p is not positive")
    order, root = (x.builder.constant(np.array(exponent, x.dtype)) for exponent in (p, 1 / p))
    powers = power(x.map(lambda value: value.apply("abs")), order)
    return power(_pooled("add", powers, pool_windows(kernel_shape or x.shape[2:], geometry)), root)
