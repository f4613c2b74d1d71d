"""exp, log, tanh, erf and powers on vectors, right to a few ulp. NaN and infinities come out as in NumPy.

Each polynomial is fitted to its function, so no coefficient is typed in.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache

import numpy as np

from onnxloom.compiler.llvm.values import FLOAT32, INT32, INT64, Value, ValueOrNumber
from onnxloom.values import DType

_LN2 = Decimal(2).ln()
# The head has few bits, so that its product with an exponent is exact even with no fused multiply-add.
_LN2_HEAD = {4: round(float(_LN2) * 2**12) / 2**12, 8: round(float(_LN2) * 2**32) / 2**32}
_LN2_TAIL = {size: float(_LN2 - Decimal(head)) for size, head in _LN2_HEAD.items()}
_RAISED = 64
_ERF_SEAM, _ERF_END = 0.92, 4.0


def multiply_add(a: Value, b: ValueOrNumber, c: ValueOrNumber) -> Value:
    return a.intrinsic("fmuladd", b, c)


def exp(x: Value) -> Value:
    info = np.finfo(x.dtype)
    x = _clamped(x, (info.minexp - info.nmant - 2) * float(_LN2), (info.maxexp + 1) * float(_LN2))
    return _scaled_exp(*_split_exponent(x))


def decay(x: Value) -> Value:
    """exp(x) for an x that is not positive. The power of two is raised to where it is normal, and the rest lowered."""
    low = -(np.finfo(x.dtype).maxexp - 1 + _RAISED) * float(_LN2)
    exponent, rest = _split_exponent((x < low).select(low, x))
    lowered = _polynomial(rest, [term * 2.0**-_RAISED for term in (1, 1, *_exp_terms(x.dtype))])
    return lowered * _power_of_two(exponent + _RAISED, x.dtype)


def _scaled_exp(exponent: Value, rest: Value) -> Value:
    # Two factors reach subnormal and infinite results, which one power of two cannot.
    half, near_one = exponent.binary("shr", 1), _polynomial(rest, (1, 1, *_exp_terms(rest.dtype)))
    return near_one * _power_of_two(half, rest.dtype) * _power_of_two(exponent - half, rest.dtype)


def tanh(x: Value) -> Value:
    doubled = x.intrinsic("fabs") * 2
    exponent, rest = _split_exponent((doubled > 44).select(44, doubled))
    scale = _power_of_two(exponent, x.dtype)
    grown = multiply_add(scale, multiply_add(rest * rest, _polynomial(rest, _exp_terms(x.dtype)), rest), scale - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    power, small = _split_logarithm(x)
    size = x.dtype.itemsize
    result = multiply_add(power, _LN2_HEAD[size], multiply_add(power, _LN2_TAIL[size], small))
    special = x.binary("eq", 0).select(x.like(-math.inf), (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def fractional_power(x: Value, y: Value) -> Value:
    """For a small exponent that is no integer. Its product with the exponent of x is kept exact."""
    info, whole, (power, small) = np.finfo(x.dtype), _integer_type(x.dtype), _split_logarithm(x)
    head = (y.bits_as(whole) & -(1 << 12)).bits_as(x.dtype)
    twos = (power * head).intrinsic("rint")
    fraction = multiply_add(power, y - head, power * head - twos)
    exponent, rest = _split_exponent(multiply_add(fraction, float(_LN2), small * y))
    reach = info.maxexp + 2 * info.nmant
    result = _scaled_exp(exponent + _clamped(twos, -reach, reach).cast(whole), rest)
    at_ends = (y > 0).select(x, 1 / x).intrinsic("fabs")
    return ((x > 0) & (x < math.inf)).select(result, ((x < 0) & (x > -math.inf)).select(math.nan, at_ends))


def _split_logarithm(x: Value) -> tuple[Value, Value]:
    """The whole number n and the rest r in log(x) = n log(2) + r, for a positive and finite x."""
    info, whole = np.finfo(x.dtype), _integer_type(x.dtype)
    subnormal = x < float(info.smallest_normal)
    bits = subnormal.select(x * 2.0**info.nmant, x).bits_as(whole)
    # The mantissa is brought between the square roots of a half and of two.
    exponent = (bits - int(x.dtype.type(math.sqrt(0.5)).view(whole))).binary("shr", info.nmant)
    excess = (bits - exponent.binary("shl", info.nmant)).bits_as(x.dtype) - 1
    # log(1 + e) = 2 atanh(s) with s = e / (2 + e), and 2 s = e - s e.
    s = excess / (excess + 2)
    series = _polynomial(s * s, [2 / (2 * n + 3) for n in range(4 if x.dtype == FLOAT32 else 10)]) * (s * s)
    return subnormal.select(exponent - info.nmant, exponent).cast(x.dtype), multiply_add(s, series - excess, excess)


def erf(x: Value) -> Value:
    """For float32. Far from zero, what it lacks of 1 is the fourth power of a polynomial, which needs no exp."""
    size = x.intrinsic("fabs")
    inner = multiply_add(size, _polynomial(size * size, _fit(_erf_slope, 0, _ERF_SEAM**2, 5)), size)
    distance = (size > _ERF_END).select(_ERF_END, size) - _ERF_SEAM
    return (size > _ERF_SEAM).select(_erf_from(distance, _ERF_SEAM, 8), inner).intrinsic("copysign", x)


def erf_plus_one(x: Value) -> Value:
    """As in GELU. Near zero it needs none of erf's small digits, so one polynomial serves."""
    size = x.intrinsic("fabs")
    return _erf_from((size > _ERF_END).select(_ERF_END, size), 0, 10).intrinsic("copysign", x) + 1


