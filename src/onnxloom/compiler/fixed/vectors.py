"""The inner steps of the fixed kernels, on LLVM's vector types, which it maps to whatever the processor has."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from onnxloom.compiler.fixed.memory import Typed, intrinsic

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_PIECE_BYTES = 64


def _at(builder: ir.IRBuilder, address: ir.Value, offset: int, vector: ir.VectorType) -> ir.Value:
    return builder.bitcast(
        builder.gep(builder.inttoptr(address, _I8.as_pointer()), [_I64(offset)]), vector.as_pointer()
    )


def _load(builder: ir.IRBuilder, address: ir.Value, offset: int, element: ir.Type, lanes: int) -> ir.Value:
    return builder.load(_at(builder, address, offset, ir.VectorType(element, lanes)), align=1)


def _spread(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, lanes)(None))


def _call(builder: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _byte_step(n_numbers: int, size: Any, compute: Callable[..., ir.Value]) -> Typed:
    """An intrinsic on a tuple of three source addresses and a target, and a tuple of numbers. Each number comes with
    its byte four times over, which is the width that processors spread for free."""
    lanes = min(size.literal_value, _PIECE_BYTES)

    def write(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> None:
        (*sources, out), numbers = (cgutils.unpack_tuple(builder, arg) for arg in args[:2])
        vector = ir.VectorType(_I8, lanes)
        spread = [builder.bitcast(_spread(builder, number, lanes // 4), vector) for number in numbers]
        for start in range(0, size.literal_value, lanes):
            result = compute(builder, *(_load(builder, source, start, _I8, lanes) for source in sources), *spread)
            builder.store(result, _at(builder, out, start, vector), align=1)

    return types.void(types.UniTuple(types.int64, 4), types.UniTuple(types.uint32, n_numbers), size), write


@intrinsic
def blend(_: Any, rows: Any, numbers: Any, size: Any) -> Typed:
    def compute(b: ir.IRBuilder, column: Any, low: Any, high: Any, mask: Any, threshold: Any, offset: Any) -> ir.Value:
        return b.select(b.icmp_unsigned(">", b.and_(column, mask), threshold), b.add(high, offset), low)

    return _byte_step(3, size, compute)


@intrinsic
def blend_crown(_: Any, rows: Any, numbers: Any, size: Any) -> Typed:
    def compute(b: ir.IRBuilder, *vectors: Any) -> ir.Value:
        own, low, high = (b.icmp_unsigned(">", *pair) for pair in zip(vectors[:3], vectors[3:6], strict=True))
        offset, kind = vectors[6], vectors[6].type
        return b.select(own, b.select(high, b.add(offset, kind(1)), offset), b.zext(low, kind))

    return _byte_step(4, size, compute)


def _compared(
    builder: ir.IRBuilder, operator: str, signed: bool, address: ir.Value, key: ir.Value, lanes: int
) -> ir.Value:
    compare = builder.icmp_signed if signed else builder.icmp_unsigned
    holds = compare(operator, _load(builder, address, 0, key.type, lanes), _spread(builder, key, lanes))
    return builder.zext(builder.bitcast(holds, ir.IntType(lanes)), _I64)


@intrinsic
def count_below(_: Any, address: Any, key: Any, lanes: Any) -> Typed:
    """How many of the `lanes` integers at `address` are below `key`."""

    def write(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return builder.ctpop(_compared(builder, "<", key.signed, args[0], args[1], lanes.literal_value))

    return types.int64(types.int64, key, lanes), write


@intrinsic
def bits_at_most(_: Any, address: Any, key: Any, lanes: Any) -> Typed:
    """A bit for each of the `lanes` integers at `address` that is not above `key`."""

    def write(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return _compared(builder, "<=", key.signed, args[0], args[1], lanes.literal_value)

    return types.int64(types.int64, key, lanes), write


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Typed:
    return types.int64(types.int64), lambda _c, builder, _s, args: builder.cttz(args[0], ir.IntType(1)(1))


@intrinsic
def add_looked_up(_: Any, totals: Any, leaves: Any, values: Any, element: Any, n_chunks: Any, rows: Any) -> Typed:
    """`totals[row] += values[leaves[row]]` for each row, with the values in `n_chunks` pairs of AVX-512 registers."""
    size = element.instance_type.bitwidth // 8
    lanes, whole = _PIECE_BYTES // size, ir.IntType(8 * size)
    permute = f"llvm.x86.avx512.vpermi2var.{'ps' if size == 4 else 'pd'}.512"

    def write(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> None:
        number, wide = context.get_value_type(element.instance_type), ir.VectorType(ir.DoubleType(), lanes)
        tables = [
            _load(builder, args[2], _PIECE_BYTES * piece, number, lanes) for piece in range(2 * n_chunks.literal_value)
        ]
        with cgutils.for_range_slice(builder, _I64(0), _I64(rows.literal_value), _I64(lanes)) as (row, _):
            leaf = builder.zext(_load(builder, builder.add(args[1], row), 0, _I8, lanes), ir.VectorType(whole, lanes))
            found = [_call(builder, permute, a, leaf, b) for a, b in zip(tables[::2], tables[1::2], strict=True)]
            bit = 2 * lanes
            while len(found) > 1:
                odd = builder.icmp_unsigned(
                    "!=", builder.and_(leaf, _spread(builder, whole(bit), lanes)), leaf.type(None)
                )
                found, bit = [builder.select(odd, b, a) for a, b in zip(found[::2], found[1::2], strict=True)], 2 * bit
            place = _at(builder, builder.add(args[0], builder.mul(row, _I64(8))), 0, wide)
            term = found[0] if size == 8 else builder.fpext(found[0], wide)
            builder.store(builder.fadd(builder.load(place, align=1), term), place, align=1)

    return types.void(*[types.int64] * 3, element, n_chunks, rows), write


@intrinsic
def lane_minima(_: Any, keys: Any, stop: Any, step: Any, out: Any, lanes: Any) -> Typed:
    """Stores at `out` the least signed key in each lane of the vectors that start at every `step`-th key."""

    def write(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> None:
        vector = ir.VectorType(ir.IntType(keys.dtype.bitwidth), lanes.literal_value)
        least = cgutils.alloca_once_value(builder, builder.load(builder.bitcast(args[0], vector.as_pointer()), align=1))
        with cgutils.for_range_slice(builder, _I64(0), args[1], args[2]) as (index, _):
            new = builder.load(builder.bitcast(builder.gep(args[0], [index]), vector.as_pointer()), align=1)
            old = builder.load(least)
            builder.store(builder.select(builder.icmp_signed("<", new, old), new, old), least)
        builder.store(builder.load(least), _at(builder, args[3], 0, vector), align=1)

    return types.void(keys, types.int64, types.int64, types.int64, lanes), write
