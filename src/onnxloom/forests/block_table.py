"""The table that scores a block of rows, with a row in each bit of a vector.

From the masks of its tests, a tree computes a mask for each bit of the number of the leaf that a row reaches. Those
are transposed into numbers, which look up the leaves' values.

In a symmetric tree each level has one test, so those masks are the bits. In any other, let cut k be the mask of the
rows that reach leaf k or a later one. A branch lies between two leaves, and one step gives its cut from those at the
ends of its span: `cut = (test & start) | stop`. Bit b of the leaf's Gray code is then the exclusive or of the cuts
whose numbers end in b zeros.
"""

from typing import NamedTuple

import numpy as np

from onnxloom.forests.mask_table import MaskTable, make_mask_table
from onnxloom.forests.paths import Paths, unrolled
from onnxloom.forests.records import CUT_UNIT, GROUP, STEP
from onnxloom.forests.splits import Splits
from onnxloom.forests.table import spans
from onnxloom.forests.votes import Votes
from onnxloom.values import Tensor

# A tree's cuts are padded with empty ones to a multiple of this. Before them all stand an empty mask and a full one.
CUTS_AT_ONCE, NO_ROWS, ALL_ROWS, FIRST_CUT = 8, 0, 1, 2
_MOST_BITS, _MOST_SYMMETRIC_BITS, _MOST_LEVELS = 12, 16, 256
_MOST_MASK_BYTES, _MOST_LEAF_VALUES = 16 << 20, 1 << 25
# The cuts of a group share the first-level cache with its totals.
_MOST_GROUP_TREES, _GROUP_CUT_BYTES = 4, 16 << 10
_MOST_SLAB_TARGETS = 16


class BlockKind(NamedTuple):
    """What the kernel is specialised to. Trees run in groups, and a leaf's values are added a slab at a time."""

    mask_bytes: int
    symmetric: bool
    leaf_bits: int
    group_trees: int
    slab_targets: int
    has_terms: bool


class BlockTable(NamedTuple):
    """`trees` has the tests of each symmetric tree, or else the number of each tree's cuts.

    `values` is float64 [slabs of each group, trees of the group, leaves, targets of the slab].
    """

    kind: BlockKind
    masks: MaskTable
    groups: Tensor
    steps: Tensor
    trees: Tensor
    values: Tensor


class _Ballots(NamedTuple):
    """Each vote at the end of a path."""

    tree: Tensor
    leaf: Tensor
    target: Tensor
    weight: Tensor


