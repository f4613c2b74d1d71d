"""exp, log, the hyperbolic functions and erf on vectors, right to a few ulp. NaN and infinities come out as in NumPy.

Each polynomial is fitted to its function, so no coefficient is typed in.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache

import numpy as np

from onnxloom.compiler.llvm.values import FLOAT32, INT32, INT64, Value, ValueOrNumber
from onnxloom.values import DType

LN2 = Decimal(2).ln()
# The head has few bits, so that its product with an exponent is exact even with no fused multiply-add.
LN2_HEAD = {4: round(float(LN2) * 2**12) / 2**12, 8: round(float(LN2) * 2**32) / 2**32}
LN2_TAIL = {size: float(LN2 - Decimal(head)) for size, head in LN2_HEAD.items()}
_RAISED = 64
_ERF_SEAM, _ERF_END = 0.92, 4.0


def multiply_add(a: Value, b: ValueOrNumber, c: ValueOrNumber) -> Value:
    return a.intrinsic("fmuladd", b, c)


def exp(x: Value) -> Value:
    info = np.finfo(x.dtype)
    x = clamped(x, (info.minexp - info.nmant - 2) * float(LN2), (info.maxexp + 1) * float(LN2))
    return scaled_exp(*split_exponent(x))


def exp_nonpositive(x: Value) -> Value:
    """exp(x) for an x that is not positive. The power of two is raised to where it is normal, and the rest lowered."""
    low = -(np.finfo(x.dtype).maxexp - 1 + _RAISED) * float(LN2)
    exponent, rest = split_exponent((x < low).select(low, x))
    lowered = polynomial(rest, [term * 2.0**-_RAISED for term in (1, 1, *exp_terms(x.dtype))])
    return lowered * power_of_two(exponent + _RAISED, x.dtype)


def scaled_exp(exponent: Value, rest: Value) -> Value:
    return times_power_of_two(polynomial(rest, (1, 1, *exp_terms(rest.dtype))), exponent)


def times_power_of_two(x: Value, exponent: Value) -> Value:
    """Two factors reach subnormal and infinite results, which one cannot."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def expm1(x: Value) -> Value:
    exponent, rest = split_exponent(clamped(x, -44, np.finfo(x.dtype).maxexp * float(LN2) + 0.25))
    # The whole power of two could overflow where the result does not.
    half = power_of_two(exponent - 1, x.dtype)
    small = _small_expm1(rest)
    return exponent.binary("eq", 0).select(small, multiply_add(half, small, half - 0.5) * 2).intrinsic("copysign", x)


def _small_expm1(rest: Value) -> Value:
    return multiply_add(rest * rest, polynomial(rest, exp_terms(rest.dtype)), rest)


