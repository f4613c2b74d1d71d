"""Thresholds for float32 inputs that split them as the estimator splits its own."""

from collections.abc import Callable

import numpy as np

from onnxloom.values import DType, Tensor

# A number of up to so many digits comes back from float32 as it was written.
_WRITTEN_DIGITS = 6
_FAR = 1e30


def float32_thresholds(exact: Tensor, inputs_are_float32: bool, ties_go_left: bool = True) -> Tensor:
    """For float32 inputs, the largest float32 that is not above each threshold loses nothing.

    An input with more digits may lie on either side of its threshold and yet be rounded to the same float32. That
    float32 goes where it would as a short decimal, if it is one, and otherwise as a tie does.
    """
    with np.errstate(over="ignore"):
        nearest = exact.astype(np.float32)
        above = nearest > exact
        if not inputs_are_float32:
            distinct, places = np.unique(nearest, return_inverse=True)
            written = np.array([float(f"{value:.{_WRITTEN_DIGITS}g}") for value in distinct.tolist()])[places]
            above = np.where(written.astype(np.float32) == nearest, written > exact, not ties_go_left)
    return np.where(above, np.nextafter(nearest, np.float32("-inf")), nearest)


def before_scaling(scale: Callable[[Tensor], Tensor], thresholds: Tensor, dtype: DType) -> Tensor:
    """For a matrix of thresholds, the largest inputs of `dtype` that the rising function `scale` keeps within them.

    They are searched for with the function itself, since a formula for its inverse would round differently.
    """
    whole = np.dtype(f"i{dtype.itemsize}")

    def floats(ranks: Tensor) -> Tensor:
        return np.copysign(np.abs(ranks).view(dtype), ranks).astype(dtype)

    far = np.array(_FAR, dtype).view(whole)
    low, high = np.full(thresholds.shape, -far), np.full(thresholds.shape, far)
    for _ in range(8 * dtype.itemsize):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        with np.errstate(over="ignore"):
            within = scale(floats(middle)) <= thresholds
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    return np.where(np.abs(thresholds) < _FAR, floats(low), thresholds)
