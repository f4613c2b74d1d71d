"""Calls a region. Native code checks the arrays and sizes, allocates the results, and does a short run by itself."""

import ctypes
from collections.abc import Sequence

import numpy as np

from onnxloom.executable import abi
from onnxloom.executable.abi import FRAME
from onnxloom.executable.arenas import address_of, give_back, idle_arenas, take_arena
from onnxloom.executable.format import Region, Section
from onnxloom.executable.plan import AssumptionError, BadIndexError, Observer, Step
from onnxloom.executable.python_api import object_function, python_table
from onnxloom.executable.stopping import stop_if_asked
from onnxloom.executable.workers import Entries, pool
from onnxloom.values import Tensor, Value


class Launcher:
    """`givens` has the number of threads, and then the address of each bank. `wanted` has a bit for each output."""

    def __init__(self, region: Region, entries: Entries, givens: Tensor, wanted: int, held: object) -> None:
        self._region, self._entries, self._threads, self._held = region, entries, int(givens[0]), (givens, held)
        state = address_of(region.tape), ctypes.addressof(entries.functions.table), address_of(givens), wanted
        self._words = np.array([*state, python_table(), *map(id, region.output_dtypes)], np.int64)
        self._context, self._call = address_of(self._words), object_function(entries.addresses["call"])
        self._state_words = FRAME + int(region.tape[abi.N_REGISTERS])

    def run(self, *inputs: Value, observer: Observer | None = None) -> tuple[Tensor, ...]:
        """This is the path of a single row, so every step in it counts. A tuple is a finished run's results."""
        if observer is not None:
            return self._run_in_sections(inputs, observer)
        try:
            arena = idle_arenas.pop()
        except IndexError:
            arena = take_arena()
        results = self._call(self._context, arena, inputs)
        if type(results) is tuple:
            idle_arenas.append(arena)
            return results
        if results is None:
            inputs, arena, results = self._prepared(inputs, arena)
        if type(results) is list:
            self._finish(arena, (self, inputs, results))
        give_back(arena)
        return tuple(results)

    def _prepared(self, inputs: Sequence[Value], arena: Tensor, *, wait: bool = False) -> tuple[Value, Tensor, Value]:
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
        return AssumptionError(
            f"the code needs {self._region.guards[guard]}" if guard >= 0 else "a size is too large, or divided by zero"
        )

    def _finish(self, arena: Tensor, held: object) -> None:
        """Threads take blocks of rows if there are several, and otherwise shares of each large kernel."""
        rows, block, _, _, size, work = arena[FRAME + abi.ALL_ROWS : FRAME + abi.FIRST_PORT].tolist()
        states, entry = list[Tensor](), "run"
        if self._threads > 1 and work > abi.LEAST_SHARED_WORK:
            if rows > block:
                states = [take_arena(size) for _ in range(min(self._threads, -(-rows // block)) - 1)]
                for state in states:
                    state[: self._state_words] = arena[: self._state_words]
            else:
                arena[abi.TEAM], states, entry = self._threads, [arena] * (self._threads - 1), "assist"

        def own() -> None:
            while self._entries.run(address) == abi.PAUSED:
                stop_if_asked()

        address = address_of(arena)
        pool.share(self._entries, entry, arena, states, own, held)
        # In reverse, so that each thread gets the arena that is in its cache next time.
        for state in reversed(states if entry == "run" else []):
            give_back(state)
        if arena[abi.STATUS] == abi.BAD_INDEX:
            raise self._refusal(abi.BAD_INDEX, int(arena[abi.GUARD]))

    def _run_in_sections(self, inputs: Sequence[Value], observer: Observer) -> tuple[Tensor, ...]:
        """Runs on one thread, and shows each section as a step of its own."""
        arena = take_arena()
        arena[abi.STATUS] = abi.PAUSED
        inputs, arena, results = self._prepared(inputs, arena, wait=True)
        arena[abi.IS_STEPPING], address, run = 1, address_of(arena), self._entries.run
        rows, block = arena[FRAME + abi.ALL_ROWS], arena[FRAME + abi.BLOCK_ROWS]
        steps = [(section, _step_of(section, number)) for number, section in enumerate(self._region.sections)]
        for _ in range(0, rows, block):
            for section, step in steps:
                observer.begin_step(step, ())
                while (status := run(address)) == abi.PAUSED and arena[abi.POSITION] != section.stop:
                    stop_if_asked()
                observer.end_step(step, [np.broadcast_to(np.uint8(0), arena[FRAME + section.written])])
                if status == abi.BAD_INDEX:
                    raise BadIndexError(section.nodes)
        arena[abi.STATUS] = abi.DONE
        give_back(arena)
        return tuple(results)


def _step_of(section: Section, number: int) -> Step:
    names = (*(name for node in section.nodes for name in node.outputs), str(number))
    return Step(tuple, (), names, section.nodes, section.label)
