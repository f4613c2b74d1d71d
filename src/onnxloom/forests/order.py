"""The structure of a forest, given as the [2, branches] array of its children. A negative child is a leaf."""

import numpy as np

from onnxloom.values import Tensor

_MOST_COPIED_BRANCHES = 1 << 24


def levels_of(children: Tensor) -> list[Tensor]:
    """All the branches in groups, each after those of its parents. Raises ValueError on a cycle."""
    count = children.shape[1]
    waiting = np.bincount(children[children >= 0], minlength=count)
    place = np.empty(count, np.intp)
    levels = []
    level = np.flatnonzero(waiting == 0)
    while level.size:
        levels.append(level)
        below = children.take(level, axis=1).reshape(-1)
        below = below[below >= 0]
        np.subtract.at(waiting, below, 1)
        ready = below[waiting[below] == 0]
        # A child of two parents on this level is listed twice: keep the last.
        place[ready] = positions = np.arange(ready.size)
        level = ready[place[ready] == positions]
    if waiting.any():
        raise ValueError("its trees have a cycle: a node is its own ancestor")
    return levels


def heights_of(children: Tensor, levels: list[Tensor]) -> Tensor:
    # The spare last entry is the height of every leaf.
    height = np.zeros(children.shape[1] + 1, np.int32)
    for level in reversed(levels):
        height[level] = 1 + height[np.maximum(children.take(level, axis=1), -1)].max(axis=0)
    return height[:-1]


def sole_owners(children: Tensor, roots: Tensor, levels: list[Tensor]) -> Tensor | None:
    """The tree of each branch, or None if some branch belongs to no tree or to several."""
    owner = np.full(children.shape[1] + 1, -1, np.int32)
    trees = np.flatnonzero(roots >= 0)
    owner[roots[trees]] = trees
    for level in levels:
        owner[np.maximum(children.take(level, axis=1), -1)] = owner[level]
    agreed = ((children < 0) | (owner[np.maximum(children, -1)] == owner[:-1])).all()
    return owner[:-1] if agreed and (owner[:-1] >= 0).all() and (owner[roots[trees]] == trees).all() else None


def separate_trees(children: Tensor, roots: Tensor, levels: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives each tree its own copy of the branches that it reaches.

    Returns the original and the tree of each copy, then the new children and roots.
    """
    count = children.shape[1]
    level_of = np.empty(count, np.intp)
    for depth, level in enumerate(levels):
        level_of[level] = depth
    # A copy's key is tree * count + branch. It waits at its branch's level until all its parents are done.
    waiting: list[list[Tensor]] = [[np.empty(0, np.int64)] for _ in levels]

    def reach(trees: Tensor, branches: Tensor) -> None:
        keys, depths = (trees * count + branches)[branches >= 0], level_of[branches[branches >= 0]]
        for depth in np.unique(depths):
            waiting[depth].append(keys[depths == depth])

    reach(np.arange(roots.size), roots)
    copies, total = [], 0
    for found in waiting:
        copies.append(keys := np.unique(np.concatenate(found)))
        if (total := total + keys.size) > count + _MOST_COPIED_BRANCHES:
            raise ValueError(f"its trees share nodes that amount to over {_MOST_COPIED_BRANCHES:,} more")
        reach(keys // count, children[:, keys % count])
    keys = np.sort(np.concatenate(copies))
    tree, original = np.divmod(keys, count)

    def renumbered(trees: Tensor, branches: Tensor) -> Tensor:
        return np.where(branches < 0, branches, np.searchsorted(keys, trees * count + branches))

    return original, tree, renumbered(tree, children[:, original]), renumbered(np.arange(roots.size), roots)
