"""Pools images that lie in planes. The lines of a window are joined first, and then the neighbours on that line."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, reduce
from typing import NamedTuple, TypeAlias

from onnxloom.compiler.formulas import neutral
from onnxloom.compiler.llvm.values import INT32, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Writer
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, own_share
from onnxloom.compiler.targets.target import Target
from onnxloom.opset.windows import Window
from onnxloom.values import DType

# Along the last axis.
LONGEST_SPAN, LONGEST_STRIDE = 32, 4
# So many results come from one filling of the line. It is a multiple of any number of lanes.
_RESULTS_TOGETHER = 128
Join: TypeAlias = Callable[[Value, Value], Value]


class _Axis(NamedTuple):
    """There are `results` windows. The first starts `before` the first of `size` pixels."""

    size: Value
    results: Value
    before: Value


@cache
def pooling_kernel(target: Target, dtype: DType, kind: str, windows: tuple[Window, ...], divides: bool) -> Code:
    """`kind` is "max" or "add". If it `divides`, each result of a plane has a divisor."""
    writer = new_kernel(target)
    planes, (x, y, divisors) = argument(writer, 0), (writer.pointer(argument(writer, n)) for n in range(1, 4))
    *outer, last = (_Axis(*(argument(writer, 4 + 3 * axis + n) for n in range(3))) for axis in range(len(windows)))
    lines_each = reduce(Value.__mul__, (axis.results for axis in outer), writer.integer(1))
    line = _Line(writer, dtype, kind, windows[-1])
    with own_share(writer, planes) as plane, ExitStack() as loops:
        number, tap_ranges = writer.integer(0), []
        for axis, window in zip(outer, windows, strict=False):
            place = writer.integer(loops.enter_context(writer.loop(0, axis.results)))
            number = number * axis.results + place
            tap_ranges.append(_taps_inside(window, place * window.stride - axis.before, axis.size))
        with writer.loop(0, last.results, _RESULTS_TOGETHER) as first:
            count = (last.results - first).intrinsic("smin", _RESULTS_TOGETHER)
            start = writer.integer(first) * windows[-1].stride - last.before
            line.clear(count)
            with ExitStack() as taps:
                source = plane
                for axis, window, (low, high) in zip(outer, windows, tap_ranges, strict=False):
                    source = source * axis.size + taps.enter_context(writer.loop(low, high, window.dilation))
                line.join(writer.element(x, dtype, source * last.size + start), count, -start, last.size - start)
            results = writer.element(y, dtype, (plane * lines_each + number) * last.results + first)
            line.slide(
                results, count, writer.element(divisors, dtype, number * last.results + first) if divides else None
            )
    writer.ret(GO_ON)
    return writer.compile()


def _taps_inside(window: Window, start: Value, size: Value) -> tuple[Value, Value]:
    """Where a window that starts there first meets the image, and where it stops."""
    skipped = ((-start).intrinsic("smax", 0) + (window.dilation - 1)) / window.dilation
    return start + skipped * window.dilation, (start + window.span).intrinsic("smin", size)


class _Line:
    """The pixels that `count` windows cover along the last axis, each joined with those above and below it."""

    def __init__(self, writer: Writer, dtype: DType, kind: str, window: Window) -> None:
        self.writer, self.dtype, self.window = writer, dtype, window
        self.lanes = writer.target.vector_bytes // dtype.itemsize
        self.joined: Join = OPERATIONS[kind]
        self.nothing = writer.constant(neutral(kind, dtype), dtype).splat(self.lanes)
        self.memory = writer.scratch(dtype, window.reach(_RESULTS_TOGETHER) + 2 * LONGEST_STRIDE * self.lanes)

    def _length(self, count: Value) -> Value:
        return (count - 1) * self.window.stride + self.window.span

    def clear(self, count: Value) -> None:
        with self.writer.loop(0, self._length(count), self.lanes) as place:
            self.writer.store(self.nothing, self.memory, place)

    def join(self, pixels: Value, count: Value, low: Value, high: Value) -> None:
        """Takes in the pixels from `low` to `high`. The others are padding."""
        writer, dtype, lanes = self.writer, self.dtype, self.lanes
        low, high = low.intrinsic("smax", 0), high.intrinsic("smin", self._length(count))
        with writer.loop(low, high, lanes) as place:
            values = writer.variable(self.nothing)
            self._in_whole_or_part(
                high - place, lambda mask: values.set(self._loaded(pixels, place, mask, self.nothing))
            )
            writer.store(self.joined(values.get(), writer.load(self.memory, dtype, place, lanes)), self.memory, place)

    def slide(self, results: Value, count: Value, divisors: Value | None) -> None:
        writer, window = self.writer, self.window
        with writer.loop(0, count, self.lanes) as place:
            taps = (self._strided(place * window.stride + tap * window.dilation) for tap in range(window.kernel))
            total = reduce(self.joined, taps)

            def store(mask: Value | None) -> None:
                result = total if divisors is None else total / self._loaded(divisors, place, mask, 1)
                writer.store(result, results, place, mask)

            self._in_whole_or_part(count - place, store)

    def _strided(self, start: Integer) -> Value:
        lanes, stride = self.lanes, self.window.stride
        if stride == 1:
            return self.writer.load(self.memory, self.dtype, start, lanes)
        whole = self.writer.load(self.memory, self.dtype, start, lanes * stride)
        return whole.shuffle(whole, range(0, lanes * stride, stride))

    def _loaded(self, base: Value, place: Integer, mask: Value | None, otherwise: Value | int) -> Value:
        values = self.writer.load(base, self.dtype, place, self.lanes, mask)
        return values if mask is None else mask.select(values, otherwise)

    def _in_whole_or_part(self, remaining: Value, work: Callable[[Value | None], None]) -> None:
        writer = self.writer
        with writer.when(remaining > self.lanes - 1):
            work(None)
        with writer.when(remaining < self.lanes):
            work(writer.vector(range(self.lanes), INT32) < remaining.cast(INT32))
