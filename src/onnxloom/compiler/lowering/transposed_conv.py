"""ConvTranspose. Where it can be, each phase of the stride is a plain convolution with its own share of the taps."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxloom.compiler.formulas import Expr, Index, Position, dense_strides, flat_index, literal, reduced, typical
from onnxloom.compiler.lowering.convolution import biased, channels_last, int16_filters
from onnxloom.compiler.lowering.folding import folded
from onnxloom.compiler.lowering.int16_convolution import int16_convolution
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.padding import padded, stored_in_order
from onnxloom.compiler.lowering.registry import Shapes, expect_float, lowering, result_shape
from onnxloom.compiler.lowering.rounding import may_use_int16
from onnxloom.compiler.lowering.windows import windows_of
from onnxloom.dims import Size, maximum
from onnxloom.opset.windows import Window, per_axis
from onnxloom.values import Tensor


class _Phases(NamedTuple):
    """`width` phases of one axis, from `first` on, that have the same number of taps."""

    first: int
    width: int
    taps: int


def _phases_of(window: Window) -> list[_Phases]:
    taps, longer = divmod(window.kernel, window.stride)
    return [run for run in (_Phases(0, longer, taps + 1), _Phases(longer, window.stride - longer, taps)) if run.width]


@lowering("ConvTranspose")
def conv_transpose(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    group: int,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
    shapes: Shapes,
    **geometry: Any,
) -> Operand:
    expect_float(x)
    windows = windows_of(w.shape[2:], group, geometry)
    sizes = result_shape(shapes)[2:]
    weights = w.known.array
    extras = per_axis("output_padding", output_padding, len(windows), 0)
    wanted = sizes if output_shape else [None] * len(windows)
    crops = map(Window.transposed_padding, windows, x.shape[2:], extras, wanted)
    windows = tuple(window._replace(before=front) for window, (front, _) in zip(windows, crops, strict=True))
    depth = x.builder.equal(x.shape[1], w.shape[0]) // group
    # The zeros around a convolution's input would make NaN of a weight that is not finite.
    if weights is None or not np.isfinite(weights).all() or any(window.dilation > 1 for window in windows):
        return biased(_by_folding(x, w, group, depth, windows, sizes), bias)
    return biased(_by_phases(x, weights, group, depth, windows, sizes), bias)


def _by_folding(
    x: Operand, w: Operand, group: int, depth: Size, windows: Sequence[Window], sizes: Sequence[Size]
) -> Operand:
    """Each pixel gives a whole window, and the windows are added up."""
    rank = len(windows)
    per_group = w.shape[1]
    counts = x.shape[2:]
    if group == 1:
        # The terms of a sum would otherwise lie planes apart, and push one another out of the cache.
        x = channels_last(x)
        w = stored_in_order(w, [*range(1, w.rank), 0]) if w.known.array is None else w

    def element(at: Position) -> Expr:
        def term(k: Position) -> Expr:
            channel = at[1] * depth + k[0]
            return w.at([channel, *at[2 : 3 + rank]]) * x.at([at[0], channel, *at[3 + rank :]])

        return reduced("add", [depth], term)

    columns = x.builder.compute((x.shape[0], group, *w.shape[1:], *counts), element)
    return folded(columns, group * per_group, windows, counts, sizes)


def _by_phases(
    x: Operand, weights: Tensor, group: int, depth: Size, windows: Sequence[Window], sizes: Sequence[Size]
) -> Operand:
    builder = x.builder
    rank = len(windows)
    per_group = weights.shape[1]
    # With the filters last in the weights, they are last in the result too, as the next convolution wants them.
    w = builder.constant(np.moveaxis(np.ascontiguousarray(np.moveaxis(weights, 1, -1)), -1, 1))
    strides = [win.stride for win in windows]
    margins = [(win.kernel - 1) // win.stride for win in windows]
    beyond = map(_places_beyond, windows, x.shape[2:], sizes)
    borders = [(margin, maximum(extra, margin)) for margin, extra in zip(margins, beyond, strict=True)]
    source = padded(x, [(0, 0), (0, 0), *borders], builder.constant(np.zeros((), x.dtype)))
    counts = [size - margin for size, margin in zip(source.shape[2:], margins, strict=True)]

    def spread(runs: Sequence[_Phases], phases: Position, places: Position) -> list[Index]:
        return [p * s + phase + run.first for run, phase, p, s in zip(runs, phases, places, strides, strict=True)]

    def element(runs: Sequence[_Phases], at: Position) -> Expr:
        def term(k: Position) -> Expr:
            behind = [tap * -1 + (run.taps - 1) for tap, run in zip(k[1:], runs, strict=True)]
            pixel = [place + back * -1 for place, back in zip(at[3 + rank :], behind, strict=True)]
            channel = at[1] * depth + k[0]
            value = source.at([at[0], channel, *(i + margin for i, margin in zip(pixel, margins, strict=True))])
            return value * w.at([channel, at[2], *spread(runs, at[3 : 3 + rank], behind)])

        taps = [run.taps for run in runs]
        return reduced("add", [depth, *taps], term) if all(taps) else literal(0, x.dtype)

    def place(runs: Sequence[_Phases], at: Position) -> Position:
        return [at[0], at[1] * per_group + at[2], *spread(runs, at[3 : 3 + rank], at[3 + rank :])]

    def piece(runs: Sequence[_Phases]) -> Operand:
        shape = (x.shape[0], group, per_group, *(run.width for run in runs), *counts)
        on_int16 = _phases_on_int16(x, weights, runs, strides, borders, shape)
        return on_int16 or builder.compute(shape, partial(element, runs))

    whole = builder.assemble(
        (x.shape[0], group * per_group, *(count * stride for count, stride in zip(counts, strides, strict=True))),
        [(piece(runs), partial(place, runs)) for runs in itertools.product(*map(_phases_of, windows))],
    )
    crops = [0, 0, *(window.before for window in windows)]
    return whole.view((*whole.shape[:2], *sizes), lambda at: [i + crop for i, crop in zip(at, crops, strict=True)])


def _phases_on_int16(
    x: Operand,
    weights: Tensor,
    runs: Sequence[_Phases],
    strides: Sequence[int],
    borders: Sequence[tuple[int, Size]],
    shape: Sequence[Size],
) -> Operand | None:
    """As one convolution, whose filters are those of each phase in turn. None if they stay float32."""
    rank = len(runs)
    if not may_use_int16(x.builder) or not all(run.taps for run in runs):
        return None
    windows = [
        Window(run.taps, before=run.taps - 1, after=after) for run, (_, after) in zip(runs, borders, strict=True)
    ]
    by_phase = []
    for phases in itertools.product(*(range(run.first, run.first + run.width) for run in runs)):
        own = weights[:, :, *(slice(phase, None, stride) for phase, stride in zip(phases, strides, strict=True))]
        by_phase.append(np.flip(own, tuple(range(2, 2 + rank))).swapaxes(0, 1))
    filters = int16_filters(x, x.builder.constant(np.concatenate(by_phase)), windows, group=typical(shape[1]))
    if filters is None:
        return None
    y = int16_convolution(channels_last(x), filters, windows)
    steps = dense_strides([*shape[3 : 3 + rank], shape[2]])
    return y.view(shape, lambda at: [at[0], flat_index([*at[3 : 3 + rank], at[2]], steps), *at[3 + rank :]])


def _places_beyond(window: Window, count: Size, size: Size) -> Size:
    """How many more than `count` places of each phase the result reaches."""
    return (window.before + size - count * window.stride + window.stride - 1) // window.stride
