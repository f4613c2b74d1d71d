"""LLVM values that Python's operators compute with. A scalar or a Python number is splatted to match a vector."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from onnxloom.values import DType

if TYPE_CHECKING:
    from onnxloom.compiler.llvm.writer import Writer

BOOL, UINT8, INT8 = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.int8)
UINT64 = np.dtype(np.uint64)
INT16, INT32, INT64 = np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# No tensor of objects reaches native code, so that dtype is free to stand for pointers.
POINTER = np.dtype(object)

ValueOrNumber: TypeAlias = "Value | int | float"
# The instruction for floats, signed integers and unsigned ones.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
}
_COLUMN_OF_KIND = {"f": 0, "i": 1, "u": 2, "b": 2, "O": 2}
_NEUTRAL = {"add": "0", "sub": "0", "mul": "1", "shl": "0", "shr": "0"}


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = "float" if dtype.itemsize == 4 else "double"
    else:
        element = {"O": "ptr", "b": "i1"}.get(dtype.kind) or f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def type_suffix(dtype: DType, lanes: int) -> str:
    """A type as the names of overloaded intrinsics spell it."""
    element = {"f": f"f{8 * dtype.itemsize}", "O": "p0"}.get(dtype.kind) or type_name(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def literal_text(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", dtype.type(number)).hex().upper()
    return str(int(number))


class Value:
    """An SSA value. The `line` that defines it decides how far its users can be hoisted."""

    __slots__ = ("dtype", "lanes", "line", "name", "text", "type", "writer")

    def __init__(self, writer: Writer, name: str, dtype: DType, lanes: int = 1, line: int = 0) -> None:
        self.writer = writer
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.line = line
        self.type = type_name(dtype, lanes)
        self.text = f"{self.type} {name}"

    def __str__(self) -> str:
        return self.text

    def binary(self, operation: str, other: ValueOrNumber) -> Value:
        kind = self.dtype.kind
        right = self.like(other)
        if kind != "f" and right.lanes == 1 and _NEUTRAL.get(operation) == right.name:
            return self
        left, right = (self, right) if self.lanes == right.lanes else matched(self, right)
        instruction = _INSTRUCTIONS[operation][_COLUMN_OF_KIND[kind]]
        dtype = BOOL if "cmp" in instruction else left.dtype
        text = f"{instruction} {left.text}, {right.name}"
        if operation in ("div", "rem") and kind != "f" and not (isinstance(other, int) and other > 0):
            # It may trap, so it must not be hoisted above the branch that guards it.
            return self.writer.assign(text, dtype, left.lanes)
        return self.writer.compute(text, dtype, left.lanes, left, right)

    def like(self, number: ValueOrNumber) -> Value:
        return number if isinstance(number, Value) else self.writer.constant(number, self.dtype)

    def __add__(self, other: ValueOrNumber) -> Value:
        return self.binary("add", other)

    def __sub__(self, other: ValueOrNumber) -> Value:
        return self.binary("sub", other)

    def __rsub__(self, other: ValueOrNumber) -> Value:
        return self.like(other) - self

    def __mul__(self, other: ValueOrNumber) -> Value:
        return self.binary("mul", other)

    def __truediv__(self, other: ValueOrNumber) -> Value:
        return self.binary("div", other)

    def __rtruediv__(self, other: ValueOrNumber) -> Value:
        return self.like(other) / self

    def __and__(self, other: ValueOrNumber) -> Value:
        return self.binary("and", other)

    def __or__(self, other: ValueOrNumber) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: ValueOrNumber) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: ValueOrNumber) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: ValueOrNumber) -> Value:
        return self.binary("shr", other)

    def __lt__(self, other: ValueOrNumber) -> Value:
        return self.binary("lt", other)

    def __gt__(self, other: ValueOrNumber) -> Value:
        return self.binary("gt", other)

    def __invert__(self) -> Value:
        return self.binary("xor", 1 if self.dtype == BOOL else -1)

    def __neg__(self) -> Value:
        if self.dtype.kind == "f":
            return self.writer.compute(f"fneg {self}", self.dtype, self.lanes, self)
        return 0 - self

    __radd__, __rmul__ = __add__, __mul__

    def is_nan(self) -> Value:
        return self.binary("ne", self)

    def select(self, if_true: ValueOrNumber, if_false: ValueOrNumber) -> Value:
        first, second = matched(if_true, if_false, lanes=self.lanes)
        return self.writer.compute(f"select {self}, {first}, {second}", first.dtype, first.lanes, self, first, second)

    def intrinsic(self, name: str, *others: ValueOrNumber) -> Value:
        """One of LLVM's functions whose arguments and result have one type."""
        arguments = matched(self, *others)
        lanes = arguments[0].lanes
        return self.writer.evaluate(f"llvm.{name}.{type_suffix(self.dtype, lanes)}", arguments, self.dtype, lanes)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        vector = type_name(self.dtype, lanes)
        if not self.name.startswith("%"):
            return Value(self.writer, f"splat ({self})", self.dtype, lanes)
        first = self.writer.compute(f"insertelement {vector} poison, {self}, i32 0", self.dtype, lanes, self)
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, positions: Sequence[int]) -> Value:
        """Picks from the lanes of this vector followed by those of `other`."""
        if len(positions) == 1:
            return self.writer.compute(f"extractelement {self}, i32 {positions[0]}", self.dtype, 1, self)
        order = self.writer.vector(positions, INT32)
        return self.writer.compute(f"shufflevector {self}, {other}, {order}", self.dtype, len(positions), self, other)

    def interleave(self, other: Value) -> Value:
        """A lane of this vector, then one of `other`, and so on."""
        return self.shuffle(other, [lane + side for lane in range(self.lanes) for side in (0, self.lanes)])

    def part(self, start: int, lanes: int) -> Value:
        return self if lanes == self.lanes else self.shuffle(self, range(start, start + lanes))

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return self.writer.call(f"llvm.vector.reduce.or.{type_suffix(BOOL, self.lanes)}", [self], BOOL)

    def lane_bits(self) -> Value:
        """An int64 with a bit for each lane of a boolean vector."""
        packed = self.writer.assign(f"bitcast {self} to i{self.lanes}", INT64)
        return self.writer.assign(f"zext i{self.lanes} {packed.name} to i64", INT64)

    def count(self) -> Value:
        """How many lanes of a boolean vector hold."""
        return self.lane_bits().intrinsic("ctpop")

    def as_lanes_of(self, dtype: DType) -> Value:
        """The same bytes, as more or fewer lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.writer.compute(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes, self)

    def bits_as(self, dtype: DType) -> Value:
        return self._convert("bitcast", dtype)

    def cast(self, dtype: DType) -> Value:
        """As NumPy converts."""
        source, target = self.dtype, dtype
        if source == target:
            return self
        if target == BOOL:
            return self.binary("ne", 0)
        if source.kind == "O" or target.kind == "O":
            return self._convert("ptrtoint" if source.kind == "O" else "inttoptr", target)
        if source.kind == target.kind == "i" and self.name.isdigit() and int(self.name) <= np.iinfo(target).max:
            return self.writer.constant(int(self.name), target)
        wider = target.itemsize > source.itemsize or source == BOOL
        if source.kind == "f" and target.kind == "f":
            return self._convert("fpext" if wider else "fptrunc", target)
        if source.kind == "f":
            # Out of range, LLVM's result is poison; frozen, it is whatever the processor gives, as in NumPy.
            whole = self._convert("fptosi", INT32 if np.can_cast(target, INT32) else INT64)
            return self.writer.assign(f"freeze {whole}", whole.dtype, whole.lanes).cast(target)
        if target.kind == "f":
            return self._convert("sitofp" if source.kind == "i" else "uitofp", target)
        if wider:
            return self._convert("sext" if source.kind == "i" else "zext", target)
        return self._convert("trunc" if target.itemsize < source.itemsize else "bitcast", target)

    def narrowed(self, dtype: DType) -> Value:
        """An integer that is known to fit a smaller type. LLVM may then pack it, or undo this for nothing."""
        return self._convert("trunc nsw" if dtype.kind == "i" else "trunc nuw", dtype)

    def _convert(self, instruction: str, dtype: DType) -> Value:
        return self.writer.compute(f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes, self)


def concatenate(vectors: Sequence[Value]) -> Value:
    """Joins vectors of one length. Their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first = concatenate(vectors[:half])
    second = concatenate(vectors[half:])
    return first.shuffle(second, range(2 * first.lanes))


def vector_of(scalars: Sequence[Value]) -> Value:
    vector = scalars[0].splat(len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        vector = vector.writer.assign(f"insertelement {vector}, {scalar}, i32 {lane}", vector.dtype, vector.lanes)
    return vector


def matched(*operands: ValueOrNumber, lanes: int = 1) -> list[Value]:
    """The operands as values with one number of lanes. Numbers take the type of the first value."""
    first = None
    for operand in operands:
        if isinstance(operand, Value):
            first = first or operand
            lanes = max(lanes, operand.lanes)
    assert first is not None
    return [first.like(operand).splat(lanes) for operand in operands]
