"""Writes the loops of a nest, as its tiling asks."""

from functools import lru_cache

from onnxloom.compiler.formulas import typical
from onnxloom.compiler.llvm.writer import Code, Writer
from onnxloom.compiler.loops.cost_model import interleave_count
from onnxloom.compiler.loops.evaluate import Evaluator, Point
from onnxloom.compiler.loops.loop_writer import LoopWriter
from onnxloom.compiler.loops.macrokernel import Macrokernel
from onnxloom.compiler.loops.nest import Nest
from onnxloom.compiler.loops.reduction import ReductionWriter
from onnxloom.compiler.loops.splitting import ceil_div
from onnxloom.compiler.loops.streamed import StreamedProduct
from onnxloom.compiler.loops.tasks import ParallelTasks
from onnxloom.compiler.loops.tiling import Tiling
from onnxloom.compiler.loops.transpose import write_transposing
from onnxloom.compiler.routines.convention import new_kernel
from onnxloom.dims import Dim

# Element-wise work is divided among tasks in units of this many elements of a row.
_GRAIN = 4096
# Shorter rows, in vectors, are not interleaved.
_FEWEST_INTERLEAVED = 8


# Enough for the layers of a network to share their kernels. Each entry holds tens of kilobytes of text.
@lru_cache(maxsize=256)
def compile_nest(nest: Nest, tiling: Tiling, divisible: bool) -> tuple[Code, tuple[Dim, ...]]:
    """The kernel, and the sizes that it takes after its buffers."""
    kernel = new_kernel(nest.target)
    evaluator = Evaluator(nest, kernel, tiling)
    tasks = ParallelTasks(kernel, divisible=divisible)
    batch_axes = _batch_axes(nest, tiling)
    outlined: list[Writer] = []
    if tiling.streams > 1:
        StreamedProduct(evaluator, tasks).write(batch_axes)
    elif tiling.reduction_axis is not None:
        _write_reductions(ReductionWriter(evaluator), tasks, batch_axes)
    elif nest.reduction is not None:
        macrokernel = Macrokernel(evaluator, tasks)
        macrokernel.write(batch_axes)
        outlined = macrokernel.functions
    elif tiling.transposed_axis is not None:
        write_transposing(LoopWriter(evaluator), tasks, batch_axes)
    else:
        _write_elementwise(LoopWriter(evaluator), tasks, batch_axes, divisible)
    evaluator.finish()
    return kernel.compile(*outlined), evaluator.sizes


def _batch_axes(nest: Nest, tiling: Tiling) -> list[int]:
    """The outer axes that get plain loops, in the order of the result's memory."""
    store = nest.ops[-1].address
    assert store is not None
    tiled = (tiling.vector_axis, tiling.transposed_axis, *tiling.row_axes)
    axes = [axis for axis in nest.outer_axes if axis not in tiled]
    return sorted(axes, key=lambda axis: -abs(typical(store.strides[axis])))


def _write_elementwise(loops: LoopWriter, tasks: ParallelTasks, batch_axes: list[int], divisible: bool) -> None:
    axis = loops.tiling.vector_axis
    size = loops.size(axis)
    splits_rows = divisible and not (isinstance(size, int) and size <= _GRAIN)
    is_long = axis is not None and typical(loops.nest.sizes[axis]) >= _FEWEST_INTERLEAVED * loops.tiling.lanes
    interleave = interleave_count(loops.nest.ops) if is_long else 1
    tasks.divide([*map(loops.size, batch_axes), ceil_div(size, _GRAIN)])
    with (
        loops.plain_loops(batch_axes, Point()) as outer,
        loops.writer.loop(0, size if splits_rows else 1, _GRAIN) as start,
        tasks.units(),
    ):
        count = loops.at_most(size - start, _GRAIN) if splits_rows else size
        for point, _ in loops.vector_loops(outer, axis, start, count, interleave):
            loops.evaluator.store([point])


def _write_reductions(reduction: ReductionWriter, tasks: ParallelTasks, batch_axes: list[int]) -> None:
    """Reduces each result on its own, and runs the epilogue on a vector of them."""
    axis, lanes = reduction.tiling.vector_axis, reduction.tiling.lanes
    size = reduction.size(axis)
    tasks.divide([*map(reduction.size, batch_axes), ceil_div(size, lanes)])
    with reduction.plain_loops(batch_axes, Point()) as outer:
        for first, count in reduction.ranges(size, lanes):
            with tasks.units():
                totals = reduction.reduce_each(outer.at(axis, first), count)
                for point, _ in reduction.vector_loops(outer, axis, first, count):
                    reduction.evaluator.store([point], [totals])
