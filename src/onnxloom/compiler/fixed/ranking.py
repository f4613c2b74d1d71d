"""TopK on integer keys. Vectors skip past the keys that cannot enter the list, which are nearly all."""

from typing import Any

import numpy as np

from onnxloom.compiler.fixed.memory import Pointer, argument, inlined, pointer, tape_kernel
from onnxloom.compiler.fixed.vectors import bits_at_most, count_below, lane_minima, lowest_bit
from onnxloom.forests.records import MOST_GROUPS

LANES = 16


def smallest_positions(dtype: str) -> Any:
    """For each row, the positions of its `count` smallest keys in order. Of equal keys the earlier comes first."""
    key, size = np.dtype(dtype).type, np.dtype(dtype).itemsize
    highest = key(np.iinfo(key).max)

    @inlined
    def first_bound(start: int, length: int, count: int, scratch: int) -> Any:
        """A key that `count` keys are not above: the least of each of many groups are that many different keys."""
        groups = LANES if count <= 6 else 4 * LANES if count <= 48 else MOST_GROUPS
        if length < groups:
            return highest
        least, bound = pointer(scratch, key), key(~highest)
        for first in range(0, groups, LANES):
            lane_minima(
                pointer(start + first * size, key), length - first - LANES + 1, groups, scratch + first * size, LANES
            )
        for group in range(groups):
            below = 0
            for first in range(0, groups, LANES):
                below += count_below(scratch + first * size, least[group], LANES)
            bound = max(bound, least[group]) if below < count else bound
        return bound

    @inlined
    def insert(value: Any, position: int, filled: int, count: int, best: Pointer, places: Pointer) -> int:
        place = filled
        if filled == count:
            if value >= best[count - 1]:
                return filled
            place -= 1
        while place and best[place - 1] > value:
            best[place], places[place] = best[place - 1], places[place - 1]
            place -= 1
        best[place], places[place] = value, position
        return min(filled + 1, count)

    @tape_kernel
    def kernel(pairs: Pointer, frame: Pointer) -> int:
        length, count, scratch = argument(pairs, frame, 1), argument(pairs, frame, 2), argument(pairs, frame, 5)
        best, whole = pointer(scratch, key), length - length % LANES
        for row in range(argument(pairs, frame, 0)):
            start = argument(pairs, frame, 3) + row * length * size
            keys, places = pointer(start, key), pointer(argument(pairs, frame, 4) + 8 * row * count, np.int64)
            bound, filled = first_bound(start, length, count, scratch), 0
            for first in range(0, whole, LANES):
                bits = bits_at_most(start + first * size, bound, LANES)
                while bits:
                    position, bits = first + lowest_bit(bits), bits & (bits - 1)
                    filled = insert(keys[position], position, filled, count, best, places)
                    bound = best[count - 1] if filled == count else bound
            for position in range(whole, length):
                filled = insert(keys[position], position, filled, count, best, places)
        return 0

    return kernel
