"""Calls a region. Native code checks the arrays and sizes, allocates the results, and does a short run by itself."""

import ctypes
from collections.abc import Sequence
from functools import partial

import numpy as np

from onnxloom.executable import abi
from onnxloom.executable.abi import FRAME
from onnxloom.executable.arenas import address_of, give_back, idle_arenas, take_arena
from onnxloom.executable.format import LateOutput, NativeCall
from onnxloom.executable.heap import Heap
from onnxloom.executable.plan import AssumptionError, BadIndexError, Observer
from onnxloom.executable.python_api import object_function, python_table
from onnxloom.executable.sections import run_in_sections
from onnxloom.executable.stopping import stop_if_asked
from onnxloom.executable.workers import Entries, pool
from onnxloom.values import DType, Tensor, Value


class Launcher:
    """`givens` has the number of threads, and then the address of each pool. `wanted` has a bit for each output."""

    def __init__(self, region: NativeCall, entries: Entries, givens: Tensor, wanted: int, held: object) -> None:
        self._region = region
        self._entries = entries
        self._threads = int(givens[0])
        self._held = (givens, held)
        state = address_of(region.tape), ctypes.addressof(entries.functions.table), address_of(givens), wanted
        self._words = np.array([*state, python_table(), *map(id, region.output_dtypes)], np.int64)
        self._context = address_of(self._words)
        self._call = object_function(entries.addresses["call"])
        self._wanted = wanted
        self._state_words = FRAME + int(region.tape[abi.N_REGISTERS])

    def run(self, *inputs: Value, observer: Observer | None = None) -> tuple[Tensor, ...]:
        """For a region with no late output. This is the path of a single row, so every step in it counts."""
        if observer is not None:
            return self.run_to_end(*inputs, observer=observer)
        try:
            arena = idle_arenas.pop()
        except IndexError:
            arena = take_arena()
        results = self._call(self._context, arena, inputs)
        if type(results) is tuple:
            idle_arenas.append(arena)
            return results
        return self._go_on(inputs, arena, results, None)

    def run_to_end(self, *inputs: Value, observer: Observer | None = None) -> tuple[Tensor, ...]:
        arena = take_arena()
        if observer is None:
            return self._go_on(inputs, arena, self._call(self._context, arena, inputs), None)
        arena[abi.STATUS] = abi.PAUSED
        return self._go_on(inputs, arena, None, observer)

    def _go_on(self, inputs: Value, arena: Tensor, results: Value, observer: Observer | None) -> tuple[Tensor, ...]:
        """`results` is from the native call: a tuple if it is done, a list if it is not, and None if it refused."""
        if results is None:
            inputs, arena, results = self._prepared(inputs, arena, wait=observer is not None)
        heap = Heap(arena)
        try:
            if observer is not None:
                run_in_sections(self._region, arena, partial(self._resume, address_of(arena), heap), observer)
            elif type(results) is list:
                self._finish(heap, (self, inputs, results, heap))
        except AssumptionError:
            heap.give_back()
            raise
        late = zip(self._region.late, self._region.output_dtypes[len(results) :], strict=True)
        copies = [self._copied(arena, *pair, number) for number, pair in enumerate(late, len(results))]
        heap.give_back()
        return (*results, *copies)

    def _prepared(self, inputs: Sequence[Value], arena: Tensor, *, wait: bool) -> tuple[Value, Tensor, Value]:
        """Mends what a call has refused, and calls again. If told to `wait`, no kernel runs."""
        made_dense = False
        while True:
            status = arena[abi.STATUS]
            if status == abi.SMALL_ARENA:
                arena = take_arena(max(int(arena[FRAME + abi.ARENA_BYTES]), 8 * self._state_words))
            elif status == abi.BAD_ARRAY and not made_dense:
                made_dense = True
                inputs = tuple(np.asarray(x, order="C") if type(x) is np.ndarray else x for x in inputs)
            elif status != abi.PAUSED:
                error = self._refusal(int(status), int(arena[abi.GUARD]))
                give_back(arena)
                raise error
            arena[abi.STATUS] = abi.PAUSED if wait else abi.DONE
            if (results := self._call(self._context, arena, inputs)) is not None:
                return inputs, arena, results

    def _refusal(self, status: int, guard: int) -> AssumptionError:
        if status == abi.BAD_INDEX:
            return BadIndexError(self._region.sections[guard].nodes)
        if status == abi.BAD_ARRAY:
            return AssumptionError("a value is not of the type that the code was made for")
        if guard < 0:
            return AssumptionError("a size is too large, or divided by zero", may_be_guess=True)
        text, may_be_guess = self._region.guards[guard]
        return AssumptionError(f"the code needs {text}", may_be_guess=may_be_guess)

    def _resume(self, address: int, heap: Heap) -> bool:
        """Runs on for a while, and tells whether there is more to do."""
        stop_if_asked()
        status = self._entries.run(address)
        if status == abi.NEEDS_MEMORY:
            heap.extend()
        elif status > abi.PAUSED:
            raise self._refusal(status, int(heap.arena[abi.GUARD]))
        return status != abi.DONE

    def _finish(self, heap: Heap, held: object) -> None:
        """Threads take blocks of rows if there are several, and otherwise tasks of each large kernel."""
        arena = heap.arena
        address = address_of(heap.arena)
        # Sizes that come from data may show only later that the work is worth sharing.
        is_running = True
        while is_running and (self._threads == 1 or arena[FRAME + abi.WORK] <= abi.LEAST_PARALLEL_WORK):
            is_running = self._resume(address, heap)
        if not is_running:
            return
        rows, block, _, _, size = arena[FRAME + abi.ALL_ROWS : FRAME + abi.WORK].tolist()
        own_states = []
        if rows > block:
            entry = "run"
            n_blocks = -(-rows // block)
            states = own_states = [take_arena(size) for _ in range(min(self._threads, n_blocks) - 1)]
            for state in states:
                state[: self._state_words] = arena[: self._state_words]
        else:
            entry = "assist"
            arena[abi.TEAM] = self._threads
            states = [arena] * (self._threads - 1)

        def own() -> None:
            while self._resume(address, heap):
                pass

        pool.run_parallel(self._entries, entry, arena, states, own, held)
        # In reverse, so that each thread gets the arena that is in its cache next time.
        for state in reversed(own_states):
            give_back(state)
        if arena[abi.STATUS] == abi.BAD_INDEX:
            raise self._refusal(abi.BAD_INDEX, int(arena[abi.GUARD]))

    def _copied(self, arena: Tensor, output: LateOutput, dtype: DType, number: int) -> Value:
        if not self._wanted & abi.output_bit(number):
            return None
        end = FRAME + output.sizes_end
        result = np.empty(arena[end - arena.item(FRAME + output.rank) : end].tolist(), dtype)
        source = arena.item(FRAME + output.base) + arena.item(FRAME + output.offset)
        ctypes.memmove(address_of(result), source, result.nbytes)
        return result
