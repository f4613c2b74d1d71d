"""TopK on signed integer keys. Vectors skip past the keys that cannot enter the list, which are nearly all."""

from functools import cache

import numpy as np

from onnxloom.compiler.llvm.values import BOOL, INT64, Value
from onnxloom.compiler.llvm.writer import Code, Variable
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# The scratch holds this many keys, which is twice the longest list.
MOST_GROUPS = 256
_LANES = 16


def groups_for(count: int) -> int:
    """More groups give a closer first bound, and take longer to rank."""
    if count <= 6:
        return _LANES
    return 4 * _LANES if count <= 48 else MOST_GROUPS


@cache
def ranking_kernel(target: Target, dtype: DType, groups: int) -> Code:
    """For each row, the positions of its `count` smallest keys in order. Of equal keys the earlier comes first."""
    writer = new_kernel(target)
    rows, length, count, *addresses = (argument(writer, position) for position in range(6))
    all_keys, found, best = map(writer.pointer, addresses)
    whole = length & -_LANES
    with writer.loop(0, rows) as row:
        keys = writer.element(all_keys, dtype, length * row)
        places = writer.element(found, INT64, count * row)
        bound = writer.variable(writer.constant(np.iinfo(dtype).max, dtype))
        filled = writer.variable(writer.integer(0))
        with writer.when(length > groups - 1):
            bound.set(_first_bound(keys, dtype, length, count, groups, best))
        first = writer.variable(writer.integer(0))

        def candidates() -> Value:
            return writer.load(keys, dtype, first.get(), _LANES).binary("le", bound.get())

        with writer.while_(lambda: first.get() < length):
            # Every key after the last whole vector is a candidate.
            bits = writer.variable(writer.integer(0))
            with writer.while_(lambda: (first.get() < whole) & bits.get().binary("eq", 0)):
                bits.set(candidates().lane_bits())
                first.set(first.get() + _LANES)
            with writer.when(bits.get().binary("eq", 0)):
                bits.set((writer.integer(1) << (length - whole)) - 1)
                first.set(first.get() + _LANES)
            with writer.while_(lambda: bits.get().binary("ne", 0)):
                position = first.get() - _LANES + writer.call("llvm.cttz.i64", [bits.get(), writer.constant(1, BOOL)])
                _insert(writer.load(keys, dtype, position), position, filled, count, bound, best, places)
                bits.set(bits.get() & (bits.get() - 1))
    writer.ret(GO_ON)
    return writer.compile()


def _first_bound(keys: Value, dtype: DType, length: Value, count: Value, groups: int, least: Value) -> Value:
    """A key that `count` keys are not above: the least of each of many groups are that many different keys."""
    writer = keys.writer
    with writer.loop(0, groups, _LANES) as first:
        minima = writer.variable(writer.load(keys, dtype, first, _LANES))
        with writer.loop(first + groups, length - (_LANES - 1), groups) as start:
            minima.set(minima.get().intrinsic("smin", writer.load(keys, dtype, start, _LANES)))
        writer.store(minima.get(), least, first)
    bound = writer.variable(writer.constant(np.iinfo(dtype).min, dtype))
    with writer.loop(0, groups) as group:
        key = writer.load(least, dtype, group)
        below = writer.integer(0)
        for start in range(0, groups, _LANES):
            below += (writer.load(least, dtype, start, _LANES) < key).count()
        bound.set((below < count).select(bound.get().intrinsic("smax", key), bound.get()))
    return bound.get()


def _insert(
    key: Value, position: Value, filled: Variable, count: Value, bound: Variable, best: Value, places: Value
) -> None:
    """Once the list is full, `bound` is its last key."""
    writer = key.writer
    with writer.when((filled.get() < count) | (key < bound.get())):
        place = writer.variable(filled.get().intrinsic("smin", count - 1))

        def before() -> Value:
            return writer.load(best, key.dtype, (place.get() - 1).intrinsic("smax", 0))

        with writer.while_(lambda: (place.get() > 0) & (before() > key)):
            writer.store(before(), best, place.get())
            writer.store(writer.load(places, INT64, place.get() - 1), places, place.get())
            place.set(place.get() - 1)
        writer.store(key, best, place.get())
        writer.store(position, places, place.get())
        filled.set((filled.get() + 1).intrinsic("smin", count))
        bound.set((filled.get() < count).select(bound.get(), writer.load(best, key.dtype, count - 1)))
