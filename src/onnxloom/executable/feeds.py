"""Checks what callers feed against the model's inputs, and converts what loses nothing that matters."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from onnxloom.errors import FeedError, listed, quoted, shortened
from onnxloom.limits import check_tensor_size
from onnxloom.values import (
    STRING,
    DType,
    MapType,
    OptionalType,
    SequenceType,
    Tensor,
    TensorType,
    Value,
    ValueType,
    decode_text,
    dtype_name,
    is_float,
    type_of,
)


class _MismatchError(ValueError):
    """Its text, if any, says why the value does not fit."""


class Declared(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def type(self) -> ValueType | None: ...


def checked_feeds(inputs: Sequence[Declared], feeds: Mapping[str, Value]) -> list[Value]:
    missing = [info for info in inputs if info.name not in feeds and not isinstance(info.type, OptionalType)]
    if missing:
        names = listed(info.name for info in missing)
        expects = f"; it expects {shortened(missing[0].type)}" if len(missing) == 1 else ""
        noun = "input" if len(missing) == 1 else "inputs"
        raise FeedError(f"No value is fed for the {noun} {names}{expects}.")
    return [checked_feed(info, feeds.get(info.name)) for info in inputs]


def checked_feed(info: Declared, value: Value) -> Value:
    """`value` as kernels take it. Raises FeedError if it does not fit the input."""
    try:
        return _converted(info.type, value)
    except (ValueError, TypeError, OverflowError, MemoryError) as error:
        reason = f": {shortened(error).rstrip('.')}" if str(error) else ""
        wanted, given = shortened(info.type), shortened(_described(value))
        raise FeedError(f"The input {quoted(info.name)} expects {wanted}, and got {given}{reason}.") from None


def _described(value: Value) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype") and isinstance(value.dtype, np.dtype):
        return str(type_of(value))
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _converted(expected: ValueType | None, value: Value) -> Value:
    if isinstance(expected, TensorType):
        return _tensor(expected, value)
    if isinstance(expected, OptionalType):
        return None if value is None else _converted(expected.element, value)
    if isinstance(expected, SequenceType):
        if not isinstance(value, list | tuple):
            raise _MismatchError("a sequence is fed as a list")
        return [_converted(expected.element, item) for item in value]
    if isinstance(expected, MapType):
        # onnxruntime takes a list of dicts for a map input, as a batch of rows.
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
            return [_map(expected, item) for item in value]
        return _map(expected, value)
    return value if value is None or isinstance(value, list | dict) else _tensor(TensorType(None), value)


def _map(expected: MapType, value: Value) -> dict[int | str, Value]:
    if not isinstance(value, Mapping):
        raise _MismatchError("a map is fed as a dict")
    for key in value:
        if not isinstance(key, str if expected.key == STRING else int | np.integer):
            raise _MismatchError(f"the key {quoted(key)} is not of type {dtype_name(expected.key)}")
    scalars = isinstance(expected.value, TensorType) and not any(np.ndim(item) for item in value.values())
    if scalars and isinstance(expected.value, TensorType):
        items = _tensor(TensorType(expected.value.dtype), list(value.values()))
        return dict(zip(value, items, strict=True))
    return {key: _converted(expected.value, item) for key, item in value.items()}


def _tensor(expected: TensorType, value: Value) -> Tensor:
    if value is None or isinstance(value, dict):
        raise _MismatchError
    # Naming np.ma imports it.
    if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise _MismatchError("fill its masked values first")
    if hasattr(value, "toarray"):  # SciPy's sparse matrices.
        check_tensor_size(value.shape, value.dtype)
        value = value.toarray()
    keep_objects = expected.dtype == STRING and not isinstance(value, np.ndarray)
    array = np.asarray(value, STRING if keep_objects else None)
    if expected.shape is not None:
        _check_shape(expected, array)
    if array.dtype.kind in "SUT" or (array.dtype == STRING and expected.dtype == STRING):
        array = _text(array)
    if expected.dtype is None or array.dtype == expected.dtype:
        return array
    return _cast(array, expected.dtype)


def _check_shape(expected: TensorType, array: Tensor) -> None:
    assert expected.shape is not None
    # Code written for onnxruntime, which checks no shape against a scalar's, often feeds one as a vector.
    if array.ndim != len(expected.shape) and (expected.shape or array.size != 1):
        hint = " (for one row, add a leading axis)" if array.ndim + 1 == len(expected.shape) > 1 else ""
        raise _MismatchError(f"the rank must be {len(expected.shape)}, not {array.ndim}{hint}")
    for axis, (wanted, size) in enumerate(zip(expected.shape, array.shape, strict=False)):
        # Some exporters write -1 for a size that may vary.
        if isinstance(wanted, int) and 0 <= wanted != size:
            raise _MismatchError(f"dimension {axis} must be {wanted}, not {size}")


def _text(array: Tensor) -> Tensor:
    array = array.astype(STRING, copy=False)
    items = array.ravel().tolist()
    if set(map(type, items)) <= {str}:
        return array
    for index, item in enumerate(items):
        if not isinstance(item, str | bytes):
            raise _MismatchError(f"element {index} is {item!r:.40}, which is not text")
    texts = [decode_text(item) if isinstance(item, bytes) else str(item) for item in items]
    return np.array(texts, STRING).reshape(array.shape)


def _cast(array: Tensor, dtype: DType) -> Tensor:
    """Numbers become floats; they become integers or booleans only if no value changes."""
    if array.dtype == STRING and dtype != STRING and not any(isinstance(item, str) for item in array.flat):
        array = np.array(array.tolist())
    if array.size and (STRING in (dtype, array.dtype) or array.dtype.kind in "mM" or array.dtype.names):
        raise _MismatchError
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise _MismatchError
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if not (is_float(dtype) or dtype.kind == "c" or np.array_equal(cast, array)):
            raise _MismatchError(f"not every value fits {dtype_name(dtype)}")
    return cast
