"""The table by which native code reaches CPython and NumPy, so that it links with neither."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy._core import _multiarray_umath

from onnxloom.executable.abi import PYTHON_FACTS, PYTHON_FUNCTIONS

_INT64 = np.dtype(np.int64)
# Its place in NumPy's table of C functions, which never changes.
_PY_ARRAY_EMPTY = 184
_thing, _address = ctypes.py_object, ctypes.c_void_p
# From a table and two objects to a new object. The call keeps the interpreter's lock.
object_function: Callable[[int], Callable[[int, Any, Any], Any]] = ctypes.PYFUNCTYPE(_thing, _address, _thing, _thing)


def python_table() -> int:
    return ctypes.addressof(_table())


@cache
def _table() -> ctypes.Array[ctypes.c_int64]:
    opened = ctypes.PYFUNCTYPE(_address, _thing, _address)(("PyCapsule_GetPointer", ctypes.pythonapi))
    facts = {
        "header_bytes": object.__basicsize__,
        "tuple_items": tuple.__basicsize__,
        "PyArray_Empty": _address.from_address(opened(_multiarray_umath._ARRAY_API, None) + 8 * _PY_ARRAY_EMPTY).value,
        **{name: id(item) for name, item in {"None": None, "ndarray": np.ndarray, "str": str, "int64": _INT64}.items()},
    }
    words: list[Any] = [facts[name] for name in PYTHON_FACTS]
    words += [ctypes.cast(getattr(ctypes.pythonapi, name), _address).value for name in PYTHON_FUNCTIONS]
    return (ctypes.c_int64 * len(words))(*words)
