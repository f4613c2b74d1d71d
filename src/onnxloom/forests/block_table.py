"""The table that scores a block of rows, with a row in each bit of a vector.

From the masks of its tests, a tree computes a mask for each bit of the number of the leaf that a row reaches. Those
are transposed into numbers, which look up the leaves' values.

In a symmetric tree each level has one test, so those masks are the bits. Any other tree is a trunk that ends in twigs,
which are subtrees of up to three levels. Let cut k be the mask of the rows that reach twig k or a later one. A branch
of the trunk lies between two twigs, and one step gives its cut from those at the ends of its span:
`cut = (test & start) | stop`. Bit b of the twig's Gray code is then the exclusive or of the cuts whose numbers end in b
zeros. Below those bits stands one for each level of a twig. Twigs are padded with empty tests to one full shape, so
they run in registers with no table of steps.
"""

from typing import NamedTuple

import numpy as np

from onnxloom.forests.mask_table import MaskTable, make_mask_table
from onnxloom.forests.paths import Levels, Paths, in_twigs, unrolled
from onnxloom.forests.records import CUT_UNIT, GROUP, STEP
from onnxloom.forests.splits import Splits
from onnxloom.forests.table import spans
from onnxloom.forests.votes import Votes
from onnxloom.values import Tensor

# A tree's twigs are padded with empty ones, to be taken 2 ** LOW_BITS leaves at a time.
LOW_BITS = 3
# Before all cuts stand an empty mask and a full one.
NO_ROWS, ALL_ROWS, FIRST_CUT = range(3)
_MOST_BITS, _MOST_SYMMETRIC_BITS, _MOST_LEVELS = 12, 16, 256
_MOST_MASK_BYTES, _MOST_LEAF_VALUES = 16 << 20, 1 << 25
# The cuts of a group share the first-level cache with its totals.
_MOST_GROUP_TREES, _GROUP_CUT_BYTES = 4, 16 << 10
_MOST_SLAB_TARGETS = 16
# In instructions: a step with its cut, a test in a twig, and a leaf in a table that registers might hold or in any.
_STEP_COST, _TEST_COST, _HELD_LEAF_COST, _LEAF_COST, _MOST_HELD_LEAVES = 13, 4, 2, 0.25, 128


class BlockKind(NamedTuple):
    """What the kernel is specialised to. Trees run in groups, and a leaf's values are added a slab at a time."""

    mask_bytes: int
    symmetric: bool
    leaf_bits: int
    twig_height: int
    group_trees: int
    slab_targets: int
    has_terms: bool

    @property
    def twigs_at_once(self) -> int:
        return 1 << LOW_BITS - self.twig_height


