"""Pooling over regions of interest. One routine lists the taps of each bin along an axis, and another joins them.

Bin `n` of all regions has the taps from `starts[n]` to `starts[n + 1]`, each a pixel's index and a weight. Its maximum
is at least `floors[n]`, which is 0 where a part of it reads no pixel.
"""

import math
from functools import cache

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import INT64, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Writer
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.routines.channels import Block, Layout, channel_blocks
from onnxloom.compiler.routines.convention import FAULT, GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# A bin may have this many samples along an axis, besides two for each pixel of the image.
_MOST_SAMPLES = 1 << 16


class _BinTaps:
    """The four tables of one axis, which are the arguments from `first` on."""

    def __init__(self, writer: Writer, dtype: DType, first: int) -> None:
        self.writer = writer
        self.dtype = dtype
        self.starts, self.floors, self.indices, self.weights = (
            writer.pointer(argument(writer, position)) for position in range(first, first + 4)
        )

    def span(self, number: Integer) -> tuple[Value, Value]:
        return self.writer.load(self.starts, INT64, number), self.writer.load(self.starts, INT64, number + 1)

    def tap(self, number: Integer) -> tuple[Value, Value]:
        return self.writer.load(self.indices, INT64, number), self.writer.load(self.weights, self.dtype, number)

    def floor(self, number: Integer) -> Value:
        return self.writer.load(self.floors, self.dtype, number)


class _Listing(_BinTaps):
    """Fills the tables. It takes counts of regions, bins, pixels and room for taps, then each region's bounds."""

    def __init__(self, writer: Writer, dtype: DType) -> None:
        super().__init__(writer, dtype, 7)
        self.regions, self.bins, self.size, self._room = (argument(writer, position) for position in range(1, 5))
        self._bounds = [writer.pointer(argument(writer, position)) for position in (5, 6)]
        self._count = writer.variable(writer.integer(0))
        writer.store(writer.integer(0), self.starts)

    def bounds(self, region: Integer) -> list[Value]:
        """Where the region starts, and the length of its bins."""
        return [self.writer.load(pointer, self.dtype, region) for pointer in self._bounds]

    def append(self, index: Value, weight: Value) -> None:
        writer = self.writer
        count = self._count.get()
        with writer.when(~(count < self._room)):
            writer.ret(FAULT)
        writer.store(index, self.indices, count)
        writer.store(weight, self.weights, count)
        self._count.set(count + 1)

    def merge(self, index: Value, weight: Value, number: Value) -> None:
        """Neighbouring samples share pixels, so one of the last two taps of bin `number` may take the weight."""
        writer = self.writer
        count = self._count.get()
        same = writer.variable(writer.integer(-1))
        with writer.loop(writer.load(self.starts, INT64, number).intrinsic("smax", count - 2), count) as earlier:
            same.set(writer.load(self.indices, INT64, earlier).binary("eq", index).select(earlier, same.get()))
        with writer.when(same.get() > -1):
            writer.store(writer.load(self.weights, self.dtype, same.get()) + weight, self.weights, same.get())
        with writer.when(same.get() < 0):
            self.append(index, weight)

    def end_bin(self, number: Value, is_covered: Value) -> None:
        self.writer.store(self._count.get(), self.starts, number + 1)
        self.writer.store(is_covered.select(self.writer.constant(-math.inf, self.dtype), 0), self.floors, number)

    def clamped(self, position: Value, last: Value) -> Value:
        """The pixel that a position falls in, from 0 to `last`. NaN gives 0."""
        bounded = (position < 2.0**62).select(position, 2.0**62)
        return (position > 0).select(bounded, 0).cast(INT64).intrinsic("smin", last)


