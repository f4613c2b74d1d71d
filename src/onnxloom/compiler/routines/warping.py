"""Reads images at points that come from data, as GridSample and DeformConv do."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import INT32, INT64, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Variable
from onnxloom.compiler.routines.channels import Block, Layout, channel_blocks
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.target import Target

# The taps of this many points stay in the cache while all channels are read.
_POINTS_TOGETHER = 512
_MOST_UNROLLED_TAPS = 4


class _WarpingAxis(NamedTuple):
    """The tables have a row of points for each tap. A negative index reads zero."""

    size: Value
    indices: Value
    weights: Value


@cache
def warping_kernel(target: Target, layout: Layout, rank: int, taps: int) -> Code:
    """Each group of `depth` channels has points of its own. A lone tap is copied, and its weight is not read.

    The results have the images' layout.
    """
    writer = new_kernel(target)
    dtype = layout.dtype
    images, groups, depth, points = (argument(writer, position) for position in range(4))
    x, y = (writer.pointer(argument(writer, position)) for position in (4, 5))
    words = [argument(writer, position) for position in range(6, 6 + 3 * rank)]
    area = reduce(Value.__mul__, words[::3])
    n_ranges = (points + (_POINTS_TOGETHER - 1)) / _POINTS_TOGETHER
    with task_loop(writer, images * n_ranges) as unit, writer.loop(0, groups) as group:
        image = unit / n_ranges
        first = unit.binary("rem", n_ranges) * _POINTS_TOGETHER
        table = (image * groups + group) * points * taps
        axes = [
            _WarpingAxis(
                size, writer.element(writer.pointer(i), INT32, table), writer.element(writer.pointer(w), dtype, table)
            )
            for size, i, w in zip(words[::3], words[1::3], words[2::3], strict=True)
        ]
        with channel_blocks(layout, depth) as own:
            channels = [channel + depth * group for channel in own]
            all_channels = groups * depth
            source, result = (
                Block(layout, writer.element(base, dtype, image * all_channels * count), channels, all_channels, count)
                for base, count in ((x, area), (y, points))
            )
            with writer.loop(first, (first + _POINTS_TOGETHER).intrinsic("smin", points)) as number:
                point = writer.integer(number)
                totals = [writer.variable(_nothing(axes, point, layout, taps)) for _ in range(layout.vectors)]
                _Point(source, totals, point, points, taps).add_taps(axes, None, None)
                result.store([total.get() for total in totals], point)
    writer.ret(GO_ON)
    return writer.compile()


def _nothing(axes: Sequence[_WarpingAxis], point: Value, layout: Layout, taps: int) -> Value:
    """What a point gives if it reads no pixel: zero, or NaN if it has no position."""
    writer = point.writer
    weights = [writer.load(axis.weights, layout.dtype, point) for axis in axes if taps > 1]
    return reduce(Value.__mul__, weights, writer.constant(0, layout.dtype)).splat(layout.lanes)


class _Point(NamedTuple):
    source: Block
    totals: Sequence[Variable]
    number: Value
    points: Value
    taps: int

    def add_taps(self, axes: Sequence[_WarpingAxis], line: Value | None, share: Value | None) -> None:
        """`line` and `share` are the index and the weight that the axes before these give."""
        writer = self.number.writer
        (axis, *inner) = axes

        def add(tap: Integer) -> None:
            entry = self.points * tap + self.number
            index = writer.load(axis.indices, INT32, entry).cast(INT64)
            with writer.when(index > -1):
                pixel = index if line is None else line * axis.size + index
                weight = None
                if self.taps > 1:
                    weight = writer.load(axis.weights, self.totals[0].dtype, entry)
                    weight = weight if share is None else share * weight
                if inner:
                    self.add_taps(inner, pixel, weight)
                else:
                    for total, values in zip(self.totals, self.source.load(pixel), strict=True):
                        total.set(values if weight is None else multiply_add(values, weight, total.get()))

        if self.taps ** len(axes) <= _MOST_UNROLLED_TAPS:
            for tap in range(self.taps):
                add(tap)
        else:
            with writer.loop(0, self.taps) as looped:
                add(looped)
