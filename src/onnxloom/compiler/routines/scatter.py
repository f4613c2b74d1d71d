"""Updates that may collide, and so land one at a time."""

from functools import cache

from onnxloom.compiler.llvm.values import INT64
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType


@cache
def adding_kernel(target: Target, dtype: DType) -> Code:
    writer = new_kernel(target)
    size, count = argument(writer, 1), argument(writer, 2)
    x, places, updates, result = (writer.pointer(argument(writer, position)) for position in range(3, 7))
    with writer.loop(0, size) as position:
        writer.store(writer.load(x, dtype, position), result, position)
    with writer.loop(0, count) as position:
        place = writer.load(places, INT64, position)
        writer.store(writer.load(result, dtype, place) + writer.load(updates, dtype, position), result, place)
    writer.give(GO_ON)
    return writer.compile()
