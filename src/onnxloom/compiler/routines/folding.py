"""Puts the elements of windows back into an image: all of them added up, or each where its index says."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, reduce
from typing import NamedTuple

from onnxloom.compiler.llvm.values import BOOL, INT64, Value, concatenate
from onnxloom.compiler.llvm.writer import Code, Integer
from onnxloom.compiler.routines.convention import FAULT, GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# Vectors are spread out to be added, if that makes them at most so many times as long, and the stride is not too long.
_MOST_SPREAD = 4
_LONGEST_VECTOR_STRIDE = 16


class _FoldingAxis(NamedTuple):
    """`windows` of `kernel` taps start `before` the first of `size` pixels."""

    size: Value
    kernel: Value
    windows: Value
    before: Value


def taps_together(kernel: int, stride: int) -> int:
    """How many neighbouring taps of the last axis can be interleaved, and added as one."""
    return next(count for count in (8, 4, 2, 1) if count <= stride and kernel % count == 0)


@cache
def folding_kernel(
    target: Target, dtype: DType, strides: tuple[int, ...], dilations: tuple[int, ...], together: int
) -> Code:
    """Each plane of the columns has an axis for each of the kernel's, then one for each of the windows'."""
    writer = new_kernel(target)
    planes = argument(writer, 0)
    (columns, y) = (writer.pointer(argument(writer, position)) for position in (1, 2))
    axes = [
        _FoldingAxis(*(argument(writer, 3 + 4 * axis + field) for field in range(4))) for axis in range(len(strides))
    ]
    area, windows = (reduce(Value.__mul__, sizes) for sizes in zip(*((a.size, a.windows) for a in axes), strict=True))
    with task_loop(writer, planes) as plane, ExitStack() as loops:
        _clear(writer.element(y, dtype, plane * area), dtype, area)
        source = plane
        shifts = []
        last = axes[-1]
        for axis, dilation in zip(axes, dilations, strict=True):
            tap = writer.integer(loops.enter_context(writer.loop(0, axis.kernel, together if axis is last else 1)))
            source = source * axis.kernel + tap
            shifts.append(tap * dilation - axis.before)
        spans = [_windows_inside(last, shifts[-1] + own, strides[-1]) for own in range(together)]
        pixel = plane
        for axis, shift, stride in zip(axes[:-1], shifts, strides, strict=False):
            window = writer.integer(loops.enter_context(writer.loop(*_windows_inside(axis, shift, stride))))
            source = source * axis.windows + window
            pixel = pixel * axis.size + window * stride + shift
        sources = [writer.element(columns, dtype, source * last.windows + windows * own) for own in range(together)]
        _add_line(sources, spans, writer.element(y, dtype, pixel * last.size + shifts[-1]), dtype, strides[-1])
    writer.ret(GO_ON)
    return writer.compile()


def _windows_inside(axis: _FoldingAxis, shift: Value, stride: int) -> tuple[Value, Value]:
    """The range of windows for which a tap falls on the image, if it is at `shift` in the first."""
    first, stop = ((distance.intrinsic("smax", 0) + (stride - 1)) / stride for distance in (-shift, axis.size - shift))
    return first, stop.intrinsic("smin", axis.windows)


def _add_line(
    sources: Sequence[Value], spans: Sequence[tuple[Value, Value]], line: Value, dtype: DType, stride: int
) -> None:
    """Adds neighbouring taps, each for its own span of windows."""
    writer = line.writer
    operation = "or" if dtype == BOOL else "add"
    together = len(sources)

    def add(values: Value, place: Integer) -> None:
        writer.store(writer.load(line, dtype, place, values.lanes).binary(operation, values), line, place)

    first = whole = spans[0][0]
    if stride <= min(_MOST_SPREAD * together, _LONGEST_VECTOR_STRIDE):
        lanes = (writer.target.vector_bytes if stride <= 2 else 16) // max(dtype.itemsize, 4)
        # The zeros after a vector's last element must still fall on the line.
        whole = first + ((spans[-1][1] - first - int(stride > together)).intrinsic("smax", 0) & -lanes)
        order = [min(place % stride, together) * lanes + place // stride for place in range(lanes * stride)]
        with writer.loop(first, whole, lanes) as window:
            values = concatenate([writer.load(source, dtype, window, lanes) for source in sources])
            add(values.shuffle(writer.constant(0, dtype).splat(values.lanes), order), window * stride)
    for tap, (source, (low, high)) in enumerate(zip(sources, spans, strict=True)):
        for start, stop in [(whole, high), *([(low, first.intrinsic("smin", high))] if tap else [])]:
            with writer.loop(start, stop) as window:
                add(writer.load(source, dtype, window), window * stride + tap)


def _clear(start: Value, dtype: DType, count: Value) -> None:
    writer = start.writer
    zero = writer.constant(0, dtype)
    lanes = writer.target.vector_bytes // dtype.itemsize
    with writer.loop(0, count & -lanes, lanes) as position:
        writer.store(zero.splat(lanes), start, position)
    with writer.loop(count & -lanes, count) as position:
        writer.store(zero, start, position)


@cache
def unpooling_kernel(target: Target, dtype: DType) -> Code:
    """Puts `count` values among `size` zeros. Of two with one index, the later stays."""
    writer = new_kernel(target)
    count, size = argument(writer, 1), argument(writer, 2)
    x, indices, y = (writer.pointer(argument(writer, position)) for position in range(3, 6))
    _clear(y, dtype, size)
    with writer.loop(0, count) as position:
        index = writer.load(indices, INT64, position)
        with writer.when((index < 0) | ~(index < size)):
            writer.ret(FAULT)
        writer.store(writer.load(x, dtype, position), y, index)
    writer.ret(GO_ON)
    return writer.compile()
