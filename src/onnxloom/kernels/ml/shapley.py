"""The Shapley values of a forest, a leaf at a time. `forests.shapley_plan` has the method."""

from collections.abc import Iterator

import numpy as np

from onnxloom.forests.shapley_plan import TABLED_SLOTS, Patterns, numbers_of, shares, signed, table_of
from onnxloom.forests.splits import keys_of
from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.registry import kernel
from onnxloom.values import Tensor


@kernel("ForestShapley", domain=PRIVATE)
def forest_shapley(
    background: Tensor, plan: Tensor, tables: Tensor | None = None, x: Tensor | None = None, *, patterns: str
) -> Tensor:
    """The values [rows, cells] of `x`. Without `x`, it gives the `tables` that those need."""
    if not isinstance(patterns, Patterns):
        raise ValueError("only an Explainer can make it")
    numbers, leaves = numbers_of(plan), table_of(plan, "leaves")
    if x is None or tables is None:
        made = np.zeros((numbers["n_entries"], TABLED_SLOTS), np.float32)
        for leaf, theirs in zip(leaves[: numbers["n_tabled"]], _patterns(plan, background), strict=False):
            every = np.arange(1 << int(leaf["n_slots"]), dtype=np.uint64)
            made[leaf["entry"] :][: every.size, : leaf["n_slots"]] = _entries(every, theirs, leaf["n_slots"])
        return made
    values, players, votes = np.zeros((len(x), numbers["n_cells"])), table_of(plan, "players"), table_of(plan, "votes")
    for number, (leaf, both) in enumerate(zip(leaves, _patterns(plan, np.concatenate([x, background])), strict=True)):
        own, n_slots = both[: len(x)], leaf["n_slots"]
        is_tabled = number < numbers["n_tabled"]
        entries = tables[leaf["entry"] + own, :n_slots] if is_tabled else _entries(own, both[len(x) :], n_slots)
        for weight, cell in votes[leaf["first_vote"] : leaf["stop_vote"]]:
            values[:, cell + players[leaf["players"] :][:n_slots]] += weight * entries
    return values


def _patterns(plan: Tensor, x: Tensor) -> Iterator[Tensor]:
    """Those of the rows at each leaf in turn."""
    columns, members = table_of(plan, "columns"), table_of(plan, "members")
    values, ends = x.T[columns >> 1], np.iinfo(f"i{x.itemsize}")
    missing = np.where(columns & 1, ends.max, ends.min)[:, None]
    keys = np.where(np.isnan(values), missing, signed(keys_of(values)))
    stack = np.zeros((numbers_of(plan)["n_depths"], len(x)), np.uint64)
    stops = set(table_of(plan, "leaves")["stop_step"].tolist())
    for stop, step in enumerate(table_of(plan, "steps").tolist(), 1):
        threshold, column, _, n_members, depth, slot, leads_low = step
        high = keys[column] > threshold if n_members < 0 else np.isin(keys[column], members[threshold:][:n_members])
        stack[depth] = stack[depth - 1] | (high == leads_low).astype(np.uint64) << slot
        if stop in stops:
            yield stack[depth]


def _entries(own: Tensor, theirs: Tensor, n_slots: int) -> Tensor:
    """For each pattern of `own`, the mean share of each slot against the patterns of the background."""
    (own, places), (theirs, counts) = np.unique(own, return_inverse=True), np.unique(theirs, return_counts=True)
    weights = (own[:, None] & theirs == 0) * counts / counts.sum()
    gains, losses = np.moveaxis(shares()[np.bitwise_count(own)[:, None], np.bitwise_count(theirs)], 2, 0) * weights
    own_bits, their_bits = (side[:, None] >> np.arange(n_slots, dtype=np.uint64) & 1 for side in (own, theirs))
    return (gains @ their_bits - losses.sum(axis=1, keepdims=True) * own_bits)[places]
