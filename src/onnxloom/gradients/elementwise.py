"""Arithmetic, one element at a time."""

import math
from collections.abc import Callable

from onnxloom.composites.values import Var, nonzero, where
from onnxloom.gradients.broadcasting import unbroadcast
from onnxloom.gradients.registry import Gradients, rule

# Each takes the gradient, the output and the input.
_UNARY: dict[str, Callable[[Var, Var, Var], Var]] = {
    "Abs": lambda g, y, x: g * x.op("Sign"),
    "Acos": lambda g, y, x: -g / (1 - x * x).op("Sqrt"),
    "Acosh": lambda g, y, x: g / (x * x - 1).op("Sqrt"),
    "Asin": lambda g, y, x: g / (1 - x * x).op("Sqrt"),
    "Asinh": lambda g, y, x: g / (x * x + 1).op("Sqrt"),
    "Atan": lambda g, y, x: g / (x * x + 1),
    "Atanh": lambda g, y, x: g / (1 - x * x),
    "Cos": lambda g, y, x: -g * x.op("Sin"),
    "Cosh": lambda g, y, x: g * x.op("Sinh"),
    "Erf": lambda g, y, x: g * (-(x * x)).op("Exp") * (2 / math.sqrt(math.pi)),
    "Exp": lambda g, y, x: g * y,
    "Expm1": lambda g, y, x: g * x.op("Exp"),
    "Identity": lambda g, y, x: g,
    "Log": lambda g, y, x: g / x,
    "Log1p": lambda g, y, x: g / (x + 1),
    "Neg": lambda g, y, x: -g,
    "Reciprocal": lambda g, y, x: -g * y * y,
    "Sin": lambda g, y, x: g * x.op("Cos"),
    "Sinh": lambda g, y, x: g * x.op("Cosh"),
    "Sqrt": lambda g, y, x: g / (y + y),
    "Tan": lambda g, y, x: g * (y * y + 1),
    "Tanh": lambda g, y, x: g * (1 - y * y),
}
for _op_type, _function in _UNARY.items():
    rule(_op_type)(_function)


@rule("Ceil", "Floor", "Round", "Sign")
def staircase(g: Var, y: Var, x: Var) -> Gradients:
    return (None,)


@rule("Cast", "CastLike")
def cast(g: Var, y: Var, x: Var, target: Var | None = None) -> Gradients:
    return g.cast_like(x), None


@rule("Add", "Sum")
def add(g: Var, y: Var, *terms: Var) -> Gradients:
    return [unbroadcast(g, term) for term in terms]


@rule("Mean")
def mean(g: Var, y: Var, *terms: Var) -> Gradients:
    return add(g / len(terms), y, *terms)


@rule("Sub")
def sub(g: Var, y: Var, a: Var, b: Var) -> Gradients:
    return unbroadcast(g, a), -unbroadcast(g, b)


@rule("Mul")
def mul(g: Var, y: Var, a: Var, b: Var) -> Gradients:
    return unbroadcast((g * b).shaped_as(y), a), unbroadcast((g * a).shaped_as(y), b)


@rule("Div")
def div(g: Var, y: Var, a: Var, b: Var) -> Gradients:
    share = (g / b).shaped_as(y)
    return unbroadcast(share, a), -unbroadcast(share * y, b)


@rule("Mod")
def mod(g: Var, y: Var, a: Var, b: Var) -> Gradients:
    return unbroadcast(g, a), unbroadcast(g * ((y - a) / b).op("Round"), b)


@rule("Pow")
def power(g: Var, y: Var, base: Var, exponent: Var) -> Gradients:
    n = exponent.cast_like(base)
    # Neither 0 ** -1 nor log(0) may turn a slope of zero into NaN.
    by_base = g * n * base.op("Pow", nonzero(n) - 1)
    by_exponent = g * y * nonzero(base).op("Log")
    return unbroadcast(by_base.shaped_as(y), base), unbroadcast(by_exponent.shaped_as(y), exponent).cast_like(exponent)


@rule("Max", "Min")
def extremum(g: Var, y: Var, *candidates: Var) -> Gradients:
    """Ties share the gradient equally."""
    winners = [candidate.equals(y).cast_like(y).shaped_as(y) for candidate in candidates]
    share = g / sum(winners[1:], winners[0])
    return [unbroadcast(share * won, candidate) for won, candidate in zip(winners, candidates, strict=True)]


@rule("Where")
def select(g: Var, y: Var, condition: Var, a: Var, b: Var) -> Gradients:
    by_a, by_b = where(condition, g, 0).shaped_as(y), where(condition, 0, g).shaped_as(y)
    return None, unbroadcast(by_a, a), unbroadcast(by_b, b)


@rule("Clip")
def clip(g: Var, y: Var, x: Var, low: Var | None = None, high: Var | None = None) -> Gradients:
    by_low = by_high = None
    if high:
        above = (x.op("Max", low) if low else x) > high
        g, by_high = where(above, 0, g), unbroadcast(where(above, g, 0), high)
    if low:
        below = x < low
        g, by_low = where(below, 0, g), unbroadcast(where(below, g, 0), low)
    return g, by_low, by_high
