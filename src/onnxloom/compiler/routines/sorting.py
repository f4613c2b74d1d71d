"""A stable sort of signed integer keys, the long TopK and the Unique that rest on it, and a binary search."""

from functools import cache

import numpy as np

from onnxloom.compiler.llvm.values import BOOL, INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.routines.vectors import copy_elements, in_vectors
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

_LANES, _DIGITS = 16, 256
# Up to this length, inserting costs less than counting digits.
_LONGEST_INSERTED = 48


def _sort_function(target: Target, dtype: DType) -> Writer:
    """sort(keys, positions, count, wanted) sorts both arrays by the first, as far as the `wanted` smallest at least.

    Each has room for twice `count`.
    """
    writer = Writer(target, "sort", (POINTER, POINTER, INT64, INT64))
    keys, positions, count, wanted = writer.parameters
    with writer.when(count > _LONGEST_INSERTED):
        _sort_by_bytes(keys, positions, count, dtype)
        writer.ret(0)
    with writer.loop(1, count) as number:
        key = writer.load(keys, dtype, number)
        position = writer.load(positions, INT64, number)
        place = writer.variable(wanted.intrinsic("smin", number))

        def before() -> Value:
            return writer.load(keys, dtype, (place.get() - 1).intrinsic("smax", 0))

        with writer.while_(lambda: (place.get() > 0) & (before() > key)):
            writer.store(before(), keys, place.get())
            writer.store(writer.load(positions, INT64, place.get() - 1), positions, place.get())
            place.set(place.get() - 1)
        writer.store(key, keys, place.get())
        writer.store(position, positions, place.get())
    writer.ret(0)
    return writer


def _sort_by_bytes(keys: Value, positions: Value, count: Value, dtype: DType) -> None:
    """A radix sort of the keys' distances from the least, from the lowest byte to the highest that any has."""
    writer = keys.writer
    least, greatest = (writer.variable(writer.load(keys, dtype)) for _ in range(2))
    with writer.loop(0, count) as number:
        least_so_far = least.get()
        key = writer.load(keys, dtype, number)
        least.set(least_so_far.intrinsic("smin", key))
        greatest.set(greatest.get().intrinsic("smax", key))
    lowest = least.get()
    starts = writer.scratch(INT64, _DIGITS)
    source = writer.variable(writer.integer(0))
    spread = greatest.get() - lowest
    with writer.loop(0, 8 * dtype.itemsize, 8) as bit:
        shift = writer.integer(bit).cast(dtype)

        def slot_of(key: Value) -> Value:
            return writer.element(starts, INT64, (((key - lowest) >> shift) & (_DIGITS - 1)).cast(INT64))

        with writer.when((spread >> shift).binary("ne", 0)):
            first = source.get()
            with writer.loop(0, _DIGITS) as digit:
                writer.store(writer.integer(0), starts, digit)
            with writer.loop(first, first + count) as number:
                slot = slot_of(writer.load(keys, dtype, number))
                writer.store(writer.load(slot, INT64) + 1, slot)
            source.set(count - first)
            start = writer.variable(source.get())
            with writer.loop(0, _DIGITS) as digit:
                members = writer.load(starts, INT64, digit)
                writer.store(start.get(), starts, digit)
                start.set(start.get() + members)
            with writer.loop(first, first + count) as number:
                key = writer.load(keys, dtype, number)
                slot = slot_of(key)
                place = writer.load(slot, INT64)
                writer.store(place + 1, slot)
                writer.store(key, keys, place)
                writer.store(writer.load(positions, INT64, number), positions, place)
    for array, kind in ((keys, dtype), (positions, INT64)):
        copy_elements(writer.element(array, kind, count), array, kind, source.get())


@cache
def sorted_ranking_kernel(target: Target, dtype: DType) -> Code:
    """For each row, the positions of its `count` smallest keys in order. Only those up to a bound are sorted."""
    writer = new_kernel(target)
    rows, length, count, *addresses = (argument(writer, position) for position in range(7))
    all_keys, found, kept, positions = map(writer.pointer, addresses)
    with writer.when(count > 0), writer.loop(0, rows) as row:
        keys = writer.element(all_keys, dtype, length * row)
        bound = writer.variable(writer.constant(np.iinfo(dtype).max, dtype))
        filled = writer.variable(writer.integer(0))
        groups = (count * 2 + _LANES - 1) & -_LANES
        with writer.when(length > groups * 3):
            _least_of_groups(keys, dtype, length, groups, kept)
            writer.call("sort", [kept, positions, groups, count])
            bound.set(writer.load(kept, dtype, count - 1))
        for start, lanes in in_vectors(writer, dtype, length):
            candidates = writer.load(keys, dtype, start, lanes).binary("le", bound.get())
            bits = writer.variable(candidates.lane_bits() if lanes > 1 else candidates.cast(INT64))
            with writer.while_(lambda bits=bits: bits.get().binary("ne", 0)):  # type: ignore[misc]
                position = writer.call("llvm.cttz.i64", [bits.get(), writer.constant(1, BOOL)]) + start
                writer.store(writer.load(keys, dtype, position), kept, filled.get())
                writer.store(position, positions, filled.get())
                filled.set(filled.get() + 1)
                bits.set(bits.get() & (bits.get() - 1))
        writer.call("sort", [kept, positions, filled.get(), count])
        copy_elements(positions, writer.element(found, INT64, count * row), INT64, count)
    writer.ret(GO_ON)
    return writer.compile(_sort_function(target, dtype))


