"""Places stages in the arena. Those that are never alive together share a slot of it."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from onnxloom.compiler.formulas import Stage, typical
from onnxloom.dims import Size


def assign_slots(
    used: Sequence[Sequence[Stage]], loops: Sequence[range], elsewhere: Collection[Stage]
) -> tuple[dict[Stage, int], list[set[Size]]]:
    """A slot for each stage that the calls use, less those `elsewhere`; and for each slot the sizes it must hold."""
    starting: defaultdict[int, list[Stage]] = defaultdict(list)
    ending: defaultdict[int, list[Stage]] = defaultdict(list)
    for stage, (first, last) in _lifetimes(used, loops).items():
        if stage not in elsewhere:
            starting[first].append(stage)
            ending[last].append(stage)
    slot_of: dict[Stage, int] = {}
    sizes: list[set[Size]] = []
    largest: list[int] = []
    free_by_size: dict[int, list[int]] = {}
    for call in range(len(used)):
        for stage in starting[call]:
            need = typical(stage.nbytes) or 1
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
            slot_of[stage], largest[slot] = slot, max(largest[slot], need)
            sizes[slot].add(stage.nbytes)
        for slot in map(slot_of.__getitem__, ending[call]):
            free_by_size.setdefault(largest[slot], []).append(slot)
    return slot_of, sizes


def _lifetimes(used: Sequence[Sequence[Stage]], loops: Sequence[range]) -> dict[Stage, tuple[int, int]]:
    """The first and last call of each stage. What enters or leaves a loop lives through all of it."""
    spans: dict[Stage, tuple[int, int]] = {}
    for call, stages in enumerate(used):
        spans.update((stage, (spans.get(stage, (call,))[0], call)) for stage in stages)
    for loop in loops:
        for stage in {stage for call in loop for stage in used[call]}:
            first, last = spans[stage]
            if first not in loop or last not in loop:
                spans[stage] = min(first, loop[0]), max(last, loop[-1])
    return spans
