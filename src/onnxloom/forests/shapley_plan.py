"""Forests, laid out for their interventional Shapley values.

The players that a leaf's path tests each have a slot. A row's *pattern* at the leaf has a bit for each slot, set if
the row fails a test of that player. Mixtures of a row and a background row reach the leaf only if their patterns share
no bit. Then each player that the background row fails gains a share of the leaf's value, and each that the row fails
loses one. A leaf with few slots is *tabled*: those shares are summed over the background once, for every pattern.
The others are *scanned* against the background for each pattern that occurs.
"""

import math
from collections.abc import Sequence
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from onnxloom.forests.paths import Levels, unrolled
from onnxloom.forests.splits import Splits, make_splits
from onnxloom.forests.table import TreeTable, spans
from onnxloom.values import DType, Tensor

# An entry of a table has a float32 for each of so many slots.
TABLED_SLOTS, MOST_SLOTS = 8, 64
MOST_TABLE_BYTES = 96 << 20
_MOST_NODES, _MOST_LEVELS = 1 << 26, 1 << 14
_CACHE_LINE = 64

# An edge of a tree, in depth-first order. A row fails it by going high if it `leads_low`, or else by going low. A set
# has `n_members` from `threshold` on, and other tests have -1. `leaf` is the next to be reached.
STEP = np.dtype(
    [
        *(("threshold", np.int64), ("column", np.uint32), ("leaf", np.uint32), ("n_members", np.int32)),
        *(("depth", np.uint16), ("slot", np.uint8), ("leads_low", np.uint8)),
    ]
)
LEAF = np.dtype(
    [(name, np.uint32) for name in ("stop_step", "depth", "n_slots", "players", "entry", "first_vote", "stop_vote")]
)
# `cell` is where the values of the vote's output start in a row of the result.
VOTE = np.dtype([("weight", np.float32), ("cell", np.uint32)])
_TABLES = {"steps": STEP, "leaves": LEAF, "votes": VOTE, "players": np.dtype(np.uint32)}
_TABLES |= {"columns": np.dtype(np.uint32), "members": np.dtype(np.int64), "shares": np.dtype(np.float32)}
_NUMBERS = ("n_tabled", "n_tabled_steps", "n_cells", "n_depths", "n_entries")
# The tabled leaves come first. Each table has its start in bytes and its length.
PLAN = np.dtype([(name, np.int64) for name in (*_NUMBERS, *_TABLES, *(f"n_{name}" for name in _TABLES))])


class Patterns(StrEnum):
    """The type of a pattern. No model file can hold a member of this class, so none can hand the kernels a plan."""

    NARROW, WIDE = "uint32", "uint64"


class Member(NamedTuple):
    """A forest whose features start at `first_feature`. `mixing` [targets, outputs] turns its scores to outputs."""

    table: TreeTable
    first_feature: int
    mixing: Tensor


class Plan(NamedTuple):
    """`memory` starts with a PLAN record. Its votes are in `unit`s, which keeps them in the range of float32."""

    memory: Tensor
    patterns: Patterns
    unit: float


class UnplannableError(Exception):
    """Its text says which limit the forest is past."""


class _Nodes(NamedTuple):
    """The children on one level, in pairs. `players` has a row for each pair, padded with -1."""

    slot: Tensor
    n_slots: Tensor
    players: Tensor


def make_plan(forests: Sequence[Member], player_of: Tensor, n_players: int, dtype: DType) -> Plan:
    """For rows of `dtype`, whose features belong to `player_of`. Raises UnplannableError."""
    splits, (vote_starts, outputs, weights) = _joined_splits(forests, dtype), _joined_votes(forests)
    if (levels := unrolled(splits, _MOST_NODES, _MOST_LEVELS)) is None:
        raise UnplannableError(f"its trees have over {_MOST_NODES:,} nodes or {_MOST_LEVELS:,} levels")
    if not np.isfinite(weights).all():
        raise UnplannableError("a leaf's value is not finite")
    slots = _slots(levels, player_of[splits.column >> 1])
    has_votes = np.append(np.diff(vote_starts) > 0, False)
    # A leaf's number of slots, and 0 for any other node. The roots are left out: one that is a leaf tests nothing.
    sizes = [
        np.repeat(level.n_slots, 2) * has_votes[np.maximum(~nodes, -1)]
        for nodes, level in zip(levels.nodes[1:], slots, strict=True)
    ]
    counts = sum((np.bincount(size, minlength=MOST_SLOTS + 1) for size in sizes), np.zeros(MOST_SLOTS + 1, int))
    table_bytes = np.cumsum(counts[1 : TABLED_SLOTS + 1] * 4 * TABLED_SLOTS << np.arange(1, TABLED_SLOTS + 1))
    most_tabled = int((table_bytes <= MOST_TABLE_BYTES).sum())
    used = np.zeros(2 * len(player_of), bool)
    used[splits.column] = True
    tests, members = _tests(splits, np.cumsum(used) - 1)
    layout = _Layout(levels, slots, tests, n_players)
    layout.add([(size > 0) & (size <= most_tabled) for size in sizes])
    n_tabled, n_tabled_steps = layout.n_leaves, layout.n_steps
    layout.add([size > most_tabled for size in sizes])
    steps, leaves, numbers, players = layout.tables()
    leaves["first_vote"], leaves["stop_vote"] = vote_starts[numbers], vote_starts[numbers + 1]
    entries = 1 << leaves["n_slots"][:n_tabled]
    leaves["entry"][:n_tabled] = np.cumsum(entries) - entries
    unit, votes = 2.0 ** math.frexp(np.abs(weights).max(initial=0) / 2)[1], np.empty(weights.size, VOTE)
    votes["weight"], votes["cell"] = weights / unit, outputs * n_players
    n_cells = n_players * forests[0].mixing.shape[1]
    tables = (steps, leaves, votes, players, np.flatnonzero(used), members, shares())
    memory = _packed((n_tabled, n_tabled_steps, n_cells, len(levels.nodes), int(entries.sum())), tables)
    return Plan(memory, Patterns.WIDE if counts[33:].any() else Patterns.NARROW, unit)