class BlockTable(NamedTuple):
    """`trees` has the tests of each symmetric tree, or else the number of its twigs, whose tests are in `twigs`.

    `values` is float64 [slabs of each group, trees of the group, leaves, targets of the slab].
    """

    kind: BlockKind
    masks: MaskTable
    groups: Tensor
    steps: Tensor
    trees: Tensor
    twigs: Tensor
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
    if (levels := unrolled(splits, 8 * (splits.low.size + n_trees), _MOST_LEVELS)) is None:
        return None
    masks = make_mask_table(splits, np.concatenate([nodes[nodes >= 0] for nodes in levels.nodes]), mask_bytes)
    if masks.n_masks * mask_bytes > _MOST_MASK_BYTES:
        return None
    tests = masks.of_branch * mask_bytes
    level_tests = _level_tests(levels, tests)
    if (shape := _twig_shape(levels) if level_tests is None else (level_tests.shape[1],) * 2) is None:
        return None
    twig_height, bits = shape
    size = max(min(_GROUP_CUT_BYTES // (mask_bytes << bits - twig_height), _MOST_GROUP_TREES), 1)
    paths = in_twigs(levels, twig_height)
    leaves = paths.only(paths.node < 0)
    ballots = _ballots(leaves, (leaves.start ^ leaves.start >> 1) << twig_height | leaves.turns, votes)
    slab_targets, place, groups = _grouped(ballots, n_trees, n_targets, size)
    kind = BlockKind(mask_bytes, level_tests is not None, bits, twig_height, size, slab_targets, bool(masks.terms.size))
    if (values := _leaf_values(ballots, place, groups, kind)) is None:
        return None
    if level_tests is not None:
        trees = np.zeros((groups.size * size, bits), np.uint32)
        trees[place] = level_tests
        return BlockTable(kind, masks, groups, np.zeros(0, STEP), trees, np.zeros(0, np.uint32), values)
    n_twigs, n_cuts = paths.stop[:n_trees], np.zeros(groups.size * size, np.uint32)
    n_cuts[place] = n_twigs + -n_twigs % kind.twigs_at_once
    groups["n_steps"] = n_cuts.reshape(-1, size).sum(axis=1)
    trunk, rest = paths.only(paths.cut > paths.start), paths.only((paths.cut == paths.start) & (paths.node >= 0))
    twigs, first_twig = (
        np.zeros((n_cuts.sum(), (1 << twig_height) - 1), np.uint32),
        np.cumsum(n_cuts, dtype=int) - n_cuts,
    )
    twigs[first_twig[place][rest.tree] + rest.start, (1 << rest.depth) - 1 + rest.turns] = tests[rest.node]
    steps = _steps(trunk, tests[trunk.node], n_twigs, place, n_cuts, kind)
    return BlockTable(kind, masks, groups, steps, n_cuts, twigs, values)


def _may_be_symmetric(splits: Splits) -> bool:
    """A quick look, which spares a forest of large trees the unrolling: do the children of each root test alike?"""
    roots = splits.roots[splits.roots >= 0]
    low, high = splits.low[roots], splits.high[roots]
    return bool(np.where(low < 0, high < 0, splits.threshold[low.clip(0)] == splits.threshold[high.clip(0)]).all())


def _level_tests(levels: Levels, tests: Tensor) -> Tensor | None:
    """The test of each level of each tree, if all the trees are symmetric."""
    if len(levels.forks) > _MOST_SYMMETRIC_BITS:
        return None
    by_level = np.zeros((levels.nodes[0].size, max(len(levels.forks), 1)), np.int64)
    for depth, fork in enumerate(levels.forks):
        trees, own = levels.trees[depth][fork], tests[levels.nodes[depth][fork]]
        by_level[trees, depth] = own
        if (by_level[trees, depth] != own).any() or fork.size != (levels.heights[0] > depth).sum() << depth:
            return None
    return by_level


def _twig_shape(levels: Levels) -> tuple[int, int] | None:
    """The height of twigs that costs least, and the bits of a leaf's number. Higher ones need more padding."""
    heights, trees, costs = np.concatenate(levels.heights), np.concatenate(levels.trees), {}
    for height in range(LOW_BITS + 1):
        n_twigs = np.bincount(trees[heights > height], minlength=levels.nodes[0].size) + 1
        if (bits := height + int(n_twigs.max() - 1).bit_length()) <= _MOST_BITS:
            padded = (n_twigs + -n_twigs % (1 << LOW_BITS - height)).mean()
            table = min(1 << bits, _MOST_HELD_LEAVES) * _HELD_LEAF_COST + (1 << bits) * _LEAF_COST
            costs[height, bits] = padded * (_STEP_COST + ((1 << height) - 1) * _TEST_COST) + table
    return min(costs, key=costs.__getitem__, default=None)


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


def _steps(branches: Paths, tests: Tensor, n_twigs: Tensor, place: Tensor, n_cuts: Tensor, kind: BlockKind) -> Tensor:
    """The steps of a group go by depth, so that few wait for the one before. Those that pad a tree come first."""
    by_group = n_cuts.reshape(-1, kind.group_trees).astype(np.int64)
    # Cut 0 is the full mask, and has no place of its own.
    origin = (FIRST_CUT - 1 + np.cumsum(by_group, axis=1) - by_group).reshape(-1)[place]
    n_empty, own, unit = n_cuts[place] - n_twigs + 1, origin[branches.tree], kind.mask_bytes // CUT_UNIT
    steps = np.zeros(n_empty.sum() + tests.size, STEP)
    empty, real = np.split(steps, [n_empty.sum()])
    empty["out"] = spans(origin + n_twigs, n_empty) * unit
    real["test"], real["out"] = tests, (own + branches.cut) * unit
    real["start"] = np.where(branches.start == 0, ALL_ROWS, own + branches.start) * unit
    real["stop"] = np.where(branches.stop == n_twigs[branches.tree], NO_ROWS, own + branches.stop) * unit
    group = (place // kind.group_trees).astype(np.min_scalar_type(len(by_group)))
    return steps.take(np.argsort(np.concatenate([np.repeat(group, n_empty), group[branches.tree]]), kind="stable"))
