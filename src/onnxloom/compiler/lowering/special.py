"""The error function, and the inverse of the normal distribution."""

import math
from collections.abc import Sequence
from decimal import Decimal
from functools import cache, reduce

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect_float, lowering, pointwise
from onnxloom.graph.model import PRIVATE

# In the variable (x - _CENTRE) / (x + _CENTRE), erfc's tail is close to a polynomial. It is subnormal past _TAIL_END.
_CENTRE, _TAIL_END, _TAIL_DEGREE = 3.75, 26.5, 22
_NEWTON_STEPS = 3


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients[-2::-1], x.like(coefficients[-1]))


@cache
def _tail_coefficients() -> tuple[float, ...]:
    def tail(t: float) -> float:
        x = _CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * float(Decimal(math.erfc(x)) * (Decimal(x) ** 2).exp())

    domain = (-1, (_TAIL_END - _CENTRE) / (_TAIL_END + _CENTRE))
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(tail), _TAIL_DEGREE, domain)
    return tuple(map(float, fitted.convert(kind=np.polynomial.Polynomial).coef))


def _scaled_erfc(x: Expr) -> Expr:
    """exp(x**2) erfc(x), for a float64 that is not negative."""
    return polynomial((x - _CENTRE) / (x + _CENTRE), _tail_coefficients()) / (1 + 2 * x)


def _erf_series(x: Expr) -> Expr:
    """Exact in float64 between -1 and 1."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)]
    return x * polynomial(x * x, terms)


def erf(x: Expr) -> Expr:
    if x.dtype == FLOAT32:
        return x.apply("erf")
    size = x.apply("abs").apply("min", _TAIL_END)
    outer = 1 - _scaled_erfc(size) * (-(size * size)).apply("exp")
    return (size < 1).select(_erf_series(x), (x < 0).select(-outer, outer))


@lowering("Erf")
def error_function(x: Operand) -> Operand:
    return x.map(erf if x.dtype.kind == "f" else lambda v: erf(v.cast(FLOAT64)).cast(x.dtype))


@lowering("Probit", domain=PRIVATE)
def probit(p: Operand) -> Operand:
    """Solves erfc(y) = twice the smaller tail by Newton's method, from Winitzki's approximation."""
    expect_float(p)
    tails = p.map(lambda v: 2 * v.cast(FLOAT64).apply("min", 1 - v.cast(FLOAT64)))

    def guess(tail: Expr) -> Expr:
        logarithm = (tail * (2 - tail)).apply("log")
        shifted = 2 / (math.pi * 0.147) + logarithm / 2
        return ((shifted * shifted - logarithm / 0.147).apply("sqrt") - shifted).apply("abs").apply("sqrt")

    def improved(y: Expr, tail: Expr) -> Expr:
        """Near the centre the equation is taken for erf, and in the tails for the logarithm of erfc."""
        scaled = _scaled_erfc(y)
        square = y * y
        central = (1 - tail - _erf_series(y)) * square.apply("exp")
        step = (tail > 0.25).select(central, (scaled.apply("log") - square - tail.apply("log")) * scaled)
        return y + step * (math.sqrt(math.pi) / 2)

    def signed(y: Expr, tail: Expr, given: Expr) -> Expr:
        size = tail.apply("eq", 0).select(math.inf, y * math.sqrt(2))
        return (given < 0.5).select(-size, size).cast(p.dtype)

    roots = tails.map(guess)
    for _ in range(_NEWTON_STEPS):
        roots = pointwise(improved, roots, tails)
    return pointwise(signed, roots, tails, p)