def numbers_of(memory: Tensor) -> dict[str, int]:
    return dict(zip(PLAN.names or (), memory[: PLAN.itemsize].view(np.int64).tolist(), strict=True))


def table_of(memory: Tensor, name: str) -> Tensor:
    numbers = numbers_of(memory)
    return memory[numbers[name] :][: numbers[f"n_{name}"] * _TABLES[name].itemsize].view(_TABLES[name])


@cache
def shares() -> Tensor:
    """At [q, p], the gain of each of the p players that the background row fails, and the loss of each of the q."""
    found = np.zeros((MOST_SLOTS + 1, MOST_SLOTS + 1, 2))
    for q in range(MOST_SLOTS + 1):
        for p in range(MOST_SLOTS + 1 - q):
            found[q, p] = [1 / (count * math.comb(p + q, p)) if count else 0 for count in (p, q)]
    return found


def signed(keys: Tensor) -> Tensor:
    """Keys as signed integers in the same order, which more processors can compare."""
    return (keys ^ keys.dtype.type(1 << 8 * keys.itemsize - 1)).view(f"i{keys.itemsize}")


def _joined_splits(forests: Sequence[Member], dtype: DType) -> Splits:
    parts, sets, n_branches, n_leaves = [], dict[int, list[int]](), 0, 0
    for table, first_feature, _ in forests:
        own = make_splits(table, dtype)
        links = (np.where(link < 0, link - n_leaves, link + n_branches) for link in (own.low, own.high, own.roots))
        parts.append((own.column + 2 * first_feature, own.threshold, *links))
        sets |= {n_branches + branch: members for branch, members in own.sets.items()}
        n_branches, n_leaves = n_branches + own.low.size, n_leaves + table.n_leaves
    column, threshold, low, high, roots = map(np.concatenate, zip(*parts, strict=True))
    return Splits(column, threshold, low, high, sets, roots)


def _joined_votes(forests: Sequence[Member]) -> tuple[Tensor, Tensor, Tensor]:
    """Where each leaf's votes start, and their outputs and weights."""
    cells, weights, n_leaves, n_outputs = [], [], 0, forests[0].mixing.shape[1]
    for table, _, mixing in forests:
        targets, outputs = np.nonzero(mixing)
        factors = mixing[targets, outputs] / (table.roots.size if table.aggregate == "AVERAGE" else 1)
        counts = np.bincount(targets, minlength=table.n_targets)
        taken = counts[table.vote_target]
        picked = spans((np.cumsum(counts) - counts)[table.vote_target], taken)
        cells.append(np.repeat(table.vote_leaf.astype(np.int64) + n_leaves, taken) * n_outputs + outputs[picked])
        weights.append(np.repeat(table.vote_weight, taken) * factors[picked])
        n_leaves += table.n_leaves
    distinct, places = np.unique(np.concatenate(cells), return_inverse=True)
    sums = np.bincount(places, np.concatenate(weights), distinct.size)
    leaves, outputs = np.divmod(distinct[sums != 0], n_outputs)
    return np.append(0, np.cumsum(np.bincount(leaves, minlength=n_leaves))), outputs, sums[sums != 0]


