"""Arithmetic, comparisons, logic and bits, element by element."""

from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

import numpy as np

from onnxloom.kernels.operands import check_same_dtype, chosen
from onnxloom.kernels.registry import Kernel, kernel
from onnxloom.kernels.widening import widen, widened
from onnxloom.opset.axes import positive_axis
from onnxloom.values import Tensor, as_scalar

Binary: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_UNARY: dict[str, np.ufunc] = {
    "Abs": np.absolute,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero."""
    if a.dtype.kind not in "iu":
        return np.divide(a, b)
    return (a - np.fmod(a, _divisor(a, b))) // b


def _divisor(a: Tensor, b: Tensor) -> Tensor:
    if b.dtype.kind in "iu" and a.size and not b.all():
        raise ValueError("an integer is divided by zero")
    return b


@widened
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype.kind not in "iu" or exponent.dtype.kind not in "iu":
        if base.dtype.kind == "f" and (halves := exponent == 0.5).any():
            # NumPy may take a root, which unlike a power heeds the sign of zero and of infinity.
            base = np.where(halves & ((base == 0) | np.isinf(base)), np.abs(base), base)
        return np.power(base, widen(exponent)).astype(base.dtype, copy=False)
    # Unsigned 64-bit products wrap to the right signed result. Only 1 and -1 have whole negative powers.
    magnitude = np.power(base.astype(np.uint64), exponent.astype(np.uint64))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.uint64(0), magnitude).astype(base.dtype)


_BINARY: dict[str, Binary] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}


def _unary(function: np.ufunc) -> Kernel:
    def unary(x: Tensor) -> Tensor:
        return function(x)

    unary.__name__ = function.__name__
    return unary


def _binary(function: Binary) -> Binary:
    def binary(a: Tensor, b: Tensor) -> Tensor:
        if a.dtype is not b.dtype:
            check_same_dtype(a, b)
        return function(a, b)

    binary.__name__ = function.__name__
    return binary


def _before_opset_7(function: Binary) -> Kernel:
    def broadcast_from_axis(a: Tensor, b: Tensor, *, axis: int | None, broadcast: int) -> Tensor:
        if broadcast and axis is not None and b.size != 1:
            b = b.reshape(b.shape + (1,) * (a.ndim - positive_axis(axis, a.ndim) - b.ndim))
        return function(a, b)

    return broadcast_from_axis


def _register_families() -> None:
    for op_type, ufunc in _UNARY.items():
        kernel(op_type)(_unary(ufunc))
    for op_type, function in ({name: _binary(plain) for name, plain in _BINARY.items()} | {"Pow": power}).items():
        kernel(op_type)(_before_opset_7(function))
        kernel(op_type, since=7)(function)


_register_families()


@kernel("Erf")
@widened
def erf(x: Tensor) -> Tensor:
    from scipy import special

    return special.erf(x).astype(x.dtype, copy=False)


@kernel("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return np.isnan(x)


@kernel("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@kernel("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    check_same_dtype(a, b)
    remainder = np.fmod if fmod else np.remainder
    return remainder(widen(a), widen(_divisor(a, b))).astype(a.dtype, copy=False)


@kernel("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    check_same_dtype(x, amount)
    return chosen({"LEFT": np.left_shift, "RIGHT": np.right_shift}, direction, "direction")(x, amount)


@kernel("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    check_same_dtype(x, y)
    return np.where(condition, x, y)


@kernel("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    for limit, bound in ((np.maximum, min), (np.minimum, max)):
        if bound is not None:
            x = limit(x.dtype.type(bound) if isinstance(bound, int | float) else as_scalar(bound, "bound"), x)
    return x


@kernel("Max")
def maximum(*inputs: Tensor) -> Tensor:
    check_same_dtype(*inputs)
    return reduce(np.maximum, inputs)


@kernel("Min")
def minimum(*inputs: Tensor) -> Tensor:
    check_same_dtype(*inputs)
    return reduce(np.minimum, inputs)


def _wide_sum(inputs: tuple[Tensor, ...]) -> Tensor:
    check_same_dtype(*inputs)
    return reduce(np.add, map(widen, inputs))


@kernel("Sum")
def total(*inputs: Tensor) -> Tensor:
    return _wide_sum(inputs).astype(inputs[0].dtype, copy=False)


@kernel("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return (_wide_sum(inputs) / len(inputs)).astype(inputs[0].dtype, copy=False)
