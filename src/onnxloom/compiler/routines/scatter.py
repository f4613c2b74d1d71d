"""Updates that may collide, and so land one at a time."""

from functools import cache

from onnxloom.compiler.llvm.values import INT64
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.routines.vectors import copy_elements, in_vectors
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType


@cache
def scatter_kernel(target: Target, dtype: DType, operation: str | None, singly: bool) -> Code:
    """Copies `size` elements unless it works in place, then lands `count` runs of `width` updates.

    With no `operation` an update replaces. If they land `singly`, the width is 1.
    """
    writer = new_kernel(target)
    size, count, width = (argument(writer, position) for position in range(1, 4))
    x, places, updates, result = (writer.pointer(argument(writer, position)) for position in range(4, 8))
    with writer.when(argument(writer, 4).binary("ne", argument(writer, 7))):
        copy_elements(x, result, dtype, size)
    with writer.loop(0, count) as number:
        start = writer.load(places, INT64, number)
        vectors = [(0, 1)] if singly else in_vectors(writer, dtype, width)
        for offset, lanes in vectors:
            value = writer.load(updates, dtype, width * number + offset, lanes)
            if operation:
                value = OPERATIONS[operation](writer.load(result, dtype, start + offset, lanes), value)
            writer.store(value, result, start + offset)
    writer.ret(GO_ON)
    return writer.compile()
