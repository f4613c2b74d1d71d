"""What products of quantized matrices need: sums of four byte products, and bytes read as wider words."""

from functools import cache

import numpy as np

from onnxloom.compiled.native.interpreter import GO_ON, KERNEL_PARAMETERS, argument
from onnxloom.compiled.native.processor import processor
from onnxloom.compiled.native.values import INT32, Operand, Value, matched, type_name
from onnxloom.compiled.native.writer import Writer

_BYTE = np.dtype(np.uint8)
_PIECE = 64


def has_byte_products() -> bool:
    return processor().has("avx512vnni") or processor().has("avxvnni")


def add_byte_products(total: Operand, unsigned: Value, signed: Value) -> Value:
    """`total` plus the products of the four bytes in each int32 of the two."""
    total, unsigned, signed = matched(unsigned.like(total), unsigned, signed)
    writer, lanes = total.writer, total.lanes
    if has_byte_products() and lanes >= 4:
        as_bytes = [
            writer.assign(f"bitcast {x} to {type_name(_BYTE, 4 * lanes)}", _BYTE, 4 * lanes) for x in (unsigned, signed)
        ]
        return writer.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", [total, *as_bytes], INT32, lanes)
    for bit in range(0, 32, 8):
        total += (unsigned.binary("shr", bit) & 255) * signed.binary("shl", 24 - bit).binary("shr", 24)
    return total


@cache
def copy_kernel() -> int:
    """Its arguments are a count of rows, the bytes of one, the source and the target."""
    writer = Writer("copy", KERNEL_PARAMETERS)
    size, source, target = argument(writer, 0) * argument(writer, 1), argument(writer, 2), argument(writer, 3)
    whole = size - size.binary("rem", _PIECE)
    for start, stop, piece in ((writer.integer(0), whole, _PIECE), (whole, size, 1)):
        with writer.loop(start, stop, piece) as index:
            writer.store(writer.load(writer.pointer(source), _BYTE, index, piece), writer.pointer(target), index)
    writer.give(GO_ON)
    return writer.compile()
