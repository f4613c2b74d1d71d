"""Axis arithmetic shared by kernels, shape rules and gradients."""

from collections.abc import Iterable


def positive_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front. Raises ValueError if there is no such axis."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def positive_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(positive_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise ValueError(f"the axes {list(result)} repeat")
    return result
