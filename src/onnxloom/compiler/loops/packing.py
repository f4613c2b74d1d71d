"""Stores an operand in the order that its kernel reads it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import SKIPPED, Buffer, Shape, dense_strides, product, typical
from onnxloom.compiler.loops.nest import Address, Nest, Op, held_as
from onnxloom.dims import Size, substitute
from onnxloom.dims.dim import constant_of
from onnxloom.values import Tensor


def constant_buffer(array: Tensor) -> Buffer:
    return Buffer(array.dtype, array.shape, dense=True, array=np.asarray(array, order="C"))


def packed_constant(
    buffer: Buffer, address: Address, nest: Nest, axis: int, lanes: int = 0, vectors: int = 0
) -> tuple[Buffer, Address]:
    """A constant with `axis` innermost. If `vectors` is given, that axis is cut into panels so wide, padded with 0."""
    assert buffer.array is not None
    order, width = _order(address, axis), lanes * vectors
    shape = [typical(nest.sizes[moving]) for moving in order]
    steps = [constant_of(address.strides[moving]) * buffer.dtype.itemsize for moving in order]
    source = np.lib.stride_tricks.as_strided(buffer.array.reshape(-1)[constant_of(address.offset) :], shape, steps)
    shape[-1] = width or shape[-1]
    in_nibbles = bool(width) and lanes >= 4 and buffer.dtype == np.int8 and not ((buffer.array + 8) & -16).any()
    pack = partial(_in_nibbles if in_nibbles else _in_panels, width=shape[-1])
    packed, panel = Buffer(buffer.dtype, source.shape, dense=True, array=source, pack=pack), math.prod(shape[:-1])
    return packed, Address(address.buffer, _strides(nest, order, shape), 0, (), panel * bool(width), in_nibbles)


def _in_panels(source: Tensor, width: int) -> Tensor:
    packed = np.zeros((-(-source.shape[-1] // width), *source.shape[:-1], width), source.dtype)
    for number, panel in enumerate(packed):
        piece = source[..., number * width : (number + 1) * width]
        panel[..., : piece.shape[-1]] = piece
    return packed


def _in_nibbles(source: Tensor, width: int) -> Tensor:
    pairs = _in_panels(source, width).view(np.uint16)
    return (pairs & 15 | pairs >> 4 & 240).astype(np.uint8)


def copy_in_panels(
    buffer: Buffer, address: Address, nest: Nest, axis: int, width: int
) -> tuple[Buffer, Address, list[Nest]]:
    """A new buffer like a packed constant, where to find its elements, and the nests that fill it from buffer 1."""
    # All the strips of a triangle share one copy.
    nest = replace(nest, sizes=tuple(substitute(size, {SKIPPED: 0}) for size in nest.sizes))
    order, dtype = _order(address, axis), held_as(buffer.dtype)
    (*sizes, columns), steps = (nest.sizes[moving] for moving in order), [address.strides[moving] for moving in order]
    copy = Buffer(buffer.dtype, ((columns + width - 1) // width, *sizes, width), dense=True)
    strides, whole = dense_strides(copy.shape), columns // width

    def copying(first: Size, count: Size, lanes: Size) -> Nest:
        source = Address(1, (steps[-1] * width, *steps), address.offset + first * width * steps[-1])
        ops = (
            Op("load", dtype, address=source),
            Op("store", dtype, (0,), address=Address(0, strides, first * strides[0])),
        )
        return Nest(nest.target, (count, *sizes, lanes), len(strides), ops)

    nests = [own for own in (copying(0, whole, width), copying(whole, 1, columns % width)) if 0 not in own.sizes]
    return copy, Address(address.buffer, _strides(nest, order, copy.shape[1:]), panel=product(sizes)), nests


def _order(address: Address, innermost: int) -> list[int]:
    return [*(axis for axis, stride in enumerate(address.strides) if stride != 0 and axis != innermost), innermost]


def _strides(nest: Nest, order: Sequence[int], shape: Sequence[int] | Shape) -> Shape:
    by_axis = dict(zip(order, dense_strides(shape), strict=True))
    return tuple(by_axis.get(axis, 0) for axis in range(len(nest.sizes)))
