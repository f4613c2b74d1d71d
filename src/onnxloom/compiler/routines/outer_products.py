"""Sums the outer products of a gradient's pixels with the windows that they came from: the gradient of filters.

The sum runs over all pixels of a batch, far more than a cache holds, so it is taken a chunk at a time. Each chunk's
operands are first copied side by side, since pixels that lie a power of two apart would share a few sets of the cache.
"""

from functools import cache
from typing import NamedTuple

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import FLOAT32, INT32, INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.target import Target

TILE_ROWS = 6
# A block of results and the two copies fit the second-level cache together.
MOST_BLOCK_ROWS, MOST_BLOCK_COLUMNS = 132, 160
_MOST_CHUNK_PIXELS = 200
# No hardware prefetcher follows short pieces of pixels.
_PIXELS_AHEAD = 12
# The distances between the pixels of a copy are odd numbers of cache lines, with room for a last whole vector.
_ROW_PITCH, _COLUMN_PITCH = 144, 176


def tile_width(target: Target) -> int:
    return target.vector_bytes // FLOAT32.itemsize * (2 if target.vector_registers < 32 else 4)


class Arguments(NamedTuple):
    """Each group has a matrix of results for each of the `parts` that the pixels are cut into.

    Its `rows` are channels of the gradient. Its columns are `n_runs` runs of `run` neighbouring elements of a window.
    The tables `corners` and `runs` say where each pixel's window starts in `x`, and each run in a window. The matrices
    are `pitch` apart, and have whole blocks, which have whole tiles.
    """

    groups: Value
    parts: Value
    pixels: Value
    rows: Value
    n_runs: Value
    run: Value
    row_blocks: Value
    block_rows: Value
    column_blocks: Value
    block_columns: Value
    pitch: Value
    x_group_stride: Value
    g_group_stride: Value
    g_pixel_stride: Value
    corners: Value
    runs: Value
    x: Value
    g: Value
    results: Value


@cache
def outer_products_kernel(target: Target) -> Code:
    writer = new_kernel(target)
    words = [argument(writer, position) for position in range(len(Arguments._fields))]
    given = Arguments(*words[:-5], *map(writer.pointer, words[-5:]))
    lanes = target.vector_bytes // FLOAT32.itemsize
    copies = [writer.scratch(FLOAT32, _MOST_CHUNK_PIXELS * pitch) for pitch in (_ROW_PITCH, _COLUMN_PITCH)]
    # Tiles read past the last row and column, where whatever the stack held could be a slow denormal.
    for copy, pitch in zip(copies, (_ROW_PITCH, _COLUMN_PITCH), strict=True):
        with writer.loop(0, _MOST_CHUNK_PIXELS * pitch, lanes) as index:
            writer.store(writer.constant(0, FLOAT32).splat(lanes), copy, index)
    microkernel = _microkernel(target)
    blocks = given.row_blocks * given.column_blocks
    with task_loop(writer, given.parts * given.groups * blocks) as unit:
        matrix, block = unit / blocks, unit.binary("rem", blocks)
        part, group = matrix / given.groups, matrix.binary("rem", given.groups)
        top = block / given.column_blocks * given.block_rows
        left = block.binary("rem", given.column_blocks) * given.block_columns
        rows = (given.rows - top).intrinsic("smin", given.block_rows)
        columns = (given.n_runs * given.run - left).intrinsic("smin", given.block_columns)
        line = given.column_blocks * given.block_columns
        results = writer.element(given.results, FLOAT32, matrix * given.pitch + top * line + left)
        start = given.pixels * part / given.parts
        pixels = given.pixels * (part + 1) / given.parts - start
        # With no pixels, an empty chunk writes the zeros.
        chunks = ((pixels + (_MOST_CHUNK_PIXELS - 1)) / _MOST_CHUNK_PIXELS).intrinsic("smax", 1)
        with writer.loop(0, chunks) as chunk:
            first = start + pixels * chunk / chunks
            count = start + pixels * (chunk + 1) / chunks - first
            g = writer.element(given.g, FLOAT32, group * given.g_group_stride + top)
            with writer.loop(0, count) as pixel:
                source = writer.element(g, FLOAT32, (first + pixel) * given.g_pixel_stride)
                ahead = writer.element(source, FLOAT32, given.g_pixel_stride * _PIXELS_AHEAD)
                _copy(source, ahead, writer.element(copies[0], FLOAT32, pixel * _ROW_PITCH), rows)
            _copy_windows(given, copies[1], group, first, count, left, columns)
            with writer.loop(0, columns, tile_width(target)) as column, writer.loop(0, rows, TILE_ROWS) as row:
                operands = (writer.element(copy, FLOAT32, at) for copy, at in zip(copies, (row, column), strict=True))
                tile = writer.element(results, FLOAT32, line * row + column)
                writer.call(microkernel.name, [*operands, tile, line, count, writer.integer(chunk)])
    writer.ret(GO_ON)
    return writer.compile(microkernel)


