"""The instructions that portable LLVM has no word for, each with a form for every target."""

import numpy as np

from onnxloom.compiler.llvm.values import INT32, Value, ValueOrNumber, matched, type_name
from onnxloom.compiler.llvm.writer import Writer
from onnxloom.compiler.targets.target import Target

_BYTE = np.dtype(np.uint8)


def pause(writer: Writer) -> None:
    """Tells the processor that this is a waiting loop."""
    if writer.target.architecture == "x86_64":
        writer.call_void("llvm.x86.sse2.pause", ())
    else:
        # `yield` does nothing on most cores, while `isb` holds one for some tens of cycles.
        writer.call_void("llvm.aarch64.isb", [writer.constant(15, INT32)])


def has_byte_products(target: Target) -> bool:
    return target.level in ("avxvnni", "avx512vnni")


def add_byte_products(total: ValueOrNumber, unsigned: Value, signed: Value) -> Value:
    """`total` plus the products of the four bytes in each int32 of the two."""
    total, unsigned, signed = matched(unsigned.like(total), unsigned, signed)
    writer, lanes = total.writer, total.lanes
    if has_byte_products(writer.target) and lanes >= 4:
        as_bytes = [
            writer.assign(f"bitcast {x} to {type_name(_BYTE, 4 * lanes)}", _BYTE, 4 * lanes) for x in (unsigned, signed)
        ]
        return writer.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", [total, *as_bytes], INT32, lanes)
    for bit in range(0, 32, 8):
        total += (unsigned.binary("shr", bit) & 255) * signed.binary("shl", 24 - bit).binary("shr", 24)
    return total