def _slots(levels: Levels, tested: Tensor) -> list[_Nodes]:
    found = list[_Nodes]()
    for nodes, fork in zip(levels.nodes, levels.forks, strict=False):
        player = tested[nodes[fork]]
        before = found[-1].n_slots[fork >> 1] if found else np.zeros(fork.size, np.int64)
        players = np.full((fork.size, -(-(before.max() + 1) // TABLED_SLOTS) * TABLED_SLOTS), -1, np.int32)
        if found:
            width = min(players.shape[1], found[-1].players.shape[1])
            players[:, :width] = found[-1].players[fork >> 1, :width]
        slot = ((players == player[:, None]) | (players < 0)).argmax(axis=1)
        if slot.max() >= MOST_SLOTS:
            raise UnplannableError(f"a path of its trees tests over {MOST_SLOTS} columns")
        players[np.arange(fork.size), slot] = player
        found.append(_Nodes(slot, np.maximum(before, slot + 1), players))
    return found


def _tests(splits: Splits, column_number: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The fields of a step that each branch decides, and the members of the sets."""
    threshold, n_members = signed(splits.threshold).astype(np.int64), np.full(splits.low.size, -1)
    members = list[int]()
    for branch, own in splits.sets.items():
        threshold[branch], n_members[branch] = len(members), len(own)
        members += own
    fields = {"threshold": threshold, "column": column_number[splits.column], "n_members": n_members}
    return fields, signed(np.array(members, splits.threshold.dtype))


class _Layout:
    """Lists the steps that lead to some of the leaves, and then those that lead to others."""

    def __init__(self, levels: Levels, slots: list[_Nodes], tests: dict[str, Tensor], n_players: int) -> None:
        self._levels, self._slots, self._tests, self._n_players = levels, slots, tests, n_players
        self.n_steps = self.n_leaves = self._n_listed = 0
        self._steps: list[dict[str, Tensor]] = []
        self._leaves: list[dict[str, Tensor]] = []
        self._players = [np.zeros(0, np.int32)]

    def add(self, wanted: list[Tensor]) -> None:
        if not any(level.any() for level in wanted):
            return
        nodes, forks = self._levels.nodes, self._levels.forks
        # The steps to a node and below it.
        counts = [np.zeros(nodes[0].size, np.int64), *(level.astype(np.int64) for level in wanted)]
        for depth, fork in reversed(list(enumerate(forks))):
            below = counts[depth + 1][::2] + counts[depth + 1][1::2]
            counts[depth][fork] = below + ((below > 0) & (depth > 0))
        places = self.n_steps + np.cumsum(counts[0]) - counts[0] - 1
        for depth, (fork, level, count) in enumerate(zip(forks, self._slots, counts[1:], strict=True), 1):
            places = np.repeat(places[fork] + 1, 2)
            places[1::2] += count[::2]
            kept, ends = np.flatnonzero(count), np.flatnonzero(wanted[depth - 1])
            self._steps.append(
                {"place": places[kept], "branch": nodes[depth - 1][fork[kept >> 1]], "slot": level.slot[kept >> 1]}
                | {"depth": np.full(kept.size, depth), "leads_low": ~kept & 1}
            )
            players = level.players[ends >> 1]
            # A spare slot adds zero. Spread over the players, those additions do not wait for one another.
            self._players.append(np.where(players < 0, np.arange(players.shape[1]) % self._n_players, players).ravel())
            self._leaves.append(
                {"stop_step": places[ends] + 1, "depth": np.full(ends.size, depth), "number": ~nodes[depth][ends]}
                | {"n_slots": level.n_slots[ends >> 1]}
                | {"players": self._n_listed + np.arange(ends.size) * players.shape[1]}
            )
            self.n_leaves, self._n_listed = self.n_leaves + ends.size, self._n_listed + players.size
        self.n_steps += int(counts[0].sum())

    def tables(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The steps, the leaves, the number that each leaf has in its forest, and the players."""
        steps, leaves = np.zeros(self.n_steps, STEP), np.zeros(self.n_leaves, LEAF)
        if not self.n_leaves:
            return steps, leaves, np.zeros(0, np.int64), self._players[0]
        step, leaf = (
            {k: np.concatenate([p[k] for p in parts]) for k in parts[0]} for parts in (self._steps, self._leaves)
        )
        order = np.empty(self.n_steps, np.int64)
        order[step.pop("place")] = np.arange(self.n_steps)
        branch = step.pop("branch")[order]
        for name, field in step.items():
            steps[name] = field[order]
        for name, field in self._tests.items():
            steps[name] = field[branch]
        order = np.argsort(leaf["stop_step"], kind="stable")
        numbers = leaf.pop("number")[order]
        for name, field in leaf.items():
            leaves[name] = field[order]
        steps["leaf"] = np.repeat(np.arange(self.n_leaves), np.diff(leaves["stop_step"], prepend=0))
        # In the order in which they are read.
        widths = -(-leaves["n_slots"].astype(np.int64) // TABLED_SLOTS)
        players = np.concatenate(self._players).reshape(-1, TABLED_SLOTS)
        players = players[spans(leaves["players"] // TABLED_SLOTS, widths)]
        leaves["players"] = (np.cumsum(widths) - widths) * TABLED_SLOTS
        return steps, leaves, numbers, players


def _packed(numbers: Sequence[int], tables: Sequence[Tensor]) -> Tensor:
    typed = [np.asarray(table, dtype).reshape(-1) for table, dtype in zip(tables, _TABLES.values(), strict=True)]
    ends = np.cumsum([size + -size % _CACHE_LINE for size in (PLAN.itemsize, *(table.nbytes for table in typed))])
    memory = np.zeros(ends[-1], np.uint8)
    memory[: PLAN.itemsize].view(np.int64)[:] = [*numbers, *ends[:-1], *(table.size for table in typed)]
    for start, table in zip(ends, typed, strict=False):
        memory[start : start + table.nbytes] = table.view(np.uint8)
    return memory
