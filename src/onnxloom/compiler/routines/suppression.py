"""NonMaxSuppression. A heap gives the candidates in order, and each meets a vector of kept boxes at a time."""

from functools import cache
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.llvm.values import BOOL, FLOAT32, INT64, Value
from onnxloom.compiler.llvm.writer import Code, Integer
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target

# A key holds a box's rank above its number, so that of equal scores the earlier comes first.
_NUMBER_BITS = 32
MOST_BOXES = 1 << _NUMBER_BITS
LANES = 8


class Box(NamedTuple):
    top: Value
    left: Value
    bottom: Value
    right: Value
    area: Value


@cache
def suppression_kernel(target: Target, *, centred: bool, has_threshold: bool) -> Code:
    """Lists the image, class and number of each box that is kept, and counts them.

    `heap` has room for one more than all boxes. `kept` has a row of `room` for each field of a `Box`, and `room` is
    LANES more than a class can keep.
    """
    writer = new_kernel(target)
    images, classes, count, room = (argument(writer, position) for position in range(1, 5))
    boxes, scores, *settings, heap, kept, selected, total = (writer.pointer(argument(writer, n)) for n in range(5, 14))
    limit = writer.load(settings[0], INT64)
    overlap, threshold = (writer.load(setting, FLOAT32) for setting in settings[1:])
    rows = [writer.element(kept, FLOAT32, room * field) for field in range(len(Box._fields))]
    found = writer.variable(writer.integer(0))
    with writer.loop(0, images) as image, writer.loop(0, classes) as label:
        own_scores = writer.element(scores, FLOAT32, (classes * image + label) * count)
        waiting = writer.variable(_fill_heap(heap, own_scores, count, threshold if has_threshold else None))
        n_kept = writer.variable(writer.integer(0))
        with writer.while_(lambda: (waiting.get() > 0) & (n_kept.get() < limit)):
            number = _pop(heap, waiting.get()) & (MOST_BOXES - 1)
            waiting.set(waiting.get() - 1)
            box = _box_at(writer.element(boxes, FLOAT32, (count * image + number) * 4), centred)
            with writer.when(~_is_suppressed(box, rows, n_kept.get(), overlap)):
                # Copies of the last box fill its vector, which then needs no mask.
                for row, field in zip(rows, box, strict=True):
                    writer.store(field.splat(LANES), row, n_kept.get())
                for column, entry in enumerate((image, label, number)):
                    writer.store(writer.integer(entry), selected, found.get() * 3 + column)
                n_kept.set(n_kept.get() + 1)
                found.set(found.get() + 1)
    writer.store(found.get(), total)
    writer.ret(GO_ON)
    return writer.compile()


def _fill_heap(heap: Value, scores: Value, count: Value, threshold: Value | None) -> Value:
    """Gives the number of candidates."""
    writer = heap.writer
    size = writer.variable(writer.integer(0))

    def append(number: Integer) -> None:
        rank = OPERATIONS["order_key"](-writer.load(scores, FLOAT32, number))
        writer.store((rank.cast(INT64) << _NUMBER_BITS) | number, heap, size.get())
        size.set(size.get() + 1)

    if threshold is None:
        with writer.loop(0, count) as number:
            append(number)
    else:
        whole = count & -LANES
        with writer.loop(0, whole, LANES) as first:
            bits = writer.variable((writer.load(scores, FLOAT32, first, LANES) > threshold).lane_bits())
            with writer.while_(lambda: bits.get() > 0):
                append(writer.call("llvm.cttz.i64", [bits.get(), writer.constant(1, BOOL)]) + first)
                bits.set(bits.get() & (bits.get() - 1))
        with writer.loop(whole, count) as number, writer.when(writer.load(scores, FLOAT32, number) > threshold):
            append(number)
    _end_at(heap, size.get())
    parents = size.get() >> 1
    with writer.loop(0, parents) as step:
        parent = parents - 1 - step
        _sink(heap, writer.load(heap, INT64, parent), parent, size.get())
    return size.get()


def _end_at(heap: Value, size: Value) -> None:
    """An only child is compared with this key."""
    heap.writer.store(heap.writer.integer(np.iinfo(np.int64).max), heap, size)


def _pop(heap: Value, size: Value) -> Value:
    writer = heap.writer
    least, last = writer.load(heap, INT64), writer.load(heap, INT64, size - 1)
    _end_at(heap, size - 1)
    _sink(heap, last, writer.integer(0), size - 1)
    return least


def _sink(heap: Value, key: Value, start: Value, size: Value) -> None:
    """Puts `key` at `start`, or as far below it as it belongs."""
    writer = heap.writer
    place = writer.variable(start)
    end = writer.variable(size)
    with writer.while_(lambda: place.get() * 2 + 1 < end.get()):
        first = place.get() * 2 + 1
        left, right = (writer.load(heap, INT64, first + side) for side in (0, 1))
        least = left.intrinsic("smin", right)
        with writer.when(key < least):
            end.set(0)
        with writer.when(~(key < least)):
            writer.store(least, heap, place.get())
            place.set(first + (right < left).cast(INT64))
    writer.store(key, heap, place.get())


def _box_at(numbers: Value, centred: bool) -> Box:
    """If a coordinate is NaN then so is the area, and the box overlaps no other."""
    y1, x1, y2, x2 = (numbers.writer.load(numbers, FLOAT32, position) for position in range(4))
    if centred:
        y1, x1, y2, x2 = y1 - y2 * 0.5, x1 - x2 * 0.5, y1 + y2 * 0.5, x1 + x2 * 0.5
    area = ((y2 - y1) * (x2 - x1)).intrinsic("fabs")
    return Box(_lesser(y1, y2), _lesser(x1, x2), _greater(y1, y2), _greater(x1, x2), area)


def _is_suppressed(box: Box, rows: list[Value], n_kept: Value, overlap: Value) -> Value:
    writer = overlap.writer
    first = writer.variable(writer.integer(0))
    is_suppressed = writer.variable(writer.constant(0, BOOL))
    with writer.while_(lambda: (first.get() < n_kept) & ~is_suppressed.get()):
        kept = Box(*(writer.load(row, FLOAT32, first.get(), LANES) for row in rows))
        height = _lesser(kept.bottom, box.bottom) - _greater(kept.top, box.top)
        width = _lesser(kept.right, box.right) - _greater(kept.left, box.left)
        shared = _greater(height, height.like(0)) * _greater(width, width.like(0))
        is_suppressed.set((shared / (kept.area + box.area - shared) > overlap).any())
        first.set(first.get() + LANES)
    return is_suppressed.get()


def _lesser(a: Value, b: Value) -> Value:
    return (a < b).select(a, b)


def _greater(a: Value, b: Value) -> Value:
    return (a > b).select(a, b)
