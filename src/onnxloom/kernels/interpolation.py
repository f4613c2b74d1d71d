"""Reading an image between its pixels."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from onnxloom.kernels.operands import zero_of
from onnxloom.values import Tensor

# The pixels that a position reads along one axis, each with its weight. An index of -1 reads zero.
Taps: TypeAlias = list[tuple[Tensor, Tensor]]

_FARTHEST = 2.0**62


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    d = np.abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    return np.where(d <= 1, near, np.where(d >= 2, 0, a * (d - 1) * (d - 2) * (d - 2)))


def as_index(position: Tensor) -> Tensor:
    """Whole numbers as integers. NaN and the infinities land far outside any image."""
    return np.fmin(np.fmax(position, -_FARTHEST), _FARTHEST).astype(np.int64)


def linear_taps(position: Tensor) -> Taps:
    low = np.floor(position)
    index, fraction = as_index(low), position - low
    return [(index, 1 - fraction), (index + 1, fraction)]


def zero_outside(index: Tensor, size: int) -> Tensor:
    return np.where((index >= 0) & (index < size), index, -1)


class Pixels:
    """A batch of images as a table with a row of channels for each pixel, and a last row of zeros."""

    def __init__(self, x: Tensor) -> None:
        self._sizes = x.shape[2:]
        rows = len(x) * math.prod(self._sizes)
        self._table = np.full((rows + 1, x.shape[1]), zero_of(x.dtype), x.dtype)
        self._table[:rows].reshape(len(x), *self._sizes, x.shape[1])[...] = np.moveaxis(x, 1, -1)

    def at(self, image: Tensor, indices: Sequence[Tensor]) -> Tensor:
        """The channels, on a new last axis, at indices that broadcast together."""
        row, outside = image, np.asarray(False)
        for index, size in zip(indices, self._sizes, strict=True):
            row, outside = row * size + index, outside | (index < 0)
        return self._table.take(np.where(outside, -1, row), axis=0)

    def terms(self, image: Tensor, taps: Sequence[Taps]) -> Iterator[Tensor]:
        """The weighted values of each corner of the neighbourhood."""
        for corner in itertools.product(*taps):
            indices, weights = zip(*corner, strict=True)
            yield self.at(image, indices) * functools.reduce(np.multiply, weights)[..., None]

    def interpolate(self, image: Tensor, taps: Sequence[Taps]) -> Tensor:
        terms = self.terms(image, taps)
        total = next(terms)
        for term in terms:
            total += term
        return total
