"""OrtValue. onnxruntime's own class is accepted wherever this one is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.compat.memory import OrtMemoryInfo, check_device
from onnxloom.errors import FeedError, quoted
from onnxloom.limits import check_tensor_size
from onnxloom.values import STRING, DType, Tensor, Value, type_of


class OrtValue:
    """Any value of a graph. A tensor shares its memory with the contiguous array that it was made from."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Tensor, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_device(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise FeedError(f"An OrtValue is made from an array, not from a {type(numpy_obj).__name__}.")
        return cls(np.asarray(numpy_obj, element_dtype(numpy_obj.dtype), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Tensor, /, onnx_element_type: int) -> OrtValue:
        """Reads the array's bits as another type of the same width, such as uint16 as bfloat16."""
        array = cls.ortvalue_from_numpy(data).numpy()
        dtype = raw_dtype(onnx_element_type)
        if array.dtype == STRING or array.itemsize != dtype.itemsize:
            raise FeedError(f"The elements of {type_of(array)} are not as wide as those of {dtype}.")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        check_device(device_type)
        dtype = element_dtype(element_type)
        return cls(np.full(checked_shape(shape, dtype), "" if dtype == STRING else 0, dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Tensor:
        if not isinstance(self._value, np.ndarray):
            held = self.data_type() if self.has_value() else "nothing"
            raise FeedError(f"This OrtValue holds {held}, not a tensor.")
        return self._value

    def update_inplace(self, data: Tensor | OrtValue) -> None:
        array, new = self.numpy(), np.asarray(plain_value(data))
        if (element_dtype(new.dtype), new.size) != (array.dtype, array.size):
            raise FeedError(f"An OrtValue of {type_of(array)} cannot be updated with {type_of(new)}.")
        if not array.flags.writeable:
            raise FeedError("This OrtValue was made from a read-only array, so it cannot be updated.")
        array[...] = new.reshape(array.shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return [*self.numpy().shape]

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def data_type(self) -> str:
        from onnxloom.compat.descriptions import type_text

        return type_text(type_of(self._value))

    def element_type(self) -> int:
        from onnxloom.graph.element_types import code_of

        return code_of((self._value[0] if self.is_tensor_sequence() and self._value else self.numpy()).dtype)

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(item, np.ndarray) for item in self._value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Tensor:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    if len(src) != len(dst):
        raise FeedError(f"There are {len(src)} values to copy, and {len(dst)} places for them.")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source.numpy())


def plain_value(value: Any) -> Value:
    """What an OrtValue of either runtime holds. Anything else is given back."""
    if isinstance(value, OrtValue):
        return value._value
    return value.numpy() if hasattr(value, "is_tensor_sequence") else value


def element_dtype(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's code for one."""
    from onnxloom.graph.element_types import code_of, dtype_of

    try:
        return dtype_of(element_type if isinstance(element_type, int) else code_of(element_type))
    except (TypeError, ValueError):
        raise FeedError(f"{quoted(element_type)} is not an element type of ONNX.") from None


def raw_dtype(element_type: Any) -> DType:
    """As `element_dtype`, for memory that is laid out as onnxruntime expects."""
    from onnxloom.graph.tensors import bits_of

    if (dtype := element_dtype(element_type)) == STRING or bits_of(dtype) < 8:
        raise FeedError("Text and packed types cannot be read from raw memory. Give an array with an item for each.")
    return dtype


def checked_shape(shape: Sequence[int], dtype: DType) -> tuple[int, ...]:
    try:
        return check_tensor_size(shape, dtype)
    except (TypeError, ValueError) as error:
        raise FeedError(f"No tensor has the shape {quoted(shape)}: {error}.") from None
