"""The masks of a block of rows: for each distinct test in a forest, a bit for each row that goes high.

A search ranks a feature's keys among all its thresholds, which gives the mask of each threshold. Any other test is the
exclusive or of such masks, its terms. Those of a set are its boundaries. Where a feature's branches send NaN both ways,
the search takes it as high, and a branch that wants it low has the mask of NaN as its second term. If no other test
needs its first term, the result takes that one's place. Such terms stand last, and a block with no NaN skips them.
Mask 0 is empty.
"""

from typing import NamedTuple

import numpy as np

from onnxloom.forests.records import SEARCH, TERM
from onnxloom.forests.splits import Splits, boundaries_of
from onnxloom.forests.table import spans
from onnxloom.values import Tensor

LEVEL_BITS = 4
FAN_OUT = 1 << LEVEL_BITS


class MaskTable(NamedTuple):
    """`of_branch` has the number of each branch's mask. Rows with no NaN need only the first `n_plain_terms`."""

    searches: Tensor
    bounds: Tensor
    terms: Tensor
    of_branch: Tensor
    n_masks: int
    n_plain_terms: int


def make_mask_table(splits: Splits, branches: Tensor, mask_bytes: int) -> MaskTable:
    """For `branches`, among which some may repeat."""
    key, is_used = splits.threshold.dtype, np.zeros(splits.low.size, bool)
    is_used[branches] = True
    in_sets, sets = [branch for branch in splits.sets if is_used[branch]], dict[tuple[int, ...], int]()
    set_numbers = [sets.setdefault((splits.column[branch], *splits.sets[branch]), len(sets)) for branch in in_sets]
    # A plain `np.unique` would import numpy.ma, which takes as long as compiling a kernel.
    nan_high = np.flatnonzero(np.bincount(splits.column[is_used & (splits.column & 1 == 1)]))
    is_used[in_sets] = False
    plain = np.flatnonzero(is_used)
    column, set_sizes = splits.column[plain], np.array([2 * len(members) for _, *members in sets], np.int64)
    turned = np.isin(column + 1, nan_high) & (column & 1 == 0)
    column += turned
    set_columns = np.repeat(np.array([own for own, *_ in sets], np.int64), set_sizes)
    set_bounds = np.array([bound for _, *members in sets for bound in boundaries_of(members)], key)
    below_nan = np.full(turned.sum(), np.iinfo(key).max - 1, key)
    columns, bounds, numbers = _distinct(
        np.concatenate([column, column[turned], set_columns]),
        np.concatenate([splits.threshold[plain], below_nan, set_bounds]),
    )
    of_plain, of_nan, set_terms = np.split(numbers + 1, [plain.size, plain.size + below_nan.size])
    firsts, example, turned_number = np.unique(of_plain[turned], return_index=True, return_inverse=True)
    pairs = np.column_stack([firsts, of_nan[example]])
    is_needed = np.zeros(1 + bounds.size, bool)
    is_needed[np.concatenate([of_plain[~turned], of_nan, set_terms])] = True
    is_shared = is_needed[firsts]
    first_set, n_shared = 1 + bounds.size, int(is_shared.sum())
    of_set = first_set + np.arange(len(sets))
    of_pair = firsts.copy()
    of_pair[is_shared] = first_set + len(sets) + np.arange(n_shared)

    of_branch = np.zeros(splits.low.size, np.int64)
    of_branch[plain] = of_plain
    of_branch[plain[turned]] = of_pair[turned_number]
    of_branch[in_sets] = np.where(set_sizes > 0, of_set, 0)[set_numbers]
    order = np.argsort(~is_shared, kind="stable")
    sources = np.concatenate([set_terms, pairs[order].reshape(-1)])
    outs = np.concatenate([np.repeat(of_set, set_sizes), np.repeat(of_pair[order], 2)])
    terms = np.zeros(sources.size, TERM)
    terms["source"], terms["out"] = sources * mask_bytes, outs * mask_bytes
    terms["is_first"] = np.diff(outs, prepend=0) != 0
    n_masks = first_set + len(sets) + n_shared
    return MaskTable(*_searches(columns, bounds), terms, of_branch, n_masks, set_terms.size + 2 * n_shared)


def _distinct(columns: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct pairs in order, and the place of each pair among them."""
    values, ranks = np.unique(bounds, return_inverse=True)
    pairs, places = np.unique(columns * values.size + ranks, return_inverse=True)
    return pairs // values.size, values[pairs % values.size], places


def _searches(columns: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's bounds become a tree of FAN_OUT, root first. They are signed, which more processors compare."""
    column, start, count = np.unique(columns, return_index=True, return_counts=True)
    n_levels = -(-np.frexp(count)[1].astype(np.int64) // LEVEL_BITS)
    owner = np.repeat(np.arange(column.size), n_levels)
    height = -spans(1 - n_levels, n_levels)
    sizes = ((count[owner] >> LEVEL_BITS * (height + 1)) + 1) * FAN_OUT
    # An entry is the last bound below it.
    last = (spans(np.ones_like(sizes), sizes) << np.repeat(LEVEL_BITS * height, sizes)) - 1
    entry_owner, highest = np.repeat(owner, sizes), np.iinfo(bounds.dtype).max
    entries = bounds.take(start[entry_owner] + last, mode="clip")
    entries[last >= count[entry_owner]] = highest
    searches = np.zeros(column.size, SEARCH)
    searches["column"], searches["n_bounds"], searches["n_levels"] = column, count, n_levels
    level_starts, n_levels_so_far = np.cumsum(sizes) - sizes, np.cumsum(n_levels)
    searches["first_bound"], searches["first_mask"] = level_starts[n_levels_so_far - n_levels], start + 1
    searches["last_level"] = level_starts[n_levels_so_far - 1]
    # A search spoils the mask before its first, so the last one runs first.
    return searches[::-1].copy(), entries ^ bounds.dtype.type(highest // 2 + 1)
