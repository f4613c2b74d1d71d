"""Places buffers in the arena. Those that are never alive together share a slot of it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from onnxloom.compiler.formulas import Buffer, typical
from onnxloom.dims import Size, symbols_of


def assign_slots(
    used: Sequence[Sequence[Buffer]], loops: Sequence[range], elsewhere: Collection[Buffer]
) -> tuple[dict[Buffer, int], list[set[Size]]]:
    """A slot for each buffer that the calls use, less those `elsewhere`; and for each slot the sizes it must hold.

    The largest go first, so that a small buffer with a long life, such as a gradient, keeps no large slot from them.
    Each takes the first slot that is free, so a chain of layers goes back and forth in memory that is in cache.
    """
    lifetimes = {buffer: span for buffer, span in _lifetimes(used, loops).items() if buffer not in elsewhere}
    occupancy = _Occupancy(len(used))
    slot_of: dict[Buffer, int] = {}
    sizes: list[set[Size]] = []
    # Sizes that grow with the same symbols stay in order at other values than the typical ones.
    by_symbols = defaultdict[frozenset[str], int](int)
    for buffer in sorted(lifetimes, key=lambda buffer: -typical(buffer.nbytes)):
        symbols = frozenset(symbols_of(buffer.nbytes))
        free = ~occupancy.slots_in_use(*lifetimes[buffer])
        choices = free & by_symbols[symbols] or free
        slot = (choices & -choices).bit_length() - 1
        if slot == len(sizes):
            sizes.append(set())
            by_symbols[symbols] |= 1 << slot
        occupancy.take(slot, *lifetimes[buffer])
        sizes[slot].add(buffer.nbytes)
        slot_of[buffer] = slot
    return slot_of, sizes


class _Occupancy:
    """A segment tree over the calls, with a bit for each slot. Two ranges meet if one holds the other's start."""

    def __init__(self, n_calls: int) -> None:
        self._leaves = n_calls
        self._held_throughout = [0] * (2 * n_calls)
        self._taken_within = [0] * (2 * n_calls)

    def slots_in_use(self, first: int, last: int) -> int:
        slots = 0
        for node in self._above(first):
            slots |= self._held_throughout[node]
        for node in self._covering(first, last):
            slots |= self._taken_within[node]
        return slots

    def take(self, slot: int, first: int, last: int) -> None:
        for node in self._above(first):
            self._taken_within[node] |= 1 << slot
        for node in self._covering(first, last):
            self._held_throughout[node] |= 1 << slot

    def _above(self, call: int) -> Iterator[int]:
        leaf = self._leaves + call
        return (leaf >> level for level in range(leaf.bit_length()))

    def _covering(self, first: int, last: int) -> Iterator[int]:
        start, stop = self._leaves + first, self._leaves + last + 1
        while start < stop:
            if start % 2:
                yield start
            if stop % 2:
                yield stop - 1
            start, stop = (start + 1) // 2, stop // 2


def _lifetimes(used: Sequence[Sequence[Buffer]], loops: Sequence[range]) -> dict[Buffer, tuple[int, int]]:
    """The live range of each buffer, as its first and last call. What enters or leaves a loop lives through it all."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for call, buffers in enumerate(used):
        for buffer in buffers:
            first = spans[buffer][0] if buffer in spans else call
            spans[buffer] = first, call
    for loop in loops:
        for buffer in {buffer for call in loop for buffer in used[call]}:
            first, last = spans[buffer]
            if first not in loop or last not in loop:
                spans[buffer] = min(first, loop[0]), max(last, loop[-1])
    return spans