def tanh(x: Value) -> Value:
    doubled = x.intrinsic("fabs") * 2
    exponent, rest = split_exponent((doubled > 44).select(44, doubled))
    scale = power_of_two(exponent, x.dtype)
    grown = multiply_add(scale, _small_expm1(rest), scale - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sinh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    half = _half_exp(size)
    square = size * size
    terms = economized(tuple(1 / math.factorial(2 * n + 3) for n in range(12)), 1, x.dtype)
    near_zero = multiply_add(size * square, polynomial(square, terms), size)
    return (size < 1).select(near_zero, half - 0.25 / half).intrinsic("copysign", x)


def cosh(x: Value) -> Value:
    half = _half_exp(x.intrinsic("fabs"))
    return half + 0.25 / half


def _half_exp(size: Value) -> Value:
    highest = (np.finfo(size.dtype).maxexp + 2) * float(LN2)
    exponent, rest = split_exponent((size > highest).select(highest, size))
    return scaled_exp(exponent - 1, rest)


def log(x: Value) -> Value:
    power, small = split_logarithm(x)
    size = x.dtype.itemsize
    result = multiply_add(power, LN2_HEAD[size], multiply_add(power, LN2_TAIL[size], small))
    special = x.binary("eq", 0).select(x.like(-math.inf), (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Value) -> Value:
    """What 1 + x loses in rounding is added back, times the logarithm's slope."""
    rounded = x + 1
    lost = ((rounded > 0) & (rounded < math.inf)).select((x - (rounded - 1)) / rounded, 0)
    return rounded.binary("eq", 1).select(x, log(rounded) + lost)


def log_add_exp(a: Value, b: Value) -> Value:
    """log(exp(a) + exp(b)). Equal infinities have no distance."""
    distance = a.binary("eq", b).select(0, (a - b).intrinsic("fabs"))
    return (a > b).select(a, b) + log1p(exp_nonpositive(-distance))


def asinh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    square = size * size
    return _area(size, size + square / ((square + 1).intrinsic("sqrt") + 1)).intrinsic("copysign", x)


def acosh(x: Value) -> Value:
    excess = x - 1
    return (x < 1).select(math.nan, _area(x, excess + (excess * (x + 1)).intrinsic("sqrt")))


def _area(size: Value, excess: Value) -> Value:
    """log(1 + excess). That is log(2 size) for a size that is too large to square."""
    is_large = size > 2.0**60
    return log1p(is_large.select(size, excess)) + is_large.select(size.like(float(LN2)), 0)


def atanh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    return (log1p((size + size) / (1 - size)) * 0.5).intrinsic("copysign", x)


def split_mantissa(x: Value) -> tuple[Value, Value]:
    """The whole n and the excess e in x = 2**n (1 + e), for a positive and finite x."""
    info = np.finfo(x.dtype)
    whole = integer_type(x.dtype)
    subnormal = x < float(info.smallest_normal)
    bits = subnormal.select(x * 2.0**info.nmant, x).bits_as(whole)
    # The mantissa is brought between the square roots of a half and of two.
    exponent = (bits - int(x.dtype.type(math.sqrt(0.5)).view(whole))).binary("shr", info.nmant)
    excess = (bits - exponent.binary("shl", info.nmant)).bits_as(x.dtype) - 1
    # Few processors convert vectors of int64.
    return subnormal.select(exponent - info.nmant, exponent).cast(INT32).cast(x.dtype), excess


def split_logarithm(x: Value) -> tuple[Value, Value]:
    """The whole number n and the rest r in log(x) = n log(2) + r, for a positive and finite x."""
    power, excess = split_mantissa(x)
    # log(1 + e) = 2 atanh(s) with s = e / (2 + e), and 2 s = e - s e.
    s = excess / (excess + 2)
    series = polynomial(s * s, [2 / (2 * n + 3) for n in range(4 if x.dtype == FLOAT32 else 10)]) * (s * s)
    return power, multiply_add(s, series - excess, excess)


def erf(x: Value) -> Value:
    """For float32. Far from zero, what it lacks of 1 is the fourth power of a polynomial, which needs no exp."""
    size = x.intrinsic("fabs")
    inner = multiply_add(size, polynomial(size * size, _fit(_erf_slope, 0, _ERF_SEAM**2, 5)), size)
    distance = (size > _ERF_END).select(_ERF_END, size) - _ERF_SEAM
    root = polynomial(distance, _erfc_root(_ERF_SEAM, 8))
    square = root * root
    return (size > _ERF_SEAM).select(multiply_add(-square, square, 1), inner).intrinsic("copysign", x)


def erf_plus_one(x: Value, degree: int = 10, end: float = _ERF_END) -> Value:
    """As in GELU. Near zero it needs none of erf's small digits, so one polynomial serves."""
    size = x.intrinsic("fabs")
    size = (size > end).select(end, size)
    # The root is 1 + size * slope. Its square is made without it, since the power would multiply its rounding by 4.
    slope = polynomial(size, _erfc_root(0, degree)[1:])
    square = multiply_add(size * slope, multiply_add(size, slope, 2), 1)
    return multiply_add(-square, square, 1).intrinsic("copysign", x) + 1


def rough_erf_plus_one(x: Value) -> Value:
    """Within 2e-5, for the result of a product on int16, which is off by more."""
    # That polynomial crosses zero there, so the far ends are still exactly 0 and 2.
    return erf_plus_one(x, degree=6, end=3.58)


def _erf_slope(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


@cache
def _erfc_root(start: float, degree: int) -> tuple[float, ...]:
    """By least squares on the error that each point makes in the fourth power. It is exact at the `start`."""
    distances = np.linspace(0, _ERF_END - start, 400)
    first, *roots = np.array([math.erfc(distance + float(np.float32(start))) for distance in distances]) ** 0.25
    # The far end has some weight too, so that the result there rounds to 1.
    slopes = (roots - first) / distances[1:]
    weights = np.power(roots, 3) * distances[1:] + 1e-4
    return tuple(map(float, (first, *np.polynomial.polynomial.polyfit(distances[1:], slopes, degree - 1, w=weights))))


def _exp_curve(x: float) -> float:
    return math.fsum(x**n / math.factorial(n + 2) for n in range(20))


def exp_terms(dtype: DType) -> tuple[float, ...]:
    """The coefficients of (exp(r) - 1 - r) / r**2 for |r| up to half of log(2)."""
    if dtype == FLOAT32:
        return _fit(_exp_curve, -0.35, 0.35, 4)
    # A fit made in float64 would be less exact than the series.
    return tuple(1 / math.factorial(n) for n in range(2, 14))


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> tuple[float, ...]:
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return tuple(map(float, fitted.convert(kind=np.polynomial.Polynomial).coef))


@cache
def economized(series: tuple[float, ...], end: float, dtype: DType) -> tuple[float, ...]:
    """The fewest coefficients that give a series from 0 to `end`, if it is then multiplied by its variable.

    The highest terms are traded for lower ones by way of Chebyshev's polynomials.
    """
    terms = np.array(series)
    allowed = np.finfo(dtype).eps / 8
    while True:
        basis = np.polynomial.Chebyshev.basis(len(terms) - 1, (0, end)).convert(kind=np.polynomial.Polynomial).coef
        multiple = terms[-1] / basis[-1]
        if abs(multiple) * end > allowed:
            return tuple(map(float, terms))
        terms = (terms - multiple * basis)[:-1]


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


def clamped(x: Value, low: float, high: float) -> Value:
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """The integer n and the rest r in x = n log(2) + r."""
    n, exponent = nearest_whole(x, float(1 / LN2))
    rest = multiply_add(n, -LN2_TAIL[x.dtype.itemsize], multiply_add(n, -LN2_HEAD[x.dtype.itemsize], x))
    return exponent, rest


def nearest_whole(x: Value, factor: float) -> tuple[Value, Value]:
    """The whole number nearest to a product that is not large, as a float and as an integer."""
    # Adding this rounds to a whole number, and leaves it in the low bits.
    shifter = x.dtype.type(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    whole = integer_type(x.dtype)
    shifted = multiply_add(x, factor, float(shifter))
    return shifted - float(shifter), shifted.bits_as(whole) - int(shifter.view(whole))


def except_where(rare: Value, usual: Value, function: Callable[..., Value], *arguments: Value) -> Value:
    """`usual`, but for the `rare` lanes. Those go through a function of the C library, one at a time."""
    writer, lanes = usual.writer, usual.lanes
    result = writer.variable(usual)
    with writer.when(rare.any()):
        slots = [writer.scratch(usual.dtype, lanes) for _ in arguments]
        for argument, slot in zip(arguments, slots, strict=True):
            writer.store(argument.splat(lanes), slot)
        with writer.loop(0, lanes) as lane:
            writer.store(function(*(writer.load(slot, usual.dtype, lane) for slot in slots)), slots[0], lane)
        result.set(rare.select(writer.load(slots[0], usual.dtype, 0, lanes), usual))
    return result.get()


def power_of_two(exponent: Value, dtype: DType) -> Value:
    info = np.finfo(dtype)
    return (exponent + (info.maxexp - 1)).binary("shl", info.nmant).bits_as(dtype)


def integer_type(dtype: DType) -> DType:
    return INT32 if dtype == FLOAT32 else INT64
