"""Takes square tiles of pixels into another basis, as Winograd's convolutions do, a vector of channels at a time."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple, TypeAlias

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import FLOAT32, Value
from onnxloom.compiler.llvm.writer import Code, Integer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.target import Target

Matrix: TypeAlias = tuple[tuple[float, ...], ...]


class _Strides(NamedTuple):
    """In elements: between images, between tiles down and across, and between the rows and the columns of a tile."""

    image: Value
    down: Value
    across: Value
    row: Value
    column: Value

    def of(self, *position: Integer) -> Value:
        first, *others = (stride * index for stride, index in zip(self, position, strict=True))
        return sum(others, first)


@cache
def tile_transform_kernel(target: Target, matrix: Matrix, step: int = 0) -> Code:
    """Multiplies each tile by `matrix` from the left, and by its transpose from the right.

    It takes the numbers of images, of tiles down and across and of channels, which must fill a vector; then the source
    and the result, each followed by its `_Strides`. With a `step`, the source is an image with a tile every so many
    pixels, and zeros around it. The image's height and width then follow, how far above and to the left of it the first
    tile starts, and a pixel of zeros.
    """
    writer = new_kernel(target)
    lanes = target.vector_bytes // FLOAT32.itemsize
    words = [argument(writer, position) for position in range(21 if step else 16)]
    images, tiles_down, tiles_across, channels = words[:4]
    source, source_strides = writer.pointer(words[4]), _Strides(*words[5:10])
    result, result_strides = writer.pointer(words[10]), _Strides(*words[11:16])
    given = range(len(matrix[0]))
    with task_loop(writer, images * tiles_down) as line, writer.loop(0, tiles_across) as across:
        tile = line / tiles_down, line.binary("rem", tiles_down), across
        pixels = {}
        for row, column in product(given, given):
            if step:
                height, width, top, left, zeros = words[16:]
                y, x = tile[1] * step + row - top, writer.integer(across) * step + column - left
                inside = writer.element(source, FLOAT32, source_strides.of(tile[0], 0, 0, y, x))
                is_inside = (y > -1) & (y < height) & (x > -1) & (x < width)
                pixels[row, column] = is_inside.select(inside, writer.pointer(zeros))
            else:
                pixels[row, column] = writer.element(source, FLOAT32, source_strides.of(*tile, row, column))
        corner = writer.element(result, FLOAT32, result_strides.of(*tile, 0, 0))
        with writer.loop(0, channels, lanes) as start:
            # The last vector overlaps the one before.
            first = (channels - lanes).intrinsic("smin", start)
            columns = [
                _times(matrix, [writer.load(pixels[row, column], FLOAT32, first, lanes) for row in given])
                for column in given
            ]
            for row, values in enumerate(zip(*columns, strict=True)):
                own = writer.element(corner, FLOAT32, first + result_strides.row * row)
                for column, value in enumerate(_times(matrix, values)):
                    writer.store(value, own, result_strides.column * column)
    writer.ret(GO_ON)
    return writer.compile()


def _times(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """Zeros cost nothing, and each sum starts from a term that needs no product, if it has one."""
    sums = []
    for factors in matrix:
        terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
        (factor, value), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = value if factor == 1 else value * factor
        for factor, value in others:
            total = multiply_add(value, factor, total)
        sums.append(total)
    return sums
