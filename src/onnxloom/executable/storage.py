"""Executables and signatures to and from bytes: JSON, followed by the bytes of the arrays."""

import json
import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from onnxloom import values
from onnxloom.executable import format, signature
from onnxloom.values import STRING, DType

_CLASSES = {
    name: item
    for module in (values, format, signature)
    for name, item in vars(module).items()
    if isinstance(item, type) and item.__module__ == module.__name__
}
_WORD = 8


def dumps(root: Any) -> bytes:
    """A JSON list is a tuple, and an object has one key, which names a type."""
    raw = bytearray()

    def placed(data: bytes) -> int:
        raw.extend(bytes(-len(raw) % _WORD) + data)
        return len(raw) - len(data)

    def encoded(item: Any) -> Any:
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, np.dtype):
            return {"dtype": [item.name]}
        if isinstance(item, bytes):
            return {"bytes": [placed(item), len(item)]}
        if isinstance(item, np.ndarray) and item.dtype == STRING:
            return {"strings": [item.shape, item.ravel().tolist()]}
        if isinstance(item, np.ndarray):
            return {"array": [encoded(item.dtype), item.shape, placed(item.tobytes())]}
        parts = [getattr(item, field.name) for field in fields(item)] if is_dataclass(item) else item
        listed = [encoded(part) for part in (item.items() if isinstance(item, dict) else parts)]
        return listed if type(item) is tuple else {type(item).__name__: listed}

    text = json.dumps(encoded(root), separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    return len(text).to_bytes(_WORD, "little") + text + raw


def loads(data: bytes, dtype_named: Callable[[str], DType] = np.dtype) -> Any:
    """Its arrays are read-only."""
    start = _WORD + int.from_bytes(data[:_WORD], "little")

    def strings(shape: tuple[int, ...], items: tuple[str, ...]) -> Any:
        array = np.array(items, STRING).reshape(shape)
        array.flags.writeable = False
        return array

    makers: dict[str, Callable[..., Any]] = {
        **_CLASSES,
        "dtype": dtype_named,
        "bytes": lambda offset, size: data[start + offset : start + offset + size],
        "array": lambda dtype, shape, at: np.frombuffer(data, dtype, math.prod(shape), start + at).reshape(shape),
        "strings": strings,
        "list": lambda *items: _List(items),
        "dict": lambda *pairs: dict(pairs),
    }

    def restored(item: Any) -> Any:
        if type(item) is list:
            return tuple(map(restored, item))
        return list(item) if type(item) is _List else item

    def decoded(item: dict[str, Any]) -> Any:
        ((name, parts),) = item.items()
        return makers[name](*restored(parts))

    return restored(json.loads(data[_WORD:start], object_hook=decoded))


class _List(list[Any]):
    """A list that stays one, where those of JSON become tuples."""
