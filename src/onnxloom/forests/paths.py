"""Every path through a forest. A node that several paths share stands once for each."""

from typing import NamedTuple

import numpy as np

from onnxloom.forests.splits import Splits
from onnxloom.values import Tensor


class Levels(NamedTuple):
    """The nodes at each depth, their heights, and which of them are branches. Children stand in pairs, low first."""

    nodes: list[Tensor]
    heights: list[Tensor]
    trees: list[Tensor]
    forks: list[Tensor]


class Paths(NamedTuple):
    """The ends of the paths, a level after another. A tree's twigs are numbered from low to high.

    Those at or below a node go from `start` to before `stop`, and those of its high child start at `cut`. `depth`
    counts the levels above the node in its twig, and `turns` has a bit for each, set where the path went high.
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


def unrolled(splits: Splits, most_nodes: int, most_levels: int) -> Levels | None:
    """Gives None beyond either limit."""
    nodes, trees, forks = [splits.roots], [np.arange(splits.roots.size)], list[Tensor]()
    while (fork := np.flatnonzero(nodes[-1] >= 0)).size:
        if (most_nodes := most_nodes - 2 * fork.size) < 0 or len(nodes) > most_levels:
            return None
        branches = nodes[-1][fork]
        forks.append(fork)
        nodes.append(_woven(splits.low[branches], splits.high[branches]))
        trees.append(np.repeat(trees[-1][fork], 2))
    heights = [np.zeros(level.size, np.int32) for level in nodes]
    for depth, fork in reversed(list(enumerate(forks))):
        heights[depth][fork] = 1 + np.maximum(heights[depth + 1][::2], heights[depth + 1][1::2])
    return Levels(nodes, heights, trees, forks)


def in_twigs(levels: Levels, twig_height: int) -> Paths:
    """A twig is a subtree no higher than `twig_height`, whose parent is higher."""
    counts, low_counts = ([np.full(level.size, n, np.int32) for level in levels.nodes] for n in (1, 0))
    in_trunk = [heights[fork] > twig_height for heights, fork in zip(levels.heights, levels.forks, strict=False)]
    for level, fork in reversed(list(enumerate(levels.forks))):
        low_counts[level][fork] = low = counts[level + 1][::2] * in_trunk[level]
        counts[level][fork] = low + counts[level + 1][1::2]
    depths, turns, starts = ([np.zeros(levels.nodes[0].size, np.int32)] for _ in range(3))
    for level, fork in enumerate(levels.forks):
        depth, turn, start, step = depths[-1][fork], turns[-1][fork], starts[-1][fork], ~in_trunk[level]
        depths.append(np.repeat(depth + step, 2))
        turns.append(_woven(turn, turn | step << depth))
        starts.append(_woven(start, start + low_counts[level][fork]))
    node, tree, depth, turn, start, low_count, count = map(
        np.concatenate, (levels.nodes, levels.trees, depths, turns, starts, low_counts, counts)
    )
    return Paths(node, tree, depth, turn, start, start + low_count, start + count)


def _woven(even: Tensor, odd: Tensor) -> Tensor:
    both = np.empty(2 * even.size, even.dtype)
    both[::2], both[1::2] = even, odd
    return both
