"""Loops in which each element depends on all those before it."""

from functools import cache

from onnxloom.compiler.formulas import neutral
from onnxloom.compiler.llvm.values import BOOL, INT64
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType


@cache
def running_kernel(target: Target, dtype: DType, kind: str, exclusive: bool) -> Code:
    """The running sum or product along each row. An `exclusive` one leaves out the element itself."""
    writer = new_kernel(target)
    rows, length = argument(writer, 0), argument(writer, 1)
    x, result = (writer.pointer(argument(writer, position)) for position in (2, 3))
    with writer.loop(0, rows) as row:
        total = writer.variable(writer.constant(neutral(kind, dtype), dtype))
        with writer.loop(length * row, length * row + length) as position:
            before = total.get()
            total.set(after := before.binary(kind, writer.load(x, dtype, position)))
            writer.store(before if exclusive else after, result, position)
    writer.ret(GO_ON)
    return writer.compile()


@cache
def true_positions_kernel(target: Target) -> Code:
    """Lists and counts the positions of the true ones among `size` booleans. The list has room for them all."""
    writer = new_kernel(target)
    size = argument(writer, 1)
    flags, positions, count = (writer.pointer(argument(writer, position)) for position in (2, 3, 4))
    found = writer.variable(writer.integer(0))
    with writer.loop(0, size) as position:
        # A false one is written too, and then overwritten, so that no branch depends on the data.
        writer.store(writer.integer(position), positions, found.get())
        found.set(found.get() + writer.load(flags, BOOL, position).cast(INT64))
    writer.store(found.get(), count)
    writer.ret(GO_ON)
    return writer.compile()
