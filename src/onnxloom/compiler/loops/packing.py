"""Stores an operand in the order that its kernel reads it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import NONE_SKIPPED, Buffer, Shape, dense_strides, product, typical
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
    order = _order(address, axis)
    shape = [typical(nest.sizes[varying]) for varying in order]
    byte_strides = [constant_of(address.strides[varying]) * buffer.dtype.itemsize for varying in order]
    elements = buffer.array.reshape(-1)[constant_of(address.offset) :]
    source = np.lib.stride_tricks.as_strided(elements, shape, byte_strides)
    panel = 0
    in_nibbles = False
    if vectors:
        shape[-1] = lanes * vectors
        panel = math.prod(shape[:-1])
        in_nibbles = lanes >= 4 and _fits_nibbles(buffer.array)
    pack = partial(_in_nibbles if in_nibbles else _in_panels, width=shape[-1])
    packed = Buffer(buffer.dtype, source.shape, dense=True, array=source, pack=pack)
    return packed, Address(address.buffer, _strides(nest, order, shape), panel=panel, in_nibbles=in_nibbles)


def _fits_nibbles(array: Tensor) -> bool:
    return array.dtype == np.int8 and bool(array.min(initial=0) >= -8 and array.max(initial=0) <= 7)


def _in_panels(source: Tensor, width: int) -> Tensor:
    packed = np.zeros((-(-source.shape[-1] // width), *source.shape[:-1], width), source.dtype)
    for number, panel in enumerate(packed):
        piece = source[..., number * width : (number + 1) * width]
        panel[..., : piece.shape[-1]] = piece
    return packed


def _in_nibbles(source: Tensor, width: int) -> Tensor:
    pairs = _in_panels(source, width).view(np.uint16)
    return ((pairs & 0x0F) | ((pairs >> 4) & 0xF0)).astype(np.uint8)


def copy_in_panels(
    buffer: Buffer, address: Address, nest: Nest, axis: int, width: int
) -> tuple[Buffer, Address, list[Nest]]:
    """A new buffer like a packed constant, where to find its elements, and the nests that fill it from buffer 1."""
    # All the strips of a triangle share one copy.
    nest = replace(nest, sizes=tuple(substitute(size, NONE_SKIPPED) for size in nest.sizes))
    order = _order(address, axis)
    dtype = held_as(buffer.dtype)
    *sizes, columns = (nest.sizes[varying] for varying in order)
    source_strides = [address.strides[varying] for varying in order]
    panel_stride = source_strides[-1] * width
    copy = Buffer(buffer.dtype, ((columns + width - 1) // width, *sizes, width), dense=True)
    strides = dense_strides(copy.shape)

    def copying(first_panel: Size, n_panels: Size, n_columns: Size) -> Nest:
        source = Address(1, (panel_stride, *source_strides), address.offset + first_panel * panel_stride)
        target = Address(0, strides, first_panel * strides[0])
        ops = Op("load", dtype, address=source), Op("store", dtype, (0,), address=target)
        return Nest(nest.target, (n_panels, *sizes, n_columns), len(strides), ops)

    n_full = columns // width
    parts = copying(0, n_full, width), copying(n_full, 1, columns % width)
    nests = [part for part in parts if 0 not in part.sizes]
    return copy, Address(address.buffer, _strides(nest, order, copy.shape[1:]), panel=product(sizes)), nests


def copy_along_terms(buffer: Buffer, address: Address, nest: Nest) -> tuple[Buffer, Address, list[Nest]]:
    """The same, for a new buffer with the reduced axis innermost."""
    nest = replace(nest, sizes=tuple(substitute(size, NONE_SKIPPED) for size in nest.sizes))
    order = _order(address, nest.reduced_axes[-1])
    dtype = held_as(buffer.dtype)
    copy = Buffer(buffer.dtype, tuple(nest.sizes[varying] for varying in order), dense=True)
    source = Address(1, tuple(address.strides[varying] for varying in order), address.offset)
    target = Address(0, dense_strides(copy.shape))
    ops = Op("load", dtype, address=source), Op("store", dtype, (0,), address=target)
    copying = Nest(nest.target, copy.shape, len(order), ops)
    return copy, Address(address.buffer, _strides(nest, order, copy.shape)), [copying]


def _order(address: Address, innermost: int) -> list[int]:
    return [*(axis for axis, stride in enumerate(address.strides) if stride != 0 and axis != innermost), innermost]


def _strides(nest: Nest, order: Sequence[int], shape: Sequence[int] | Shape) -> Shape:
    by_axis = dict(zip(order, dense_strides(shape), strict=True))
    return tuple(by_axis.get(axis, 0) for axis in range(len(nest.sizes)))
