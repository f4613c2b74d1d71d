"""Writes a region's size program: formulas of sizes as instructions on registers, each computed once.

The program lies in segments. The first runs before anything else, and the second for each block of rows. Others run
between the kernels: after a size has come from data, and at the start of a branch or a loop. An instruction goes into
the earliest segment that has its operands, but never leaves its branch or loop, where it might fail for no reason.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce

from onnxloom.dims import ShapeConstraint, Size, TooComplexError
from onnxloom.dims.dim import Atom, constant_of
from onnxloom.executable import abi
from onnxloom.executable.format import Requirement
from onnxloom.limits import MAX_TENSOR_BYTES


@dataclass(eq=False)
class Segment:
    """While it `is_open`, it has run whenever the code being written does, and `place` counts those that come before.

    `work` is the cycles of the calls whose sizes it completes.
    """

    place: int
    instructions: list[int] = field(default_factory=list)
    reservations: list[int] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    work: Register | None = None
    is_open: bool = True

    @property
    def is_empty(self) -> bool:
        return not (self.instructions or self.reservations or self.arguments or self.work)


@dataclass(frozen=True, eq=False)
class Register:
    """It has its value once `segment` has run."""

    program: SizeProgram
    number: int
    segment: Segment

    def __add__(self, other: Register | int) -> Register:
        return self.apply(abi.ADD, other)

    def __sub__(self, other: Register | int) -> Register:
        return self + other * -1

    def __mul__(self, other: Register | int) -> Register:
        return self.apply(abi.MULTIPLY, other)

    def __floordiv__(self, other: Register | int) -> Register:
        return self.apply(abi.QUOTIENT, other)

    def __le__(self, other: Register | int) -> Register:
        return self.apply(abi.AT_MOST, other)

    def otherwise(self, other: Register | int) -> Register:
        """This, unless it is 0."""
        return self.apply(abi.EITHER, other)

    def select(self, if_true: Register | int, if_false: Register | int) -> Register:
        """By a condition of 0 or 1. `if_true` must not be 0."""
        return (self * if_true).otherwise(if_false)

    def equals(self, other: Register | int) -> Register:
        return self.apply(abi.EQUAL, other)

    def at_least(self, other: Register | int) -> Register:
        return self.apply(abi.MOST, other)

    def at_most(self, other: Register | int) -> Register:
        return self.apply(abi.LEAST, other)

    def pieces(self, size: Register | int) -> Register:
        """How many of that size it takes to cover this."""
        return (self + size - 1) // size

    def apply(self, operation: int, other: Register | int) -> Register:
        if (operation, other) in ((abi.ADD, 0), (abi.MULTIPLY, 1), (abi.QUOTIENT, 1)):
            return self
        right = other if isinstance(other, Register) else self.program.number(other)
        if operation == abi.ADD and abi.ZERO in (self.number, right.number):
            return right if self.number == abi.ZERO else self
        return self.program.instruction(operation, self, right)


class SizeProgram:
    """`symbols` gives each symbol's register. `open` has the segments that have run at the point being written."""

    def __init__(self, n_registers: int, *, has_late_guess: bool = False) -> None:
        self._spare, self.n_registers = n_registers, n_registers + 1
        self.symbols: dict[str, Register] = {}
        self.guards: list[Requirement] = []
        self.open = [Segment(0)]
        # The first segments of the innermost branch or loop, and of the code that runs each time that this does.
        self._barrier = self._each_time = self.open[0]
        self._has_late_guess = has_late_guess
        self._made: dict[tuple[int, int, int], Register] = {}
        self._sizes: dict[Size, Register] = {}

    @property
    def threads(self) -> Register:
        return self.given(0)

    def given(self, position: int) -> Register:
        return self._added(abi.GIVEN, position, 0, self.open[0])

    def register(self, number: int) -> Register:
        """One that the host or the interpreter sets."""
        is_per_block = number in (abi.FIRST_ROW, abi.ROWS)
        return Register(self, number, self.open[1] if is_per_block else self.open[0])

    def number(self, value: int) -> Register:
        _check_fits(value)
        return self._added(abi.NUMBER, value, 0, self.open[0]) if value else self.register(abi.ZERO)

    def placeholder(self) -> Register:
        """For a number that is known only at the end, when `settle` gives it."""
        return Register(self, self.new_variable(), self.open[0])

    def settle(self, placeholder: Register, value: int) -> None:
        self.open[0].instructions[:0] = abi.NUMBER, placeholder.number, value, 0

    def new_variable(self, count: int = 1) -> int:
        self.n_registers += count
        return self.n_registers - count

    def read(self, variable: int) -> Register:
        """Its value at the start of the latest segment."""
        result = Register(self, self.new_variable(), self.open[-1])
        result.segment.instructions += abi.ADD, result.number, variable, abi.ZERO
        return result

    def begin_segment(self) -> Segment:
        self.open.append(Segment(len(self.open)))
        return self.open[-1]

    def end_segment(self) -> None:
        self.open.pop().is_open = False

    @contextmanager
    def nested(self, first: Segment) -> Iterator[None]:
        """Around a branch or a loop that starts with this segment."""
        outer = self._barrier, self._each_time
        self._barrier = self._each_time = first
        yield
        self._barrier, self._each_time = outer
        while first.is_open:
            self.end_segment()

    def begin_turn(self) -> None:
        """The latest segment starts each turn of a loop."""
        self._each_time = self.open[-1]

    def begin_blocks(self, symbols: Mapping[str, int]) -> None:
        """From here on these symbols stand for registers that each block of rows sets."""
        self.begin_segment()
        self.symbols |= {name: self.register(number) for name, number in symbols.items()}
        self._sizes = {}

    def segment_after(self, *registers: Register, least: int = 0) -> Segment:
        return self.open[max((least, self._barrier.place, *(register.segment.place for register in registers)))]

    def instruction(self, operation: int, first: Register, second: Register) -> Register:
        return self._added(operation, first.number, second.number, self.segment_after(first, second))

    def _added(self, operation: int, first: int, second: int, segment: Segment) -> Register:
        made = self._made.get((operation, first, second))
        if made is None or not made.segment.is_open:
            made = self._made[operation, first, second] = Register(self, self.new_variable(), segment)
            segment.instructions += operation, made.number, first, second
        return made

    def assign(self, number: int, value: Register | int) -> None:
        source = value if isinstance(value, Register) else self.number(value)
        self.segment_after(source).instructions += abi.ADD, number, source.number, abi.ZERO

    def assign_together(self, values: Mapping[int, Register], segment: Segment) -> None:
        """All are read before any is written."""
        copies = {
            number: self.read(value.number) if value.number in values else value for number, value in values.items()
        }
        for number, value in copies.items():
            segment.instructions += abi.ADD, number, value.number, abi.ZERO

    def reserve(self, cell: int, needed: Register, room: Register, kept: Register, *, each_time: bool) -> Register:
        """The address of a slot with `needed` bytes. Unless it is wanted `each_time`, a loop may ask only once."""
        segment = self.segment_after(needed, room, kept, least=self._each_time.place if each_time else 0)
        address = Register(self, self.new_variable(), segment)
        segment.reservations += address.number, cell, needed.number, room.number, kept.number
        return address

    def count_work(self, cycles: Register) -> None:
        """The work that is known from the start has been counted by then."""
        if (segment := self.segment_after(cycles)).place > 1 and cycles.number != abi.ZERO:
            total = (
                cycles if segment.work is None else self._added(abi.ADD, segment.work.number, cycles.number, segment)
            )
            segment.work = total

    def require(self, holds: Register, text: str, *, is_guess: bool = False) -> None:
        segment, known = self.segment_after(holds), self._made.get((abi.REQUIRE, holds.number, 0))
        if known is None or not known.segment.is_open:
            self._made[abi.REQUIRE, holds.number, 0] = Register(self, self._spare, segment)
            segment.instructions += abi.REQUIRE, self._spare, holds.number, len(self.guards)
            # It may be checked before a guess that it was derived from.
            self.guards.append(Requirement(text, is_guess or self._has_late_guess))
            self._has_late_guess |= is_guess and segment.place > 0

    def require_fits(self, count: Register, item_bytes: int) -> None:
        self.require(count <= MAX_TENSOR_BYTES // item_bytes, f"its tensors to be under {MAX_TENSOR_BYTES >> 30} GiB")

    def split(self, size: Size) -> tuple[Register, int]:
        """A register and a number that add up to it."""
        _check_fits(number := constant_of(size))
        return self.of(size - number), number

    def of(self, size: Size) -> Register:
        if isinstance(size, int):
            return self.number(size)
        if size not in self._sizes or not self._sizes[size].segment.is_open:
            terms = (
                reduce(Register.__mul__, map(self._atom, atoms)) * factor if atoms else self.number(factor)
                for atoms, factor in size.terms
            )
            self._sizes[size] = reduce(Register.__add__, terms)
        return self._sizes[size]

    def _atom(self, atom: Atom) -> Register:
        if atom.name:
            return self.symbols[atom.name]
        first, *others = map(self.of, atom.args)
        if atom.op == "let":
            return first
        if atom.op == "%":
            return first - first // others[0] * others[0]
        if atom.op == "broadcast":
            return reduce(lambda a, b: (a - 1).otherwise(b - 1) + 1, others, first)
        operation = {"//": abi.QUOTIENT, "or": abi.EITHER, "min": abi.LEAST, "max": abi.MOST}[atom.op]
        return reduce(lambda a, b: a.apply(operation, b), others, first)

    def holds(self, guard: ShapeConstraint) -> Register:
        first, second, *rest = map(self.of, guard.sizes)
        if guard.kind == "at_most":
            return first <= second
        if guard.kind == "divisible":
            return (first // second.otherwise(1) * second).equals(first)
        if guard.kind == "broadcast":
            return first.equals(second).otherwise(first.equals(1)).otherwise(second.equals(1))
        return reduce(Register.otherwise, map(first.equals, rest), first.equals(second))


def _check_fits(number: int) -> None:
    if not -(2**63) <= number < 2**63:
        raise TooComplexError("a size is too large")
