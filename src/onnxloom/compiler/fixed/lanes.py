"""Scores a block of rows with one row in each byte of a vector. `trees.lane_table` explains the method."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxloom.compiler.fixed.keys import key_function
from onnxloom.compiler.fixed.memory import Pointer, Record, inlined, pointer, record
from onnxloom.compiler.fixed.vectors import add_looked_up, blend, blend_crown, count_below
from onnxloom.forests.records import CATEGORIES_PER_BYTE, FAN_OUT, LANE_STEP, LANE_TREE, RANKS_PER_BYTE, SEARCH

_SEARCH_BYTES, _STEP_BYTES, _TREE_BYTES = SEARCH.itemsize, LANE_STEP.itemsize, LANE_TREE.itemsize


@inlined
def rows_of(step: Record, base: int) -> tuple[int, int, int, int]:
    return base + step.column, base + step.low, base + step.high, base + step.out


def lanes_function(real: Any, weight: Any, block: int, chunk: int) -> Callable[..., None]:
    """For `block` rows at a time. If `chunk` is above 1, that many leaf values are looked up by one instruction."""
    key, key_of = key_function(real)
    key_size, weight_size = np.dtype(key).itemsize, np.dtype(weight).itemsize

    @inlined
    def rank(search: Record, bounds: int, keys: Pointer, ranks: Pointer) -> None:
        for row in range(block):
            ranks[row] = 0
        level = bounds + search.first_bound * key_size
        for height in range(search.n_levels, 0, -1):
            for row in range(block):
                first = np.int64(ranks[row]) * FAN_OUT
                ranks[row] = first + count_below(level + first * key_size, keys[row], FAN_OUT)
            level += (((search.n_bounds - 1) >> 4 * height) + 1) * FAN_OUT * key_size

    @inlined
    def cut_column(ranks: Pointer, number: int, is_set: int, column: Pointer) -> None:
        if is_set:
            for row in range(block):
                bit = np.uint32((ranks[row] >> 1) - number * CATEGORIES_PER_BYTE)
                column[row] = (ranks[row] & 1) << (bit & 7) if bit < CATEGORIES_PER_BYTE else 0
        else:
            for row in range(block):
                column[row] = min(
                    max(np.int32(ranks[row] - number * RANKS_PER_BYTE), np.int32(0)), np.int32(RANKS_PER_BYTE)
                )

    @inlined
    def fill_columns(forest: Record, x: Pointer, first: int, rows: int, width: int, byte_rows: int, work: int) -> None:
        keys, ranks, column = pointer(work, key), pointer(work + block * key_size, np.int32), byte_rows + block
        values = pointer(work, real)
        for number in range(forest.n_searches):
            search = record(forest.searches + number * _SEARCH_BYTES, SEARCH)
            source = search.column
            for row in range(rows):
                values[row] = x[(first + row) * width + (source >> 1)]
            for row in range(block):
                keys[row] = key_of(values[row], source)
            rank(search, forest.bounds, keys, ranks)
            for piece in range(search.n_columns):
                cut_column(ranks, piece, search.is_set, pointer(column, np.uint8))
                column += block

    @inlined
    def add_one_by_one(totals: int, leaves: int, values: int, _n_values: int) -> None:
        for row in range(block):
            pointer(totals, np.float64)[row] += pointer(values, weight)[pointer(leaves, np.uint8)[row]]

    @inlined
    def add_by_permuting(totals: int, leaves: int, values: int, n_values: int) -> None:
        if n_values <= chunk:
            add_looked_up(totals, leaves, values, weight, 1, block)
        elif n_values <= 2 * chunk:
            add_looked_up(totals, leaves, values, weight, 2, block)
        elif n_values <= 4 * chunk:
            add_looked_up(totals, leaves, values, weight, 4, block)
        elif n_values <= 8 * chunk:
            add_looked_up(totals, leaves, values, weight, 8, block)
        else:
            add_one_by_one(totals, leaves, values, n_values)

    add_leaves = add_by_permuting if chunk > 1 else add_one_by_one

    @inlined
    def score_block(
        forest: Record, x: Pointer, first: int, rows: int, width: int, scores: Pointer, scratch: int
    ) -> None:
        n_targets, base = forest.n_targets, scratch
        totals = base + forest.n_lane_rows * block
        fill_columns(forest, x, first, rows, width, base, totals + 8 * n_targets * block)
        for row in range(block):
            pointer(base, np.uint8)[row] = 0
        for cell in range(n_targets * block):
            pointer(totals, np.float64)[cell] = 0
        steps, values = forest.steps, forest.values
        for number in range(forest.n_trees):
            tree = record(forest.trees + number * _TREE_BYTES, LANE_TREE)
            for _ in range(tree.n_crowns):
                s, steps = record(steps, LANE_STEP), steps + _STEP_BYTES
                blend_crown(rows_of(s, base), (s.threshold, s.low_threshold, s.high_threshold, s.offset), block)
            for _ in range(tree.n_steps):
                s, steps = record(steps, LANE_STEP), steps + _STEP_BYTES
                blend(rows_of(s, base), (s.mask, s.threshold, s.offset), block)
            for target in range(tree.first_target, tree.first_target + tree.n_targets):
                add_leaves(totals + 8 * target * block, base + tree.result, values, tree.n_values)
                values += tree.n_values * weight_size
        for target in range(n_targets):
            for row in range(rows):
                scores[(first + row) * n_targets + target] = pointer(totals, np.float64)[target * block + row]

    return score_block
