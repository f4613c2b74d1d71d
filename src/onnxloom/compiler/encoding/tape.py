"""Assembles a tape: calls, the labels that they jump to, and the segments of the size program between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.encoding.sizes import Register, Segment, SizeProgram
from onnxloom.compiler.entry.segments import run_segment
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.targets.target import Target
from onnxloom.executable import abi
from onnxloom.executable.arenas import CACHE_LINE
from onnxloom.values import Tensor


class Argument(NamedTuple):
    """The sum of two registers and a number."""

    base: Register
    offset: Register
    number: int


class Label:
    """A place among the calls."""


@dataclass
class _TapeCall:
    """Its arguments start at `first` among those that `segment` adds up."""

    kernel: int
    segment: Segment
    first: int
    outputs: int
    section: int
    goal: Label | None = None
    cycles: int = abi.ZERO
    skipped: int = abi.ZERO
    divisible: bool = False


class TapeAssembler:
    """Later calls get the bits `outputs`, and belong to `section`."""

    def __init__(self, sizes: SizeProgram, target: Target, number_of: Callable[[Code], int]) -> None:
        self.sizes, self.target, self.number_of = sizes, target, number_of
        self.outputs, self.section = -1, abi.NO_SECTION
        self._items: list[_TapeCall | Label | tuple[Segment, int]] = []

    def place(self, label: Label) -> None:
        self._items.append(label)

    def begin_segment(self) -> Segment:
        """It runs at this point, unless it stays empty."""
        segment = self.sizes.begin_segment()
        self._items.append((segment, self.outputs))
        return segment

    def call(
        self,
        kernel: Code,
        arguments: Sequence[Argument],
        *,
        goal: Label | None = None,
        cycles: int = abi.ZERO,
        skipped: int = abi.ZERO,
        divisible: bool = False,
    ) -> None:
        """`cycles` and `skipped` are the numbers of registers."""
        segment = self.sizes.segment_after(*(register for item in arguments for register in item[:2]), least=1)
        first = len(segment.arguments) // abi.ARGUMENT_WORDS
        call = _TapeCall(
            self.number_of(kernel), segment, first, self.outputs, self.section, goal, cycles, skipped, divisible
        )
        self._items.append(call)
        for base, offset, number in arguments:
            segment.arguments += (base.number, offset.number, number)

    def words(self, n_inputs: int, n_outputs: int, ports: list[int], frame_bytes: Register) -> Tensor:
        once, each_block = self.sizes.open[:2]
        later = [item[0] for item in self._items if isinstance(item, tuple) and not item[0].is_empty]
        # Each call of a later segment has two arguments: the state, and where the segment is.
        first_own = len(each_block.arguments) // abi.ARGUMENT_WORDS
        each_block.arguments += [abi.ARENA, abi.ZERO, 0, abi.ZERO, abi.ZERO, 0] * len(later)
        counts = (len(segment.arguments) // abi.ARGUMENT_WORDS for segment in (each_block, *later))
        *firsts, n_registers = accumulate(counts, initial=self.sizes.n_registers)
        first_argument = dict(zip((each_block, *later), firsts, strict=True))
        self.sizes.settle(frame_bytes, -(-8 * (abi.FRAME + n_registers) // CACHE_LINE) * CACHE_LINE)
        parts = (ports, once.instructions, each_block.instructions, each_block.arguments)
        _, *positions = accumulate(map(len, parts), initial=abi.TAPE_HEADER)
        numbers = {segment: number for number, segment in enumerate(later)}
        calls: list[_TapeCall] = []
        goals: dict[Label | None, int] = {None: 0}
        for item in self._items:
            if isinstance(item, Label):
                goals[item] = positions[-1] + len(calls) * abi.CALL_WORDS
            elif isinstance(item, _TapeCall):
                calls.append(item)
            elif item[0] in numbers:
                kernel, first = self.number_of(run_segment(self.target)), first_own + 2 * numbers[item[0]]
                calls.append(_TapeCall(kernel, each_block, first, item[1], abi.NO_SECTION))
        tail = [word for c in calls for word in _call_words(c, first_argument.get(c.segment, 0), goals[c.goal])]
        tail += [-1] * abi.CALL_WORDS
        for number, segment in enumerate(later):
            start = positions[-1] + len(tail)
            each_block.arguments[(first_own + 2 * number + 2) * abi.ARGUMENT_WORDS - 1] = start
            tail += _segment_words(segment, start, first_argument[segment])
        header = [n_inputs, n_outputs, n_registers, self.sizes.n_registers, *positions]
        return np.array([*header, *(word for part in parts for word in part), *tail], np.int64)


def _call_words(call: _TapeCall, first_argument: int, goal: int) -> list[int]:
    arguments = first_argument + call.first
    return [call.kernel, arguments, goal, call.cycles, call.divisible, call.outputs, call.section, call.skipped]


def _segment_words(segment: Segment, start: int, first_argument: int) -> list[int]:
    parts = segment.instructions, segment.reservations, segment.arguments
    _, *ends = accumulate(map(len, parts), initial=start + abi.SEGMENT_HEADER)
    work = abi.ZERO if segment.work is None else segment.work.number
    return [*ends, first_argument, work, *(word for part in parts for word in part)]