def make_block_table(splits: Splits, votes: Votes, n_targets: int, mask_bytes: int) -> BlockTable | None:
    """Gives None if the forest is too large for the method."""
    n_trees, most_leaves = splits.roots.size, 1 << _MOST_BITS
    if splits.low.size > most_leaves * n_trees and not splits.sets and not _may_be_symmetric(splits):
        return None
    if (paths := unrolled(splits, 8 * (splits.low.size + n_trees), _MOST_LEVELS)) is None:
        return None
    branches, leaves = paths.only(paths.node >= 0), paths.only(paths.node < 0)
    masks, n_leaves = make_mask_table(splits, branches.node, mask_bytes), paths.stop[:n_trees]
    bits, tests = max(int(n_leaves.max() - 1).bit_length(), 1), masks.of_branch[branches.node] * mask_bytes
    level_tests = _level_tests(branches, leaves, tests, n_leaves, bits)
    symmetric = level_tests is not None
    if bits > (_MOST_SYMMETRIC_BITS if symmetric else _MOST_BITS) or masks.n_masks * mask_bytes > _MOST_MASK_BYTES:
        return None

    size = _MOST_GROUP_TREES if symmetric else max(min(_GROUP_CUT_BYTES // (mask_bytes << bits), _MOST_GROUP_TREES), 1)
    ballots = _ballots(leaves, leaves.turns if symmetric else leaves.start ^ leaves.start >> 1, votes)
    slab_targets, place, groups = _grouped(ballots, n_trees, n_targets, size)
    kind = BlockKind(mask_bytes, symmetric, bits, size, slab_targets, bool(masks.terms.size))
    if (values := _leaf_values(ballots, place, groups, kind)) is None:
        return None
    if level_tests is not None:
        trees = np.zeros((groups.size * size, bits), np.uint32)
        trees[place] = level_tests
        return BlockTable(kind, masks, groups, np.zeros(0, STEP), trees, values)
    n_cuts = np.zeros(groups.size * size, np.uint32)
    n_cuts[place] = n_leaves + -n_leaves % CUTS_AT_ONCE
    groups["n_steps"] = n_cuts.reshape(-1, size).sum(axis=1)
    return BlockTable(kind, masks, groups, _steps(branches, tests, n_leaves, place, n_cuts, kind), n_cuts, values)


def _may_be_symmetric(splits: Splits) -> bool:
    """A quick look, which spares a forest of large trees the unrolling: do the children of each root test alike?"""
    roots = splits.roots[splits.roots >= 0]
    low, high = splits.low[roots], splits.high[roots]
    return bool(np.where(low < 0, high < 0, splits.threshold[low.clip(0)] == splits.threshold[high.clip(0)]).all())


def _level_tests(branches: Paths, leaves: Paths, tests: Tensor, n_leaves: Tensor, bits: int) -> Tensor | None:
    """The test of each level of each tree, if all the trees are symmetric."""
    if leaves.depth.max() > bits or (n_leaves[leaves.tree] != 1 << leaves.depth).any():
        return None
    by_level = np.zeros((n_leaves.size, bits), np.int64)
    by_level[branches.tree, branches.depth] = tests
    return by_level if (by_level[branches.tree, branches.depth] == tests).all() else None


def _ballots(leaves: Paths, numbers: Tensor, votes: Votes) -> _Ballots:
    counts = np.diff(votes.starts)[~leaves.node]
    vote = spans(votes.starts[~leaves.node], counts)
    return _Ballots(
        np.repeat(leaves.tree, counts), np.repeat(numbers, counts), votes.targets[vote], votes.weights[vote]
    )


def _grouped(ballots: _Ballots, n_trees: int, n_targets: int, size: int) -> tuple[int, Tensor, Tensor]:
    """The targets in a slab, the place of each tree among those of all groups, and the groups.

    Empty trees fill the other places. The trees that vote for one target keep their order, and so a sum its bits.
    """
    target = np.zeros(n_trees, np.int64)
    target[ballots.tree] = ballots.target
    if (target[ballots.tree] != ballots.target).any():
        n_slabs, groups = -(-n_targets // _MOST_SLAB_TARGETS), np.zeros(-(-n_trees // size), GROUP)
        groups["n_slabs"] = n_slabs
        return 2 if n_targets == 2 else -(-n_targets // (4 * n_slabs)) * 4, np.arange(n_trees), groups
    counts = np.bincount(target)
    n_groups, place = -(-counts // size), np.empty(n_trees, np.int64)
    place[np.argsort(target, kind="stable")] = spans((np.cumsum(n_groups) - n_groups) * size, counts)
    groups = np.zeros(n_groups.sum(), GROUP)
    groups["first_slab"], groups["n_slabs"] = np.repeat(np.arange(counts.size), n_groups), 1
    return 1, place, groups


def _leaf_values(ballots: _Ballots, place: Tensor, groups: Tensor, kind: BlockKind) -> Tensor | None:
    n_slabs = int(groups["n_slabs"][0])
    if groups.size * n_slabs * kind.group_trees * kind.slab_targets << kind.leaf_bits > _MOST_LEAF_VALUES:
        return None
    values = np.zeros((groups.size * n_slabs, kind.group_trees, 1 << kind.leaf_bits, kind.slab_targets))
    group, member = (part[ballots.tree] for part in np.divmod(place, kind.group_trees))
    slab, lane = np.divmod(ballots.target, kind.slab_targets)
    values[group * n_slabs + slab - groups["first_slab"][group], member, ballots.leaf, lane] = ballots.weight
    return values


def _steps(branches: Paths, tests: Tensor, n_leaves: Tensor, place: Tensor, n_cuts: Tensor, kind: BlockKind) -> Tensor:
    """The steps of a group go by depth, so that few wait for the one before. Those that pad a tree come first."""
    by_group = n_cuts.reshape(-1, kind.group_trees).astype(np.int64)
    # Cut 0 is the full mask, and has no place of its own.
    origin = (FIRST_CUT - 1 + np.cumsum(by_group, axis=1) - by_group).reshape(-1)[place]
    n_empty, own, unit = n_cuts[place] - n_leaves + 1, origin[branches.tree], kind.mask_bytes // CUT_UNIT
    steps = np.zeros(n_empty.sum() + tests.size, STEP)
    empty, real = np.split(steps, [n_empty.sum()])
    empty["out"] = spans(origin + n_leaves, n_empty) * unit
    real["test"], real["out"] = tests, (own + branches.cut) * unit
    real["start"] = np.where(branches.start == 0, ALL_ROWS, own + branches.start) * unit
    real["stop"] = np.where(branches.stop == n_leaves[branches.tree], NO_ROWS, own + branches.stop) * unit
    group = (place // kind.group_trees).astype(np.min_scalar_type(len(by_group)))
    return steps.take(np.argsort(np.concatenate([np.repeat(group, n_empty), group[branches.tree]]), kind="stable"))
