"""Writes the loops of element-wise work that changes the layout: it transposes square blocks in registers."""

from dataclasses import replace

from onnxloom.compiler.llvm.values import Value
from onnxloom.compiler.loops.evaluate import Point
from onnxloom.compiler.loops.loop_writer import LoopWriter
from onnxloom.compiler.loops.splitting import ceil_div
from onnxloom.compiler.loops.tasks import ParallelTasks
from onnxloom.compiler.loops.tiling import transposed_loads


def write_transposing(loops: LoopWriter, tasks: ParallelTasks, batch_axes: list[int]) -> None:
    writer, evaluator, nest = loops.writer, loops.evaluator, loops.nest
    axis = loops.tiling.vector_axis
    across = loops.tiling.transposed_axis
    lanes = loops.tiling.lanes
    assert axis is not None and across is not None
    blocks = {
        load: writer.scratch(nest.ops[load].dtype, lanes * lanes) for load in transposed_loads(nest, axis, across)
    }
    size = loops.size(across)
    tasks.divide([*map(loops.size, batch_axes), ceil_div(size, lanes)])
    with loops.plain_loops(batch_axes, Point()) as outer, writer.loop(0, size, lanes) as first, tasks.units():
        is_full = isinstance(size, int) and size % lanes == 0
        n_rows = lanes if is_full else loops.at_most(size - first, lanes)
        mask = None if is_full else loops.lane_mask(n_rows, lanes)
        column = replace(outer, axis=across, lanes=lanes, mask=mask).at(across, first)
        for point, count in loops.vector_loops(outer, axis, 0, loops.size(axis)):
            columns = []
            for lane in range(lanes):
                # The last active lane is repeated for those beyond it.
                offset = lane if count == lanes else loops.at_most(count - 1, lane)
                columns.append(column.at(axis, point.position[axis] + offset).in_new_block())
            for load, block in blocks.items():
                rows = transposed([evaluator.value(load, source) for source in columns])
                for number, vector in enumerate(rows):
                    writer.store(vector, block, number * lanes)
            with writer.loop(0, n_rows) as row_number:
                row = point.at(across, first + row_number).in_new_block()
                for load, block in blocks.items():
                    evaluator.assume(load, row, writer.load(block, nest.ops[load].dtype, row_number * lanes, lanes))
                evaluator.store([row])


def transposed(rows: list[Value]) -> list[Value]:
    """Swaps the off-diagonal quarters of the square, then those of each quarter, and so on."""
    lanes = len(rows)
    distance = lanes // 2
    while distance:
        upper = [lane - distance + lanes if lane & distance else lane for lane in range(lanes)]
        lower = [lane + distance for lane in upper]
        rows = [
            rows[row & ~distance].shuffle(rows[row | distance], lower if row & distance else upper)
            for row in range(lanes)
        ]
        distance //= 2
    return rows
