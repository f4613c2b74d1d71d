"""Reduces every kind of branch to two: a key above a threshold, and a key in a set.

A value's key is an unsigned integer that sorts as the value does. NaN gets the lowest key or the highest, whichever
sends it the way that the branch asks, so a feature has up to two columns of keys: 2 * feature, and one more for high.
"""

from dataclasses import dataclass

import numpy as np

from onnxloom.forests.table import Mode, TreeTable
from onnxloom.values import DType, Tensor


@dataclass(frozen=True)
class Splits:
    """A key above `threshold` leads to `high`. A branch in `sets` goes there if the key is among its members."""

    column: Tensor
    threshold: Tensor
    low: Tensor
    high: Tensor
    sets: dict[int, list[int]]
    roots: Tensor


def keys_of(values: Tensor) -> Tensor:
    unsigned = np.dtype(f"u{values.itemsize}")
    bits, sign = (values + 0).view(unsigned), unsigned.type(1 << 8 * values.itemsize - 1)
    return np.where(bits >= sign, ~bits, bits | sign)


def make_splits(table: TreeTable, dtype: DType) -> Splits:
    """For rows of `dtype`. Each takes exactly the way that a comparison in float64 gives."""
    mode = table.mode
    true_is_high = (mode != Mode.LEQ) & (mode != Mode.LT) & (mode != Mode.NEQ)
    strict = (mode == Mode.LT) | (mode == Mode.GTE)
    with np.errstate(over="ignore", under="ignore"):
        rounded = table.threshold.astype(dtype)
    threshold = keys_of(rounded) - ((rounded > table.threshold) | (strict & (rounded == table.threshold)))
    # No comparison with a NaN threshold holds.
    ends = keys_of(np.array([-np.inf, np.inf], dtype))
    undefined = np.isnan(rounded)
    threshold[undefined] = np.where(true_is_high[undefined], ends[1], ends[0] - 1)
    nan_is_high, is_set = table.missing_true == true_is_high, mode >= Mode.EQ
    low = np.where(true_is_high, table.false_child, table.true_child)
    high = np.where(true_is_high, table.true_child, table.false_child)
    splits = Splits(2 * table.feature.astype(np.int64) + (nan_is_high | is_set), threshold, low, high, {}, table.roots)
    if is_set.any():
        _collect_sets(splits, table, is_set, nan_is_high, dtype)
    return splits


def _collect_sets(splits: Splits, table: TreeTable, is_set: Tensor, has_nan: Tensor, dtype: DType) -> None:
    """A chain of tests that lead to one child, as converters write a categorical split, becomes one set."""
    values = np.concatenate([table.members, table.threshold])
    with np.errstate(over="ignore", under="ignore"):
        rounded = values.astype(dtype)
    keys, possible = keys_of(rounded).tolist(), (rounded == values).tolist()
    nan_key, starts = np.iinfo(splits.threshold.dtype).max, table.member_start.tolist()
    low, high, column = splits.low.copy(), splits.high, splits.column
    child = np.maximum(low, 0)
    continues = is_set & (low >= 0) & is_set[child] & (column[child] == column) & (high[child] == high)
    entered = np.concatenate([splits.roots, high, low[~continues]])
    # A link that is also entered from elsewhere starts a chain of its own, so that each link is read once.
    continues &= ~np.isin(low, entered) & (np.bincount(child[continues], minlength=low.size)[child] == 1)
    is_head = is_set.copy()
    is_head[low[continues]] = False
    for head in np.flatnonzero(is_head).tolist():
        members, link = set[int](), head
        while True:
            listed = table.mode[link] == Mode.MEMBER
            places = range(starts[link], starts[link + 1]) if listed else [table.members.size + link]
            members.update(keys[place] for place in places if possible[place])
            members.update([nan_key] if has_nan[link] else [])
            if not continues[link]:
                break
            link = low[link]
        splits.sets[head], splits.low[head] = sorted(members), low[link]


def boundaries_of(members: list[int]) -> list[int]:
    """Thresholds that fence in each member: a key is one if it lies above an odd number of them."""
    return [bound for member in members for bound in (member - 1, member)]
