"""The instructions that portable LLVM has no word for, each with a form for every target."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxloom.compiler.llvm.values import (
    BOOL,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    Value,
    ValueOrNumber,
    concatenate,
    matched,
    type_name,
    type_suffix,
)
from onnxloom.compiler.llvm.writer import Writer
from onnxloom.compiler.targets.levels import DotProduct
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# Two int16 ones in an int32.
_BOTH_HALVES = 0x00010001
# The float32s around this one are consecutive integers, and so are their bits.
_ROUNDER = np.float32(1.5 * 2**23)


def pause(writer: Writer) -> None:
    """Tells the processor that this is a spin loop."""
    instruction = writer.target.abilities.pause
    if instruction is not None:
        writer.call_void(instruction.intrinsic, [writer.constant(number, INT32) for number in instruction.arguments])


def pinned(sums: Value, *, in_order: bool = False) -> Value:
    """An optimization barrier. LLVM would reassociate the additions after pair sums, and spill.

    Barriers that are `in_order` stay so. In unrolled code LLVM would finish one sum before it starts the next.
    """
    level = sums.writer.target.abilities
    uses_pair_sums = level.pair_sum is not None and bool(level.pair_sum.intrinsic)
    is_one_register = sums.lanes * sums.dtype.itemsize == level.vector_bytes
    if not ((uses_pair_sums or in_order) and is_one_register and level.has_inline_assembly):
        return sums
    keyword = "asm sideeffect" if in_order else "asm"
    barrier = f'call {sums.type} {keyword} "", "={level.vector_constraint},0"({sums})'
    return sums.writer.assign(barrier, sums.dtype, sums.lanes)


def dot_product_dtype(target: Target) -> DType:
    """What `add_dot_products` takes its first words for. Their partners are signed, and of the same size.

    Where bytes cannot be multiplied without saturating, they are widened first.
    """
    return np.dtype(target.abilities.dot_product.part)


def add_dot_products(total: ValueOrNumber, first: Value, second: Value) -> Value:
    """`total` plus the products of the parts of each int32 of the two, exactly."""
    return _add_dot_products(first.writer.target.abilities.dot_product, total, first, second)


def add_int16_products(total: ValueOrNumber, first: Value, second: Value) -> Value:
    """As `add_dot_products`, for two int16s in each int32 on any target."""
    instruction = first.writer.target.abilities.int16_dot_product or DotProduct(np.int16)
    return _add_dot_products(instruction, total, first, second)


def _add_dot_products(instruction: DotProduct, total: ValueOrNumber, first: Value, second: Value) -> Value:
    total, first, second = matched(first.like(total), first, second)
    target = total.writer.target
    intrinsic = instruction.intrinsic
    part = np.dtype(instruction.part)
    if 4 * total.lanes > target.vector_bytes:
        return _by_registers(partial(_add_dot_products, instruction), total, first, second)
    if not intrinsic or 4 * total.lanes < target.vector_bytes:
        return _add_portable_dot_products(total, first, second, part)
    parts = [word.as_lanes_of(part) for word in (first, second)]
    if instruction.accumulates:
        return total.writer.call(intrinsic, [total, *parts], INT32, total.lanes)
    return total + total.writer.call(intrinsic, parts, INT32, total.lanes)


def _add_portable_dot_products(total: Value, first: Value, second: Value, part: DType) -> Value:
    bits = 8 * part.itemsize
    if bits == 16 and total.lanes > 1:
        products = first.as_lanes_of(part).cast(INT32) * second.as_lanes_of(part).cast(INT32)
        even, odd = _deinterleave(products)
        return total + (even + odd)
    for shift in range(32 - bits, -1, -bits):
        a = (first << shift) >> (32 - bits)
        b = (second << shift) >> (32 - bits)
        if part.kind == "u":
            a &= 255
        total += a * b
    return total


def _deinterleave(vector: Value) -> tuple[Value, Value]:
    return vector.shuffle(vector, range(0, vector.lanes, 2)), vector.shuffle(vector, range(1, vector.lanes, 2))


def has_pair_sums(target: Target) -> bool:
    """Whether bytes are multiplied quicker than int16s where `pairs_may_saturate` says that they cannot."""
    return target.abilities.pair_sum is not None


def add_byte_products(total: ValueOrNumber, data: Value, weights: Value, *, may_saturate: bool) -> Value:
    """As `add_dot_products`, for unsigned and signed bytes, on a target whose own parts are int16s."""
    if not may_saturate:
        return add_halves(total, _pair_sums(data, weights).as_lanes_of(INT32))
    data, weights = matched(data, weights)
    unsigned = data.as_lanes_of(np.dtype(np.uint16))
    signed = weights.as_lanes_of(INT16)
    low_bytes = unsigned & 255, (signed << 8) >> 8
    high_bytes = unsigned >> 8, signed >> 8
    for pair in (low_bytes, high_bytes):
        total = add_dot_products(total, *(halves.as_lanes_of(INT32) for halves in pair))
    return data.like(total)


def add_pair_sums(halves: Value | None, unsigned: Value, signed: Value) -> Value:
    """Sums products of bytes in the two int16 halves of each word, which the caller keeps from overflowing."""
    sums = _pair_sums(unsigned, signed)
    return (sums if halves is None else halves.as_lanes_of(INT16) + sums).as_lanes_of(INT32)


def add_halves(total: ValueOrNumber, halves: Value) -> Value:
    return add_int16_products(total, halves, halves.like(_BOTH_HALVES))


def pairs_may_saturate(data: Value, bounds: Value) -> Value:
    """1 for a word in which two neighbours, in either order, times two negative bytes pass the lowest int16."""
    own = data.as_lanes_of(UINT8)
    swapped = own.shuffle(own, [lane ^ 1 for lane in range(own.lanes)]).as_lanes_of(INT32)
    lowest = _pair_sums(data, bounds).intrinsic("smin", _pair_sums(swapped, bounds))
    return lowest.binary("eq", -(2**15)).cast(INT16).as_lanes_of(INT32).cast(BOOL).cast(INT32)


def _pair_sums(data: Value, weights: Value) -> Value:
    data, weights = matched(data, weights)
    level = data.writer.target.abilities
    first = data.as_lanes_of(UINT8)
    second = weights.as_lanes_of(INT8)
    if first.lanes > level.vector_bytes:
        return _by_registers(_pair_sums, data, weights)
    if first.lanes == level.vector_bytes and level.pair_sum is not None and level.pair_sum.intrinsic:
        return data.writer.call(level.pair_sum.intrinsic, [first, second], INT16, 2 * data.lanes)
    even, odd = _deinterleave(first.cast(INT16) * second.cast(INT16))
    return even.intrinsic("sadd.sat", odd)


def _by_registers(function: Callable[..., Value], *words: Value) -> Value:
    """Splits long vectors of int32s, since an instruction takes one register at a time."""
    lanes = words[0].writer.target.vector_bytes // 4
    starts = range(0, words[0].lanes, lanes)
    return concatenate([function(*(word.part(start, lanes) for word in words)) for start in starts])


def nearest_integer(x: Value) -> Value:
    """The int32 nearest to a float32 of at most 2**22 in magnitude. Ties go to the even one."""
    if x.writer.target.abilities.rounds_to_integers:
        name = f"llvm.lrint.{type_suffix(INT32, x.lanes)}.{type_suffix(FLOAT32, x.lanes)}"
        return x.writer.call(name, [x], INT32, x.lanes)
    # Without the instruction, LLVM would call the C library for each lane.
    return (x + float(_ROUNDER)).bits_as(INT32) - int(_ROUNDER.view(INT32))


def from_float16(bits: Value) -> Value:
    writer, lanes = bits.writer, bits.lanes
    if writer.target.abilities.converts_float16:
        half = writer.assign(f"bitcast {bits} to {_halves(lanes)}", bits.dtype, lanes)
        return writer.assign(f"fpext {_halves(lanes)} {half.name} to {type_name(FLOAT32, lanes)}", FLOAT32, lanes)
    word = bits.cast(INT32)
    size = (word & 0x7FFF).binary("shl", 13)
    size = (size < 0x7C00 << 13).select((size.bits_as(FLOAT32) * 2.0**112).bits_as(INT32), size | 0x7F800000)
    return (size | (word & 0x8000).binary("shl", 16)).bits_as(FLOAT32)


def to_float16(x: Value) -> Value:
    """The bits of the nearest, as an int16."""
    writer = x.writer
    if writer.target.abilities.converts_float16:
        half = writer.assign(f"fptrunc {x} to {_halves(x.lanes)}", INT16, x.lanes)
        return writer.assign(f"bitcast {_halves(x.lanes)} {half.name} to {type_name(INT16, x.lanes)}", INT16, x.lanes)
    size = x.intrinsic("fabs")
    word = size.bits_as(INT32)
    # Adding a half rounds away all that is below the smallest float16.
    small = (size + 0.5).bits_as(INT32) - 0x3F000000
    normal = (word + (0xFFF - (112 << 23)) + (word.binary("shr", 13) & 1)).binary("shr", 13)
    is_subnormal = size < 2.0**-14
    is_finite = size < 65520.0
    nan_or_infinity = x.is_nan().select(word.like(0x7E00), 0x7C00)
    magnitude = is_subnormal.select(small, is_finite.select(normal, nan_or_infinity))
    sign = (x.bits_as(INT32) >> 16) & 0x8000
    return (magnitude | sign).cast(INT16)


def _halves(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"
