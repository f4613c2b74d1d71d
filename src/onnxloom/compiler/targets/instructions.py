"""The instructions that portable LLVM has no word for, each with a form for every target."""

from collections.abc import Callable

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
)
from onnxloom.compiler.llvm.writer import Writer
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

_DOT_PRODUCTS: dict[str, tuple[str, type]] = {
    "baseline": ("llvm.x86.sse2.pmadd.wd", np.int16),
    "avx2": ("llvm.x86.avx2.pmadd.wd", np.int16),
    "avxvnni": ("llvm.x86.avx512.vpdpbusd.256", np.uint8),
    "avx512": ("llvm.x86.avx512.pmaddw.d.512", np.int16),
    "avx512vnni": ("llvm.x86.avx512.vpdpbusd.512", np.uint8),
    "neon": ("", np.int16),
    "dotprod": ("llvm.aarch64.neon.sdot.v4i32.v16i8", np.int8),
}
# Multiplies bytes, and adds each two neighbours into an int16 that saturates.
_PAIR_SUMS = {"avx2": "llvm.x86.avx2.pmadd.ub.sw", "avx512": "llvm.x86.avx512.pmaddubs.w.512"}
_BOTH_HALVES = 0x00010001


def pause(writer: Writer) -> None:
    """Tells the processor that this is a waiting loop."""
    if writer.target.architecture == "x86_64":
        writer.call_void("llvm.x86.sse2.pause", ())
    else:
        # `yield` does nothing on most cores, while `isb` holds one for some tens of cycles.
        writer.call_void("llvm.aarch64.isb", [writer.constant(15, INT32)])


def pinned(sums: Value) -> Value:
    """The same, in a register. LLVM would regroup the additions that follow x86's products, and spill."""
    target = sums.writer.target
    if not _PAIR_SUMS.get(target.level) or sums.lanes * sums.dtype.itemsize != target.vector_bytes:
        return sums
    return sums.writer.assign(f'call {sums.type} asm "", "=v,0"({sums})', sums.dtype, sums.lanes)


def dot_product_dtype(target: Target) -> DType:
    """What `add_dot_products` takes its first words for. Their partners are signed, and of the same size.

    Where bytes cannot be multiplied without saturating, they are widened first.
    """
    return np.dtype(_DOT_PRODUCTS[target.level][1])


def add_dot_products(total: ValueOrNumber, first: Value, second: Value) -> Value:
    """`total` plus the products of the parts of each int32 of the two, exactly."""
    total, first, second = matched(first.like(total), first, second)
    writer, lanes, part = total.writer, total.lanes, dot_product_dtype(total.writer.target)
    name, bits = _DOT_PRODUCTS[writer.target.level][0], 8 * part.itemsize
    if 4 * lanes > writer.target.vector_bytes:
        return _in_pieces(add_dot_products, total, first, second)
    if name and 4 * lanes == writer.target.vector_bytes:
        parts = [word.as_lanes_of(part) for word in (first, second)]
        return (
            writer.call(name, [total, *parts], INT32, lanes)
            if bits == 8
            else total + writer.call(name, parts, INT32, lanes)
        )
    if bits == 16 and lanes > 1:
        products = first.as_lanes_of(part).cast(INT32) * second.as_lanes_of(part).cast(INT32)
        return total + (
            products.shuffle(products, range(0, 2 * lanes, 2)) + products.shuffle(products, range(1, 2 * lanes, 2))
        )
    for shift in range(32 - bits, -1, -bits):
        a, b = (word.binary("shl", shift).binary("shr", 32 - bits) for word in (first, second))
        total += (a & 255 if part.kind == "u" else a) * b
    return total


def has_pair_sums(target: Target) -> bool:
    """Whether bytes are multiplied quicker than int16s where `pairs_may_saturate` says that they cannot."""
    return target.level in _PAIR_SUMS


