"""The instructions of each element-wise operation, and of each way to reduce."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxloom.compiler.llvm import functions, powers, trigonometry
from onnxloom.compiler.llvm.values import FLOAT32, INT16, INT32, Value
from onnxloom.compiler.targets.instructions import (
    add_byte_products,
    add_dot_products,
    add_int16_products,
    from_float16,
    nearest_integer,
    pairs_may_saturate,
    to_float16,
)

_BINARY = ("add", "sub", "mul", "div", "rem", "and", "or", "xor", "shl", "shr", "eq", "ne", "lt", "le", "gt", "ge")
_INTRINSICS = {name: name for name in ("sqrt", "floor", "ceil", "copysign")} | {"round": "rint"}
_NUMBER_TYPES = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")
_FUNCTIONS: tuple[Callable[..., Value], ...] = (
    *(functions.exp, functions.exp_nonpositive, functions.expm1, functions.log, functions.log1p, functions.log_add_exp),
    *(functions.sinh, functions.cosh, functions.tanh, functions.asinh, functions.acosh, functions.atanh),
    *(functions.erf, functions.erf_plus_one, functions.rough_erf_plus_one),
    *(trigonometry.sin, trigonometry.cos, trigonometry.tan, trigonometry.asin, trigonometry.acos, trigonometry.atan),
    *(powers.power, powers.fractional_power, powers.integer_power, powers.float_remainder),
)


def _extreme(comparison: str, a: Value, b: Value) -> Value:
    """NaN on either side wins, as in NumPy."""
    winner = a.binary(comparison, b).select(a, b)
    return a.is_nan().select(a, winner) if a.dtype.kind == "f" else winner


def _absolute(x: Value) -> Value:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x)


def _order_key(x: Value) -> Value:
    """Adding zero makes -0.0 plain. Negative floats sort backwards by their bits."""
    bits = (x + 0).bits_as(np.dtype(f"i{x.dtype.itemsize}"))
    highest = int(np.iinfo(bits.dtype).max)
    return x.is_nan().select(highest, (bits < 0).select(bits.binary("xor", highest), bits))


def _to_bfloat16(x: Value) -> Value:
    word = x.bits_as(INT32)
    is_nan = x.is_nan()
    quiet_nan = word | 0x400000
    rounded_to_even = word + ((word >> 16) & 1) + 0x7FFF
    return (is_nan.select(quiet_nan, rounded_to_even) >> 16).cast(INT16)


OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: partial(lambda name, a, b: a.binary(name, b), name) for name in _BINARY},
    **{name: partial(lambda own, x, *rest: x.intrinsic(own, *rest), own) for name, own in _INTRINSICS.items()},
    "max": partial(_extreme, "gt"),
    "min": partial(_extreme, "lt"),
    # One instruction, for where a NaN shows in the result anyway.
    "max_of_numbers": lambda a, b: (b > a).select(b, a),
    "neg": Value.__neg__,
    "not": Value.__invert__,
    "abs": _absolute,
    "order_key": _order_key,
    "dot": partial(add_dot_products, 0),
    "int16_dot": partial(add_int16_products, 0),
    # A third argument is not 0 where the quick form may saturate.
    "byte_dot": lambda data, weights, *risk: add_byte_products(0, data, weights, may_saturate=bool(risk)),
    "may_saturate": pairs_may_saturate,
    "nearest": nearest_integer,
    # A float that is known to be an int32.
    "whole": lambda x: x.cast(INT32),
    # An int16's two bytes as the two int16s of an int32.
    "widen_byte_pair": lambda pair: pair.as_lanes_of(np.dtype(np.int8)).cast(INT16).as_lanes_of(INT32),
    "from_float16": from_float16,
    "to_float16": to_float16,
    "from_bfloat16": lambda bits: bits.cast(INT32).binary("shl", 16).bits_as(FLOAT32),
    "to_bfloat16": _to_bfloat16,
    "select": Value.select,
    **{f"bits_as_{dtype.name}": partial(Value.bits_as, dtype=dtype) for dtype in map(np.dtype, _NUMBER_TYPES)},
    **{function.__name__: function for function in _FUNCTIONS},
}
