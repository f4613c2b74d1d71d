"""DepthToSpace and SpaceToDepth."""

from onnxloom.compiler.formulas import Position
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, lowering


def _check(x: Operand, blocksize: int, mode: str) -> None:
    expect(x.rank == 4 and blocksize > 0, "its input is no image, or its blocks are empty")
    expect(mode in ("DCR", "CRD"), f"its mode {mode!r} is unknown")


@lowering("DepthToSpace")
def depth_to_space(x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    _check(x, blocksize, mode)
    builder = x.builder
    (batch, channels, height, width) = x.shape
    depth = channels // blocksize**2
    builder.equal(channels, depth * blocksize**2)

    def source(at: Position) -> Position:
        image, layer, row, down, column, across = at
        place = down * blocksize + across
        return [image, place * depth + layer if mode == "DCR" else layer * blocksize**2 + place, row, column]

    blocks = x.view((batch, depth, height, blocksize, width, blocksize), source)
    return builder.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@lowering("SpaceToDepth")
def space_to_depth(x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    _check(x, blocksize, mode)
    builder = x.builder
    (batch, channels, height, width) = x.shape
    rows = height // blocksize
    columns = width // blocksize
    builder.equal(height, rows * blocksize)
    builder.equal(width, columns * blocksize)
    blocks = x.view(
        (batch, channels, blocksize, blocksize, rows, columns),
        lambda at: [at[0], at[1], at[4] * blocksize + at[2], at[5] * blocksize + at[3]],
    )
    ordered = blocks.transposed((0, 2, 3, 1, 4, 5)) if mode == "DCR" else blocks
    return builder.reshape(ordered, (batch, channels * blocksize**2, rows, columns))
