"""Lays out the work of the routine that sums outer products."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxloom.compiler.formulas import (
    FLOAT32,
    Buffer,
    Expr,
    Position,
    dense_strides,
    flat_index,
    product,
    read,
    reduced,
)
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.routines.outer_products import (
    MOST_BLOCK_COLUMNS,
    MOST_BLOCK_ROWS,
    TILE_ROWS,
    outer_products_kernel,
    tile_width,
)
from onnxloom.dims import Size

# Threads share out blocks. Where those are fewer than this, the pixels are cut into parts too.
_FEWEST_UNITS = 16
_LINE_ELEMENTS = 16


class Gradients(NamedTuple):
    """Each pixel has `rows` neighbouring channels for each group."""

    buffer: Buffer
    rows: int
    group_stride: Size
    pixel_stride: Size


class Windows(NamedTuple):
    """A window starts at one of the `corners`, and is `runs.shape[0]` runs of `run` elements, which start at `runs`."""

    buffer: Buffer
    corners: Buffer
    runs: Buffer
    run: int
    group_stride: Size


class Matrices(NamedTuple):
    """Of the `buffer`'s axes, the first counts parts of a sum and the second groups. Rows are `line` elements apart."""

    buffer: Buffer
    line: int

    def totals(self, builder: Builder, shape: Sequence[Size]) -> Operand:
        """`shape` has the groups, the rows, and then axes that make up the columns."""

        def element(at: Position) -> Expr:
            place = at[1] * self.line + flat_index(at[2:], dense_strides(shape[2:]))
            return reduced("add", self.buffer.shape[:1], lambda k: read(self.buffer, [*k, at[0], place]))

        return builder.compute(shape, element)


def spaced(size: Size) -> Size:
    """An odd number of cache lines. Matrices so far apart can be walked side by side, and share no set of a cache."""
    return (size + (2 * _LINE_ELEMENTS - 1)) // (2 * _LINE_ELEMENTS) * (2 * _LINE_ELEMENTS) + _LINE_ELEMENTS


def outer_products(builder: Builder, groups: int, g: Gradients, x: Windows) -> Matrices:
    """The caller vouches that every window and pixel lies inside its buffer."""
    n_runs = product(x.runs.shape)
    assert isinstance(n_runs, int)
    row_blocks, block_rows = _blocks(g.rows, TILE_ROWS, MOST_BLOCK_ROWS)
    column_blocks, block_columns = _blocks(n_runs * x.run, tile_width(builder.target), MOST_BLOCK_COLUMNS)
    parts = -(-_FEWEST_UNITS // (groups * row_blocks * column_blocks))
    line = column_blocks * block_columns
    pitch = spaced(row_blocks * block_rows * line)
    results = builder.new_buffer(FLOAT32, (parts, groups, pitch))
    pixels = product(x.corners.shape)
    sizes = groups, parts, pixels, g.rows, n_runs, x.run, row_blocks, block_rows, column_blocks, block_columns, pitch
    strides = x.group_stride, g.group_stride, g.pixel_stride
    arguments = (*sizes, *strides, x.corners, x.runs, x.buffer, g.buffer, results)
    work = pixels * (pitch * 2 // builder.target.vector_bytes + 1)
    builder.call("outer products", outer_products_kernel(builder.target), arguments, [results], work, divisible=True)
    return Matrices(results, line)


def _blocks(size: int, tile: int, most: int) -> tuple[int, int]:
    """How many blocks of whole tiles cover `size`, and the size of each."""
    tiles = -(-size // tile)
    count = -(-tiles // (most // tile))
    return count, -(-tiles // count) * tile
