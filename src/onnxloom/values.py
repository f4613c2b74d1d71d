"""The types of ONNX values, and how they print."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tensor: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
# A tensor, a list (sequence), a dict (map) or None (empty optional).
Value: TypeAlias = Any
DeclaredShape: TypeAlias = tuple[int | str | None, ...]

STRING = np.dtype(object)
# What exporters call a size that has no name. Two of them need not be equal.
NO_NAMES = frozenset(["", "?", "*", "None", "none", "null"])


def dtype_name(dtype: DType | None) -> str:
    return "?" if dtype is None else "string" if dtype.kind in "OSUT" else dtype.name


def is_float(dtype: DType) -> bool:
    """True for the small ml_dtypes floats too."""
    return dtype.kind == "f" or "float" in dtype.name


@dataclass(frozen=True, slots=True)
class TensorType:
    """A dense or sparse tensor. A shape of None is an unknown rank."""

    dtype: DType | None
    shape: DeclaredShape | None = None
    sparse: bool = False
    denotation: str = field(default="", compare=False)
    axis_denotations: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        dims = "" if self.shape is None else f"[{','.join('?' if d is None else str(d) for d in self.shape)}]"
        text = dtype_name(self.dtype) + dims
        return f"sparse({text})" if self.sparse else text


@dataclass(frozen=True, slots=True)
class SequenceType:
    element: ValueType | None
    denotation: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"seq({self.element or '?'})"


@dataclass(frozen=True, slots=True)
class MapType:
    key: DType
    value: ValueType | None
    denotation: str = field(default="", compare=False)

    def __str__(self) -> str:
        scalar = isinstance(self.value, TensorType) and not self.value.shape
        value = dtype_name(self.value.dtype) if scalar and isinstance(self.value, TensorType) else self.value or "?"
        return f"map({dtype_name(self.key)}, {value})"


@dataclass(frozen=True, slots=True)
class OptionalType:
    element: ValueType | None
    denotation: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"optional({self.element or '?'})"


@dataclass(frozen=True, slots=True)
class OpaqueType:
    domain: str
    name: str
    denotation: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"opaque({self.domain}, {self.name})"


ValueType: TypeAlias = TensorType | SequenceType | MapType | OptionalType | OpaqueType


def type_of(value: Value) -> ValueType:
    """The type of a value that flows through a graph."""
    if value is None:
        return OptionalType(None)
    if isinstance(value, list):
        return SequenceType(type_of(value[0]) if value else None)
    if isinstance(value, dict):
        key, item = next(iter(value.items()), (0, None))
        return MapType(STRING if isinstance(key, str) else np.dtype(np.int64), None if item is None else type_of(item))
    array = value if hasattr(value, "shape") else np.asarray(value)
    return TensorType(STRING if array.dtype.kind in "SUT" else array.dtype, tuple(array.shape))


def decode_text(data: bytes) -> str:
    """Bytes that are not UTF-8 survive a round trip as lone surrogates."""
    return data.decode("utf-8", "surrogateescape")


def encode_text(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")


def single(tensor: Tensor | float, role: str) -> Any:
    """The one value that `tensor` holds, as a Python object."""
    return tensor if isinstance(tensor, int | float) else as_scalar(tensor, role).item()


def as_scalar(tensor: Tensor, role: str) -> Tensor:
    if tensor.size != 1:
        raise ValueError(f"the {role} must be one value, and has shape {list(tensor.shape)}")
    return tensor.reshape(())
