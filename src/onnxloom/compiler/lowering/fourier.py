"""DFT and STFT."""

from dataclasses import replace

import numpy as np

from onnxloom.compiler.formulas import Expr, Position, index_value, product, typical
from onnxloom.compiler.lowering.chosen_axes import around_axis, chosen_axes
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.measuring import measured, only_entry, value_of
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Integers, Measure, axis_in, expect, expect_float, expect_shape, lowering
from onnxloom.compiler.routines.fourier import Transform, fourier_kernel
from onnxloom.dims import Size, maximum, minimum
from onnxloom.values import DType

# A length that only a run shows gets the first few.
_RADICES = (4, 2, 3, 5, 7, 11, 13)
_USUAL_RADICES = (4, 2, 3, 5)
# Longer frames are taken one at a time, since several would not fit the cache.
_LONGEST_SIDE_BY_SIDE = 1 << 14
_BEST_ROWS = 64


@lowering("DFT")
def dft(
    x: Operand,
    dft_length: Integers = None,
    axis: Integers = None,
    *,
    inverse: int,
    onesided: int,
    measure: Measure,
) -> Operand:
    builder = x.builder
    along = -2 if axis is None else only_entry(axis, "axis")

    def transformed(signals: Operand, place: int) -> Operand:
        expect(place < signals.rank - 1, "its axis holds the parts of a number")
        order = [*range(place), *range(place + 1, signals.rank - 1), place, signals.rank - 1]
        samples = signals.shape[place]
        length = 2 * (samples - 1) if inverse and onesided else samples
        if dft_length is not None:
            length = measured(only_entry(dft_length, "length"), builder, measure)
        y = _spectra(signals.transposed(order), 1, 0, length, None, inverse, onesided, x.dtype)
        return replace(y, axes=(*y.axes[:-3], *y.axes[-2:])).transposed(np.argsort(order).tolist())

    if isinstance(along, int):
        return transformed(x, axis_in(along, x.rank))
    *is_chosen, is_last = chosen_axes([along], x.rank)
    around = around_axis(x.shape[:-1], is_chosen, builder, measure, is_last.apply("not"))
    y = transformed(builder.reshape(x, (*around, x.shape[-1])), 1)
    shape = x.shape[:-1]
    if y.shape[1] != around[1]:
        sizes = (
            flag.select(value_of(y.shape[1]), index_value(size)) for flag, size in zip(is_chosen, shape, strict=True)
        )
        shape = tuple(measured(size, builder, measure) for size in sizes)
    return builder.reshape(y, (*shape, y.shape[-1]))


@lowering("STFT")
def stft(
    signal: Operand,
    frame_step: Operand,
    window: Operand | None = None,
    frame_length: Operand | None = None,
    *,
    onesided: int,
    measure: Measure,
) -> Operand:
    builder = signal.builder
    # PyTorch exports a real signal without its last axis.
    signal = builder.reshape(signal, (*signal.shape, 1)) if signal.rank == 2 else signal
    expect(signal.rank == 3 and (window is None or window.rank == 1), "its signal or window has the wrong rank")
    samples = signal.shape[1]
    step = measured(only_entry(frame_step, "step"), builder, measure)
    length = samples if window is None else window.shape[0]
    if frame_length is not None:
        length = measured(only_entry(frame_length, "length"), builder, measure)
    if window is not None:
        expect_shape(window, [length], "window")
    builder.at_most(1, step)
    builder.at_most(length, samples)
    frames = (samples - length) // maximum(step, 1) + 1
    # A float32 transform rounds small bins to exactly 0, and vocoders divide by them.
    return _spectra(signal, frames, step, length, window, 0, onesided, FLOAT64)


def _spectra(
    x: Operand,
    frames: Size,
    step: Size,
    length: Size,
    window: Operand | None,
    inverse: int,
    onesided: int,
    precision: DType,
) -> Operand:
    """From signals on the last two axes, the transforms of their frames on the last three."""
    expect_float(x)
    builder = x.builder
    (*signals, samples, parts) = x.shape
    builder.at_most(1, length)
    if onesided and not inverse:
        parts = builder.equal(parts, 1)
    elif not isinstance(parts, int):
        x = _as_complex(x)
        parts = 2
    expect(parts in (1, 2), "its last axis holds no parts of a number")
    expect(window is None or not builder.hidden_axes(window), "its window differs in each turn of a loop")
    hidden = builder.hidden_axes(x)
    leading = (*(axis.size for axis in hidden), *signals)
    radices, padded = _plan(length)
    is_alone = product((*leading, frames)) == 1 or typical(length) > _LONGEST_SIDE_BY_SIDE
    lanes = 1 if is_alone or not isinstance(length, int) else builder.target.vector_bytes // precision.itemsize
    settings = bool(inverse), bool(onesided), window is not None, radices, padded != length, lanes
    transform = Transform(x.dtype, precision, 1 if parts == 1 else 2, *settings)
    half = length // 2 + 1
    given = minimum(samples, half if inverse and onesided else length)
    bins = half if onesided and not inverse else length
    result = builder.new_buffer(x.dtype, (*leading, frames, bins, transform.result_parts))
    # The roots, the chirp, the data, its spare and the filter.
    scratch = [builder.new_buffer(FLOAT64, (2 * count,)) for count in (padded, length)]
    counts = padded * lanes, padded * lanes, padded * lanes if transform.may_convolve else 1
    scratch += (builder.new_buffer(precision, (2 * count,)) for count in counts)
    weights = 0 if window is None else builder.dense(window.map(lambda value: value.cast(precision)))
    sizes = (product(leading), samples, frames, step, given, length, bins)
    builder.call(
        "fourier",
        fourier_kernel(builder.target, transform),
        (*sizes, builder.dense(x), weights, result, *scratch),
        (result, *scratch),
        frames * padded * (60 // lanes),
        best_rows=max(_BEST_ROWS // typical(frames), 1),
    )
    return builder.whole(result, hidden)


def _as_complex(x: Operand) -> Operand:
    """Of a signal whose number of parts only a run shows."""
    parts = x.shape[-1]
    x.builder.at_most(1, parts)
    x.builder.at_most(parts, 2)

    def element(at: Position) -> Expr:
        value = x.at([*at[:-1], at[-1] * (parts - 1)])
        return (index_value(at[-1]) < index_value(parts)).select(value, 0)

    return x.builder.compute((*x.shape[:-1], 2), element)


def _plan(length: Size) -> tuple[tuple[int, ...], Size]:
    """The radices of the passes, and the longest that they may take."""
    if not isinstance(length, int):
        return _USUAL_RADICES, 4 * length
    left = length
    radices = []
    for radix in _RADICES:
        while left % radix == 0:
            left //= radix
            radices.append(radix)
    return (tuple(dict.fromkeys(radices)), length) if left == 1 else ((4, 2), 1 << (2 * length - 1).bit_length())
