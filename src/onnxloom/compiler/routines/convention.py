"""How a routine is written.

A routine is a cached function from a target, and from any settings, to `Code`. It starts a `new_kernel`, reads each
`argument` of its `Invoke`, and ends with `writer.give(GO_ON)`. Its tables hold offsets, and never an address.
"""

from onnxloom.compiler.llvm.values import INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.targets.target import Target

# What a kernel gives. FAULT means that an index is out of range.
GO_ON, JUMP, FAULT = 0, 1, 2


def new_kernel(target: Target) -> Writer:
    """Its parameters lead to its arguments, and then give its share of the work, the shares, and its thread."""
    return Writer(target, "kernel", (POINTER, POINTER, INT64, INT64, INT64))


def argument(writer: Writer, position: Integer) -> Value:
    """A number, or the address of a stage for `writer.pointer`."""
    words, frame, *_ = writer.parameters
    first, second = (writer.load(frame, INT64, writer.load(words, INT64, 3 * position + part)) for part in range(2))
    return first + second + number_argument(writer, position)


def number_argument(writer: Writer, position: Integer) -> Value:
    """One that depends on no size."""
    return writer.load(writer.parameters[0], INT64, 3 * position + 2)
