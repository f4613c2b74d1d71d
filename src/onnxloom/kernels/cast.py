"""Conversions between element types."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxloom.errors import quoted
from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.tensors import bits_of
from onnxloom.kernels.operands import chosen
from onnxloom.kernels.registry import kernel
from onnxloom.values import STRING, DType, Tensor, dtype_name, is_float

_POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_POWER_OF_TWO_NAN, _POWER_OF_TWO_BIAS = 255, 127
# A mantissa lies in [0.5, 1), and rounds up to the next power of two if it is at least this.
_ROUNDS_UP_FROM = {"up": np.nextafter(0.5, 1), "nearest": 0.75, "down": 1.0}
_SPECIAL_TEXTS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


@kernel("Cast")
def cast(x: Tensor, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Tensor:
    code = onnx.TensorProto.DataType.Value(to.upper()) if isinstance(to, str) else to
    return convert(x, dtype_of(code), saturate=saturate, round_mode=round_mode)


@kernel("CastLike")
def cast_like(x: Tensor, target: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, target.dtype, saturate=saturate, round_mode=round_mode)


@kernel("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if STRING in (dtype, x.dtype) or bits_of(dtype) != bits_of(x.dtype):
        raise ValueError(f"{dtype_name(dtype)} does not have the width of {dtype_name(x.dtype)}")
    if bits_of(dtype) < 8:
        return np.asarray(x.view(np.uint8) & (2 ** bits_of(dtype) - 1)).view(dtype)
    return x.view(dtype)


def convert(x: Tensor, dtype: DType, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`x` with another element type, by the rules of Cast."""
    if x.dtype == dtype:
        return x
    x = as_native(x)
    if dtype == STRING:
        return _to_text(x)
    if x.dtype == STRING:
        x = _from_text(x, dtype)
    if _is_native(dtype) or not is_float(dtype):
        return x.astype(dtype, copy=False)
    if dtype == _POWER_OF_TWO:
        return _to_power_of_two(x.astype(np.float64), saturate, round_mode)
    x = _to_float32_for_rounding(x)
    if saturate and bits_of(dtype) == 8:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x, -largest, largest)
    return x.astype(dtype)


def _is_native(dtype: DType) -> bool:
    return dtype.type.__module__ == "numpy"


def as_native(x: Tensor) -> Tensor:
    """The same values in one of NumPy's own types."""
    return x if _is_native(x.dtype) else x.astype(np.float32 if is_float(x.dtype) else np.int8)


def _to_float32_for_rounding(x: Tensor) -> Tensor:
    """Rounds to an odd last bit, so that a second rounding gives what a single one would have."""
    if np.can_cast(x.dtype, np.float32):
        return x.astype(np.float32, copy=False)
    nearest = x.astype(np.float32)
    toward = np.where(x > nearest, np.float32(np.inf), np.float32(-np.inf))
    return np.where((nearest != x) & (nearest.view(np.uint32) % 2 == 0), np.nextafter(nearest, toward), nearest)


def _to_power_of_two(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    size, smallest, largest = np.abs(x), 2.0**-_POWER_OF_TWO_BIAS, 2.0**_POWER_OF_TWO_BIAS
    clipped = np.clip(size, smallest, largest)
    mantissa, exponent = np.frexp(clipped)
    code = exponent + (_POWER_OF_TWO_BIAS - 1) + (mantissa >= chosen(_ROUNDS_UP_FROM, round_mode, "round_mode"))
    invalid = np.isnan(x) if saturate else clipped != size
    return np.where(invalid, _POWER_OF_TWO_NAN, code).astype(np.uint8).view(_POWER_OF_TWO)


def _to_text(x: Tensor) -> Tensor:
    if x.dtype.kind != "f":
        return (x.astype(np.uint8) if x.dtype.kind == "b" else x).astype(str).astype(STRING)
    plain = (np.format_float_positional(value, trim="-") for value in x.flat)
    return np.array([_SPECIAL_TEXTS.get(text, text) for text in plain], STRING).reshape(x.shape)


def _from_text(x: Tensor, dtype: DType) -> Tensor:
    if dtype.kind in "iu":
        return np.array([_parsed(text, _whole_number) for text in x.flat], np.uint64).reshape(x.shape)
    return np.array([_parsed(text, float) for text in x.flat], np.float64).reshape(x.shape)


def _whole_number(text: str) -> int:
    """As the bits of a 64-bit integer. Digits alone are read exactly; a fraction is dropped."""
    return (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))) % 2**64


def _parsed(text: str, read: Callable[[str], Any]) -> Any:
    try:
        return read(text)
    except (ValueError, OverflowError):
        raise ValueError(f"the text {quoted(text)} is not a number of that type") from None
