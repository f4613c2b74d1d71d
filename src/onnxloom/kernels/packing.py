"""Codes of a few bits, packed into words."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.kernels.cast import convert
from onnxloom.kernels.gguf_blocks import format_for
from onnxloom.kernels.registry import kernel, kernel_factory
from onnxloom.limits import check_tensor_size
from onnxloom.opset.axes import positive_axis
from onnxloom.opset.packing import Packing, packing_of
from onnxloom.values import Tensor, dtype_name, single


def _extended(rows: Tensor, length: int) -> Tensor:
    extended = np.zeros((*rows.shape[:-1], length), rows.dtype)
    extended[..., : rows.shape[-1]] = rows
    return extended


def _place_values(packing: Packing) -> Tensor:
    """In the smallest little-endian type that holds a group."""
    dtype = np.min_scalar_type(2**packing.width - 1).newbyteorder("<")
    return np.array([packing.radix**place for place in range(packing.group_size)], dtype)


def _check_word(word: np.dtype[np.generic]) -> None:
    if word not in (np.uint8, np.uint32):
        raise ValueError(f"words are uint8 or uint32, not {dtype_name(word)}")


@kernel("Pack")
def pack(
    x: Tensor, *, axis: int, bits: int | None, radix: int | None, group_size: int | None, output_type: int
) -> Tensor:
    packing, word, axis = packing_of(bits, radix, group_size), dtype_of(output_type), positive_axis(axis, x.ndim)
    _check_word(word)
    if x.size and int(x.max()) >= packing.radix:
        raise ValueError(f"the code {x.max()} is not below {packing.radix}")
    rows, places = x.swapaxes(axis, -1), _place_values(packing)
    *batch, count = rows.shape
    groups = packing.groups(count)
    digits = _extended(rows, groups * packing.group_size).reshape(*batch, groups, packing.group_size)
    numbers = (digits * places).sum(-1, places.dtype, keepdims=True)
    stream = np.unpackbits(numbers.view(np.uint8), -1, packing.width, "little").reshape(*batch, groups * packing.width)
    stored = _extended(np.packbits(stream, -1, "little"), packing.words(count, 8 * word.itemsize) * word.itemsize)
    return stored.view(word).swapaxes(axis, -1)


@kernel("Unpack")
def unpack(
    x: Tensor, count: Tensor, *, axis: int, bits: int | None, radix: int | None, group_size: int | None
) -> Tensor:
    packing, codes, axis = packing_of(bits, radix, group_size), single(count, "count"), positive_axis(axis, x.ndim)
    _check_word(x.dtype)
    if codes < 0 or x.shape[axis] != packing.words(codes, 8 * x.itemsize):
        raise ValueError(f"{x.shape[axis]} words do not hold exactly {codes} codes")
    rows, places, groups = np.ascontiguousarray(x.swapaxes(axis, -1)), _place_values(packing), packing.groups(codes)
    batch = rows.shape[:-1]
    stream = np.unpackbits(rows.view(np.uint8), -1, bitorder="little")[..., : groups * packing.width]
    stored = np.packbits(stream.reshape(*batch, groups, packing.width), -1, "little")
    digits = _extended(stored, places.itemsize).view(places.dtype) // places % np.uint16(packing.radix)
    return digits.astype(np.uint8).reshape(*batch, groups * packing.group_size)[..., :codes].swapaxes(axis, -1)


@kernel_factory("DequantizePacked")
def dequantize_packed(*, format: str, shape: Sequence[int], output_dtype: int) -> Callable[[Tensor], Tensor]:
    dtype = dtype_of(output_dtype)
    sizes = check_tensor_size(shape, dtype)
    layout, stored = format_for(format, sizes)

    def decode(x: Tensor) -> Tensor:
        if x.dtype != np.uint8 or x.shape != (stored,):
            raise ValueError(f"the shape {list(sizes)} needs a vector of {stored} bytes")
        if stored == 0:
            return np.empty(sizes, dtype)
        return convert(layout.decode(np.ascontiguousarray(x).view(layout.fields)), dtype).reshape(sizes)

    return decode
