"""The instructions of each element-wise operation, and of each way to reduce."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxloom.compiler.llvm import functions
from onnxloom.compiler.llvm.values import Value
from onnxloom.compiler.targets.instructions import add_byte_products

_BINARY = ("add", "sub", "mul", "div", "rem", "and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge")
_INTRINSICS = {name: name for name in ("sqrt", "floor", "ceil", "sin", "cos", "pow")} | {"round": "rint"}


def _extreme(comparison: str, a: Value, b: Value) -> Value:
    """NaN on either side wins, as in NumPy."""
    wins = a.binary(comparison, b)
    return (wins | a.is_nan() if a.dtype.kind == "f" else wins).select(a, b)


def _absolute(x: Value) -> Value:
    return x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x)


def _order_key(x: Value) -> Value:
    """Adding zero makes -0.0 plain. Negative floats sort backwards by their bits."""
    bits = (x + 0).bits_as(np.dtype(f"i{x.dtype.itemsize}"))
    highest = int(np.iinfo(bits.dtype).max)
    return x.is_nan().select(highest, (bits < 0).select(bits.binary("xor", highest), bits))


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
    "dot4": partial(add_byte_products, 0),
    "select": Value.select,
    "exp": functions.exp,
    "log": functions.log,
    "fractional_power": functions.fractional_power,
    "tanh": functions.tanh,
    "erf": functions.erf,
}
