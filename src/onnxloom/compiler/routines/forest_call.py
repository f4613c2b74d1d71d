"""What the parts of a forest's kernel share: its arguments, its records, and the keys of its features."""

import numpy as np

from onnxloom.compiler.llvm.values import INT64, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.routines.convention import argument
from onnxloom.forests.records import FOREST
from onnxloom.values import DType

BYTE, UINT32 = np.dtype(np.uint8), np.dtype(np.uint32)


class Record:
    """One of an array of records. A field is loaded where it is asked for, and an integer comes as an int64."""

    def __init__(self, table: Value, dtype: DType, number: Integer = 0) -> None:
        self._writer = table.writer
        self._dtype = dtype
        self._start = shifted(table, number * dtype.itemsize)

    def __getitem__(self, name: str) -> Value:
        assert self._dtype.fields is not None
        dtype, offset, *_ = self._dtype.fields[name]
        value = self._writer.load(shifted(self._start, offset), dtype)
        return value if dtype.kind == "f" else value.cast(INT64)


class ForestCall:
    """`x` is [rows, width] of `dtype`, and `scores` is float64 [rows, targets]."""

    def __init__(self, writer: Writer, dtype: DType) -> None:
        self.writer = writer
        self.dtype = dtype
        self.key_dtype, self.signed_dtype = (np.dtype(f"{kind}{dtype.itemsize}") for kind in "ui")
        self.rows, self.width, *addresses = (argument(writer, position) for position in range(6))
        self.x, self.scores, self.scratch, self._memory = map(writer.pointer, addresses)
        self.numbers = Record(self._memory, FOREST)

    def table(self, name: str) -> Value:
        return shifted(self._memory, self.numbers[name])

    def keys(self, values: Value, column: Value) -> Value:
        """As `forests.splits` defines them."""
        signed = self.signed_dtype
        top = 8 * self.dtype.itemsize - 1
        # Adding zero makes -0.0 plain.
        bits = (values + 0).bits_as(signed)
        is_nan = values.is_nan()
        nan_key = -(column & 1).cast(signed)
        # A negative float has all its bits flipped, and any other its sign alone.
        ordered = bits ^ ((bits >> top) | (-1 << top))
        return is_nan.select(nan_key, ordered).cast(self.key_dtype)

    def signed_keys(self, values: Value, column: Value) -> Value:
        """In the same order, as the bounds of a search are."""
        return self.keys(values, column).cast(self.signed_dtype) ^ (-1 << (8 * self.dtype.itemsize - 1))


def shifted(pointer: Value, n_bytes: Integer) -> Value:
    return pointer if isinstance(n_bytes, int) and not n_bytes else pointer.writer.element(pointer, BYTE, n_bytes)


def unsigned_at(table: Value, index: Integer) -> Value:
    """A uint32, as an int64."""
    return table.writer.load(table, UINT32, index).cast(INT64)
