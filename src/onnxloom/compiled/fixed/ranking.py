"""TopK on integer keys. Vectors skip past the keys that cannot enter the list, which are nearly all."""

from typing import Any

import numpy as np

from onnxloom.compiled.fixed.memory import Pointer, argument, inlined, pointer, tape_kernel
from onnxloom.compiled.fixed.vectors import bits_at_most, count_below, lane_minima, lowest_bit

LANES = 16


def smallest_positions(dtype: str) -> Any:
    """For each row, the positions of its `count` smallest keys in order. Of equal keys the earlier comes first."""
    key, size = np.dtype(dtype).type, np.dtype(dtype).itemsize
    highest = key(np.iinfo(key).max)

    @inlined
    def first_bound(keys: Pointer, length: int, count: int, scratch: int) -> Any:
        """A key that `count` keys are not above: the least of each lane are that many different ones."""
        if count > LANES:
            return highest
        least, bound = pointer(scratch, key), key(~highest)
        lane_minima(keys, length, scratch, LANES)
        for lane in range(LANES):
            if count_below(scratch, least[lane], LANES) < count:
                bound = max(bound, least[lane])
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
            bound, filled = first_bound(keys, whole, count, scratch) if whole else highest, 0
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
