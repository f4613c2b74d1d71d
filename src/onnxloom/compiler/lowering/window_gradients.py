"""The private operators of a training step: a convolution whose filters change, its gradients, and MaxPool's.

Images have their channels innermost throughout, as in the forward pass.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxloom.compiler.formulas import (
    FLOAT32,
    Expr,
    Index,
    Position,
    dense_strides,
    flat_index,
    index_value,
    literal,
    reduced,
    typical,
)
from onnxloom.compiler.lowering.channels import interleaved
from onnxloom.compiler.lowering.convolution import biased, channels_last, conv
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.outer_products import Gradients, Windows, outer_products
from onnxloom.compiler.lowering.padding import padded
from onnxloom.compiler.lowering.pooling import first_maxima, pool_windows
from onnxloom.compiler.lowering.registry import expect, expect_unbatched, lowering
from onnxloom.compiler.lowering.trained_tiles import convolved_in_tiles, filter_gradient_in_tiles, trained_tile_side
from onnxloom.compiler.lowering.windows import taps_of, windows_of
from onnxloom.dims import Size, is_nonnegative, maximum
from onnxloom.graph.model import PRIVATE
from onnxloom.opset.windows import Window

_FEWEST_CHANNELS = 16


def _checked_windows(
    g: Operand, w: Operand, x: Operand, group: int, front: Sequence[int], geometry: dict[str, Any]
) -> tuple[Window, ...]:
    """The routines check nothing, so the operands must fit one another."""
    expect(_has_fixed_filters(w) and g.dtype == x.dtype == w.dtype, "its filters are not float32 of fixed sizes")
    expect(g.rank == x.rank == w.rank == len(front) + 2, "its inputs differ in rank")
    windows = windows_of(w.shape[2:], group, geometry | {"pads": [*front, *[0] * len(front)]})
    builder = x.builder
    builder.equal(g.shape[0], x.shape[0])
    builder.equal(g.shape[1], w.shape[0], w.shape[0] // group * group)
    builder.equal(x.shape[1], w.shape[1] * group)
    return windows


def _has_fixed_filters(w: Operand) -> bool:
    return w.dtype == FLOAT32 and all(isinstance(size, int) and size > 0 for size in w.shape)


def _with_channels(x: Operand, channels: Size) -> Operand:
    """An input may leave the number of its channels open."""
    return x if x.shape[1] == channels else x.view((x.shape[0], channels, *x.shape[2:]), lambda at: at)


def _zero(x: Operand) -> Operand:
    return x.builder.constant(np.zeros((), x.dtype))


@lowering("TrainedConv", domain=PRIVATE)
def trained_conv(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    group: int,
    may_tile: int,
    usual_sizes: Sequence[int] | None,
    **geometry: Any,
) -> Operand:
    windows = windows_of(w.shape[2:], group, geometry)
    counts = [window.count(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    is_trained = _has_fixed_filters(w) and w.known.array is None and not x.builder.hidden_axes(x, w)
    side = (
        may_tile and is_trained and trained_tile_side((x.shape[0], w.shape[0], *counts), usual_sizes, w, windows, group)
    )
    if not side:
        return conv(x, w, bias, group=group, **geometry)
    front = [window.padding(size)[0] for window, size in zip(windows, x.shape[2:], strict=True)]
    x.builder.equal(x.shape[1], w.shape[1])
    return biased(convolved_in_tiles(_with_channels(x, w.shape[1]), w, front, counts, side), bias)


class _Phase(NamedTuple):
    """Every `stride`-th pixel of an axis from `first` on. The same `taps` of the windows meet each of them.

    For the phase's first pixel, those windows have the numbers `windows`.
    """

    first: int
    stride: int
    pixels: Size
    taps: range
    windows: range


def _phases(window: Window, size: Size) -> list[_Phase]:
    stride, dilation = window.stride, window.dilation
    period = stride // np.gcd(stride, dilation).item()
    phases = []
    for first in range(stride):
        place = first + window.before
        tap = next((tap for tap in range(period) if (place - tap * dilation) % stride == 0), window.kernel)
        taps = range(tap, window.kernel, period)
        nearest, step = (place - tap * dilation) // stride, period * dilation // stride
        count = (size - first + stride - 1) // stride
        phases.append(_Phase(first, stride, count, taps, range(nearest, nearest - step * len(taps), -step)))
    return [phase for phase in phases if phase.pixels != 0]


def _margins(window: Window, size: Size, count: Size) -> tuple[int, int]:
    """How many windows before the first and after the last of `count` would meet a pixel."""
    phases = [phase for phase in _phases(window, size) if phase.taps]
    before = max((-phase.windows[-1] for phase in phases), default=0)
    beyond = [phase.pixels + phase.windows[0] - count for phase in phases]
    most = -(-(window.span - 1) // window.stride)
    return max(before, 0), max([0, *(own if isinstance(own, int) else most for own in beyond)])


def _spread(
    shape: Sequence[Size],
    windows: Sequence[Window],
    given: Sequence[Operand],
    element: Callable[[Position, Callable[..., Expr]], Expr],
) -> Operand:
    """Each pixel of an image sums over the windows that meet it, so each phase of the strides is a convolution.

    The operands `given` have an element for each window. `element` takes a position in `shape`, whose last axes are the
    image's, and a function `total(sizes, term)`. That sums `term(k, taps, *reads)` over the windows and over `sizes`.
    Each of `reads` takes an image and a channel, and gives that operand's element for the window.
    """
    builder = given[0].builder
    rank = len(windows)
    sizes = shape[-rank:]
    margins = list(map(_margins, windows, sizes, given[0].shape[2:]))
    sources = [channels_last(padded(own, [(0, 0), (0, 0), *margins], _zero(own))) for own in given]

    def total(phases: Sequence[_Phase], places: Position, summed: Sequence[Size], term: Callable[..., Expr]) -> Expr:
        def phase_term(k: Position) -> Expr:
            # Backwards through the taps is forwards through the windows.
            steps = list(zip(phases, k[:rank], places, margins, strict=True))
            taps = [step * -phase.taps.step + phase.taps[-1] for phase, step, _, _ in steps]
            window = [at + step * -p.windows.step + (p.windows[-1] + margin[0]) for p, step, at, margin in steps]
            return term(k[rank:], taps, *(partial(_element_at, source, window) for source in sources))

        counts = [len(phase.taps) for phase in phases]
        return reduced("add", [*counts, *summed], phase_term) if all(counts) else literal(0, FLOAT32)

    def piece(phases: Sequence[_Phase]) -> Operand:
        own_shape = (*shape[:-rank], *(phase.pixels for phase in phases))
        return builder.compute(own_shape, lambda at: element(at, partial(total, phases, at[-rank:])))

    def place(phases: Sequence[_Phase], at: Position) -> Position:
        return [*at[:-rank], *(index * p.stride + p.first for index, p in zip(at[-rank:], phases, strict=True))]

    expect(0 not in sizes, "its input is empty")
    pieces = [(piece(phases), partial(place, phases)) for phases in itertools.product(*map(_phases, windows, sizes))]
    return pieces[0][0] if all(window.stride == 1 for window in windows) else builder.assemble(shape, pieces)


def _element_at(source: Operand, window: Position, image: Index, channel: Index) -> Expr:
    return source.at([image, channel, *window])


@lowering("ConvInputGradient", domain=PRIVATE)
def conv_input_gradient(
    g: Operand,
    w: Operand,
    x: Operand,
    *,
    group: int,
    front: Sequence[int],
    may_tile: int,
    usual_sizes: Sequence[int] | None,
    **geometry: Any,
) -> Operand:
    builder = x.builder
    windows = _checked_windows(g, w, x, group, front, geometry)
    g = _with_channels(g, w.shape[0])
    per_group, depth = w.shape[0] // group, w.shape[1]
    images, _, *sizes = x.shape
    if (
        may_tile
        and not builder.hidden_axes(g, w)
        and (side := trained_tile_side(x.shape, usual_sizes, w, windows, group))
    ):
        behind = [2 - before for before in front]
        return convolved_in_tiles(g, w.transposed((1, 0, 2, 3)), behind, sizes, side, flips=True)

    def element(part: Index, channel: Index, image: Index, total: Callable[..., Expr]) -> Expr:
        def term(k: Position, taps: Position, gradient: Callable[[Index, Index], Expr]) -> Expr:
            own = part * per_group + k[0]
            return gradient(image, own) * w.at([own, channel, *taps])

        return total([per_group], term)

    shape = (images, group * depth, *sizes)
    if group == 1:
        return _spread(shape, windows, [g], lambda at, total: element(Index(), at[1], at[0], total))
    if depth == 1:
        return _spread(shape, windows, [g], lambda at, total: element(at[1], Index(), at[0], total))
    parts = _spread((images, group, depth, *sizes), windows, [g], lambda at, total: element(at[1], at[2], at[0], total))
    return builder.assemble(shape, [(parts, lambda at: [at[0], at[1] * depth + at[2], *at[3:]])])


@lowering("ConvFilterGradient", domain=PRIVATE)
def conv_filter_gradient(
    g: Operand,
    w: Operand,
    x: Operand,
    *,
    group: int,
    front: Sequence[int],
    may_tile: int,
    usual_sizes: Sequence[int] | None,
    **geometry: Any,
) -> Operand:
    expect_unbatched(g, x)
    windows = _checked_windows(g, w, x, group, front, geometry)
    g, x = _with_channels(g, w.shape[0]), _with_channels(x, w.shape[1] * group)
    if may_tile and (side := trained_tile_side(g.shape, usual_sizes, w, windows, group)):
        taps = filter_gradient_in_tiles(g, x, front, side)
    else:
        pads = list(map(_pads_to_reach, windows, x.shape[2:], g.shape[2:]))
        is_depthwise = group > 1 and w.shape[:2] == (group, 1)
        taps = (
            _depthwise_gradient(g, x, windows, pads) if is_depthwise else _window_products(g, x, windows, pads, group)
        )
    # An optimizer reads it several times, in the order of the weights.
    return x.builder.whole(x.builder.copy(taps))


def _pads_to_reach(window: Window, size: Size, count: Size) -> tuple[Size, Size]:
    """Those that hold `count` windows. No buffer may be empty, so a border that could be gets a spare element."""
    after = window.reach(count) - size - window.before
    if is_nonnegative(-after):
        return window.before, 0
    return window.before, after if isinstance(after, int) else maximum(after, 1)


def _depthwise_gradient(
    g: Operand, x: Operand, windows: Sequence[Window], pads: Sequence[tuple[Size, Size]]
) -> Operand:
    """Image by image, so that the pixels stay in cache for all the taps."""
    builder = x.builder
    source = channels_last(padded(x, [(0, 0), (0, 0), *pads], _zero(x)))
    g = channels_last(g)
    kernel = [window.kernel for window in windows]

    def element(at: Position) -> Expr:
        return reduced(
            "add", g.shape[2:], lambda k: g.at([*at[:2], *k]) * source.at([*at[:2], *taps_of(windows, k, at[2:])])
        )

    by_image = builder.compute((*g.shape[:2], *kernel), element)
    return builder.compute(
        (g.shape[1], 1, *kernel), lambda at: reduced("add", g.shape[:1], lambda k: by_image.at([*k, at[0], *at[2:]]))
    )


def _window_products(
    g: Operand, x: Operand, windows: Sequence[Window], pads: Sequence[tuple[Size, Size]], group: int
) -> Operand:
    builder = x.builder
    per_group, depth = typical(g.shape[1]) // group, typical(x.shape[1]) // group
    kernel = [window.kernel for window in windows]
    pixels = interleaved(x, pads)
    for window, count, size in zip(windows, g.shape[2:], pixels.shape[1:], strict=False):
        builder.at_most(window.reach(count), size)
    strides = dense_strides(pixels.shape)[:-1]
    origin = [Index()] * len(windows)

    def offset(image: Index, places: Position, taps: Position) -> Expr:
        return index_value(flat_index([image, *taps_of(windows, places, taps)], strides))

    # Narrow groups are taken several at a time, as if they were one. The products across them are then dropped.
    together = max(n for n in range(1, max(_FEWEST_CHANNELS // depth, 1) + 1) if group % n == 0)
    bundles, rows, channels = group // together, together * per_group, together * depth
    # The taps along the last axis may lie end to end.
    joined = kernel[-1] if bundles == 1 and windows[-1].dilation == 1 else 1
    corners = builder.formula((g.shape[0], *g.shape[2:]), lambda at: offset(at[0], at[1:], origin))
    runs = builder.formula((*kernel[:-1], kernel[-1] // joined), lambda at: offset(Index(), origin, at))
    patches = Windows(pixels, builder.copy(corners), builder.copy(runs), joined * channels, channels)
    sums = outer_products(builder, bundles, Gradients(interleaved(g), rows, rows, g.shape[1]), patches)
    by_group = sums.totals(builder, (bundles, rows, *kernel, channels)).view(
        (bundles, together, per_group, *kernel, depth),
        lambda at: [at[0], at[1] * per_group + at[2], *at[3:-1], at[1] * depth + at[-1]],
    )
    taps = builder.reshape(by_group, (g.shape[1], *kernel, depth))
    return taps.transposed((0, x.rank - 1, *range(1, x.rank - 1)))


@lowering("MaxPoolGradient", domain=PRIVATE)
def max_pool_gradient(g: Operand, y: Operand, x: Operand, *, kernel_shape: Sequence[int], **geometry: Any) -> Operand:
    expect(g.dtype == x.dtype == FLOAT32, "its inputs are not float32")
    windows = pool_windows(kernel_shape, geometry)
    fronts = [window.padding(size)[0] for window, size in zip(windows, x.shape[2:], strict=True)]
    expect(all(isinstance(front, int) for front in fronts), "its padding depends on its input's size")
    numbers = x.builder.constant(np.arange(1, np.prod(kernel_shape) + 1, dtype=FLOAT32).reshape(kernel_shape))
    winners = first_maxima(x, y, windows, lambda _, taps: numbers.at(taps), np.inf)

    def element(at: Position, total: Callable[..., Expr]) -> Expr:
        def term(_: Position, taps: Position, gradient: Callable[..., Expr], winner: Callable[..., Expr]) -> Expr:
            return winner(*at[:2]).apply("eq", numbers.at(taps)).select(gradient(*at[:2]), 0)

        return total([], term)

    shifted = [window._replace(before=front) for window, front in zip(windows, fronts, strict=True)]
    return _spread(x.shape, shifted, [g, winners], element)