def add_byte_products(total: ValueOrNumber, data: Value, weights: Value, *, may_saturate: bool) -> Value:
    """As `add_dot_products`, for unsigned and signed bytes, on a target whose own parts are int16s."""
    if not may_saturate:
        return add_dot_products(total, _pair_sums(data, weights).as_lanes_of(INT32), data.like(_BOTH_HALVES))
    data, weights = matched(data, weights)
    own, partners = data.as_lanes_of(np.dtype(np.uint16)), weights.as_lanes_of(INT16)
    for pair in ((own & 255, partners << 8 >> 8), (own >> 8, partners >> 8)):
        total = add_dot_products(total, *(halves.as_lanes_of(INT32) for halves in pair))
    return data.like(total)


def pairs_may_saturate(data: Value, bounds: Value) -> Value:
    """1 for a word in which two neighbours, in either order, times two negative bytes pass the lowest int16."""
    own = data.as_lanes_of(UINT8)
    swapped = own.shuffle(own, [lane ^ 1 for lane in range(own.lanes)]).as_lanes_of(INT32)
    lowest = _pair_sums(data, bounds).intrinsic("smin", _pair_sums(swapped, bounds))
    return lowest.binary("eq", -(2**15)).cast(INT16).as_lanes_of(INT32).cast(BOOL).cast(INT32)


def _pair_sums(data: Value, weights: Value) -> Value:
    data, weights = matched(data, weights)
    target, first, second = data.writer.target, data.as_lanes_of(UINT8), weights.as_lanes_of(INT8)
    if first.lanes > target.vector_bytes:
        return _in_pieces(_pair_sums, data, weights)
    if first.lanes == target.vector_bytes and _PAIR_SUMS[target.level]:
        return data.writer.call(_PAIR_SUMS[target.level], [first, second], INT16, 2 * data.lanes)
    products = first.cast(INT16) * second.cast(INT16)
    even, odd = (products.shuffle(products, range(start, products.lanes, 2)) for start in range(2))
    return even.intrinsic("sadd.sat", odd)


def _in_pieces(function: Callable[..., Value], *words: Value) -> Value:
    """An instruction takes one register at a time."""
    lanes = words[0].writer.target.vector_bytes // 4
    return concatenate([function(*(x.part(start, lanes) for x in words)) for start in range(0, words[0].lanes, lanes)])


def from_float16(bits: Value) -> Value:
    writer = bits.writer
    if writer.target.level != "baseline":
        half = writer.assign(f"bitcast {bits} to {_halves(bits.lanes)}", bits.dtype, bits.lanes)
        return writer.assign(
            f"fpext {_halves(bits.lanes)} {half.name} to {type_name(FLOAT32, bits.lanes)}", FLOAT32, bits.lanes
        )
    word = bits.cast(INT32)
    size = (word & 0x7FFF).binary("shl", 13)
    size = (size < 0x7C00 << 13).select((size.bits_as(FLOAT32) * 2.0**112).bits_as(INT32), size | 0x7F800000)
    return (size | (word & 0x8000).binary("shl", 16)).bits_as(FLOAT32)


def to_float16(x: Value) -> Value:
    """The bits of the nearest, as an int16."""
    writer = x.writer
    if writer.target.level != "baseline":
        half = writer.assign(f"fptrunc {x} to {_halves(x.lanes)}", INT16, x.lanes)
        return writer.assign(f"bitcast {_halves(x.lanes)} {half.name} to {type_name(INT16, x.lanes)}", INT16, x.lanes)
    size = x.intrinsic("fabs")
    word = size.bits_as(INT32)
    # Adding a half rounds away all that is below the smallest float16.
    small = (size + 0.5).bits_as(INT32) - 0x3F000000
    normal = (word + (0xFFF - (112 << 23)) + (word.binary("shr", 13) & 1)).binary("shr", 13)
    made = (size < 2.0**-14).select(
        small, (size < 65520.0).select(normal, x.is_nan().select(word.like(0x7E00), 0x7C00))
    )
    return (made | x.bits_as(INT32).binary("shr", 16) & 0x8000).cast(INT16)


def _halves(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"
