"""Writes the loops of a nest, as its tiling asks."""

from functools import lru_cache

from onnxloom.compiler.formulas import typical
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.loops.evaluate import Evaluator, Place
from onnxloom.compiler.loops.nest import Nest
from onnxloom.compiler.loops.shares import Shares, pieces
from onnxloom.compiler.loops.squares import write_squares
from onnxloom.compiler.loops.sums import Sums
from onnxloom.compiler.loops.tiles import Tiles
from onnxloom.compiler.loops.tiling import Tiling, chain_length
from onnxloom.compiler.routines.convention import new_kernel
from onnxloom.dims import Dim

# The elements of a row that one thread takes at least.
_LONGEST_UNIT = 4096


# Enough for the layers of a network to share their kernels. Each entry holds tens of kilobytes of text.
@lru_cache(maxsize=256)
def compile_nest(nest: Nest, tiling: Tiling, divisible: bool) -> tuple[Code, tuple[Dim, ...]]:
    """The kernel, and the sizes that it takes after its buffers."""
    kernel = new_kernel(nest.target)
    evaluator, target = Evaluator(nest, kernel, tiling), nest.ops[-1].address
    sums, shares, helpers = Sums(evaluator), Shares(kernel, kernel.parameters[2:4] if divisible else ()), []
    assert target is not None
    others = [
        axis for axis in nest.outer_axes if axis not in (tiling.vector_axis, tiling.turned_axis, *tiling.row_axes)
    ]
    others.sort(key=lambda axis: -abs(typical(target.strides[axis])))
    if nest.reduction is not None and tiling.along is None:
        (tiles := Tiles(evaluator, shares)).write(others)
        helpers = tiles.functions
    elif tiling.turned_axis is not None:
        write_squares(sums, shares, others)
    else:
        _write_vectors(sums, shares, others, divisible)
    evaluator.finish()
    return kernel.compile(*helpers), evaluator.sizes


def _write_vectors(sums: Sums, shares: Shares, others: list[int], divisible: bool) -> None:
    writer, axis, along = sums.writer, sums.tiling.vector_axis, sums.tiling.along
    size, piece = sums.size(axis), _LONGEST_UNIT if along is None else sums.tiling.lanes
    shares.divide([*map(sums.size, others), pieces(size, piece)])
    with sums.plain_loops(others, Place()) as outer:
        if along is None:
            is_cut = divisible and not (isinstance(size, int) and size <= piece)
            with writer.loop(0, size if is_cut else 1, piece) as start, shares.units():
                count = writer.integer(size - start).intrinsic("smin", piece) if is_cut else size
                is_long = axis is not None and typical(sums.nest.sizes[axis]) >= 8 * sums.tiling.lanes
                together = chain_length(sums.nest.ops) if is_long else 1
                for place, _ in sums.vectors(outer, axis, start, count, together):
                    sums.evaluator.store([place])
            return
        for first, count in sums.stretches(size, piece):
            with shares.units():
                totals = sums.row_totals(outer.at(axis, first), count)
                for place, _ in sums.vectors(outer, axis, first, count):
                    sums.evaluator.store([place], [totals])
