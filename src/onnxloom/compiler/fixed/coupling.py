"""The method of `kernels.ml.coupling`, one row at a time."""

from typing import Any

import numpy as np

from onnxloom.compiler.fixed.memory import Pointer, argument, inlined, pointer, tape_kernel


@inlined
def _fill_form(wins: Pointer, classes: int, form: Pointer) -> None:
    for one in range(classes):
        form[one * classes + one] = 0
    pair = 0
    for first in range(classes):
        for second in range(first + 1, classes):
            win, loss = wins[pair], 1 - wins[pair]
            form[first * classes + second] = form[second * classes + first] = -win * loss
            form[first * classes + first] += loss * loss
            form[second * classes + second] += win * win
            pair += 1


@inlined
def _fill_slope(form: Pointer, classes: int, p: Pointer, slope: Pointer) -> float:
    """Gives the form's value at `p`."""
    value = 0.0
    for one in range(classes):
        total = 0.0
        for other in range(classes):
            total += form[one * classes + other] * p[other]
        slope[one] = total
        value += p[one] * total
    return value


@inlined
def _descend(form: Pointer, classes: int, p: Pointer, slope: Pointer, value: float) -> None:
    for one in range(classes):
        own = form[one * classes + one]
        change = (value - slope[one]) / own
        shrink = 1 / (1 + change)
        value = (value + change * (change * own + 2 * slope[one])) * shrink * shrink
        p[one] += change
        for other in range(classes):
            slope[other] = (slope[other] + change * form[one * classes + other]) * shrink
            p[other] *= shrink


def coupling_kernel(tolerance: float) -> Any:
    @tape_kernel
    def kernel(pairs: Pointer, frame: Pointer) -> int:
        classes, scratch = argument(pairs, frame, 1), argument(pairs, frame, 4)
        slope, form = pointer(scratch, np.float64), pointer(scratch + 8 * classes, np.float64)
        for row in range(argument(pairs, frame, 0)):
            _fill_form(
                pointer(argument(pairs, frame, 2) + 4 * row * classes * (classes - 1), np.float64), classes, form
            )
            p = pointer(argument(pairs, frame, 3) + 8 * row * classes, np.float64)
            for one in range(classes):
                p[one] = 1 / classes
            for _ in range(max(100, classes)):
                value, error = _fill_slope(form, classes, p, slope), 0.0
                for one in range(classes):
                    error = max(error, abs(slope[one] - value))
                    p[one] = p[one] if value == value else value
                if not error >= tolerance / classes:
                    break
                _descend(form, classes, p, slope, value)
        return 0

    return kernel