@cache
def sampled_bins_kernel(target: Target, dtype: DType, ratio: int, averages: bool) -> Code:
    """RoiAlign's bins have `ratio` samples, or one for each pixel. Up to a pixel outside, a sample reads the border."""
    writer = new_kernel(target)
    taps = _Listing(writer, dtype)
    size = taps.size.cast(dtype)
    last = taps.size - 1
    with writer.loop(0, taps.regions) as region:
        start, step = taps.bounds(region)
        samples = writer.constant(ratio, dtype) if ratio > 0 else step.intrinsic("ceil")
        with writer.when(samples > size * 2 + _MOST_SAMPLES):
            writer.ret(FAULT)
        count = (samples > 0).select(samples, 0).cast(INT64)
        with writer.loop(0, taps.bins) as own:
            number = taps.bins * region + own
            is_covered = writer.variable(count > 0)
            with writer.loop(0, count) as sample:
                within = (writer.integer(sample).cast(dtype) + 0.5) * step / samples
                position = start + writer.integer(own).cast(dtype) * step + within
                is_inside = position.binary("ge", -1) & position.binary("le", size) & (last > -1)
                is_covered.set(is_covered.get() & is_inside)
                with writer.when(is_inside):
                    low = taps.clamped(position, last)
                    fraction = ((position > 0) & (low < last)).select(position - low.cast(dtype), 0)
                    for index, weight in ((low, 1 - fraction), ((low + 1).intrinsic("smin", last), fraction)):
                        if averages:
                            taps.merge(index, weight / samples, number)
                        else:
                            taps.append(index, weight)
            taps.end_bin(number, is_covered.get())
    writer.ret(GO_ON)
    return writer.compile()


@cache
def whole_bins_kernel(target: Target, dtype: DType) -> Code:
    """MaxRoiPool's bins have every pixel that they touch."""
    writer = new_kernel(target)
    taps = _Listing(writer, dtype)
    with writer.loop(0, taps.regions) as region, writer.loop(0, taps.bins) as own:
        start, step = taps.bounds(region)
        near, far = (writer.integer(own + edge).cast(dtype) * step for edge in (0, 1))
        low = taps.clamped(near.intrinsic("floor") + start, taps.size)
        high = taps.clamped(far.intrinsic("ceil") + start, taps.size)
        with writer.loop(low, high) as index:
            taps.append(writer.integer(index), writer.constant(1, dtype))
        taps.end_bin(taps.bins * region + own, low < high)
    writer.ret(GO_ON)
    return writer.compile()


@cache
def region_pooling_kernel(target: Target, layout: Layout, averages: bool) -> Code:
    """Gives each bin the sum or the largest of its weighted pixels. The results have the images' layout."""
    writer = new_kernel(target)
    dtype = layout.dtype
    regions, depth, height, width, down, across = (argument(writer, position) for position in range(1, 7))
    x, images, y = (writer.pointer(argument(writer, position)) for position in range(7, 10))
    rows, columns = _BinTaps(writer, dtype, 10), _BinTaps(writer, dtype, 14)
    with task_loop(writer, regions) as region, channel_blocks(layout, depth) as channels:
        image = writer.element(x, dtype, writer.load(images, INT64, region) * depth * height * width)
        source = Block(layout, image, channels, depth, height * width)
        result = Block(layout, writer.element(y, dtype, region * depth * down * across), channels, depth, down * across)
        with writer.loop(0, down) as top, writer.loop(0, across) as left:
            row_bin = region * down + top
            column_bin = region * across + left
            first = OPERATIONS["max_of_numbers"](rows.floor(row_bin), columns.floor(column_bin))
            first = writer.constant(0, dtype) if averages else first
            totals = [writer.variable(first.splat(layout.lanes)) for _ in range(layout.vectors)]
            column_span = columns.span(column_bin)
            with writer.loop(*rows.span(row_bin)) as row_tap:
                row, row_weight = rows.tap(row_tap)
                with writer.loop(*column_span) as column_tap:
                    column, column_weight = columns.tap(column_tap)
                    weight = row_weight * column_weight
                    for total, values in zip(totals, source.load(row * width + column), strict=True):
                        if averages:
                            total.set(multiply_add(values, weight, total.get()))
                        else:
                            total.set(OPERATIONS["max"](values * weight, total.get()))
            result.store([total.get() for total in totals], across * top + left)
    writer.ret(GO_ON)
    return writer.compile()
