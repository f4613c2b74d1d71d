"""Places buffers in the arena. Those that are never alive together share a slot of it."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from onnxloom.compiler.formulas import Buffer, typical
from onnxloom.dims import Size


def assign_slots(
    used: Sequence[Sequence[Buffer]], loops: Sequence[range], elsewhere: Collection[Buffer]
) -> tuple[dict[Buffer, int], list[set[Size]]]:
    """A slot for each buffer that the calls use, less those `elsewhere`; and for each slot the sizes it must hold."""
    starting: defaultdict[int, list[Buffer]] = defaultdict(list)
    ending: defaultdict[int, list[Buffer]] = defaultdict(list)
    for buffer, (first, last) in _lifetimes(used, loops).items():
        if buffer not in elsewhere:
            starting[first].append(buffer)
            ending[last].append(buffer)
    slot_of: dict[Buffer, int] = {}
    sizes: list[set[Size]] = []
    largest: list[int] = []
    free_by_size: dict[int, list[int]] = {}
    for call in range(len(used)):
        for buffer in starting[call]:
            need = typical(buffer.nbytes) or 1
            if free_by_size:
                # Of the slots nearest in size, the one freed last is the likeliest to be in cache.
                nearest = min(free_by_size, key=lambda size: abs(math.log(size / need)))
                slot = free_by_size[nearest].pop()
                if not free_by_size[nearest]:
                    del free_by_size[nearest]
            else:
                slot = len(sizes)
                sizes.append(set())
                largest.append(need)
            slot_of[buffer] = slot
            largest[slot] = max(largest[slot], need)
            sizes[slot].add(buffer.nbytes)
        for buffer in ending[call]:
            slot = slot_of[buffer]
            free_by_size.setdefault(largest[slot], []).append(slot)
    return slot_of, sizes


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
