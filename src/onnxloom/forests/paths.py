"""Every path through a forest. A node that several paths share stands once for each."""

from typing import NamedTuple

import numpy as np

from onnxloom.forests.splits import Splits
from onnxloom.values import Tensor


class Paths(NamedTuple):
    """The ends of the paths, a level after another. A tree's leaves are numbered from low to high.

    Those below a node go from `start` to before `stop`, and those below its high child start at `cut`. `turns` has a
    bit for each level above the node, set where the path went high.
    """

    node: Tensor
    tree: Tensor
    depth: Tensor
    turns: Tensor
    start: Tensor
    cut: Tensor
    stop: Tensor

    def only(self, kept: Tensor) -> "Paths":
        places = np.flatnonzero(kept)
        return Paths(*(field[places] for field in self))


def unrolled(splits: Splits, most_nodes: int, most_levels: int) -> Paths | None:
    """Gives None beyond either limit."""
    levels, forks = [splits.roots], list[Tensor]()
    while (fork := np.flatnonzero(levels[-1] >= 0)).size:
        if (most_nodes := most_nodes - 2 * fork.size) < 0 or len(levels) > most_levels:
            return None
        branches = levels[-1][fork]
        forks.append(fork)
        levels.append(_woven(splits.low[branches], splits.high[branches]))
    counts, low_counts = ([np.ones(level.size, np.int32) for level in levels] for _ in range(2))
    for depth, fork in reversed(list(enumerate(forks))):
        low_counts[depth][fork] = low = counts[depth + 1][::2]
        counts[depth][fork] = low + counts[depth + 1][1::2]
    zeros = np.zeros(splits.roots.size, np.int32)
    trees, turns, starts = [np.arange(zeros.size)], [zeros], [zeros]
    for depth, fork in enumerate(forks):
        trees.append(np.repeat(trees[-1][fork], 2))
        turns.append(_woven(turns[-1][fork], turns[-1][fork] | np.int32(1) << np.int32(depth)))
        starts.append(_woven(starts[-1][fork], starts[-1][fork] + low_counts[depth][fork]))
    node, tree, turn, start, low_count, count = map(np.concatenate, (levels, trees, turns, starts, low_counts, counts))
    depths = np.repeat(np.arange(len(levels)), [level.size for level in levels])
    return Paths(node, tree, depths, turn, start, start + low_count, start + count)


def _woven(even: Tensor, odd: Tensor) -> Tensor:
    both = np.empty(2 * even.size, even.dtype)
    both[::2], both[1::2] = even, odd
    return both
