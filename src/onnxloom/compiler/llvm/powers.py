"""Powers and remainders on vectors. Zeros, infinities and NaN come out as in C."""

import math

import numpy as np

from onnxloom.compiler.llvm.functions import (
    LN2,
    LN2_HEAD,
    LN2_TAIL,
    clamped,
    except_where,
    exp_terms,
    integer_type,
    multiply_add,
    nearest_whole,
    polynomial,
    power_of_two,
    scaled_exp,
    split_exponent,
    split_logarithm,
    split_mantissa,
    times_power_of_two,
)
from onnxloom.compiler.llvm.values import FLOAT32, FLOAT64, INT64, Value, matched

# Beyond this, the exponential of a float64 is 0 or infinite.
_EXP_REACH = 750
# The product of a smaller whole number with a float32, or with either part of a float64, is exact in float64.
_LARGEST_QUOTIENT = 2.0**23


def power(x: Value, y: Value) -> Value:
    """Within one ulp, so a result that the type can hold, such as 10 squared, is exact."""
    size = x.intrinsic("fabs")
    usual = _narrow_power(size, y) if x.dtype == FLOAT32 else _wide_power(size, y)
    at_ends = (size.binary("eq", 0) ^ (y > 0)).select(x.like(math.inf), 0)
    result = ((size > 0) & (size < math.inf)).select(usual, at_ends)
    is_whole = _is_whole(y)
    result = (x.is_nan() | y.is_nan()).select(math.nan, size.binary("eq", 1).select(1, result))
    result = (is_whole & ~_is_whole(y * 0.5)).select(result.intrinsic("copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return (x.binary("eq", 1) | y.binary("eq", 0)).select(1, result)


def _is_whole(x: Value) -> Value:
    return x.intrinsic("rint").binary("eq", x)


def _narrow_power(size: Value, y: Value) -> Value:
    """In float64, by way of logarithms to base 2, with series that are right to about 32 bits."""
    twos, excess = (part.cast(FLOAT64) for part in split_mantissa(size))
    s = excess / (excess + 2)
    ln2 = float(LN2)
    logarithm = multiply_add(s, polynomial(s * s, [2 / (2 * n + 1) / ln2 for n in range(7)]), twos)
    total = clamped(logarithm * y.cast(FLOAT64), -_EXP_REACH, _EXP_REACH)
    whole, exponent = nearest_whole(total, 1)
    near_one = polynomial(total - whole, [ln2**n / math.factorial(n) for n in range(9)])
    return (near_one * power_of_two(exponent, FLOAT64)).cast(FLOAT32)


def _wide_power(size: Value, y: Value) -> Value:
    """The logarithm and its product with `y` are each kept as a head and a tail."""
    log_head, log_tail = _long_logarithm(size)
    y_head = _head(y, 26)
    head = log_head * y_head
    tail = multiply_add(y - y_head, log_head, y * log_tail)
    tail = (head.intrinsic("fabs") < _EXP_REACH).select(tail, 0)
    head = clamped(head, -_EXP_REACH, _EXP_REACH)
    n, exponent = nearest_whole(head, float(1 / LN2))
    rest, lost = _sum_and_error(multiply_add(n, -LN2_HEAD[8], head), multiply_add(n, -LN2_TAIL[8], tail))
    near_one, rounding = _sum_and_error(rest.like(1), rest)
    small = multiply_add(rest * rest, polynomial(rest, exp_terms(FLOAT64)), multiply_add(lost, near_one, rounding))
    return times_power_of_two(near_one + small, exponent)


def _long_logarithm(x: Value) -> tuple[Value, Value]:
    """A head of 26 bits and a tail, which together are right to about 64 bits.

    log(1 + e) = 2 atanh(h) + 2 atanh(d), where h is e / (2 + e) cut so short that its cube is exact, and d is tiny.
    """
    twos, e = split_mantissa(x)
    h, e_head = _head(e / (e + 2), 17), _head(e, 36)
    d = (e - (h + h) - h * e_head - h * (e - e_head)) / multiply_add(-h, e, e + 2)
    square = h * h
    cube = square * h
    cubic = _head(cube * (2 / 3), 26)
    cubic_tail = (cube + cube - cubic * 3) * (1 / 3)
    higher = cube * square * polynomial(square, [2 / (2 * n + 5) for n in range(10)])
    total, first_error = _sum_and_error(twos * LN2_HEAD[8], h + h)
    total, second_error = _sum_and_error(total, cubic)
    tiny = multiply_add(twos, LN2_TAIL[8], first_error + second_error + cubic_tail)
    small = higher + multiply_add(d, multiply_add(d * d, 2 / 3, 2), tiny)
    head = _head(total + small, 26)
    return head, total - head + small


def _head(x: Value, bits: int) -> Value:
    """The leading bits of a float64."""
    return (x.bits_as(INT64) & -(1 << (53 - bits))).bits_as(FLOAT64)


def _sum_and_error(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, larger - total + smaller


def fractional_power(x: Value, y: Value) -> Value:
    """For a small exponent that is no integer. Its product with the exponent of x is kept exact."""
    info = np.finfo(x.dtype)
    whole = integer_type(x.dtype)
    (power, small) = split_logarithm(x)
    head = (y.bits_as(whole) & -(1 << 12)).bits_as(x.dtype)
    twos = (power * head).intrinsic("rint")
    fraction = multiply_add(power, y - head, power * head - twos)
    exponent, rest = split_exponent(multiply_add(fraction, float(LN2), small * y))
    reach = info.maxexp + 2 * info.nmant
    result = scaled_exp(exponent + clamped(twos, -reach, reach).cast(whole), rest)
    at_ends = (y > 0).select(x, 1 / x).intrinsic("fabs")
    return ((x > 0) & (x < math.inf)).select(result, ((x < 0) & (x > -math.inf)).select(math.nan, at_ends))


def integer_power(base: Value, exponent: Value) -> Value:
    """By squaring, for an unsigned exponent. It wraps."""
    writer = base.writer
    total = writer.variable(base.like(1).splat(max(base.lanes, exponent.lanes)))
    square = writer.variable(base)
    left = writer.variable(exponent)
    with writer.while_(lambda: (left.get() > 0).any()):
        total.set(total.get() * (left.get() & 1).binary("eq", 0).select(1, square.get()))
        square.set(square.get() * square.get())
        left.set(left.get() >> 1)
    return total.get()


def float_remainder(a: Value, b: Value) -> Value:
    """It has the sign of `a`, and is exact."""
    a, b = matched(a, b)
    size = a.intrinsic("fabs")
    period = b.intrinsic("fabs")
    wide_size = size.cast(FLOAT64)
    wide_period = period.cast(FLOAT64)
    quotient = wide_size / wide_period
    count = nearest_whole(quotient, 1)[0]
    head = wide_period if a.dtype == FLOAT32 else _head(wide_period, 29)
    rest = wide_size - count * head
    if a.dtype == FLOAT64:
        rest -= count * (wide_period - head)
    rest = (rest < 0).select(rest + wide_period, rest).cast(a.dtype)
    usual = (size < period).select(size, rest).intrinsic("copysign", a)
    is_usual = (quotient < _LARGEST_QUOTIENT) & (size < float(np.finfo(a.dtype).max) / 2)
    return except_where(~is_usual, usual, lambda x, y: x.binary("rem", y), a, b)
