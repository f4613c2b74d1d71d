"""The arithmetic of splitting a loop by a factor. A size is a Python int if it is known, and otherwise a value."""

import math

from onnxloom.compiler.llvm.writer import Integer
from onnxloom.dims import Size
from onnxloom.dims.dim import terms_of


def least_factor(size: Size) -> int:
    """The number of which this formula is always a multiple."""
    return math.gcd(*(factor for _, factor in terms_of(size)))


def ceil_div(size: Integer, factor: int) -> Integer:
    if isinstance(size, int):
        return -(-size // factor)
    return (size + (factor - 1)) / factor


def split(size: Integer, factor: int) -> tuple[Integer, Integer]:
    """The largest multiple of `factor` in `size`, and the remainder."""
    if factor == 1:
        return size, 0
    remainder = size % factor if isinstance(size, int) else size.binary("rem", factor)
    return size - remainder, remainder
