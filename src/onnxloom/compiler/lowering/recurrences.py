"""A loop whose turns depend on one another, as a While.

A state that keeps its shape is overwritten after each turn. Each size that changes is a variable of the loop, and such
a state swaps memory with its next value. A stack of unknown length grows in place.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxloom.compiler.formulas import INT64, Buffer, Index, UnsupportedError, read
from onnxloom.compiler.lowering.builder import Builder, OpenBlock
from onnxloom.compiler.lowering.measuring import as_number
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect
from onnxloom.compiler.statements import Allocate, Move, While
from onnxloom.dims import ShapeConstraint, Size, maximum, substitute, symbol, symbols_of
from onnxloom.errors import ShapeError
from onnxloom.graph.model import Node

# From a turn's number and the states to the next states, followed by the elements to stack.
Turn: TypeAlias = Callable[[Index, Sequence[Operand]], list[Operand]]


class Recurrence(NamedTuple):
    """The loop of `node`. It makes `limit` turns at most, and exactly `n_turns` if that is known.

    The body only hands on the `unchanged` states. If it `is_conditional`, the first state is the condition.
    """

    node: Node
    states: Sequence[Operand]
    unchanged: Sequence[bool]
    turn: Turn
    limit: Operand
    n_turns: Size | None
    is_conditional: bool = False


class _StaleError(Exception):
    pass


def lower_recurrence(builder: Builder, recurrence: Recurrence) -> list[Operand]:
    """The final states, then the stacks. Only the outermost loop starts again when a size is found to vary."""
    expect(not builder.batch_axes, "it is a recurrence inside a loop that runs all at once")
    if builder.turns:
        return _Loop(builder, recurrence).lowered()
    while True:
        builder.loops.is_stale = False
        with suppress(_StaleError), builder.attempt():
            try:
                results = _Loop(builder, recurrence).lowered()
            except (UnsupportedError, ShapeError):
                if not builder.loops.is_stale:
                    raise
            if builder.loops.is_stale:
                raise _StaleError
            return results


class _Loop:
    def __init__(self, builder: Builder, recurrence: Recurrence) -> None:
        self.builder, self.recurrence, self.nodes = builder, recurrence, (builder.node,)
        self.varying = builder.loops.varying.setdefault(recurrence.node.outputs, set())
        self.turn = Buffer(INT64, (), dense=True, is_variable=True)
        self.body = OpenBlock()
        # What the variables are before the first turn, and after each.
        self.first_sizes: dict[str, Size] = {}
        self.next_sizes: dict[str, Size] = {}
        self.first_buffers: dict[Buffer, Buffer] = {}
        self.next_buffers: dict[Buffer, Buffer] = {}

    def lowered(self) -> list[Operand]:
        builder, (_, states, unchanged, turn, limit, _, is_conditional) = self.builder, self.recurrence
        variables = {n: self._variable(state, n) for n, state in enumerate(states) if not unchanged[n]}
        current = [builder.whole(variables[n]) if n in variables else state for n, state in enumerate(states)]
        going = self._variable(as_number(states[0]) if is_conditional else builder.constant(np.array(1)), None)
        count = builder.dense(limit)
        with builder.inside(self.body):
            builder.turns.append(Index.of(read(self.turn)))
            results = turn(builder.turns[-1], current)
            builder.turns.pop()
            expect(all(x.true_rank is None for x in results), "the rank of a result of its body depends on data")
            stacks = [self._stack(element) for element in results[len(states) :]]
            for number, variable in variables.items():
                if self._has_new_variation(number, variable, results[number]):
                    current[number] = self._placeholder(number, variable)
            if builder.loops.is_stale:
                builder.blocks[-2].symbols.update(dict.fromkeys(self.first_sizes))
                return [*current, *stacks]
            updates = [(variable, results[number]) for number, variable in variables.items()]
            self._update([*updates, (going, as_number(results[0]))] if is_conditional else updates)
        if self.first_sizes:
            builder.add(Move(self.nodes, self.first_sizes, self.first_buffers))
        builder.add(While(self.nodes, self.turn, count, going, tuple(self.body.statements)))
        return [*current, *stacks]

    def _new_size(self, first: Size) -> Size:
        name = self.builder.new_symbol()
        self.first_sizes[name], self.body.symbols[name] = first, None
        return symbol(name)

    def _variable(self, initial: Operand, number: int | None) -> Buffer:
        sizes = enumerate(initial.shape)
        shape = tuple(self._new_size(size) if (number, axis) in self.varying else size for axis, size in sizes)
        variable = Buffer(initial.dtype, shape, dense=True, is_variable=True)
        if shape == initial.shape:
            self.builder.fill(variable, initial)
        else:
            self.first_buffers[variable] = self.builder.copy(initial)
        return variable

    def _is_outer(self, size: Size) -> bool:
        return symbols_of(size).isdisjoint(self.body.symbols)

    def _has_new_variation(self, number: int, variable: Buffer, result: Operand) -> bool:
        expect(result.rank == len(variable.shape), "the rank of a state changes from turn to turn")
        expect(result.dtype == variable.dtype and not result.is_text, "the type of a state changes from turn to turn")
        found = {
            (number, axis)
            for axis, (old, new) in enumerate(zip(variable.shape, result.shape, strict=True))
            if (number, axis) not in self.varying
            and not (old == new or (self._is_outer(new) and self.builder.assumes(ShapeConstraint("equal", (old, new)))))
        }
        self.varying |= found
        self.builder.loops.is_stale |= bool(found)
        return bool(found)

    def _placeholder(self, number: int, variable: Buffer) -> Operand:
        """A result for code that will be thrown away. It shows the loops around this one that their states vary too."""
        sizes = enumerate(variable.shape)
        shape = tuple(self._new_size(0) if (number, axis) in self.varying else size for axis, size in sizes)
        return self.builder.whole(replace(variable, shape=shape))

    def _stack(self, element: Operand) -> Operand:
        builder, count = self.builder, self.recurrence.n_turns
        if count is not None and all(map(self._is_outer, element.shape)):
            # With no turn, no guard has seen the element's sizes.
            stack = Buffer(element.dtype, (count, *(maximum(size, 0) for size in element.shape)), dense=True)
            builder.fill(stack, element, Index.of(read(self.turn)))
            return replace(builder.whole(stack), is_text=element.is_text)
        length = self._new_size(0)
        self.next_sizes[str(length)] = length + 1
        shape = [self._stacked_size(size, length) for size in element.shape]
        stack = Buffer(element.dtype, (length, *shape), dense=True, is_variable=True)
        longer = replace(stack, shape=(length + 1, *element.shape))
        builder.add(Allocate(self.nodes, longer, extends=stack))
        builder.fill(longer, element, Index(offset=length))
        self.first_buffers[stack], self.next_buffers[stack] = stack, longer
        return replace(builder.whole(stack), is_text=element.is_text)

    def _stacked_size(self, size: Size, length: Size) -> Size:
        """A size of a stack's elements, which must be the same in every turn."""
        if self._is_outer(size):
            return maximum(size, 0)
        is_foreseen = all(name in self.first_sizes or name not in self.body.symbols for name in symbols_of(size))
        variable = self._new_size(maximum(substitute(size, self.first_sizes), 0) if is_foreseen else 0)
        self.builder.require(ShapeConstraint("equal", (variable, size)), length)
        self.next_sizes[str(variable)] = size
        return variable

    def _update(self, updates: Sequence[tuple[Buffer, Operand]]) -> None:
        """Every new value is in memory of its own before any state is overwritten."""
        builder, overwritten = self.builder, list[tuple[Buffer, Buffer]]()
        for variable, value in updates:
            if variable in self.first_buffers:
                self.next_buffers[variable] = builder.copy(value, hosts=True)
                pairs = zip(variable.shape, value.shape, strict=True)
                self.next_sizes |= {str(old): new for old, new in pairs if str(old) in self.first_sizes}
                continue
            own = builder.dense(value)
            overwritten.append((variable, builder.copy(value) if own.is_variable else own))
        for variable, own in overwritten:
            builder.fill(variable, builder.reshape(builder.whole(own), variable.shape))
        if self.next_sizes:
            builder.add(Move(self.nodes, self.next_sizes, self.next_buffers))
