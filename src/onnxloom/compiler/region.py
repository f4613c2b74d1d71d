"""A part of a graph as one native call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxloom.compiler.launch import (
    AssumptionError,
    Launch,
    Outputs,
    block_rows,
    blocked_launch,
    run_to_end,
    team_launch,
)
from onnxloom.compiler.native import interpreter
from onnxloom.compiler.partition import Part
from onnxloom.compiler.rows import row_symbol
from onnxloom.compiler.slots import give_back, take_arena
from onnxloom.compiler.tape import Section, Tape
from onnxloom.dims import evaluate
from onnxloom.limits import MAX_TENSOR_BYTES, check_tensor_size
from onnxloom.values import Tensor, Value

_MOST_CACHED_LAUNCHES = 256


class Region:
    """Takes the arrays that `input_names` lists: those that it reads, then those that only show it a size."""

    def __init__(self, part: Part, threads: int) -> None:
        self._inputs = [(stage.dtype, port.shape) for stage, port in part.inputs.items()]
        self._outputs = [(stage.dtype, port.shape) for stage, port in part.outputs.items()]
        read = [port.name for port in part.inputs.values()]
        self.input_names = (*read, *dict.fromkeys(name for name, _ in part.witnesses.values() if name not in read))
        self.output_names = tuple(port.name for port in part.outputs.values())
        self._witnesses = {s: (self.input_names.index(name), axis) for s, (name, axis) in part.witnesses.items()}
        self._guards, self._threads, self._row_symbol = part.guards, threads, row_symbol(part)
        self.tape = Tape(part)
        self._launches: dict[Any, Launch] = {}

    def launch_for(self, inputs: Sequence[Value]) -> Launch:
        """A function that serves all inputs with the shapes, strides and dtypes of these."""
        try:
            key = tuple([(x.shape, x.strides, x.dtype, type(x)) for x in inputs])
        except AttributeError:
            raise AssumptionError from None
        launch = self._launches.get(key)
        if launch is None:
            if len(self._launches) >= _MOST_CACHED_LAUNCHES:
                self._launches.clear()
            launch = self._launches[key] = self._new_launch(inputs)
        return launch

    def _new_launch(self, inputs: Sequence[Tensor]) -> Launch:
        sizes, outputs = self._checked_sizes(inputs)
        symbol, count = self._row_symbol, len(self._inputs)
        if symbol and (block := block_rows(self.tape, sizes, symbol, self._threads)) < sizes[symbol]:
            launch = blocked_launch(self.tape, sizes, symbol, block, outputs, self._threads)
        elif (layout := self.tape.layout(sizes)).arena_bytes <= MAX_TENSOR_BYTES:
            launch = team_launch(layout, outputs, self._threads)
        else:
            raise AssumptionError
        if len(inputs) == count and all(x.flags.c_contiguous for x in inputs):
            return launch
        return lambda *given: launch(*map(np.ascontiguousarray, given[:count]))

    def _checked_sizes(self, inputs: Sequence[Tensor]) -> tuple[dict[str, int], Outputs]:
        try:
            sizes = {name: inputs[position].shape[axis] for name, (position, axis) in self._witnesses.items()}
            if broken := [guard.symbols for guard in self._guards if not guard.holds(sizes)]:
                raise AssumptionError(frozenset().union(*broken))
            fits = all(
                type(x) is np.ndarray and x.dtype == dtype and x.shape == tuple(evaluate(size, sizes) for size in shape)
                for x, (dtype, shape) in zip(inputs, self._inputs, strict=False)
            )
            if fits:
                shapes = ((dtype, [evaluate(size, sizes) for size in shape]) for dtype, shape in self._outputs)
                return sizes, [(check_tensor_size(shape, dtype), dtype) for dtype, shape in shapes]
        except (IndexError, ValueError, ArithmeticError):
            pass
        raise AssumptionError

    def run_in_sections(
        self, inputs: Sequence[Tensor], observe: Callable[[Section, int, Callable[[], None]], None]
    ) -> tuple[Tensor, ...]:
        """Runs on one thread, and hands `observe` each section, the bytes that it writes, and a function to run it."""
        sizes, outputs = self._checked_sizes(inputs)
        arrays = [*map(np.ascontiguousarray, inputs[: len(self._inputs)]), *(np.empty(*output) for output in outputs)]
        for own_sizes, pieces in self._blocks(sizes, arrays):
            layout = self.tape.layout(own_sizes)
            arena = take_arena(layout.arena_bytes)
            for section in self.tape.sections:
                words = layout.words.copy()
                words[interpreter.START] = self.tape.positions[section.first]
                words[self.tape.positions[section.stop] + interpreter.KERNEL] = 0
                run = partial(run_to_end, (words, arena, *pieces))
                observe(section, evaluate(section.target.nbytes, own_sizes), run)
            give_back(arena)
        return tuple(arrays[len(self._inputs) :])

    def _blocks(self, sizes: dict[str, int], arrays: list[Tensor]) -> Iterator[tuple[dict[str, int], list[Tensor]]]:
        if (symbol := self._row_symbol) is None:
            yield sizes, arrays
            return
        rows, block = sizes[symbol], block_rows(self.tape, sizes, symbol, 1)
        has_rows = [not isinstance(stage.nbytes, int) and symbol in stage.nbytes.symbols for stage in self.tape.arrays]
        for start in range(0, rows, block):
            pieces = [x.reshape(rows, -1)[start:] if cut else x for x, cut in zip(arrays, has_rows, strict=True)]
            yield {**sizes, symbol: min(block, rows - start)}, pieces
