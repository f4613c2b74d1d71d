"""ONNX's codes for element types, to and from NumPy's dtypes."""

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onnxloom.values import STRING, DType

_DTYPES = {code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in onnx.helper.get_all_tensor_dtypes()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
HALVES = frozenset(_DTYPES[code] for code in (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16))


def dtype_of(code: int) -> DType:
    """The NumPy dtype of a TensorProto element type."""
    if code not in _DTYPES:
        raise ValueError(f"{code} is not an ONNX element type")
    return _DTYPES[code]


def code_of(dtype: DTypeLike) -> int:
    """The TensorProto element type of a NumPy dtype."""
    dtype = np.dtype(dtype)
    key = STRING if dtype.kind in "SUT" else dtype.newbyteorder("=")
    if key not in _CODES:
        raise ValueError(f"ONNX has no element type for {dtype}")
    return _CODES[key]
