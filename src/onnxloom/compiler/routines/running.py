"""Loops in which each element depends on all those before it."""

from functools import cache

from onnxloom.compiler.formulas import neutral
from onnxloom.compiler.llvm.values import BOOL, INT64
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.routines.vectors import in_vectors
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType


@cache
def running_kernel(target: Target, dtype: DType, kind: str, exclusive: bool, reverse: bool) -> Code:
    """The running total down each of `rows` matrices. An `exclusive` one leaves out the element itself."""
    writer = new_kernel(target)
    rows, length, width = (argument(writer, position) for position in range(3))
    x, result = (writer.pointer(argument(writer, position)) for position in (3, 4))
    start = writer.constant(neutral(kind, dtype), dtype)
    step = -width if reverse else width
    with writer.when(length > 0), writer.loop(0, rows) as row:
        first = (length * row + (length - 1 if reverse else 0)) * width
        with writer.when(width.binary("eq", 1)):
            total = writer.variable(start)
            with writer.loop(0, length) as number:
                position = first - number if reverse else first + number
                before = total.get()
                after = OPERATIONS[kind](before, writer.load(x, dtype, position))
                total.set(after)
                writer.store(before if exclusive else after, result, position)
        with writer.when(width > 1):
            with writer.loop(first, first + width) as place:
                writer.store(start if exclusive else writer.load(x, dtype, place), result, place)
            with writer.loop(1, length) as number:
                line = first + step * number
                for column, lanes in in_vectors(writer, dtype, width):
                    term = writer.load(x, dtype, (line - step if exclusive else line) + column, lanes)
                    before = writer.load(result, dtype, line - step + column, lanes)
                    writer.store(OPERATIONS[kind](before, term), result, line + column)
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
