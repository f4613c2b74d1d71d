"""Arithmetic, comparisons, logic and bits."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from onnxloom.compiler.formulas import BOOL, Expr, literal, product
from onnxloom.compiler.lowering.measuring import provided
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import axis_in, expect, expect_float, expect_kind, lowering, pointwise

Binary: TypeAlias = Callable[[Operand, Operand], Operand]
FLOAT64 = np.dtype(np.float64)
# Each operator's operation, and the kinds of dtype that it is lowered for.
_UNARY = {
    **{name: (name.lower(), "f") for name in ("Ceil", "Floor", "Round", "Sqrt", "Exp", "Expm1", "Log", "Log1p")},
    **{name: (name.lower(), "f") for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: (name.lower(), "f") for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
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
        # This bound is no NaN and has no twin of the other sign.
        return _bounded(op, *operands)
    return pointwise(lambda first, *others: first.apply(op, *others), *operands)


def _bounded(op: str, x: Operand, bound: Operand) -> Operand:
    """The "max" or "min", which is `x` where they are equal. With a known bound it is one instruction."""
    if bound.value.number is None or math.isnan(bound.value.number):
        return pointwise(lambda own, limit: limit.apply(op, own), x, bound)
    return pointwise(lambda own, limit: (own < limit if op == "max" else own > limit).select(limit, own), x, bound)


def _variadic(op: str, *operands: Operand) -> Operand:
    return reduce(partial(_operation, op, "fiu"), operands)


def binary_lowering(op_type: str) -> Callable[[Binary], Binary]:
    """Registers a rule of two operands. Before opset 7, an attribute tells at which axis the second starts."""

    def register(rule: Binary) -> Binary:
        def from_axis(a: Operand, b: Operand, *, axis: int | None, broadcast: int) -> Operand:
            if broadcast and axis is not None and product(b.shape) != 1:
                b = a.builder.reshape(b, (*b.shape, *(1,) * (a.rank - axis_in(axis, a.rank) - b.rank)))
            return rule(a, b)

        lowering(op_type)(from_axis)
        return lowering(op_type, since=7)(rule)

    return register


def _register_families() -> None:
    for op_type, (op, kinds) in _UNARY.items():
        lowering(op_type)(partial(_operation, op, kinds))
    for op_type, (op, kinds) in _BINARY.items():
        binary_lowering(op_type)(partial(_operation, op, kinds))
    for op_type, op in {"Max": "max", "Min": "min", "Sum": "add"}.items():
        lowering(op_type)(partial(_variadic, op))


_register_families()


@binary_lowering("Mul")
def multiply(a: Operand, b: Operand) -> Operand:
    y = _operation("mul", "fiu", a, b)
    # Exporters scale attention's queries and keys by a constant.
    is_scale = a.rank == 4 and a.dtype.kind == "f" and b.rank <= 1 and 2**-20 < (b.value.number or 0) <= 1
    return replace(y, factors=(a, a.builder.reshape(b, ()))) if is_scale and y.shape == a.shape else y


def is_nan(x: Expr) -> Expr:
    return x.apply("ne", x)


@lowering("Reciprocal")
def reciprocal(x: Operand) -> Operand:
    expect_float(x)
    return x.map(lambda v: 1 / v)


@lowering("Sign")
def sign(x: Operand) -> Operand:
    expect_kind(x, "fiu")
    return x.map(lambda v: (v > 0).select(1, (v < 0).select(-v.like(1), v.apply("abs"))))


@lowering("IsNaN")
def nan_test(x: Operand) -> Operand:
    return x.map(is_nan)


@lowering("IsInf")
def infinity_test(x: Operand, *, detect_negative: int, detect_positive: int) -> Operand:
    expect_float(x)
    wanted = [end for end, detects in ((-math.inf, detect_negative), (math.inf, detect_positive)) if detects]
    return x.map(lambda v: reduce(lambda found, end: found.apply("or", v.apply("eq", end)), wanted, literal(0, BOOL)))


@lowering("Mean")
def mean(*operands: Operand) -> Operand:
    expect_float(*operands)
    return _variadic("add", *operands).map(lambda total: total / len(operands))


def integer_division(op: str, a: Expr, b: Expr) -> Expr:
    """The quotient or the remainder. The processor would trap on a divisor of 0, and on -1 of the lowest value."""
    if b.number is not None and b.number > 0:
        return a.apply(op, b)
    result = a.apply(op, b.apply("eq", 0).apply("or", _is_minus_one(b)).select(1, b))
    return provided(_is_minus_one(b).select(-result, result), b.apply("ne", 0))


def _is_minus_one(x: Expr) -> Expr:
    return x.apply("eq", -1) if x.dtype.kind == "i" else literal(False, BOOL)


@binary_lowering("Div")
def divide(a: Operand, b: Operand) -> Operand:
    expect_kind(a, "fiu")
    return pointwise(Expr.__truediv__ if a.dtype.kind == "f" else partial(integer_division, "div"), a, b)


@lowering("Mod")
def modulo(a: Operand, b: Operand, *, fmod: int) -> Operand:
    def remainder(x: Expr, divisor: Expr) -> Expr:
        is_float = x.dtype.kind == "f"
        rest = x.apply("float_remainder", divisor) if is_float else integer_division("rem", x, divisor)
        if fmod:
            return rest
        rest = rest.apply("ne", 0).apply("and", (rest < 0).apply("xor", divisor < 0)).select(rest + divisor, rest)
        return rest.apply("copysign", divisor) if is_float else rest

    expect_kind(a, "fiu")
    return pointwise(remainder, a, b)


@lowering("BitShift")
def bit_shift(x: Operand, amount: Operand, *, direction: str) -> Operand:
    """A negative amount, like one of the type's width or more, shifts every bit out."""
    expect_kind(x, "iu")
    expect(direction in ("LEFT", "RIGHT"), f"its direction {direction!r} is unknown")
    last = 8 * x.dtype.itemsize - 1

    def shifted(value: Expr, count: Expr) -> Expr:
        is_all = (count < 0).apply("or", count > last)
        moved = value.apply("shl" if direction == "LEFT" else "shr", is_all.select(last, count))
        return moved if direction == "RIGHT" and x.dtype.kind == "i" else is_all.select(0, moved)

    return pointwise(shifted, x, amount)


@lowering("Where")
def where(condition: Operand, x: Operand, y: Operand) -> Operand:
    return pointwise(Expr.select, condition, x, y)


@lowering("Clip")
def clip(x: Operand, min: Operand | float | None = None, max: Operand | float | None = None) -> Operand:
    expect_kind(x, "fiu")
    for op, bound in (("max", min), ("min", max)):
        if bound is not None:
            limit = bound if isinstance(bound, Operand) else x.builder.constant(np.array(bound).astype(x.dtype))
            x = _bounded(op, x, x.builder.reshape(limit, ()))
    return x