def _erf_from(distance: Value, start: float, degree: int) -> Value:
    root = _polynomial(distance, _erfc_root(start, degree))
    return multiply_add(-(square := root * root), square, 1)


def _erf_slope(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


@cache
def _erfc_root(start: float, degree: int) -> tuple[float, ...]:
    """By least squares on the error that each point makes in the fourth power. It is exact at the `start`."""
    distances = np.linspace(0, _ERF_END - start, 400)
    first, *roots = np.array([math.erfc(distance + float(np.float32(start))) for distance in distances]) ** 0.25
    # The far end has some weight too, so that the result there rounds to 1.
    slopes, weights = (roots - first) / distances[1:], np.power(roots, 3) * distances[1:] + 1e-4
    return tuple(map(float, (first, *np.polynomial.polynomial.polyfit(distances[1:], slopes, degree - 1, w=weights))))


def _exp_curve(x: float) -> float:
    return math.fsum(x**n / math.factorial(n + 2) for n in range(20))


def _exp_terms(dtype: DType) -> tuple[float, ...]:
    """The coefficients of (exp(r) - 1 - r) / r**2 for |r| up to half of log(2)."""
    if dtype == FLOAT32:
        return _fit(_exp_curve, -0.35, 0.35, 4)
    # A fit made in float64 would be less exact than the series.
    return tuple(1 / math.factorial(n) for n in range(2, 14))


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> tuple[float, ...]:
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return tuple(map(float, fitted.convert(kind=np.polynomial.Polynomial).coef))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


def _clamped(x: Value, low: float, high: float) -> Value:
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """The integer n and the rest r in x = n log(2) + r."""
    # Adding this rounds to a whole number, and leaves it in the low bits.
    shifter = x.dtype.type(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = multiply_add(x, float(1 / _LN2), float(shifter))
    n, whole = shifted - float(shifter), _integer_type(x.dtype)
    rest = multiply_add(n, -_LN2_TAIL[x.dtype.itemsize], multiply_add(n, -_LN2_HEAD[x.dtype.itemsize], x))
    return shifted.bits_as(whole) - int(shifter.view(whole)), rest


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    info = np.finfo(dtype)
    return (exponent + (info.maxexp - 1)).binary("shl", info.nmant).bits_as(dtype)


def _integer_type(dtype: DType) -> DType:
    return INT32 if dtype == FLOAT32 else INT64
