"""Arithmetic, comparisons, logic and casts."""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from onnxloom.compiler.formulas import BOOL, FLOAT32, Expr, literal
from onnxloom.compiler.lowering.builder import Operand, is_native
from onnxloom.compiler.lowering.measuring import provided
from onnxloom.compiler.lowering.registry import expect, expect_float, expect_kind, lowering, pointwise, validating
from onnxloom.graph.element_types import HALVES, dtype_of
from onnxloom.values import DType, dtype_name

FLOAT64 = np.dtype(np.float64)
_HIGHEST_PRODUCT, _HIGHEST_FRACTION = 16, 4
# Each operator's operation, and the kinds of dtype that it is lowered for.
_UNARY = {
    **{name: (name.lower(), "f") for name in ("Ceil", "Cos", "Exp", "Floor", "Log", "Round", "Sin", "Sqrt", "Tanh")},
    **{"Abs": ("abs", "fiu"), "Neg": ("neg", "fi"), "Not": ("not", "b"), "BitwiseNot": ("not", "iu")},
}
_BINARY = {
    **{name: (name.lower(), "fiu") for name in ("Add", "Sub")},
    **{name: (name.lower(), "b") for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": (name.lower(), "iu") for name in ("And", "Or", "Xor")},
    **{"Equal": ("eq", "fiub"), "Less": ("lt", "fiu"), "LessOrEqual": ("le", "fiu")},
    **{"Greater": ("gt", "fiu"), "GreaterOrEqual": ("ge", "fiu")},
}


def _operation(op: str, kinds: str, *operands: Operand) -> Operand:
    expect_kind(operands[0], kinds)
    if op in ("max", "min") and abs(operands[1].value.number or 0) > 0:
        # One instruction, since the bound is no NaN and has no twin of the other sign.
        return pointwise(lambda x, bound: (x < bound if op == "max" else x > bound).select(bound, x), *operands)
    return pointwise(lambda first, *others: first.apply(op, *others), *operands)


def _chain(op: str, *operands: Operand) -> Operand:
    return reduce(partial(_operation, op, "fiu"), operands)


def _register_families() -> None:
    for since, family in ((1, _UNARY), (7, _BINARY)):
        for op_type, (op, kinds) in family.items():
            lowering(op_type, since=since)(partial(_operation, op, kinds))
    for op_type, op in {"Max": "max", "Min": "min", "Sum": "add"}.items():
        lowering(op_type)(partial(_chain, op))


_register_families()


@lowering("Mul", since=7)
def multiply(a: Operand, b: Operand) -> Operand:
    y = _operation("mul", "fiu", a, b)
    # Exporters scale attention's queries and keys by a constant.
    is_scale = a.rank == 4 and a.dtype.kind == "f" and b.rank <= 1 and 2**-20 < (b.value.number or 0) <= 1
    return replace(y, factors=(a, a.builder.reshape(b, ()))) if is_scale and y.shape == a.shape else y


def is_nan(x: Expr) -> Expr:
    return x.apply("ne", x)


def log1p(x: Expr) -> Expr:
    """The rounding of 1 + x cancels between the logarithm and the quotient."""
    rounded = x + 1
    return (
        rounded.apply("eq", 1)
        .apply("or", x.apply("eq", math.inf))
        .select(x, rounded.apply("log") * (x / (rounded - 1)))
    )


@lowering("Log1p")
def log_one_plus(x: Operand) -> Operand:
    expect_float(x)
    return x.map(log1p)


@lowering("Reciprocal")
def reciprocal(x: Operand) -> Operand:
    expect_float(x)
    return x.map(lambda v: 1 / v)


@lowering("Sign")
def sign(x: Operand) -> Operand:
    expect_kind(x, "fi")
    return x.map(lambda v: (v > 0).select(1, (v < 0).select(-1, v.apply("abs"))))


@lowering("IsNaN")
def nan_test(x: Operand) -> Operand:
    return x.map(is_nan)


@lowering("IsInf")
def infinity_test(x: Operand, *, detect_negative: int, detect_positive: int) -> Operand:
    expect_float(x)
    wanted = [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive)
    return x.map(lambda v: reduce(lambda found, end: found.apply("or", v.apply("eq", end)), wanted, literal(0, BOOL)))


@lowering("Mean")
def mean(*operands: Operand) -> Operand:
    expect_float(*operands)
    return _chain("add", *operands).map(lambda total: total / len(operands))


def _integer_division(op: str, a: Expr, b: Expr) -> Expr:
    """The quotient or the remainder. The processor would trap on a divisor of 0, and on -1 of the lowest value."""
    if b.number is not None and b.number > 0:
        return a.apply(op, b)
    result = a.apply(op, b.apply("eq", 0).apply("or", _is_minus_one(b)).select(1, b))
    return provided(_is_minus_one(b).select(-result, result), b.apply("ne", 0))


def _is_minus_one(x: Expr) -> Expr:
    return x.apply("eq", -1) if x.dtype.kind == "i" else literal(False, BOOL)


@lowering("Div", since=7)
def divide(a: Operand, b: Operand) -> Operand:
    expect_kind(a, "fiu")
    return pointwise(Expr.__truediv__ if a.dtype.kind == "f" else partial(_integer_division, "div"), a, b)


@lowering("Mod")
def modulo(a: Operand, b: Operand, *, fmod: int) -> Operand:
    def with_sign_of(rest: Expr, divisor: Expr) -> Expr:
        return rest.apply("ne", 0).apply("and", (rest < 0).apply("xor", divisor < 0)).select(rest + divisor, rest)

    expect_kind(a, "iu")
    rests = pointwise(partial(_integer_division, "rem"), a, b)
    return rests if fmod else pointwise(with_sign_of, rests, b)


@lowering("Pow", since=7)
def power(base: Operand, exponent: Operand) -> Operand:
    expect_float(base)
    return pointwise(_power, base, exponent)


def _power(base: Expr, exponent: Expr) -> Expr:
    number = exponent.number
    if number is None or not math.isfinite(number) or (number % 1 == 0 and not 0 < abs(number) <= _HIGHEST_PRODUCT):
        return _general_power(base, exponent)
    if number % 1 == 0:
        factor = base if number > 0 else 1 / base
        return reduce(Expr.__mul__, [factor] * int(abs(number)))
    if number == 0.5:
        # Unlike a root, a power takes no sign from minus infinity or from minus zero.
        return base.apply("eq", -math.inf).select(math.inf, base + 0).apply("sqrt")
    if abs(number) < _HIGHEST_FRACTION and float(base.dtype.type(number)) == number:
        return base.apply("fractional_power", number)
    return _general_power(base, exponent)


def _general_power(base: Expr, exponent: Expr) -> Expr:
    wide = np.promote_types(base.dtype, exponent.dtype)
    return base.cast(wide).apply("pow", exponent.cast(wide)).cast(base.dtype)


@lowering("Where")
def where(condition: Operand, x: Operand, y: Operand) -> Operand:
    return pointwise(Expr.select, condition, x, y)


@lowering("Clip")
def clip(x: Operand, min: Operand | float | None = None, max: Operand | float | None = None) -> Operand:
    for op, bound in (("max", min), ("min", max)):
        if bound is not None:
            limit = bound if isinstance(bound, Operand) else x.builder.constant(np.array(bound).astype(x.dtype))
            x = _operation(op, "fiu", x, x.builder.reshape(limit, ()))
    return x


def _converted(x: Operand, dtype: DType) -> Operand:
    expect(is_native(dtype), f"it has no native form for {dtype_name(dtype)}")
    expect(x.dtype.kind != "f" or dtype != np.uint64, "it converts floats to uint64")
    if x.dtype == dtype:
        return x
    # Each reader widens for itself, so that weights stay small.
    is_widened = x.dtype in HALVES and dtype == FLOAT32
    return (x.builder.formula if is_widened else x.builder.compute)(x.shape, lambda at: x.at(at).cast(dtype))


@lowering("Cast", since=6)
def cast(x: Operand, *, to: int) -> Operand:
    with validating():
        dtype = dtype_of(to)
    return _converted(x, dtype)


@lowering("CastLike")
def cast_like(x: Operand, like: Operand) -> Operand:
    return _converted(x, like.dtype)