def _copy_windows(
    given: Arguments, copy: Value, group: Value, first: Value, count: Value, left: Value, columns: Value
) -> None:
    """Copies `columns` elements, from `left` on, of the windows of `count` pixels."""
    writer = copy.writer
    with writer.loop(left / given.run, (left + columns - 1) / given.run + 1) as number:
        origin = given.run * number
        begin = origin.intrinsic("smax", left)
        length = (origin + given.run).intrinsic("smin", left + columns) - begin
        offset = group * given.x_group_stride + writer.load(given.runs, INT64, number) + begin - origin
        with writer.loop(0, count) as pixel:
            source, ahead = (
                writer.element(given.x, FLOAT32, offset + writer.load(given.corners, INT64, own))
                for own in (first + pixel, (first + pixel + _PIXELS_AHEAD).intrinsic("smin", given.pixels - 1))
            )
            _copy(source, ahead, writer.element(copy, FLOAT32, begin - left + pixel * _COLUMN_PITCH), length)


def _copy(source: Value, ahead: Value, copy: Value, length: Value) -> None:
    """It fills its last vector up with zeros, and prefetches as much from `ahead` as it copies."""
    writer = source.writer
    lanes = writer.target.vector_bytes // FLOAT32.itemsize
    rest = length & (lanes - 1)

    def move(index: Integer, mask: Value | None = None) -> None:
        writer.prefetch(ahead, FLOAT32, index)
        writer.store(writer.load(source, FLOAT32, index, lanes, mask), copy, index)

    with writer.loop(0, length - rest, lanes) as index:
        move(index)
    with writer.when(rest > 0):
        move(length - rest, writer.vector(range(lanes), INT32) < rest.cast(INT32))


def _microkernel(target: Target) -> Writer:
    """Sums one tile over a chunk's pixels. Any chunk but the first adds that to the results."""
    writer = Writer(target, "tile", [POINTER] * 3 + [INT64] * 3)
    writer.attributes += " noinline"
    g, x, results, line, count, chunk = writer.parameters
    lanes = target.vector_bytes // FLOAT32.itemsize
    columns = range(0, tile_width(target), lanes)
    zero = writer.constant(0, FLOAT32).splat(lanes)
    sums = {(row, column): writer.variable(zero) for row in range(TILE_ROWS) for column in columns}
    for row in range(TILE_ROWS):
        writer.prefetch(results, FLOAT32, line * row)
    with writer.loop(0, count) as pixel:
        own_g, own_x = writer.element(g, FLOAT32, pixel * _ROW_PITCH), writer.element(x, FLOAT32, pixel * _COLUMN_PITCH)
        vectors = {column: writer.load(own_x, FLOAT32, column, lanes) for column in columns}
        for row in range(TILE_ROWS):
            factor = writer.load(own_g, FLOAT32, row).splat(lanes)
            for column, vector in vectors.items():
                sums[row, column].set(multiply_add(factor, vector, sums[row, column].get()))
    with writer.when(chunk > 0):
        for (row, column), total in sums.items():
            total.set(total.get() + writer.load(results, FLOAT32, line * row + column, lanes))
    for (row, column), total in sums.items():
        writer.store(total.get(), results, line * row + column)
    writer.ret(GO_ON)
    return writer
