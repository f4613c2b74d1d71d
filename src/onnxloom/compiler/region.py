"""Encodes a part as the words of a region: its ports, its size program and its calls."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from itertools import accumulate

import numpy as np

from onnxloom.compiler.blocks import band_symbols, block_rows
from onnxloom.compiler.constants import Constants
from onnxloom.compiler.formulas import Buffer, Shape, product, typical
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.loops.schedule import Pointer
from onnxloom.compiler.lowered import origin_of
from onnxloom.compiler.partition import Part
from onnxloom.compiler.sizes import Register, SizeProgram
from onnxloom.compiler.slots import assign_slots
from onnxloom.compiler.statements import ExternCall, all_statements
from onnxloom.compiler.tape import Tape
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import ShapeConstraint, Size, TooComplexError, is_nonnegative, substitute
from onnxloom.dims.dim import constant_of
from onnxloom.executable import abi
from onnxloom.executable.arenas import CACHE_LINE
from onnxloom.executable.format import Region, Section, Step
from onnxloom.limits import MAX_TENSOR_BYTES
from onnxloom.values import DType, Tensor

_LIMIT = f"its tensors to be under {MAX_TENSOR_BYTES >> 30} GiB"


def region_step(
    part: Part, shapes: Mapping[str, Shape], target: Target, constants: Constants, number_of: Callable[[Code], int]
) -> Step:
    """It takes the arrays that it reads, then those that only show it a size, whose `shapes` it must be told."""
    inputs: list[tuple[str, DType | None, Shape]] = [(p.name, s.dtype, p.shape) for s, p in part.inputs.items()]
    shown = dict.fromkeys(name for name, _ in part.witnesses.values()).keys() - {name for name, _, _ in inputs}
    inputs += [(name, None, shapes[name]) for name in sorted(shown)]
    region = _Encoder(part, inputs, Tape(part, target), constants).region(number_of)
    return Step(region, tuple(name for name, _, _ in inputs), tuple(port.name for port in part.outputs.values()))


class _Encoder:
    def __init__(
        self, part: Part, inputs: list[tuple[str, DType | None, Shape]], tape: Tape, constants: Constants
    ) -> None:
        self.part, self.inputs, self.tape, self.constants = part, inputs, tape, constants
        self.ports = [*((dtype, shape) for _, dtype, shape in inputs)]
        self.ports += [(buffer.dtype, port.shape) for buffer, port in part.outputs.items()]
        *self.firsts, end = accumulate((1 + len(shape) for _, shape in self.ports), initial=abi.FIRST_PORT)
        self.sizes, self.rows = SizeProgram(end), tape.row_symbol
        self.addresses = dict(zip(part.inputs, self.firsts, strict=False))
        self.addresses |= zip(part.outputs, self.firsts[len(inputs) :], strict=True)
        self.fixed = {buffer for buffers in tape.used for buffer in buffers if buffer.array is not None}
        self.slot_of, self.slot_sizes = assign_slots(tape.used, tape.loops, {*self.fixed, *self.addresses})

    def region(self, number_of: Callable[[Code], int]) -> Region:
        self._check_inputs()
        self._shape_outputs()
        self.sizes.symbols |= band_symbols(self.sizes, self.tape.heights)
        self._cut_into_blocks()
        # The frame's size is known only at the end, so the instruction that gives it is mended then.
        frame_bytes = self.sizes.instruction(abi.NUMBER, -1, 1)
        mended = len(self.sizes.once) - abi.SIZE_WORDS + abi.FIRST
        *self.offsets, end = accumulate(map(self._slot_bytes, self.slot_sizes), initial=frame_bytes)
        self.sizes.require(end <= MAX_TENSOR_BYTES, _LIMIT)
        self.sizes.assign_after_blocks(abi.ARENA_BYTES, end)
        calls, arguments = self._calls(number_of)
        written = [self.sizes.of(stretch.result.nbytes).number for stretch in self.tape.stretches]
        n_registers = self.sizes.n_registers + len(arguments) // abi.ARGUMENT_WORDS
        self.sizes.once[mended] = -(-8 * (abi.FRAME + n_registers) // CACHE_LINE) * CACHE_LINE
        ports = [w for t, s in self.ports for w in ((0, 0) if t is None else (ord(t.kind), t.itemsize)) + (len(s),)]
        parts = (ports, self.sizes.once, self.sizes.each_block, arguments)
        _, *positions = accumulate(map(len, parts), initial=abi.TAPE_HEADER)
        header = [len(self.inputs), len(self.part.outputs), n_registers, *positions]
        calls[:, abi.ARGUMENTS] += self.sizes.n_registers
        for number, goal in self.tape.jumps.items():
            calls[number, abi.JUMP_TO] = positions[-1] + goal * abi.CALL_WORDS
        sections = (
            Section(tuple(map(origin_of, s.nodes)), s.label, positions[-1] + s.calls.stop * abi.CALL_WORDS, register)
            for s, register in zip(self.tape.stretches, written, strict=True)
        )
        words = np.array([*header, *(word for part in parts for word in part), *calls.flat], np.int64)
        dtypes = tuple(buffer.dtype for buffer in self.part.outputs)
        return Region(words, len(self.part.inputs), dtypes, tuple(self.sizes.guards), tuple(sections))

    def _check_inputs(self) -> None:
        sizes, firsts = self.sizes, {name: first for (name, _, _), first in zip(self.inputs, self.firsts, strict=False)}
        sizes.symbols = {s: sizes.register(firsts[name] + 1 + axis) for s, (name, axis) in self.part.witnesses.items()}
        for (name, dtype, shape), first in zip(self.inputs, self.firsts, strict=False):
            for axis, size in enumerate(shape if dtype is not None else ()):
                if (expected := sizes.of(size)).number != first + 1 + axis:
                    sizes.require(expected.equals(sizes.register(first + 1 + axis)), f"{name!r}[{axis}] = {size}")
        for condition, elements in self.part.guards:
            holds = sizes.holds(condition)
            sizes.require(holds if elements == 1 else holds | sizes.of(elements).equals(0), condition.condition)

    def _shape_outputs(self) -> None:
        count = len(self.inputs)
        for (dtype, shape), first in zip(self.ports[count:], self.firsts[count:], strict=True):
            assert dtype is not None
            for axis, size in enumerate(shape):
                self.sizes.assign(first + 1 + axis, self.sizes.of(size))
                if not is_nonnegative(size):
                    self.sizes.require(self.sizes.holds(ShapeConstraint("at_most", (0, size))), f"{size} >= 0")
            self.sizes.require(self.sizes.of(product(shape)) <= MAX_TENSOR_BYTES // dtype.itemsize, _LIMIT)

    def _cut_into_blocks(self) -> None:
        """A region that is not cut has one row."""
        sizes, calls = self.sizes, self.tape.calls
        sizes.assign(abi.WORK, self._sum(call.work for call in calls) + abi.CYCLES_PER_CALL * len(calls))
        sizes.assign(abi.FIRST_ROW, 0)
        if self.rows is None:
            for register in (abi.ALL_ROWS, abi.BLOCK_ROWS):
                sizes.assign(register, 1)
            return
        rows = sizes.symbols[self.rows]
        row_bytes = self._sum(max(map(self._per_row, own), key=typical) for own in self.slot_sizes)
        row_work = sizes.register(abi.WORK) // rows.at_least(1)
        invoked = (statement for statement in all_statements(self.part.statements) if isinstance(statement, ExternCall))
        block = block_rows(
            rows.at_least(1),
            row_bytes.at_least(1),
            row_work.at_least(1),
            sizes.threads,
            sum(buffer.array.nbytes for buffer in self.fixed if buffer.array is not None),
            max((statement.best_rows for statement in invoked), default=1),
        )
        for register, value in ((abi.ALL_ROWS, rows), (abi.BLOCK_ROWS, block), (abi.ROWS, block.at_most(rows))):
            sizes.assign(register, value)
        sizes.begin_blocks({self.rows: sizes.register(abi.ROWS)})

    def _sum(self, sizes: Iterable[Size]) -> Register:
        counts = Counter(sizes)
        fixed = sum(size * count for size, count in counts.items() if isinstance(size, int))
        terms = (self.sizes.of(size) * count for size, count in counts.items() if not isinstance(size, int))
        return reduce(Register.__add__, terms, self.sizes.number(fixed))

    def _per_row(self, size: Size) -> Size:
        return 0 if self.rows is None else substitute(size, {self.rows: 1}) - substitute(size, {self.rows: 0})

    def _slot_bytes(self, own: Iterable[Size]) -> Register:
        largest = reduce(Register.at_least, map(self.sizes.of, sorted(own, key=str)))
        return largest.pieces(CACHE_LINE) * CACHE_LINE

    def _calls(self, number_of: Callable[[Code], int]) -> tuple[Tensor, list[int]]:
        """A row for each, and the words of all their arguments."""
        rows, arguments = list[list[int]](), list[int]()
        for section, (stretch, bits) in enumerate(zip(self.tape.stretches, self.tape.output_bits(), strict=True)):
            for call in map(self.tape.calls.__getitem__, stretch.calls):
                kernel, cycles = number_of(call.kernel), self.sizes.of(call.work).number
                skipped = self.sizes.of(call.skipped).number
                rows.append(
                    [kernel, len(arguments) // abi.ARGUMENT_WORDS, 0, cycles, call.divisible, bits, section, skipped]
                )
                given = (number_of(item) if isinstance(item, Code) else item for item in call.arguments)
                arguments += (word for argument in given for word in self._argument(argument))
        return np.array([*rows, [-1] * abi.CALL_WORDS], np.int64), arguments

    def _argument(self, argument: Pointer | Size) -> tuple[int, int, int]:
        if not isinstance(argument, Pointer):
            return abi.ZERO, *self._split(argument)
        buffer: Buffer = argument.buffer
        varying, number = self._split(argument.offset * buffer.dtype.itemsize)
        offset = self.sizes.register(varying)
        if buffer.array is not None:
            bank, start = self.constants.of_buffer(buffer)
            return self.sizes.instruction(abi.GIVEN, 1 + bank, 0).number, varying, start + number
        if buffer not in self.addresses:
            return abi.ARENA, (self.offsets[self.slot_of[buffer]] + (offset if varying else 0)).number, number
        if (row_bytes := self._per_row(buffer.nbytes)) != 0:
            offset = self.sizes.register(abi.FIRST_ROW) * self.sizes.of(row_bytes) + (offset if varying else 0)
        return self.addresses[buffer], offset.number, number

    def _split(self, size: Size) -> tuple[int, int]:
        """A register and a number that add up to it."""
        number = constant_of(size)
        if not -(2**63) <= number < 2**63:
            raise TooComplexError("a size is too large")
        return self.sizes.of(size - number).number, number
