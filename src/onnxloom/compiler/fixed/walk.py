"""Walks trees with no branch on the data, several walkers at a time so that their loads overlap.

An item is one row in one tree. Many rows take one tree at a time, which then stays in cache; one row takes all trees.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxloom.compiler.fixed.keys import key_function
from onnxloom.compiler.fixed.memory import Pointer, Record, bits_as, inlined, pointer, prefetch, record, registers
from onnxloom.forests.records import MAX, ONE_WEIGHT, SUM, VOTE, WALKERS

_VOTE_BYTES = VOTE.itemsize
_FETCHED_PER_ROW, _LARGEST_FETCH = 256, 512 << 10


def walk_function(real: Any) -> Callable[..., None]:
    key, key_of = key_function(real)
    key_size = np.dtype(key).itemsize

    @inlined
    def fill_keys(forest: Record, x: Pointer, first: int, rows: int, width: int, keys: Pointer) -> None:
        columns, n_columns = pointer(forest.columns, np.int64), forest.n_columns
        for row in range(rows):
            source, target = (first + row) * width, row * (n_columns + 1)
            keys[target] = 0
            for number in range(n_columns):
                keys[target + number + 1] = key_of(x[source + (columns[number] >> 1)], columns[number])

    @inlined
    def fetch_tree(forest: Record, tree: int, rows: int) -> None:
        """Many rows touch most of a tree, and reading it in order beats missing the cache on each line in turn."""
        slots = pointer(forest.slots, key)
        first, stop = np.int64(slots[2 * tree + 3]) >> forest.shift, np.int64(slots[2 * tree + 5]) >> forest.shift
        if 0 < (stop - first) * 2 * key_size < min(rows * _FETCHED_PER_ROW, _LARGEST_FETCH):
            for line in range(2 * key_size * first, 2 * key_size * stop, 64):
                prefetch(forest.slots + line)

    @inlined
    def descend(forest: Record, keys: int, count: int, walking: Pointer, at: Pointer, row_of: Pointer) -> None:
        """Moves `at[item]` to a leaf for the first `count` items. Item `count` is a spare, which fills a last group."""
        slots, shift, steps = pointer(forest.slots, key), forest.shift, forest.first_steps
        mask, spare = (1 << shift) - 1, count
        slot, row_keys = registers(WALKERS), registers(WALKERS)
        at[spare], row_of[spare] = 0, 0
        while count:
            for walker in range(WALKERS):
                walking[count + walker] = spare
            kept = 0
            for group in range(0, count, WALKERS):
                for walker in range(WALKERS):
                    item = walking[group + walker]
                    slot[walker], row_keys[walker] = at[item], keys + row_of[item]
                for _ in range(steps):
                    for walker in range(WALKERS):
                        link = np.int64(slots[2 * slot[walker] + 1])
                        above = pointer(row_keys[walker], key)[link & mask] > slots[2 * slot[walker]]
                        slot[walker] = (link >> shift) + above
                for walker in range(WALKERS):
                    item = walking[group + walker]
                    at[item], walking[kept] = slot[walker], item
                    kept += np.int64(slots[2 * slot[walker] + 1]) & mask != 0
            count, steps = kept, forest.later_steps

    @inlined
    def tally(forest: Record, at: Pointer, n_trees: int, rows: int, scores: Pointer) -> None:
        slots, kind, n_targets = pointer(forest.slots, key), forest.tally, forest.n_targets
        if kind == ONE_WEIGHT:
            for row in range(rows):
                total = scores[row]
                for tree in range(n_trees):
                    total += bits_as(slots[2 * np.int64(at[tree * rows + row])], real)
                scores[row] = total
            return
        for tree in range(n_trees):
            for row in range(rows):
                address = forest.votes + _VOTE_BYTES * np.int64(slots[2 * np.int64(at[tree * rows + row])])
                while True:
                    vote = record(address, VOTE)
                    cell, weight = row * n_targets + vote.target, vote.weight
                    if kind == SUM:
                        scores[cell] += weight
                    elif weight == weight and not (scores[cell] >= weight if kind == MAX else scores[cell] <= weight):
                        scores[cell] = weight
                    if vote.is_last:
                        break
                    address += _VOTE_BYTES

    @inlined
    def walk(forest: Record, x: Pointer, first: int, stop: int, width: int, scores: int, scratch: int) -> None:
        row_bytes, n_targets, n_items = (forest.n_columns + 1) * key_size, forest.n_targets, forest.walk_items
        lists, list_bytes = scratch + forest.walk_rows * row_bytes, 4 * (n_items + 2 * WALKERS)
        walking, at = pointer(lists, np.uint32), pointer(lists + list_bytes, np.uint32)
        row_of, summed = pointer(lists + 2 * list_bytes, np.uint32), forest.tally <= SUM
        # A range with a variable step could raise.
        for number in range(-((first - stop) // forest.walk_rows)):
            start = first + number * forest.walk_rows
            rows, block = min(forest.walk_rows, stop - start), pointer(scores + 8 * start * n_targets, np.float64)
            fill_keys(forest, x, start, rows, width, pointer(scratch, key))
            # For a minimum or maximum, NaN marks a target with no vote so far.
            for cell in range(rows * n_targets):
                block[cell] = 0 if summed else np.nan
            together = n_items // rows
            for group in range(-(-forest.n_trees // together)):
                first_tree = group * together
                n_trees = min(together, forest.n_trees - first_tree)
                if rows == 1:
                    for item in range(n_trees):
                        walking[item], at[item], row_of[item] = item, 1 + first_tree + item, 0
                else:
                    for tree in range(n_trees):
                        for row in range(rows):
                            item = tree * rows + row
                            walking[item], at[item], row_of[item] = item, 1 + first_tree + tree, row * row_bytes
                if n_trees == 1 and first_tree + 1 < forest.n_trees:
                    fetch_tree(forest, first_tree, rows)
                descend(forest, scratch, n_trees * rows, walking, at, row_of)
                tally(forest, at, n_trees, rows, block)
            for cell in range(0 if summed else rows * n_targets):
                if block[cell] != block[cell]:
                    block[cell] = 0

    return walk
