"""Looks up several entries of a small table at once."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from onnxloom.compiler.llvm.values import FLOAT32, INT64, Value
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# From a vector of unsigned positions to the entries there.
LookUp: TypeAlias = Callable[[Value], Value]
_BYTE = np.dtype(np.uint8)


def lookup_lanes(target: Target, dtype: DType, size: int) -> int:
    """How many of `size` floats to look up at once. Where that is 1, nothing beats plain loads."""
    if target.vector_bytes == 64:
        return 64 // dtype.itemsize if size * dtype.itemsize <= 1024 else 1
    if target.architecture == "aarch64":
        return 16 if dtype == FLOAT32 and size <= 32 else 1
    return 8 if target.vector_bytes == 32 and dtype == FLOAT32 and size <= 16 else 1


def table_lookup(table: Value, dtype: DType, size: int) -> LookUp:
    """Loads what is kept in registers, so call it outside the loop. `size` is a power of two."""
    writer = table.writer
    lanes = lookup_lanes(writer.target, dtype, size)
    if lanes == 1:
        return partial(_by_load, table, dtype)
    if writer.target.architecture == "aarch64":
        return _by_bytes(writer.load(table, _BYTE, 0, 4 * size))
    pieces = [writer.load(table, dtype, start, min(lanes, size)) for start in range(0, size, lanes)]
    if size < lanes:
        pieces = [pieces[0].shuffle(pieces[0], [lane % size for lane in range(lanes)])]
    return partial(_by_permutes, pieces)


def _by_load(table: Value, dtype: DType, position: Value) -> Value:
    return table.writer.load(table, dtype, position.cast(INT64))


def _by_permutes(pieces: list[Value], positions: Value) -> Value:
    """The low bits of a position pick within each register, or pair of them, and the others choose among those."""
    writer, dtype, lanes = positions.writer, pieces[0].dtype, positions.lanes
    index, suffix = positions.cast(np.dtype(f"i{dtype.itemsize}")), "s" if dtype == FLOAT32 else "d"
    if writer.target.vector_bytes == 32:
        found = [writer.call("llvm.x86.avx2.permps", [piece, index], dtype, lanes) for piece in pieces]
    else:
        name, pairs = f"llvm.x86.avx512.vpermi2var.p{suffix}.512", zip(pieces[::2], pieces[1::2] or pieces, strict=True)
        found = [writer.call(name, [first, index, second], dtype, lanes) for first, second in pairs]
    bit = lanes * len(pieces) // len(found)
    while len(found) > 1:
        is_odd = (index & bit).binary("ne", 0)
        found, bit = [is_odd.select(odd, even) for even, odd in zip(found[::2], found[1::2], strict=True)], 2 * bit
    return found[0]


def _by_bytes(table: Value) -> LookUp:
    """`tbl` picks bytes, so each of a float's four has a table of its own."""
    writer, size = table.writer, table.lanes // 4
    planes = [
        [
            table.shuffle(table, [4 * ((start + lane) % size) + byte for lane in range(16)])
            for start in range(0, size, 16)
        ]
        for byte in range(4)
    ]

    def interleave(even: Value, odd: Value) -> Value:
        return even.interleave(odd).as_lanes_of(np.dtype(f"u{2 * even.dtype.itemsize}"))

    def look_up(positions: Value) -> Value:
        name = f"llvm.aarch64.neon.tbl{len(planes[0])}.v16i8"
        found = [writer.call(name, [*plane, positions], _BYTE, 16) for plane in planes]
        return interleave(interleave(*found[:2]), interleave(*found[2:])).bits_as(FLOAT32)

    return look_up
