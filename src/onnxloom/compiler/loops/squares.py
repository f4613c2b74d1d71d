"""Writes the loops of element-wise work that changes the order in memory, a square of lanes by lanes at a time."""

from dataclasses import replace

from onnxloom.compiler.llvm.values import Value
from onnxloom.compiler.loops.evaluate import Place
from onnxloom.compiler.loops.shares import Shares, pieces
from onnxloom.compiler.loops.sums import Sums
from onnxloom.compiler.loops.tiling import turned_loads


def write_squares(sums: Sums, shares: Shares, others: list[int]) -> None:
    writer, evaluator, nest, lanes = sums.writer, sums.evaluator, sums.nest, sums.tiling.lanes
    axis, across = sums.tiling.vector_axis, sums.tiling.turned_axis
    assert axis is not None and across is not None
    squares = {n: writer.scratch(nest.ops[n].dtype, lanes * lanes) for n in turned_loads(nest, axis, across)}
    shares.divide([*map(sums.size, others), pieces(size := sums.size(across), lanes)])
    with sums.plain_loops(others, Place()) as outer, writer.loop(0, size, lanes) as first, shares.units():
        is_whole = isinstance(size, int) and size % lanes == 0
        n_rows = lanes if is_whole else writer.integer(size - first).intrinsic("smin", lanes)
        strip = replace(outer, axis=across, lanes=lanes, mask=None if is_whole else sums.first_lanes(n_rows, lanes))
        for place, count in sums.vectors(outer, axis, 0, sums.size(axis)):
            # The last real lane stands in for those beyond it.
            steps = (
                lane if count == lanes else writer.integer(count - 1).intrinsic("smin", lane) for lane in range(lanes)
            )
            sources = [strip.at(across, first).at(axis, place.position[axis] + step).in_new_block() for step in steps]
            for number, square in squares.items():
                for row, vector in enumerate(_transposed([evaluator.value(number, source) for source in sources])):
                    writer.store(vector, square, row * lanes)
            with writer.loop(0, n_rows) as row_number:
                own = place.at(across, first + row_number).in_new_block()
                for number, square in squares.items():
                    evaluator.assume(
                        number, own, writer.load(square, nest.ops[number].dtype, row_number * lanes, lanes)
                    )
                evaluator.store([own])


def _transposed(vectors: list[Value]) -> list[Value]:
    """Swaps the corners of the square, then those of its quarters, and so on."""
    lanes = step = len(vectors)
    while step := step // 2:
        low = [lane - step + lanes if lane & step else lane for lane in range(lanes)]
        high = [lane + step for lane in low]
        vectors = [vectors[n & ~step].shuffle(vectors[n | step], high if n & step else low) for n in range(lanes)]
    return vectors
