"""Pools images that lie in planes. The lines of a window are joined first, and then the neighbours on that line."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial, reduce
from typing import NamedTuple

from onnxloom.compiler.formulas import neutral
from onnxloom.compiler.llvm.values import INT32, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Writer
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.target import Target
from onnxloom.opset.windows import Window
from onnxloom.values import DType

# Along the last axis.
LONGEST_SPAN, LONGEST_STRIDE = 32, 8
# So many results come from one filling of a line. It is a multiple of any number of lanes.
_RESULTS_TOGETHER = 128
# Reading a line at another offset just after it was written would stall, so several are filled first.
_LINES_TOGETHER = 8


class _PoolingAxis(NamedTuple):
    """There are `results` windows. The first starts `before` the first of `size` pixels."""

    size: Value
    results: Value
    before: Value


@cache
def pooling_kernel(target: Target, dtype: DType, kind: str, windows: tuple[Window, ...], divides: bool) -> Code:
    """`kind` is "max" or "add". If it `divides`, each result of a plane has a divisor."""
    writer = new_kernel(target)
    planes = argument(writer, 0)
    (x, y, divisors) = (writer.pointer(argument(writer, n)) for n in range(1, 4))
    *outer, last = (
        _PoolingAxis(*(argument(writer, 4 + 3 * axis + n) for n in range(3))) for axis in range(len(windows))
    )
    lines_each = reduce(Value.__mul__, (axis.results for axis in outer), writer.integer(1))
    lines = _Lines(writer, dtype, kind, windows)
    blocks = (lines_each + (_LINES_TOGETHER - 1)) / _LINES_TOGETHER
    with task_loop(writer, planes * blocks) as unit, writer.loop(0, last.results, _RESULTS_TOGETHER) as first:
        plane = unit / blocks
        top = unit.binary("rem", blocks) * _LINES_TOGETHER
        n_lines = (lines_each - top).intrinsic("smin", _LINES_TOGETHER)
        count = (last.results - first).intrinsic("smin", _RESULTS_TOGETHER)
        start = writer.integer(first) * windows[-1].stride - last.before
        length = (count - 1) * windows[-1].stride + windows[-1].span
        with writer.loop(0, n_lines) as line:
            lines.fill(line, x, plane, _places(top + line, outer), [*outer, last], start, length)
        with writer.loop(0, n_lines) as line:
            place = (top + line) * last.results + first
            # A short line's last vector may run on into the next lines, which are written later.
            room = (count < last.results).select(count, (n_lines - line) * count)
            results = writer.element(y, dtype, plane * lines_each * last.results + place)
            lines.slide(line, results, count, room, writer.element(divisors, dtype, place) if divides else None)
    writer.ret(GO_ON)
    return writer.compile()


def _places(number: Value, axes: Sequence[_PoolingAxis]) -> list[Value]:
    """The position of a line of results."""
    if len(axes) <= 1:
        return [number][: len(axes)]
    return [*_places(number / axes[-1].results, axes[:-1]), number.binary("rem", axes[-1].results)]


def _taps_inside(window: Window, axis: _PoolingAxis, place: Value) -> tuple[Value, Value]:
    """Where a window first meets the image, and where it stops."""
    start = place * window.stride - axis.before
    skipped = ((-start).intrinsic("smax", 0) + (window.dilation - 1)) / window.dilation
    return start + skipped * window.dilation, (start + window.span).intrinsic("smin", axis.size)


class _Lines:
    """The pixels that some windows cover along the last axis, each joined with those above and below it."""

    def __init__(self, writer: Writer, dtype: DType, kind: str, windows: Sequence[Window]) -> None:
        self.writer = writer
        self.dtype = dtype
        self.windows = windows
        self.lanes = writer.target.vector_bytes // dtype.itemsize
        self.joined = OPERATIONS[kind]
        self.nothing = writer.constant(neutral(kind, dtype), dtype).splat(self.lanes)
        self.length = _RESULTS_TOGETHER * windows[-1].stride + LONGEST_SPAN + self.lanes
        self.memory = writer.scratch(dtype, _LINES_TOGETHER * self.length)

    def fill(
        self,
        line: Integer,
        x: Value,
        plane: Value,
        places: Sequence[Value],
        axes: Sequence[_PoolingAxis],
        start: Value,
        length: Value,
    ) -> None:
        """With `length` pixels from `start` on, of which some may be padding."""
        writer = self.writer
        lanes = self.lanes
        width = axes[-1].size
        memory = self._memory_of(line)
        spans = list(map(_taps_inside, self.windows, axes, places))
        low = (-start).intrinsic("smax", 0).intrinsic("smin", length)
        high = (width - start).intrinsic("smin", length).intrinsic("smax", low)

        def join(place: Integer, mask: Value | None) -> None:
            total = writer.variable(self.nothing)
            source = plane
            with ExitStack() as loops:
                for axis, window, (first, stop) in zip(axes, self.windows, spans, strict=False):
                    source = source * axis.size + loops.enter_context(writer.loop(first, stop, window.dilation))
                pixels = writer.load(x, self.dtype, source * width + (start + place), lanes, mask)
                total.set(self.joined(pixels, total.get()))
            writer.store(total.get() if mask is None else mask.select(total.get(), self.nothing), memory, place)

        with writer.loop(0, low, lanes) as place:
            writer.store(self.nothing, memory, place)
        with writer.loop(low, high, lanes) as place:
            self._in_whole_or_part(high - place, partial(join, place))
        with writer.loop(high, length, lanes) as place:
            writer.store(self.nothing, memory, place)

    def slide(self, line: Integer, results: Value, count: Value, room: Value, divisors: Value | None) -> None:
        """Stores `count` results, and may write over as many as there is `room` for."""
        writer = self.writer
        window = self.windows[-1]
        memory = self._memory_of(line)
        with writer.loop(0, count, self.lanes) as place:
            starts = (place * window.stride + tap * window.dilation for tap in range(window.kernel))
            total = reduce(self.joined, (self._strided(memory, start) for start in starts))

            def store(mask: Value | None) -> None:
                result = (
                    total if divisors is None else total / writer.load(divisors, self.dtype, place, self.lanes, mask)
                )
                writer.store(result, results, place, mask)

            self._in_whole_or_part(room - place, store)

    def _memory_of(self, line: Integer) -> Value:
        return self.writer.element(self.memory, self.dtype, line * self.length)

    def _strided(self, memory: Value, start: Integer) -> Value:
        stride = self.windows[-1].stride
        whole = self.writer.load(memory, self.dtype, start, self.lanes * stride)
        return whole.shuffle(whole, range(0, whole.lanes, stride))

    def _in_whole_or_part(self, remaining: Value, work: Callable[[Value | None], None]) -> None:
        writer = self.writer
        with writer.when(remaining > self.lanes - 1):
            work(None)
        with writer.when(remaining < self.lanes):
            work(writer.vector(range(self.lanes), INT32) < remaining.cast(INT32))
