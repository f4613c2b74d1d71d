"""Runs a tape on arrays of given sizes: all at once, or in blocks of rows that stay in cache and go to threads."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from onnxloom.compiler.native import interpreter
from onnxloom.compiler.native.interpreter import DONE, FAULT, HEADER, OVER, PAUSED
from onnxloom.compiler.slots import LARGEST_KEPT_ARENA, give_back, idle_arenas, take_arena
from onnxloom.compiler.tape import Layout, Tape
from onnxloom.compiler.workers import pool
from onnxloom.dims import evaluate
from onnxloom.errors import OnnxLoomError
from onnxloom.values import DType, Tensor

Outputs: TypeAlias = Sequence[tuple[tuple[int, ...], DType]]
# From dense arrays of the right types and sizes to new arrays.
Launch: TypeAlias = Callable[..., list[Tensor]]

# A block's stages should fit the second-level cache, unless larger weights would then be read for too few rows.
_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 192 << 10, 4 << 20
# Whole vectors and whole tiles of any common size.
_ROW_MULTIPLES = (48, 12)
_MOST_BLOCK_WORK = 1_000_000
# Waking a thread takes tens of microseconds.
_LEAST_SHARED_WORK = 600_000


class AssumptionError(OnnxLoomError):
    """The values are not what the compiled code assumes. The graph as written then gives the answer, or the error."""

    def __init__(self, symbols: frozenset[str] = frozenset()) -> None:
        super().__init__("The compiled code does not apply to these values.")
        # Those of the guards that failed.
        self.symbols = symbols


class IndexFaultError(AssumptionError):
    """An index is out of range."""


def whole_launch(layout: Layout, outputs: Outputs) -> Launch:
    """This is the path of a single row, so every step in it counts."""
    words, size, start, empty = layout.words, layout.arena_bytes, interpreter.start(), np.empty
    kept = size <= LARGEST_KEPT_ARENA
    first, second, third, *_ = *outputs, None, None, None

    def launch(*inputs: Tensor) -> list[Tensor]:
        if first is None or third:
            results = [empty(shape, dtype) for shape, dtype in outputs]
        else:
            results = [empty(*first), empty(*second)] if second else [empty(*first)]
        arena = take_arena(size)
        if status := start(arrays := (words, arena, *inputs, *results)):
            finish(status, arrays)
        if kept:
            idle_arenas.append(arena)
        return results

    return launch


def team_launch(layout: Layout, outputs: Outputs, threads: int) -> Launch:
    """For work with too few rows to split by. The threads split each large kernel instead."""
    if threads == 1 or layout.work < _LEAST_SHARED_WORK or not layout.divisible:
        return whole_launch(layout, outputs)
    layout.words[np.array(layout.divisible) + interpreter.SHARES] = threads

    def launch(*inputs: Tensor) -> list[Tensor]:
        results, arena = [np.empty(shape, dtype) for shape, dtype in outputs], take_arena(layout.arena_bytes)
        arrays, shared = (layout.words, arena, *inputs, *results), arena[: 8 * interpreter.FRAME_START].view(np.int64)
        shared[:] = 0
        own = partial(run_to_end, arrays)
        pool.share(own, interpreter.assist(), [(arrays, ())] * (threads - 1), partial(shared.put, OVER, 1))
        give_back(arena)
        return results

    return launch


def run_to_end(arrays: tuple[Tensor, ...]) -> None:
    finish(interpreter.start()(arrays), arrays)


def finish(status: int, arrays: tuple[Tensor, ...]) -> None:
    while status == PAUSED:
        status = interpreter.resume()(arrays)
    if status == FAULT:
        raise IndexFaultError


def block_rows(tape: Tape, sizes: Mapping[str, int], symbol: str, threads: int) -> int:
    """How many rows to take at a time."""
    rows = sizes[symbol]
    if rows == 1:
        return 1
    one, all_rows = tape.layout({**sizes, symbol: 1}), tape.layout(sizes)
    room = min(max(_BLOCK_BYTES, tape.constant_bytes), _LARGEST_BLOCK_BYTES)
    fitting = room * rows // max(all_rows.arena_bytes - one.arena_bytes, 1)
    shared = threads > 1 and all_rows.work > _LEAST_SHARED_WORK
    block = max(min(fitting, max(_MOST_BLOCK_WORK * rows // all_rows.work, _ROW_MULTIPLES[0])), 1)
    if shared:
        block = min(block, max(rows // (4 * threads), _ROW_MULTIPLES[-1]), -(-rows // threads))
    if tape.best_rows > 1 and tape.best_rows <= 4 * max(fitting, _LARGEST_BLOCK_BYTES * rows // all_rows.arena_bytes):
        block = max(block // tape.best_rows, 1) * tape.best_rows
        # Too few blocks would leave a thread idle at the end.
        return -(-rows // (threads * -(-rows // (threads * block)))) if shared and tape.best_rows > 512 else block
    multiple = next((multiple for multiple in _ROW_MULTIPLES if multiple <= block), 1)
    return block // multiple * multiple


def blocked_launch(
    tape: Tape, sizes: Mapping[str, int], symbol: str, block: int, outputs: Outputs, threads: int
) -> Launch:
    n_blocks, rest = divmod(sizes[symbol], block)
    row_bytes = [
        evaluate(stage.nbytes, {**sizes, symbol: 1}) - evaluate(stage.nbytes, {**sizes, symbol: 0})
        for stage in tape.arrays
    ]
    full, last = (tape.layout({**sizes, symbol: rows}) for rows in (block, rest or 1))
    # The short last block is block number 1 of a tape whose step is all the other rows.
    for layout, rows in ((full, block), (last, block * n_blocks)):
        layout.words[HEADER : HEADER + len(row_bytes)] = [size * rows for size in row_bytes]
    threads = min(threads, n_blocks + bool(rest)) if full.work * n_blocks > _LEAST_SHARED_WORK else 1

    def launch(*inputs: Tensor) -> list[Tensor]:
        results = [np.empty(shape, dtype) for shape, dtype in outputs]
        arenas = [take_arena(full.arena_bytes) for _ in range(threads)]
        queue = np.array([0, n_blocks])
        own, *others = [((full.words, arena, *inputs, *results), (queue,)) for arena in arenas]

        def work() -> None:
            if rest:
                _drain((last.words, *own[0][1:]), (np.array([1, 2]),))
            _drain(*own)

        if not others:
            work()
        elif pool.share(work, interpreter.run_blocks(), others, partial(queue.put, 1, 0)) == FAULT:
            raise IndexFaultError
        # In reverse, so that each thread gets the arena that is in its cache next time.
        for arena in reversed(arenas):
            give_back(arena)
        return results

    return launch


def _drain(arrays: tuple[Tensor, ...], queue: tuple[Tensor]) -> None:
    while (status := interpreter.run_blocks()(arrays, queue)) != DONE:
        if status == FAULT:
            raise IndexFaultError
