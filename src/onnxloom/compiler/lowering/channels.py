"""Hands images to the routines that read a block of channels at a time, and takes their results."""

from collections.abc import Sequence

import numpy as np

from onnxloom.compiler.formulas import Buffer, typical
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.operand import Operand, buffer_filled_by
from onnxloom.compiler.lowering.padding import padded_in_order, stored_in_order
from onnxloom.compiler.routines.channels import Layout
from onnxloom.dims import Size

_FEWEST_INTERLEAVED = 4
_MOST_VECTORS = 4
# Each plane of a block needs a register for its address.
_MOST_PLANES = 8
_GATHERED_BYTES = 16


def lies_in_planes(x: Operand) -> bool:
    """Whether the images are stored channel by channel, as a feed is, or have too few channels for any other way."""
    planes = buffer_filled_by(x)
    return planes is not None and (planes.dense or (x.rank > 2 and typical(x.shape[1]) < _FEWEST_INTERLEAVED))


def interleaved(x: Operand, pads: Sequence[tuple[Size, Size]] = ()) -> Buffer:
    """Dense memory that holds the images with their channels innermost, and with `pads` of zeros around them."""
    return x.builder.shared(_interleaved, x, *(pads if any(pair != (0, 0) for pair in pads) else ()))


def _interleaved(x: Operand, *pads: tuple[Size, Size]) -> Buffer:
    zero = x.builder.constant(np.zeros((), x.dtype))
    around = [(0, 0), (0, 0), *(pads or [(0, 0)] * (x.rank - 2))]
    buffer: Buffer = padded_in_order(x, around, zero, (0, *range(2, x.rank), 1)).value.detail.buffer
    return buffer


def stored_for_blocks(x: Operand, depth: Size, *, reads_all: bool = False) -> tuple[Buffer, Layout]:
    """The channels are read in groups of `depth`.

    Images that lie in planes stay there, so that a few points cost little, unless the routine `reads_all` pixels.
    """
    builder = x.builder
    order = (0, *range(2, x.rank), 1)
    lanes = builder.target.vector_bytes // max(x.dtype.itemsize, 4)
    as_pixels = buffer_filled_by(x.transposed(order))
    if isinstance(depth, int) and depth >= lanes and (reads_all or not lies_in_planes(x)):
        if as_pixels is None:
            stored = stored_in_order(x, order).value.detail.buffer
        else:
            stored = builder.dense(x.transposed(order))
        return stored, Layout(x.dtype, True, lanes, min(-(-depth // lanes), _MOST_VECTORS))
    width = min(1 << max(typical(depth) - 1, 0).bit_length(), _MOST_PLANES)
    lanes = min(width, _GATHERED_BYTES // x.dtype.itemsize)
    return builder.dense(x), Layout(x.dtype, False, lanes, width // lanes)


def new_images(builder: Builder, layout: Layout, shape: Sequence[Size]) -> tuple[Buffer, Operand]:
    """Memory in that layout, and the tensor of `shape` that it holds."""
    order = [0, *range(2, len(shape)), 1] if layout.interleaved else list(range(len(shape)))
    buffer = builder.new_buffer(layout.dtype, [shape[axis] for axis in order])
    return buffer, builder.whole(buffer).transposed([order.index(axis) for axis in range(len(shape))])
