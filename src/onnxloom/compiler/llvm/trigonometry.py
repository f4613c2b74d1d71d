"""Sine, cosine, tangent and their inverses on vectors, right to a few ulp."""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import cache

from onnxloom.compiler.llvm.functions import (
    economized,
    except_where,
    integer_type,
    multiply_add,
    nearest_whole,
    polynomial,
)
from onnxloom.compiler.llvm.values import FLOAT64, Value

# For each size of float: the bits in a count of quarter turns, and the parts that a quarter turn is cut into.
_TURN_BITS = {4: 24, 8: 27}
_TURN_PARTS = {4: 2, 8: 5}


def sin(x: Value) -> Value:
    rest, quarters = _reduced(x)
    return _unless_huge(x, _negated_where(_sine(rest, quarters), _sign_bit(x)), "sin")


def cos(x: Value) -> Value:
    rest, quarters = _reduced(x)
    return _unless_huge(x, _sine(rest, quarters + 1), "cos")


def tan(x: Value) -> Value:
    rest, quarters = _reduced(x)
    (sine, cosine) = _near_zero(rest)
    is_even = (quarters & 1).binary("eq", 0)
    ratio = is_even.select(sine, -cosine) / is_even.select(cosine, sine)
    return _unless_huge(x, _negated_where(ratio, _sign_bit(x)), "tan")


def _reduced(x: Value) -> tuple[Value, Value]:
    """The rest r and the integer n in |x| = n pi / 2 + r. It is worked out in float64."""
    rest = x.intrinsic("fabs").cast(FLOAT64)
    count, quarters = nearest_whole(rest, 2 / math.pi)
    for part in _quarter_turn_parts(x.dtype.itemsize):
        rest = multiply_add(count, -part, rest)
    return rest.cast(x.dtype), quarters.cast(integer_type(x.dtype))


def _unless_huge(x: Value, usual: Value, name: str) -> Value:
    is_huge = x.intrinsic("fabs") > 2.0 ** _TURN_BITS[x.dtype.itemsize]
    return except_where(is_huge, usual, lambda angle: angle.intrinsic(name), x)


@cache
def _quarter_turn() -> Fraction:
    """By Machin's formula, to more than 200 bits."""

    def arc_tangent(inverse: int) -> Fraction:
        return sum((Fraction((-1) ** n, (2 * n + 1) * inverse ** (2 * n + 1)) for n in range(50)), Fraction())

    return 8 * arc_tangent(5) - 2 * arc_tangent(239)


@cache
def _quarter_turn_parts(itemsize: int) -> tuple[float, ...]:
    """All but the last are so short that their products with a count are exact, with no fused multiply-add."""
    left = _quarter_turn()
    parts = []
    for number in range(1, _TURN_PARTS[itemsize]):
        unit = Fraction(2, 2 ** (number * (53 - _TURN_BITS[itemsize])))
        parts.append(left // unit * unit)
        left -= parts[-1]
    return tuple(map(float, (*parts, left)))


def _sine(rest: Value, quarters: Value) -> Value:
    sine, cosine = _near_zero(rest)
    return _negated_where((quarters & 1).binary("eq", 0).select(sine, cosine), _at_sign(quarters >> 1))


def _near_zero(x: Value) -> tuple[Value, Value]:
    """The sine and the cosine within an eighth of a turn."""
    square = x * x
    end = (math.pi / 4) ** 2
    sine = _odd_series(x, square, ((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 12)), end)
    terms = economized(tuple((-1) ** n / math.factorial(2 * n) for n in range(2, 12)), end, x.dtype)
    return sine, polynomial(square, (1, -0.5, *terms))


def _odd_series(x: Value, square: Value, later_terms: Iterable[float], end: float) -> Value:
    return multiply_add(x * square, polynomial(square, economized(tuple(later_terms), end, x.dtype)), x)


def _at_sign(integer: Value) -> Value:
    return integer << (8 * integer.dtype.itemsize - 1)


def _sign_bit(x: Value) -> Value:
    return x.bits_as(integer_type(x.dtype)) & -(1 << (8 * x.dtype.itemsize - 1))


def _negated_where(x: Value, sign_bit: Value) -> Value:
    return (x.bits_as(sign_bit.dtype) ^ sign_bit).bits_as(x.dtype)


def atan(x: Value) -> Value:
    """The angle is measured from the nearest eighth of a turn."""
    size = x.intrinsic("fabs")
    seam = math.tan(math.pi / 8)
    is_steep = size > 1 / seam
    is_raised = size > seam
    rise = is_steep.select(-1, is_raised.select(size - 1, size))
    slope = rise / is_steep.select(size, is_raised.select(size + 1, 1))
    angle = _odd_series(slope, slope * slope, ((-1) ** n / (2 * n + 1) for n in range(1, 26)), seam**2)
    return _after_quarters(is_steep.select(1, is_raised.select(x.like(0.5), 0)), angle).intrinsic("copysign", x)


def asin(x: Value) -> Value:
    is_steep, angle = _small_asin(x)
    return is_steep.select(_after_quarters(x.like(1), angle * -2), angle).intrinsic("copysign", x)


def acos(x: Value) -> Value:
    is_steep, angle = _small_asin(x)
    signed = angle.intrinsic("copysign", x)
    quarters = is_steep.select((x < 0).select(x.like(2), 0), 1)
    return _after_quarters(quarters, is_steep.select(signed + signed, -signed))


def _small_asin(x: Value) -> tuple[Value, Value]:
    """Whether |x| is above a half. If so, half of acos(|x|), and otherwise asin(|x|)."""
    size = x.intrinsic("fabs")
    is_steep = size > 0.5
    square = is_steep.select((1 - size) * 0.5, size * size)
    terms = (math.comb(2 * n, n) / (4**n * (2 * n + 1)) for n in range(1, 30))
    return is_steep, _odd_series(is_steep.select(square.intrinsic("sqrt"), size), square, terms, 0.25)


def _after_quarters(quarters: Value, angle: Value) -> Value:
    """`angle` plus some quarter turns, which are a power of two or none."""
    head = float(angle.dtype.type(math.pi / 2))
    return multiply_add(quarters, head, multiply_add(quarters, float(_quarter_turn() - Fraction(head)), angle))
