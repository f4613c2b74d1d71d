"""How many rows a region or a tiled group takes at a time, so that its buffers stay in cache and its threads busy."""

from onnxloom.compiler.encoding.sizes import Register, SizeProgram
from onnxloom.compiler.kernels import Strips
from onnxloom.compiler.stages.strips import TILED_ROWS
from onnxloom.executable.abi import LEAST_PARALLEL_WORK

# A block's buffers should fit the second-level cache, unless larger weights would then be read for too few rows.
_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 192 << 10, 4 << 20
# Whole vectors and whole tiles of any common size.
_WIDE, _NARROW = 48, 12
_MOST_BLOCK_WORK = 1_000_000
# Blocks larger than this are few, and must be evened out among the threads.
_LARGE_BLOCK = 512


def block_rows(
    rows: Register, row_bytes: Register, row_work: Register, threads: Register, constant_bytes: int, best_rows: int
) -> Register:
    """`best_rows` is how many a routine needs to run at full speed. Every argument is at least 1, and so is this."""
    number = rows.program.number
    fitting = number(min(max(_BLOCK_BYTES, constant_bytes), _LARGEST_BLOCK_BYTES)) // row_bytes
    block = fitting.at_most((number(_MOST_BLOCK_WORK) // row_work).at_least(_WIDE)).at_least(1)
    is_parallel = (number(2) <= threads) * (number(LEAST_PARALLEL_WORK) <= rows * row_work)
    for_threads = (rows // (threads * 4)).at_least(_NARROW).at_most(rows.pieces(threads))
    block = is_parallel.select(for_threads.at_most(block), block)
    plain = (block // _WIDE * _WIDE).otherwise(block // _NARROW * _NARROW).otherwise(block)
    if best_rows == 1:
        return plain
    best = (block // best_rows).at_least(1) * best_rows
    if best_rows > _LARGE_BLOCK:
        best = is_parallel.select(rows.pieces(rows.pieces(best * threads) * threads), best)
    return (row_bytes <= 4 * _LARGEST_BLOCK_BYTES // best_rows).select(best, plain)


def strip_symbols(sizes: SizeProgram, strips: Strips) -> dict[str, Register]:
    """The registers of the height of a group's strips, and of its last strip."""
    height = strips.height
    rows, others, row_bytes = (sizes.of(size).at_least(1) for size in height.sizes)
    fitting = (sizes.number(height.budget) // row_bytes).at_least(height.unit)
    each = sizes.threads.pieces(others)
    even = rows.pieces(rows.pieces(fitting).pieces(each) * each)
    unit = (sizes.number(2 * TILED_ROWS) <= even).select(TILED_ROWS, height.unit)
    strip = (even.pieces(unit) * unit).at_most(rows)
    return {strips.name: strip, strips.last_name: rows - (rows.pieces(strip) - 1) * strip}
