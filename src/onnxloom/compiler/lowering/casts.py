"""Cast, CastLike and BitCast."""

import numpy as np
import onnx

from onnxloom.compiler.formulas import BOOL, FLOAT32, INT64, Expr
from onnxloom.compiler.llvm.values import FLOAT64, INT16, INT32, UINT8
from onnxloom.compiler.lowering.operand import Operand, is_native
from onnxloom.compiler.lowering.registry import expect, lowering, validating
from onnxloom.graph.element_types import HALVES, dtype_of
from onnxloom.values import DType, dtype_name


def bits_as(x: Expr, dtype: DType) -> Expr:
    """The same bits as another type of that width."""
    if BOOL in (x.dtype, dtype):
        return x.cast(UINT8).cast(dtype)
    return Expr(f"bits_as_{(INT16 if dtype in HALVES else dtype).name}", dtype, (x,))


def converted(x: Expr, dtype: DType) -> Expr:
    """By the rules of Cast."""
    if x.dtype in HALVES and x.dtype != dtype:
        x = x.cast(FLOAT32)
    if dtype == np.uint64 and x.dtype.kind == "f":
        is_high = x.apply("ge", 2.0**63)
        return is_high.select(x - 2.0**63, x).cast(INT64).cast(dtype) + is_high.cast(dtype) * 2**63
    if dtype in HALVES and x.dtype != dtype and not np.can_cast(x.dtype, FLOAT32):
        return _rounded_to_odd(x.cast(FLOAT64)).cast(dtype)
    return x.cast(dtype)


def _rounded_to_odd(x: Expr) -> Expr:
    """A float32 with its last bit set if it is not exact. Rounding it again gives what a single rounding would."""
    nearest = x.cast(FLOAT32)
    size = x.apply("abs")
    rounded_size = nearest.cast(FLOAT64).apply("abs")
    truncated = bits_as(nearest, INT32) - (rounded_size > size).cast(INT32)
    return bits_as(truncated.apply("or", rounded_size.apply("ne", size).cast(INT32)), FLOAT32)


def native_type(code: int | str) -> DType:
    """The element type that an attribute names. The first opsets spell it out."""
    with validating():
        dtype = dtype_of(onnx.TensorProto.DataType.Value(code.upper()) if isinstance(code, str) else code)
    expect(is_native(dtype), f"it has no native form for {dtype_name(dtype)}")
    return dtype


def cast_to(x: Operand, dtype: DType) -> Operand:
    expect(is_native(dtype), f"it has no native form for {dtype_name(dtype)}")
    if x.dtype == dtype:
        return x
    # Each reader widens for itself, so that weights stay small.
    is_widened = x.dtype in HALVES and dtype == FLOAT32
    return (x.builder.formula if is_widened else x.builder.compute)(x.shape, lambda at: converted(x.at(at), dtype))


def widened(x: Operand) -> Operand:
    """For the operators that 16-bit floats still reach, because their very type matters."""
    return cast_to(x, FLOAT32) if x.dtype in HALVES else x


@lowering("Cast")
def cast(x: Operand, *, to: int | str) -> Operand:
    return cast_to(x, native_type(to))


@lowering("CastLike")
def cast_like(x: Operand, like: Operand) -> Operand:
    return cast_to(x, like.dtype)


@lowering("BitCast")
def bit_cast(x: Operand, *, to: int) -> Operand:
    dtype = native_type(to)
    expect(dtype.itemsize == x.dtype.itemsize, "its types differ in width")
    return x.map(lambda value: bits_as(value, dtype))
