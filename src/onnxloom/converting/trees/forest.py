"""A forest as its own library evaluates it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxloom.values import Tensor

Link = Literal["identity", "logistic", "softmax", "exp", "signed_square", "softplus", "step", "mean_and_variance"]


class UnreadableError(ValueError):
    """The text finishes the sentence "It cannot be written, because ..."."""


class Members(NamedTuple):
    """The values that go left, or else right. All others go the other way."""

    values: Tensor
    go_left: bool


@dataclass(frozen=True)
class Tree:
    """An entry for each node, the root first. A leaf has -1 for `left`, and `values` has a column for each target.

    A number goes left if it is at most the threshold, unless its node is in `sets`. NaN goes by `nan_left`, and so
    does the forest's blank at the nodes in `blanks`.
    """

    feature: Tensor
    threshold: Tensor
    left: Tensor
    right: Tensor
    nan_left: Tensor
    values: Tensor
    sets: Mapping[int, Members] = field(default_factory=dict)
    blanks: Tensor | None = None


@dataclass(frozen=True)
class Forest:
    """The answer is `link(base + the sum of the leaves)`. Tree `n` adds to the targets from `first_targets[n]` on.

    `rounds` says that the library makes its input float32. `blank` is a number that stands for a missing value,
    except in the features that have their own in `other_blanks`, where NaN is none. The features in `codes` may be
    fed a category's code with a fraction. `steepness` is what the library's raw scores were multiplied by.
    Without `ties_go_left`, a threshold lies just below a value of the fit.

    With linear leaves, each target is several: an intercept, and a slope for each of the features in `slopes`.
    """

    trees: list[Tree]
    first_targets: list[int]
    base: Tensor
    link: Link
    rounds: bool
    blank: float | None = None
    other_blanks: Mapping[int, float] = field(default_factory=dict)
    codes: Collection[int] = ()
    adds_in_float32: bool = False
    ties_go_left: bool = True
    steepness: float = 1.0
    slopes: Sequence[int] = ()

    def with_whole(self, features: Collection[int]) -> "Forest":
        """For `features` that are known to have no fractions."""
        return replace(self, codes=set(self.codes).difference(features))

    @property
    def category_count(self) -> int:
        return sum(len(members.values) for tree in self.trees for members in tree.sets.values())


class Branch(NamedTuple):
    """A node of a tree that is given as nested dicts."""

    feature: int
    threshold: float
    nan_left: bool
    children: tuple[Any, Any]
    members: Members | None = None
    has_blank: bool = False


def flattened(root: Any, describe: Any) -> Tree:
    """`describe` gives a node's Branch, or a leaf's values."""
    pending, nodes = [root], []
    for node in pending:
        nodes.append((described := describe(node), len(pending)))
        pending += described.children if isinstance(described, Branch) else ()
    branches = [node if isinstance(node, Branch) else Branch(0, 0.0, False, (None, None)) for node, _ in nodes]
    left = np.array([first if isinstance(node, Branch) else -1 for node, first in nodes])
    leaves = np.array([np.ravel(node) for node, _ in nodes if not isinstance(node, Branch)], np.float64)
    values = np.zeros((len(nodes), leaves.shape[1]))
    values[left < 0] = leaves

    def column(items: Iterable[Any]) -> Tensor:
        return np.array(list(items))

    return Tree(
        column(branch.feature for branch in branches),
        column(float(branch.threshold) for branch in branches),
        left,
        left + 1,
        column(branch.nan_left for branch in branches),
        values,
        {number: branch.members for number, branch in enumerate(branches) if branch.members is not None},
        column(branch.has_blank for branch in branches),
    )
