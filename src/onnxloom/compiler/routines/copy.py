"""Copies rows of bytes, so that they can be read as wider words."""

from functools import cache

import numpy as np

from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target

_BYTE = np.dtype(np.uint8)
_PIECE = 64


@cache
def copy_kernel(target: Target) -> Code:
    """Its arguments are a count of rows, the bytes of one, the source and the target."""
    writer = new_kernel(target)
    size, source, copy = argument(writer, 0) * argument(writer, 1), argument(writer, 2), argument(writer, 3)
    whole = size - size.binary("rem", _PIECE)
    for start, stop, piece in ((writer.integer(0), whole, _PIECE), (whole, size, 1)):
        with writer.loop(start, stop, piece) as index:
            writer.store(writer.load(writer.pointer(source), _BYTE, index, piece), writer.pointer(copy), index)
    writer.give(GO_ON)
    return writer.compile()
