"""Pow, for every pair of types. A small constant exponent needs no logarithm."""

import math

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr
from onnxloom.compiler.lowering.casts import converted
from onnxloom.compiler.lowering.elementwise import FLOAT64, binary_lowering
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect_kind, pointwise

# A longer product would be off by more than a few ulp. One of float32 is therefore taken in float64.
_HIGHEST_PRODUCT, _HIGHEST_WIDE_PRODUCT = 4, 64
_HIGHEST_FRACTION = 4


@binary_lowering("Pow")
def power(base: Operand, exponent: Operand) -> Operand:
    expect_kind(base, "fiu")
    if base.dtype.kind == "f":
        return pointwise(_float_power, base, exponent)
    return pointwise(_integer_power if exponent.dtype.kind in "iu" else _general_power, base, exponent)


def _float_power(base: Expr, exponent: Expr) -> Expr:
    number = exponent.number
    if number is None or not math.isfinite(number) or number == 0:
        return _general_power(base, exponent)
    if number % 1 == 0 and abs(number) <= _HIGHEST_PRODUCT:
        return _product(base if number > 0 else 1 / base, int(abs(number)))
    if number % 1 == 0 and abs(number) <= _HIGHEST_WIDE_PRODUCT and base.dtype == FLOAT32:
        wide = base.cast(FLOAT64)
        return _product(wide if number > 0 else 1 / wide, int(abs(number))).cast(FLOAT32)
    if number == 0.5:
        # Unlike a root, a power takes no sign from minus infinity or from minus zero.
        return base.apply("eq", -math.inf).select(math.inf, base + 0).apply("sqrt")
    if abs(number) < _HIGHEST_FRACTION and float(base.dtype.type(number)) == number:
        return base.apply("fractional_power", number)
    return _general_power(base, exponent)


def _product(factor: Expr, count: int) -> Expr:
    if count == 1:
        return factor
    root = _product(factor, count // 2)
    return root * root * factor if count % 2 else root * root


def _general_power(base: Expr, exponent: Expr) -> Expr:
    exponent = exponent if exponent.dtype.kind in "iu" or exponent.dtype == FLOAT64 else exponent.cast(FLOAT32)
    wide = np.promote_types(base.dtype, exponent.dtype)
    return converted(base.cast(wide).apply("power", exponent.cast(wide)), base.dtype)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """Products wrap. Only 1 and -1 have whole negative powers."""
    if (exponent.number or 0) > 0:
        return _product(base, exponent.number)
    is_negative = exponent < 0
    count = is_negative.select(exponent.apply("and", 1), exponent).cast(np.dtype(f"u{exponent.dtype.itemsize}"))
    vanishes = is_negative.apply("and", base.apply("abs").apply("ne", 1))
    return vanishes.select(0, Expr("integer_power", base.dtype, (base, count)))