def _least_of_groups(keys: Value, dtype: DType, length: Value, groups: Value, least: Value) -> None:
    """These are as many different keys, so the nth of them in order is a bound for the n smallest."""
    writer = keys.writer
    copy_elements(keys, least, dtype, groups)
    with writer.loop(1, length / groups) as turn, writer.loop(0, groups, _LANES) as group:
        others = writer.load(keys, dtype, groups * turn + group, _LANES)
        writer.store(writer.load(least, dtype, group, _LANES).intrinsic("smin", others), least, group)


@cache
def unique_kernel(target: Target, dtype: DType, in_order: bool) -> Code:
    """Groups the equal ones among `count` lines of `width` keys.

    Gives each group's first line, each line's group, each group's size, and the number of groups. They are `in_order`
    of their keys, or else of their first lines.
    """
    writer = new_kernel(target)
    count, width, *addresses = (argument(writer, position) for position in range(1, 10))
    keys, firsts, groups, sizes, total, column_keys, lines = map(writer.pointer, addresses)

    def key_at(rank: Integer, column: Integer) -> Value:
        return writer.load(keys, dtype, writer.load(lines, INT64, rank) * width + column)

    with writer.loop(0, count) as line:
        writer.store(writer.integer(line), lines, line)
        writer.store(writer.constant(0, dtype), column_keys, line)
    with writer.loop(0, width) as from_last:
        with writer.loop(0, count) as rank:
            writer.store(key_at(rank, width - 1 - from_last), column_keys, rank)
        writer.call("sort", [column_keys, lines, count, count])
    group = writer.variable(writer.integer(-1))
    size = writer.variable(writer.integer(0))
    with writer.loop(0, count) as rank:
        previous = (writer.integer(rank) - 1).intrinsic("smax", 0)
        own_line = writer.load(lines, INT64, rank)
        differs = writer.load(column_keys, dtype, rank).binary("ne", writer.load(column_keys, dtype, previous))
        is_new = writer.variable(differs | (group.get() < 0))
        with writer.loop(1, width) as column:
            is_new.set(is_new.get() | key_at(rank, column).binary("ne", key_at(previous, column)))
        # A line is written as the next group's first until one is, so that no branch depends on the data.
        writer.store(own_line, firsts, group.get() + 1)
        group.set(group.get() + is_new.get().cast(INT64))
        size.set(is_new.get().select(0, size.get()) + 1)
        writer.store(size.get(), sizes, group.get())
        writer.store(group.get(), groups, own_line)
    writer.store(group.get() + 1, total)
    if not in_order:
        _renumber(firsts, groups, sizes, count, group.get() + 1, lines)
    writer.ret(GO_ON)
    return writer.compile(_sort_function(target, dtype))


def _renumber(firsts: Value, groups: Value, sizes: Value, count: Value, total: Value, numbers: Value) -> None:
    """Puts the groups in the order of their first lines. `numbers` is scratch."""
    writer = firsts.writer
    old_sizes = writer.element(numbers, INT64, total)
    seen = writer.variable(writer.integer(0))
    copy_elements(sizes, old_sizes, INT64, total)
    with writer.loop(0, total) as group:
        writer.store(writer.integer(-1), numbers, group)
    with writer.loop(0, count) as line:
        old = writer.load(groups, INT64, line)
        with writer.when(writer.load(numbers, INT64, old) < 0):
            writer.store(seen.get(), numbers, old)
            writer.store(writer.integer(line), firsts, seen.get())
            writer.store(writer.load(old_sizes, INT64, old), sizes, seen.get())
            seen.set(seen.get() + 1)
        writer.store(writer.load(numbers, INT64, old), groups, line)


@cache
def search_kernel(target: Target, dtype: DType) -> Code:
    """For each of a row's `count` values, the first of its `length` rising ends above it, or else the last."""
    writer = new_kernel(target)
    rows, length, count, *addresses = (argument(writer, position) for position in range(6))
    all_ends, values, found = map(writer.pointer, addresses)
    with writer.loop(0, rows) as row, writer.loop(count * row, count * row + count) as number:
        ends = writer.element(all_ends, dtype, length * row)
        value = writer.load(values, dtype, number)
        place = writer.variable(writer.integer(0))
        span = writer.variable(length)
        with writer.while_(lambda: span.get() > 1):
            half = span.get() >> 1
            place.set(place.get() + (writer.load(ends, dtype, place.get() + half - 1) > value).select(0, half))
            span.set(span.get() - half)
        writer.store(place.get(), found, number)
    writer.ret(GO_ON)
    return writer.compile()
