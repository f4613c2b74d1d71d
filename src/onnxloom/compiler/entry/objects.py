"""Reading and making Python's objects from native code, through the table of `executable.python_api`."""

from collections.abc import Sequence

import numpy as np

from onnxloom.compiler.llvm.values import INT32, INT64, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.executable.abi import PYTHON_FACTS, PYTHON_FUNCTIONS

_BYTE = np.dtype(np.uint8)
_TABLE = (*PYTHON_FACTS, *PYTHON_FUNCTIONS)
# The bytes from the end of an object's header to its fields, as CPython's and NumPy 2's stable interfaces have them.
_TYPE, _LENGTH = -8, 0
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = 0, 8, 16, 40, 48
_KIND, _BYTE_ORDER, _ITEM_BYTES = 8, 10, 24
_C_CONTIGUOUS = 1


class Python:
    """An object is its address, as an int64."""

    def __init__(self, writer: Writer, table: Value) -> None:
        self.writer = writer
        self._table = table
        self._header = self["header_bytes"]

    def __getitem__(self, name: str) -> Value:
        return self.writer.load(self._table, INT64, _TABLE.index(name))

    def call(self, function: str, *arguments: Integer) -> Value:
        return self.writer.call(self.writer.pointer(self[function]), [*map(self.writer.integer, arguments)])

    def _field(self, thing: Value, offset: int, dtype: np.dtype = INT64) -> Value:
        return self.writer.load(self.writer.pointer(thing + self._header + offset), dtype).cast(INT64)

    def has_type(self, thing: Value, name: str) -> Value:
        return self._field(thing, _TYPE).binary("eq", self[name])

    def length(self, items: Value) -> Value:
        return self._field(items, _LENGTH)

    def item(self, items: Value, position: Integer) -> Value:
        """Of a tuple."""
        return self.writer.load(self.writer.pointer(items + self["tuple_items"]), INT64, position)

    def data(self, array: Value) -> Value:
        return self._field(array, _DATA)

    def rank(self, array: Value) -> Value:
        return self._field(array, _RANK, INT32)

    def shape(self, array: Value) -> Value:
        """The address of its sizes."""
        return self._field(array, _SHAPE)

    def size(self, array: Value, axis: Integer) -> Value:
        return self.writer.load(self.writer.pointer(self.shape(array)), INT64, axis)

    def item_bytes(self, array: Value) -> Value:
        return self._field(self._field(array, _DTYPE), _ITEM_BYTES)

    def is_dense(self, array: Value, kind: Integer) -> Value:
        """Whether its elements are of that kind of dtype, in this machine's byte order and in C order."""
        dtype = self._field(array, _DTYPE)
        is_native = self._field(dtype, _BYTE_ORDER, _BYTE).binary("ne", ord(">"))
        in_order = (self._field(array, _FLAGS, INT32) & _C_CONTIGUOUS) > 0
        return self._field(dtype, _KIND, _BYTE).binary("eq", kind) & is_native & in_order

    def new_array(self, rank: Value, shape: Value, dtype: Value, *held: Value) -> Value:
        self.call("Py_IncRef", dtype)
        return self.made(self.call("PyArray_Empty", rank, shape, dtype, 0), held)

    def made(self, thing: Value, held: Sequence[Value] = ()) -> Value:
        """If there was no memory for it, the function ends with that error, and lets go of what it `held`."""
        with self.writer.when(thing.binary("eq", 0)):
            for other in held:
                self.call("Py_DecRef", other)
            self.writer.ret(0)
        return thing

    def ret_none(self, *held: Value) -> None:
        for other in held:
            self.call("Py_DecRef", other)
        self.call("Py_IncRef", self["None"])
        self.writer.ret(self["None"])
