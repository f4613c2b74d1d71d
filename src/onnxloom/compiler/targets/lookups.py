"""Looks up several entries of a small table at once."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from onnxloom.compiler.llvm.values import FLOAT32, INT64, UINT8, Value
from onnxloom.compiler.targets.levels import LookupMethod, TableLookup
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# From a vector of unsigned positions to the entries there.
LookUp: TypeAlias = Callable[[Value], Value]
_SHUFFLED_BYTES = 16


def lookup_lanes(target: Target, dtype: DType, size: int) -> int:
    """How many of `size` floats to look up at once. Where that is 1, nothing beats plain loads."""
    lookup = target.abilities.table_lookup
    if lookup is None or size * dtype.itemsize > lookup.most_bytes:
        return 1
    return lookup.lanes.get(dtype, 1)


def table_lookup(table: Value, dtype: DType, size: int) -> LookUp:
    """Loads the table into registers, so call it outside the loop. `size` is a power of two."""
    writer = table.writer
    lookup = writer.target.abilities.table_lookup
    lanes = lookup_lanes(writer.target, dtype, size)
    if lookup is None or lanes == 1:
        return partial(_by_load, table, dtype)
    if lookup.method is LookupMethod.SHUFFLE_BYTES:
        return _by_byte_shuffles(lookup, writer.load(table, UINT8, 0, size * dtype.itemsize))
    registers = [writer.load(table, dtype, start, min(lanes, size)) for start in range(0, size, lanes)]
    if size < lanes:
        registers = [registers[0].shuffle(registers[0], [lane % size for lane in range(lanes)])]
    return partial(_by_permutes, lookup, registers)


def _by_load(table: Value, dtype: DType, position: Value) -> Value:
    return table.writer.load(table, dtype, position.cast(INT64))


def _by_permutes(lookup: TableLookup, registers: list[Value], positions: Value) -> Value:
    """The low bits of a position pick within each register, or pair of them, and the others choose among those."""
    writer, lanes = positions.writer, positions.lanes
    dtype = registers[0].dtype
    index = positions.cast(np.dtype(f"i{dtype.itemsize}"))
    name = lookup.intrinsic.format(precision="s" if dtype == FLOAT32 else "d")
    if lookup.method is LookupMethod.PERMUTE_ONE_REGISTER:
        found = [writer.call(name, [register, index], dtype, lanes) for register in registers]
    else:
        # A lone register is paired with itself.
        pairs = zip(registers[::2], registers[1::2] or registers, strict=True)
        found = [writer.call(name, [first, index, second], dtype, lanes) for first, second in pairs]
    bit = lanes * len(registers) // len(found)
    while len(found) > 1:
        is_odd = (index & bit).binary("ne", 0)
        found = [is_odd.select(odd, even) for even, odd in zip(found[::2], found[1::2], strict=True)]
        bit *= 2
    return found[0]


def _by_byte_shuffles(lookup: TableLookup, table: Value) -> LookUp:
    """The instruction picks bytes, so each of a float32's four has a plane of its own."""
    size = table.lanes // FLOAT32.itemsize

    def register(byte: int, start: int) -> Value:
        entries = ((start + lane) % size for lane in range(_SHUFFLED_BYTES))
        return table.shuffle(table, [FLOAT32.itemsize * entry + byte for entry in entries])

    starts = range(0, size, _SHUFFLED_BYTES)
    planes = [[register(byte, start) for start in starts] for byte in range(FLOAT32.itemsize)]
    name = lookup.intrinsic.format(registers=len(starts))

    def interleave(even: Value, odd: Value) -> Value:
        return even.interleave(odd).as_lanes_of(np.dtype(f"u{2 * even.dtype.itemsize}"))

    def look_up(positions: Value) -> Value:
        found = [table.writer.call(name, [*plane, positions], UINT8, _SHUFFLED_BYTES) for plane in planes]
        return interleave(interleave(*found[:2]), interleave(*found[2:])).bits_as(FLOAT32)

    return look_up
