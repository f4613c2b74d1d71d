"""Turns each loop nest, tiled group and extern call into calls of kernels."""

from collections.abc import Iterator

from onnxloom.compiler.kernels import Height, Kernel
from onnxloom.compiler.loops.calls import calls_of
from onnxloom.compiler.program import Program, Region
from onnxloom.compiler.stages.cold import cold_nests
from onnxloom.compiler.stages.externs import extern_kernel
from onnxloom.compiler.stages.strips import strip_kernel
from onnxloom.compiler.statements import Block, ExternCall, Statement, Tiled, Write, all_reads
from onnxloom.compiler.targets.target import Target


def schedule(program: Program) -> Program:
    return program.map_regions(lambda region: region.map_blocks(_Scheduler(region, program.target).block))


class _Scheduler:
    """It goes in the order of the text, since a buffer's first writer settles the order of its axes."""

    def __init__(self, region: Region, target: Target) -> None:
        self._row_symbol, self._target = region.row_symbol, target
        self._needed = {*region.outputs, *all_reads(region)}
        self._heights: dict[Height, str] = {}

    def block(self, block: Block) -> Iterator[Statement]:
        cold = cold_nests(block)
        for statement in block:
            if isinstance(statement, Tiled):
                yield strip_kernel(statement, self._target, self._row_symbol, self._heights)
            elif isinstance(statement, Write):
                calls = tuple(calls_of(statement, self._target, self._row_symbol, is_cold=statement in cold))
                label = "reduction" if statement.reduced_axes else "elementwise"
                yield Kernel(statement.nodes, label, statement.target, calls, after=statement.after)
            elif isinstance(statement, ExternCall):
                yield extern_kernel(statement, self._target, self._row_symbol, self._needed)
            else:
                yield statement.map_blocks(self.block)
