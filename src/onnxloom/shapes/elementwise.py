"""Operators that work element by element. On small integer tensors they compute with formulas."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from onnxloom.dims import Size, maximum, minimum
from onnxloom.graph.model import Node
from onnxloom.shapes.context import Context
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult

Formula = Callable[..., Size | None]


def _add(context: Context, a: Size, b: Size) -> Size:
    return _keeping_sign(context, a + b, a, b)


def _multiply(context: Context, a: Size, b: Size) -> Size:
    return _keeping_sign(context, a * b, a, b)


def _keeping_sign(context: Context, result: Size, *operands: Size) -> Size:
    if all(map(context.is_nonnegative, operands)):
        context.assume_nonnegative(result)
    return result


def _divide(context: Context, a: Size, b: Size) -> Size | None:
    """Integer division rounds toward zero."""
    if context.is_nonnegative(-b - 1):
        a, b = -a, -b
    if b == 0 or not context.is_nonnegative(b):
        return None
    return _keeping_sign(context, a // b, a) if context.is_nonnegative(a) else maximum(a, 0) // b - maximum(-a, 0) // b


def _modulo(context: Context, a: Size, b: Size) -> Size | None:
    quotient = _divide(context, a, b)
    if quotient is None:
        return None
    truncating = "fmod" in context.node.attributes and context.node.attributes["fmod"].value
    return a - quotient * b if truncating and not (context.is_nonnegative(a) and context.is_nonnegative(b)) else a % b


def _less(context: Context, a: Size, b: Size) -> int | None:
    return 1 if context.is_nonnegative(b - a - 1) else 0 if context.is_nonnegative(a - b) else None


def _equal(context: Context, a: Size, b: Size) -> int | None:
    return 1 if a == b else 0 if _less(context, a, b) or _less(context, b, a) else None


def is_nonzero(context: Context, a: Size) -> int | None:
    zero = _equal(context, a, 0)
    return None if zero is None else 1 - zero


def _larger(context: Context, a: Size, b: Size) -> Size:
    return a if context.is_nonnegative(a - b) else b if context.is_nonnegative(b - a) else maximum(a, b)


def _smaller(context: Context, a: Size, b: Size) -> Size:
    return b if context.is_nonnegative(a - b) else a if context.is_nonnegative(b - a) else minimum(a, b)


_FORMULAS: dict[str, Formula] = {
    "Abs": lambda context, a: _larger(context, a, -a),
    "Neg": lambda context, a: -a,
    "Not": lambda context, a: 1 - a,
    "Relu": lambda context, a: context.clipped(a),
    "Sign": lambda context, a: minimum(maximum(a, -1), 1),
    "Add": _add,
    "Sub": lambda context, a, b: a - b,
    "Mul": _multiply,
    "Div": _divide,
    "Mod": _modulo,
    "And": _smaller,
    "Or": _larger,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda context, a, b: _less(context, b, a),
    "LessOrEqual": lambda context, a, b: _less(context, a, b + 1),
    "GreaterOrEqual": lambda context, a, b: _less(context, b, a + 1),
    "Max": lambda context, *sizes: reduce(lambda a, b: _larger(context, a, b), sizes),
    "Min": lambda context, *sizes: reduce(lambda a, b: _smaller(context, a, b), sizes),
}


def computed(
    result: ShapeResult, formula: Formula | None, operands: Sequence[ShapeResult], context: Context
) -> ShapeResult:
    """`result` holding `formula` of each element of the operands. Constants are left to the kernels."""
    if formula is None or all(operand.formulas is None for operand in operands) or not result.is_small:
        return result
    columns: list[Any] = [operand.values for operand in operands]
    if any(column is None or operand.dtype not in _FOLLOWED for column, operand in zip(columns, operands, strict=True)):
        return result
    rows = zip(*(np.broadcast_to(column, result.static_shape or ()).flat for column in columns), strict=True)
    return result.with_values([None if None in row else formula(context, *row) for row in rows])


# Narrower and unsigned integers wrap around where sizes would not.
_FOLLOWED = (np.dtype(np.int64), np.dtype(np.int32), np.dtype(bool))


@rule("Abs", "Neg", "Not", "Sign", "BitwiseNot", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Erf")
@rule("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan")
@rule("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")
def unary(x: ShapeResult, *, context: Context) -> ShapeResult:
    return computed(x.astype(x.dtype), _FORMULAS.get(context.node.op_type), [x], context)


@rule("IsNaN", "IsInf")
def predicate(x: ShapeResult) -> ShapeResult:
    return x.astype(bool)


def broadcast_together(dtype: Any, operands: Sequence[ShapeResult], context: Context) -> ShapeResult:
    """The tensor of `dtype` that the operands broadcast to."""
    shapes = [operand.shape for operand in operands if operand.shape is not None]
    shape = context.broadcast((), *shapes)
    return ShapeResult.tensor(dtype, shape if len(shapes) == len(operands) else None)


def _combined(dtype: Any, operands: Sequence[ShapeResult], context: Context) -> ShapeResult:
    if _aligns_by_axis(context.node):
        return operands[0].astype(dtype)
    result = broadcast_together(dtype, operands, context)
    return computed(result, _FORMULAS.get(context.node.op_type), operands, context)


def _aligns_by_axis(node: Node) -> bool:
    """Before opset 7, `broadcast=1` fits the second operand to the first."""
    return node.version < 7 and "broadcast" in node.attributes and bool(node.attributes["broadcast"].value)


@rule("Add", "Sub", "Mul", "Div", "Mod", "Sum", "Mean", "Max", "Min")
@rule("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def arithmetic(*operands: ShapeResult, context: Context) -> ShapeResult:
    return _combined(next((o.dtype for o in operands if o.dtype is not None), None), operands, context)


@rule("Pow")
def power(base: ShapeResult, exponent: ShapeResult, *, context: Context) -> ShapeResult:
    return _combined(base.dtype, (base, exponent), context)


@rule("And", "Or", "Xor", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
def comparison(a: ShapeResult, b: ShapeResult, *, context: Context) -> ShapeResult:
    return _combined(bool, (a, b), context)


@rule("Where")
def where(condition: ShapeResult, x: ShapeResult, y: ShapeResult, *, context: Context) -> ShapeResult:
    operands = (condition, x, y)
    result = broadcast_together(y.dtype if x.dtype is None else x.dtype, operands, context)
    if not result.is_small or (x.values is None and y.values is None):
        return result
    rows = zip(*(np.broadcast_to(np.asarray(o.values), result.static_shape or ()).flat for o in operands), strict=True)
    return result.with_values([a if chosen == 1 or a == b else b if chosen == 0 else None for chosen, a, b in rows])


@rule("Clip")
def clip(
    x: ShapeResult, low: ShapeResult | None = None, high: ShapeResult | None = None, *, context: Context
) -> ShapeResult:
    result = x.astype(x.dtype)
    for bound, formula in ((low, _larger), (high, _smaller)):
        if bound:
            x = computed(result, formula, (x, bound), context) if bound.shape == () else result
    return x
