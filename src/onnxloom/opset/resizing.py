"""The sizes that Resize gives, shared by its kernel and its shape rule."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

FINEST_EXACT_SCALE = 1024
# An integer result is first rounded to one part in this many, so that the order of its sum cannot tip a tie.
TIE_RESOLUTION = 2.0**20


def exact_ratio(scale: float) -> Fraction | None:
    """`scale` as a fraction, if float32 holds it exactly (2 or 0.25, not 0.7). Raises ValueError if it is no scale."""
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale must be positive and finite, not {scale}")
    ratio = Fraction(scale)
    return ratio if ratio.denominator <= FINEST_EXACT_SCALE else None


def scaled_size(size: int, scale: float) -> int:
    """An inexact scale is multiplied in float32, whose rounding makes 10 * 0.7 the 7 that was meant."""
    ratio = exact_ratio(scale)
    return int(np.float32(size) * np.float32(scale)) if ratio is None else math.floor(size * ratio)


def common_ratio(sizes: Sequence[int], wanted: Sequence[int], policy: str) -> Fraction:
    """The one scale that `keep_aspect_ratio_policy` applies to all the resized axes."""
    if policy not in ("not_larger", "not_smaller"):
        raise ValueError(f"{policy!r} is not a value of keep_aspect_ratio_policy")
    ratios = [Fraction(new, old) for old, new in zip(sizes, wanted, strict=True) if old]
    return (min if policy == "not_larger" else max)(ratios, default=Fraction(1))


def rounded_size(size: int, ratio: Fraction) -> int:
    return math.floor(size * ratio + Fraction(1, 2))
