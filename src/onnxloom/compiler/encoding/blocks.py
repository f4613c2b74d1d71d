"""How many rows a region or a tiled group takes at a time, so that its buffers stay in cache and its threads busy."""

from typing import NamedTuple

from onnxloom.compiler.encoding.sizes import Register, SizeProgram
from onnxloom.compiler.kernels import Strips
from onnxloom.compiler.stages.strips import TILED_ROWS
from onnxloom.executable.abi import LEAST_DIVIDED_WORK, LEAST_PARALLEL_WORK

# A block's buffers should fit the second-level cache, unless larger weights would then be read for too few rows.
_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 192 << 10, 4 << 20
# Whole vectors and whole tiles of any common size.
_WIDE, _NARROW = 48, 12
_MOST_BLOCK_WORK = 1_000_000
# Blocks larger than this are few, and must be evened out among the threads.
_LARGE_BLOCK = 512
# From this many cycles in a row, the part of a tile that an odd block wastes costs less than an idle thread.
_HEAVY_ROW = 100_000
# Weights past this size are in no core's own cache, so each block reads them from afar.
_DISTANT_BYTES = 4 << 20
# One block holds all its rows at once, and so up to this many times the memory of a row for each thread.
_MOST_ROUNDS_IN_ONE_BLOCK = 3


class RowCosts(NamedTuple):
    """Every register is at least 1. `best_rows` is how many a routine needs to run at full speed."""

    rows: Register
    row_bytes: Register
    row_work: Register
    constant_bytes: int
    best_rows: int
    # How many calls there are, if threads can share nearly all their work as parallel tasks.
    divisible_calls: int | None


def block_rows(costs: RowCosts) -> Register:
    rows, row_bytes, row_work, constant_bytes, best_rows, _ = costs
    number, threads = rows.program.number, rows.program.threads
    fitting = number(min(max(_BLOCK_BYTES, constant_bytes), _LARGEST_BLOCK_BYTES)) // row_bytes
    block = fitting.at_most((number(_MOST_BLOCK_WORK) // row_work).at_least(_WIDE)).at_least(1)
    is_parallel = (number(2) <= threads) * (number(LEAST_PARALLEL_WORK) <= rows * row_work)
    for_threads = (rows // (threads * 4)).at_least(_NARROW).at_most(rows.pieces(threads))
    block = is_parallel.select(for_threads.at_most(block), block)
    plain = (block // _WIDE * _WIDE).otherwise(block // _NARROW * _NARROW).otherwise(block)
    if best_rows == 1:
        return (is_parallel * (number(_HEAVY_ROW) <= row_work)).select(_for_heavy_rows(costs, plain), plain)
    best = (block // best_rows).at_least(1) * best_rows
    if best_rows > _LARGE_BLOCK:
        best = is_parallel.select(_evened(rows, best), best)
    return (row_bytes <= 4 * _LARGEST_BLOCK_BYTES // best_rows).select(best, plain)


def _evened(rows: Register, block: Register) -> Register:
    """No larger, and such that each thread gets as many blocks."""
    threads = rows.program.threads
    return rows.pieces(rows.pieces(block * threads) * threads)


def _for_heavy_rows(costs: RowCosts, block: Register) -> Register:
    """A few rows make one block, whose kernels the threads share, if blocks of their own would serve them badly."""
    rows, threads, number = costs.rows, costs.rows.program.threads, costs.rows.program.number
    even = _evened(rows, block)
    if costs.divisible_calls is None:
        return even
    has_tasks = threads * (costs.divisible_calls * LEAST_DIVIDED_WORK) <= rows * costs.row_work
    # Three rows on two threads would leave a quarter of their time unused. Sharing kernels wastes about a tenth.
    rounds = rows.pieces(threads)
    is_wasteful = (rows * 9 <= rounds * threads * 8) * (rounds <= _MOST_ROUNDS_IN_ONE_BLOCK)
    if costs.constant_bytes > _DISTANT_BYTES:
        # Each thread would read all the weights for its few rows.
        is_wasteful = is_wasteful.otherwise(rows * costs.row_bytes <= number(_LARGEST_BLOCK_BYTES))
    return (has_tasks * is_wasteful).select(rows, even)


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
