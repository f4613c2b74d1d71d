"""Convolution and pooling. A convolution is a matrix product whose rows are read in place, with no copy of patches."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxloom.compiler.formulas import (
    Expr,
    Index,
    Position,
    dense_strides,
    flat_index,
    index_value,
    neutral,
    reduced,
    typical,
)
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.dot_products import Multiply
from onnxloom.compiler.lowering.padding import padded, stored_in_order
from onnxloom.compiler.lowering.registry import (
    along,
    expect,
    expect_float,
    expect_kind,
    lowering,
    pointwise,
    validating,
)
from onnxloom.compiler.lowering.winograd import tile_side, winograd
from onnxloom.dims import Dim, Size, maximum, minimum
from onnxloom.opset.windows import Window, make_windows

_FEWEST_CHANNELS_LAST, _LARGEST_PLAIN_POOL = 8, 16
Padder: TypeAlias = Callable[[Sequence[tuple[Size, Size]]], Operand]


def slid_over(x: Operand, windows: Sequence[Window], fill: float | Padder) -> tuple[Operand, list[Size]]:
    """`x` padded as far as the windows reach, and how many there are along each axis."""
    expect_kind(x, "fiu")
    expect(x.rank == len(windows) + 2, "its kernel_shape does not fit its input")
    counts, pads = [], list[tuple[Size, Size]]([(0, 0), (0, 0)])
    for window, size in zip(windows, x.shape[2:], strict=True):
        (before, after), seen = window.padding(size), _within_reach(window, size)
        if window.may_be_cut_short and isinstance(size, Dim):
            # The exact count would put a max() into every later size.
            x.builder.at_most(0, window.room(size))
            window = window._replace(pools=False)
        counts.append(window.count(size))
        overhangs = window.stride > 1 and (window.ceil_mode or (window.may_be_cut_short and isinstance(size, int)))
        pads.append(
            (
                before,
                maximum(seen.reach(counts[-1]) - size - before, 0)
                if overhangs or seen.kernel != window.kernel
                else after,
            )
        )
    # No stage may be empty, so a border that could be gets a spare element.
    spare = [(int(isinstance(before, Dim)), int(isinstance(after, Dim))) for before, after in pads]
    wider = [(before + a, after + b) for (before, after), (a, b) in zip(pads, spare, strict=True)]
    source = fill(wider) if callable(fill) else padded(x, wider, x.builder.constant(np.array(fill, x.dtype)))
    shape = [size - sum(pair) for size, pair in zip(source.shape, spare, strict=True)]
    return source.view(shape, lambda at: [index + a for index, (a, _) in zip(at, spare, strict=True)]), counts


def _within_reach(window: Window, size: Size) -> Window:
    """Less the taps of a pool that only ever meet padding. Exporters write a global pool with a vast kernel."""
    if not window.pools or window.dilation > 1 or window.kernel <= _LARGEST_PLAIN_POOL:
        return window
    return window._replace(kernel=minimum(window.kernel, size + window.padding(size)[0]))


def _taps(windows: Sequence[Window], places: Position, taps: Position) -> list[Index]:
    return [p * window.stride + t * window.dilation for window, p, t in zip(windows, places, taps, strict=True)]


def windows_of(kernel: Sequence[Size], group: int, geometry: dict[str, Any]) -> tuple[Window, ...]:
    expect(list(geometry.get("kernel_shape") or kernel) == list(kernel), "its kernel_shape may differ from its weights")
    expect(group > 0, "it has no group")
    geometry = geometry | {"kernel_shape": kernel}
    with validating():
        return make_windows(**geometry)


@lowering("Conv")
def conv(x: Operand, w: Operand, bias: Operand | None = None, *, group: int, **geometry: Any) -> Operand:
    windows = windows_of(w.shape[2:], group, geometry)
    x.builder.equal(x.shape[1], w.shape[1] * group)
    if group == 1 and w.known.array is not None and (side := tile_side(x, w.known.array, windows)):
        return biased(winograd(x, w.known.array, windows, side), bias)
    return biased(convolved(*slid_over(x, windows, 0), windows, group, w), bias)


def _channels_last(x: Operand) -> Operand:
    """Whatever its writer would like. Planes that lie apart would each take a line of the cache for a few pixels."""
    if x.value.op != "read" or typical(x.shape[1]) < _FEWEST_CHANNELS_LAST or x.value.detail.stage.array is not None:
        return x
    stage, indices, flat = x.value.detail
    if not stage.dense:
        if stage.innermost is None:
            stage.innermost = next((number for number, index in enumerate(indices) if x.axes[1] in index.terms), None)
        return x
    strides = (indices[0] if flat else flat_index(indices, dense_strides(stage.shape))).terms
    return x if strides.get(x.axes[1], 1) == 1 else stored_in_order(x, (0, *range(2, x.rank), 1))


def convolved(
    source: Operand,
    counts: Sequence[Size],
    windows: Sequence[Window],
    group: int,
    w: Operand,
    multiply: Multiply = Expr.__mul__,
    *beside: Operand,
) -> Operand:
    builder, (filters, depth, *_) = source.builder, w.shape
    per_group, shape = filters // group, (source.shape[0], filters, *counts)
    builder.equal(filters, per_group * group)
    source = _channels_last(source) if typical(filters) >= _FEWEST_CHANNELS_LAST else source

    def element(row: Index, part: Index, channel: Index, places: Position) -> Expr:
        def term(k: Position) -> Expr:
            pixel = source.at([row, part * depth + k[0], *_taps(windows, places, k[1:])])
            return multiply(pixel, w.at([channel, *k]), *(x.at([row, channel, *places]) for x in beside))

        return reduced("add", w.shape[1:], term)

    if group == 1 or per_group == 1:
        return builder.compute(shape, lambda at: element(at[0], at[1] * int(group > 1), at[1], at[2:]))
    grouped = (source.shape[0], group, per_group, *counts)
    parts = builder.compute(grouped, lambda at: element(at[0], at[1], at[1] * per_group + at[2], at[3:]))
    return builder.assemble(shape, [(parts, lambda at: [at[0], at[1] * per_group + at[2], *at[3:]])])


def biased(y: Operand, bias: Operand | None) -> Operand:
    if bias is None:
        return y
    y.builder.equal(y.shape[1], *bias.shape)
    return pointwise(Expr.__add__, y, along(bias, 1, y.rank))


def _pooled(kind: str, x: Operand, windows: Sequence[Window], fill: float) -> Operand:
    source, counts = slid_over(x, windows, fill)
    kernel = [_within_reach(*pair).kernel for pair in zip(windows, x.shape[2:], strict=True)]
    return x.builder.compute(
        (*x.shape[:2], *counts),
        lambda at: reduced(kind, kernel, lambda k: source.at([*at[:2], *_taps(windows, at[2:], k)])),
    )


@lowering("MaxPool")
def max_pool(x: Operand, **geometry: Any) -> Operand:
    return _pooled(
        "max", x, windows_of(geometry["kernel_shape"], 1, geometry | {"pools": True}), neutral("max", x.dtype)
    )


@lowering("AveragePool")
def average_pool(x: Operand, *, count_include_pad: int = 0, **geometry: Any) -> Operand:
    windows = windows_of(geometry["kernel_shape"], 1, geometry | {"pools": True})
    expect(all(window.dilation == 1 for window in windows), "its windows are dilated")
    expect_float(x)
    sums = _pooled("add", x, windows, 0)

    def counted(places: Position) -> Expr:
        count = index_value(1)
        for window, size, place in zip(windows, x.shape[2:], places, strict=True):
            before, after = window.padding(size)
            low, high = (-before, size + after) if count_include_pad else (0, size)
            start = place * window.stride + -before
            end = index_value(start + window.kernel).apply("min", index_value(high))
            count *= (end - index_value(start).apply("max", index_value(low))).apply("max", 1)
        return count.cast(x.dtype)

    return pointwise(Expr.__truediv__, sums, x.builder.compute(sums.shape[2:], counted))
