"""Native loops over arrays of Python strings. They hold the interpreter's lock, and call its stable C API."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from onnxloom.compiler.llvm.values import INT64, POINTER
from onnxloom.compiler.llvm.writer import Writer
from onnxloom.compiler.native.interpreter import array_data
from onnxloom.compiler.targets.target import host_target
from onnxloom.kernels.ml.encoders import KeyIndex
from onnxloom.values import STRING, Tensor

# Below this many strings, plain Python is done before a native call has begun.
_FEW_STRINGS = 64
# An object's header ends with its type.
_OBJECT_TYPE = object.__basicsize__ // 8 - 1


def are_all_text(x: Tensor) -> bool:
    """`x` is an array of objects."""
    if x.size < _FEW_STRINGS:
        return set(map(type, x.ravel().tolist())) <= {str}
    return bool(_type_checker()((x.ravel(),), x.size, str))


class NativeKeyIndex(KeyIndex):
    def find(self, x: Tensor) -> Tensor:
        if x.size < _FEW_STRINGS or x.dtype != STRING or not self._is_text:
            return super().find(x)
        positions = np.empty(x.size, INT64)
        _finder()((x.ravel(), positions), x.size, self._by_key, self.miss)
        return positions


@cache
def _type_checker() -> Callable[..., int]:
    writer = Writer(host_target(), "have_type", [POINTER, INT64, INT64])
    items, (_, count, wanted) = array_data(writer, 0), writer.parameters
    with writer.loop(0, count) as index:
        address = writer.load(items, INT64, index)
        with writer.when(address.binary("eq", 0)):
            writer.give(0)
        with writer.when(writer.load(writer.pointer(address), INT64, _OBJECT_TYPE).binary("ne", wanted)):
            writer.give(0)
    writer.give(1)
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64, ctypes.py_object)(writer.compile())


@cache
def _finder() -> Callable[..., int]:
    writer = Writer(host_target(), "find_strings", [POINTER, POINTER, POINTER, INT64, INT64, INT64])
    # Addresses differ from process to process, so they are arguments and the machine code can be cached.
    _, get_item, as_integer, count, table, miss = writer.parameters
    items, positions = array_data(writer, 0), array_data(writer, 1)
    with writer.loop(0, count) as index:
        writer.store(miss, positions, index)
        with writer.when((item := writer.load(items, INT64, index)).binary("ne", 0)):
            found = writer.call(get_item, [table, item])
            with writer.when(found.binary("ne", 0)):
                writer.store(writer.call(as_integer, [found]), positions, index)
    writer.give(0)
    word, thing, address = ctypes.c_int64, ctypes.py_object, ctypes.c_void_p
    find = ctypes.PYFUNCTYPE(word, thing, address, address, word, thing, word)(writer.compile())
    api = [ctypes.cast(f, address) for f in (ctypes.pythonapi.PyDict_GetItem, ctypes.pythonapi.PyLong_AsSsize_t)]
    return lambda arrays, *rest: find(arrays, *api, *rest)
