"""A scheduled kernel as text: how its loops are vectorized and tiled, and what it is given."""

from collections.abc import Iterator

from onnxloom.compiler.kernels import Kernel, KernelCall
from onnxloom.compiler.loops.nest import Nest
from onnxloom.compiler.loops.tiling import Tiling
from onnxloom.compiler.printing.names import ProgramNames
from onnxloom.compiler.printing.nests import indented


def kernel_lines(kernel: Kernel, names: ProgramNames) -> list[str]:
    calls = kernel.calls if kernel.strips is None else kernel.strips.calls
    lines = [line for call in calls for line in _call_lines(call, kernel.label, names)]
    if kernel.strips is None:
        return lines
    height = kernel.strips.height
    head = f"for each strip of {kernel.strips.name} rows out of {names.size(height.rows)}, in parallel:"
    return [head, *indented(lines)]


def _call_lines(call: KernelCall, label: str, names: ProgramNames) -> list[str]:
    read = dict.fromkeys(names.buffer(buffer) for buffer in call.buffers if buffer not in call.written)
    written = ", ".join(map(names.buffer, call.written))
    head = f"{written} = {label if call.loops is None else call.kernel.symbol}({', '.join(read)})"
    head += " in parallel" if call.divisible else ""
    if call.skipped != 0:
        head += min(f" if {names.size(1 - call.skipped)}", f" unless {names.size(call.skipped)}", key=len)
    return [head, *indented([] if call.loops is None else list(_loop_lines(*call.loops, names)))]


def _loop_lines(nest: Nest, tiling: Tiling, names: ProgramNames) -> Iterator[str]:
    for axis, size in enumerate(nest.sizes):
        word = "for" if axis < nest.n_outer else "reduce"
        yield f"{word} {names.size(size)}{''.join(f', {role}' for role in _roles(axis, tiling))}"
    if tiling.streams > 1:
        yield f"an operand read in {tiling.streams} streams"
    if any(address.panel for address in nest.addresses):
        prefetched = "" if tiling.prefetched_load is None else ", prefetched"
        yield f"operands packed in panels of {tiling.panel_width}{prefetched}"
    if tiling.fed_load is not None:
        yield f"fed weights gathered in panels of {tiling.panel_width}, prefetched"


def _roles(axis: int, tiling: Tiling) -> Iterator[str]:
    if axis == tiling.vector_axis:
        yield f"vectorized by {tiling.lanes}"
        if tiling.vectors > 1:
            yield f"register tile of {tiling.vectors} vectors"
    if axis == tiling.reduction_axis:
        yield f"vectorized by {tiling.reduction_lanes}"
    if axis == tiling.row_axis and tiling.rows > 1:
        yield f"register tile of {tiling.rows} rows"
        if tiling.row_block > tiling.rows:
            yield f"cache block of {tiling.row_block}"
    if axis in tiling.collapsed_axes:
        yield "collapsed with the rows"
    if axis == tiling.transposed_axis:
        yield "transposed in registers"
