"""Puts the elements of windows back into an image: all of them added up, or each where its index says."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, reduce
from typing import NamedTuple

from onnxloom.compiler.llvm.values import BOOL, INT64, Value
from onnxloom.compiler.llvm.writer import Code, Integer
from onnxloom.compiler.routines.convention import FAULT, GO_ON, argument, new_kernel, own_share
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# Up to this stride, a vector is spread out to be added.
_LONGEST_VECTOR_STRIDE = 4


class _Axis(NamedTuple):
    """`windows` of `kernel` taps start `before` the first of `size` pixels."""

    size: Value
    kernel: Value
    windows: Value
    before: Value


@cache
def folding_kernel(target: Target, dtype: DType, strides: tuple[int, ...], dilations: tuple[int, ...]) -> Code:
    """Each plane of the columns has an axis for each of the kernel's, then one for each of the windows'."""
    writer = new_kernel(target)
    planes, (columns, y) = argument(writer, 0), (writer.pointer(argument(writer, position)) for position in (1, 2))
    axes = [_Axis(*(argument(writer, 3 + 4 * axis + field) for field in range(4))) for axis in range(len(strides))]
    area = reduce(Value.__mul__, (axis.size for axis in axes))
    with own_share(writer, planes) as plane, ExitStack() as loops:
        _clear(writer.element(y, dtype, plane * area), dtype, area)
        source, shifts = plane, []
        for axis, dilation in zip(axes, dilations, strict=True):
            tap = writer.integer(loops.enter_context(writer.loop(0, axis.kernel)))
            source = source * axis.kernel + tap
            shifts.append(tap * dilation - axis.before)
        spans, pixel = list(map(_windows_inside, axes, shifts, strides)), plane
        for axis, shift, stride, span in zip(axes[:-1], shifts, strides, spans, strict=False):
            window = writer.integer(loops.enter_context(writer.loop(*span)))
            source, pixel = source * axis.windows + window, pixel * axis.size + window * stride + shift
        line = writer.element(y, dtype, pixel * axes[-1].size + shifts[-1])
        _add_line(writer.element(columns, dtype, source * axes[-1].windows), line, dtype, spans[-1], strides[-1])
    writer.ret(GO_ON)
    return writer.compile()


def _windows_inside(axis: _Axis, shift: Value, stride: int) -> tuple[Value, Value]:
    """The range of windows for which a tap falls on the image, if it is at `shift` in the first."""
    first, stop = ((distance.intrinsic("smax", 0) + (stride - 1)) / stride for distance in (-shift, axis.size - shift))
    return first, stop.intrinsic("smin", axis.windows)


def _add_line(source: Value, line: Value, dtype: DType, span: Sequence[Value], stride: int) -> None:
    writer, operation, (first, stop) = source.writer, "or" if dtype == BOOL else "add", span

    def add(values: Value, window: Integer) -> None:
        writer.store(
            writer.load(line, dtype, window * stride, values.lanes).binary(operation, values), line, window * stride
        )

    if stride <= _LONGEST_VECTOR_STRIDE:
        lanes = writer.target.vector_bytes // max(dtype.itemsize, 4)
        # The zeros after a vector's last element must still fall on the line.
        whole = first + ((stop - first - int(stride > 1)).intrinsic("smax", 0) & -lanes)
        order = [lanes if place % stride else place // stride for place in range(lanes * stride)]
        with writer.loop(first, whole, lanes) as window:
            values = writer.load(source, dtype, window, lanes)
            add(values.shuffle(writer.constant(0, dtype).splat(lanes), order), window)
        first = whole
    with writer.loop(first, stop) as window:
        add(writer.load(source, dtype, window), window)


def _clear(start: Value, dtype: DType, count: Value) -> None:
    writer = start.writer
    zero, lanes = writer.constant(0, dtype), writer.target.vector_bytes // dtype.itemsize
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
