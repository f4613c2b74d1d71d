"""GridSample as weighted look-ups, which gives the gradients of the image and of the grid."""

import functools
import itertools
import operator

import numpy as np

from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var, where

# The pixels that a position reads along one axis, each with its weight.
_Taps = list[tuple[Var, Var]]
_CUBIC = -0.75


@composite("GridSample")
def grid_sample(x: Var, grid: Var, *, align_corners: int, mode: str, padding_mode: str) -> Var:
    mode = mode.removeprefix("bi")
    if mode not in ("nearest", "linear", "cubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"the modes {mode!r} and {padding_mode!r} are not both known")
    if not x.is_real:
        raise ValueError("only floats are sampled by simpler operators")
    sizes = [x.size(axis) for axis in range(2, x.rank)]
    points = grid.widened().reshape(0, 1, -1, len(sizes))
    pixels, taps = x.reshape(0, 0, -1), []
    for axis, size in enumerate(sizes):
        coordinate, extent = points.take(-1 - axis, axis=3) + 1, size.cast_like(points)
        position = coordinate / 2 * (extent - 1) if align_corners else (coordinate * extent - 1) / 2
        # Two pixels out, every tap already reads padding. Clipping there gives an infinite coordinate finite weights.
        position = position if padding_mode == "reflection" else position.op("Clip", -3, extent + 2)
        taps.append(
            [(_inside(at, size, padding_mode, align_corners), at, share) for at, share in _taps(position, mode)]
        )
    terms = []
    for corner in itertools.product(*taps):
        indices, asked, weights = zip(*corner, strict=True)
        flat = indices[0]
        for index, size in zip(indices[1:], sizes[1:], strict=True):
            flat = flat * size + index
        read = pixels.op("GatherElements", flat.op("Expand", x.tape.vector(1, x.sizes([1]), 1)), axis=2)
        for index, wanted in zip(indices, asked, strict=True) if padding_mode == "zeros" else ():
            read = where(index.equals(wanted), read, 0)
        terms.append(read * functools.reduce(operator.mul, weights).cast_like(x))
    return functools.reduce(operator.add, terms).reshape(0, 0, grid.sizes(range(1, grid.rank - 1)))


def _taps(position: Var, mode: str) -> _Taps:
    if mode == "nearest":
        return [(position.op("Round").cast(np.int64), position.like(1))]
    low = position.op("Floor")
    index, fraction = low.cast(np.int64), position - low
    if mode == "linear":
        return [(index, 1 - fraction), (index + 1, fraction)]
    weights = _far(fraction + 1), _near(fraction), _near(1 - fraction), _far(2 - fraction)
    return [(index + step, weight) for step, weight in enumerate(weights, -1)]


def _near(distance: Var) -> Var:
    return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1


def _far(distance: Var) -> Var:
    return (distance - 1) * (distance - 2) * (distance - 2) * _CUBIC


def _inside(index: Var, size: Var, padding_mode: str, align_corners: int) -> Var:
    if padding_mode != "reflection":
        return index.op("Clip", 0, size - 1)
    period = (size * 2 - 2).op("Max", 1) if align_corners else size * 2
    index = index.op("Mod", period)
    return where(index < size, index, period - index - int(not align_corners))
