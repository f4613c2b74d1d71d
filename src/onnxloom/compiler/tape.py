"""A part's kernels in order, with memory for their stages. The sizes stay symbolic until a call shows them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.formulas import Stage
from onnxloom.compiler.loops.fusion import Fused, Item, fuse
from onnxloom.compiler.loops.packing import CACHE_LINE
from onnxloom.compiler.loops.schedule import LEAST_DIVIDED_WORK, KernelCall, Pointer, schedule
from onnxloom.compiler.native import interpreter
from onnxloom.compiler.native.interpreter import ARENA_SLOT, FIRST_ARRAY_SLOT, HEADER, INSTRUCTION_HEAD, ZERO_SLOT
from onnxloom.compiler.partition import Part
from onnxloom.compiler.slots import assign_slots
from onnxloom.compiler.statements import Invoke, all_statements
from onnxloom.compiler.targets.target import host_target
from onnxloom.dims import Size, evaluate
from onnxloom.graph.model import Node
from onnxloom.values import Tensor

# About a tenth of a second, after which Python gets a turn to notice Ctrl-C.
_CYCLES_PER_CALL = 300_000_000
_CYCLES_PER_KERNEL = 30


class Section(NamedTuple):
    """The calls from `first` to before `stop` compute `target`, for these nodes."""

    nodes: tuple[Node, ...]
    label: str
    target: Stage
    first: int
    stop: int


class Layout(NamedTuple):
    """A tape for given sizes. `work` is about the cycles of one pass over it, and `divisible` lists the
    instructions that are worth sharing among threads."""

    words: Tensor
    arena_bytes: int
    work: int
    divisible: list[int]


class Tape:
    def __init__(self, part: Part) -> None:
        self.arrays = [*part.inputs, *part.outputs]
        self.calls: list[KernelCall] = []
        self.sections: list[Section] = []
        self._jumps: dict[int, int] = {}
        self._loops: list[range] = []
        for item in fuse(part.statements, list(part.outputs)):
            first = len(self.calls)
            self._add(item)
            self.sections.append(Section(*_described(item), first, len(self.calls)))
        invoked = (statement for statement in all_statements(part.statements) if isinstance(statement, Invoke))
        self.best_rows = max((statement.best_rows for statement in invoked), default=1)
        used = [[item.stage for item in call.arguments if isinstance(item, Pointer)] for call in self.calls]
        constants = {stage: stage.array for stages in used for stage in stages if stage.array is not None}
        self.constant_bytes = sum(array.nbytes for array in constants.values())
        self._encode(*assign_slots(used, self._loops, {*constants, *self.arrays}))

    def _add(self, item: Item) -> None:
        if isinstance(item, Fused):
            self.calls += schedule(item, host_target())
        elif isinstance(item, Invoke):
            arguments = tuple(Pointer(given) if isinstance(given, Stage) else given for given in item.arguments)
            rows = arguments[0]
            assert not isinstance(rows, Pointer)
            self.calls.append(KernelCall(item.kernel, arguments, rows * item.work))
        else:
            repeat, head = item.repeat, len(self.calls)
            self.calls.append(KernelCall(interpreter.enter_loop(), (Pointer(repeat.turn),)))
            for inner in item.body:
                self._add(inner)
            foot = len(self.calls)
            self.calls.append(
                KernelCall(interpreter.next_turn(), tuple(map(Pointer, (repeat.turn, repeat.count, repeat.going))))
            )
            self._jumps |= {head: foot, foot: head + 1}
            self._loops.append(range(head, foot + 1))

    def _encode(self, slot_of: Mapping[Stage, int], slot_sizes: Sequence[Iterable[Size]]) -> None:
        """Each word becomes a number, plus the value of a formula, plus the offset of a slot of the arena."""
        formulas: dict[Size, int] = {0: 0}
        frame = {stage: FIRST_ARRAY_SLOT + number for number, stage in enumerate(self.arrays)}
        no_slot = len(slot_sizes)

        def word(number: int = 0, size: Size = 0, slot: int = no_slot) -> tuple[int, int, int]:
            return (
                (number + size, 0, slot)
                if isinstance(size, int)
                else (number, formulas.setdefault(size, len(formulas)), slot)
            )

        lengths = [INSTRUCTION_HEAD + 2 * len(call.arguments) for call in self.calls]
        self.positions: list[int] = np.cumsum([HEADER + len(self.arrays), *lengths]).tolist()
        words = [word(len(self.arrays)), word(), word(self.positions[0]), *[word()] * len(self.arrays)]
        for number, call in enumerate(self.calls):
            words += [
                word(call.address),
                word(lengths[number]),
                word(self.positions[self._jumps.get(number, 0)]),
                word(1),
            ]
            for item in call.arguments:
                if not isinstance(item, Pointer):
                    words += [word(ZERO_SLOT), word(size=item)]
                    continue
                stage, offset = item.stage, item.offset * item.stage.dtype.itemsize
                if stage.array is not None:
                    words += [word(ZERO_SLOT), word(stage.array.ctypes.data, offset)]
                else:
                    words += [word(frame.get(stage, ARENA_SLOT)), word(0, offset, slot_of.get(stage, no_slot))]
        self._numbers, self._formula_of, self._slot_of = np.array([*words, word()], np.int64).T.copy()
        self._slot_sizes = [[formulas.setdefault(size, len(formulas)) for size in sizes] for sizes in slot_sizes]
        self._work = [formulas.setdefault(call.work, len(formulas)) for call in self.calls]
        self._formulas = list(formulas)

    def layout(self, sizes: Mapping[str, int]) -> Layout:
        values = [evaluate(size, sizes) for size in self._formulas]
        offsets = [_whole_lines(8 * (interpreter.FRAME_START + FIRST_ARRAY_SLOT + len(self.arrays)))]
        for formulas in self._slot_sizes:
            offsets.append(offsets[-1] + _whole_lines(max(values[formula] for formula in formulas)))
        work = sum(values[formula] + _CYCLES_PER_KERNEL for formula in self._work) or 1
        known = np.array([min(value, np.iinfo(np.int64).max) for value in values], np.int64)
        words = self._numbers + known[self._formula_of] + np.array([*offsets[:-1], 0], np.int64)[self._slot_of]
        words[interpreter.FUEL] = max(_CYCLES_PER_CALL // work, 1)
        calls = zip(self.calls, self._work, self.positions, strict=False)
        large = [at for call, formula, at in calls if call.divisible and values[formula] >= LEAST_DIVIDED_WORK]
        return Layout(words, offsets[-1], work, large)


def _whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def _described(item: Item) -> tuple[tuple[Node, ...], str, Stage]:
    if isinstance(item, Fused):
        label = "native:reduction" if item.reduced_axes else "native:elementwise"
        return tuple(dict.fromkeys(reversed(item.nodes))), label, item.write.target
    if isinstance(item, Invoke):
        return (item.node,), f"native:{item.label}", item.targets[0]
    return (item.repeat.node,), "native:loop", item.repeat.turn
