"""Writes a region's size program: formulas of sizes as instructions on registers, each computed once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from onnxloom.dims import ShapeConstraint, Size, TooComplexError
from onnxloom.dims.dim import Atom
from onnxloom.executable import abi


@dataclass(frozen=True, eq=False)
class Register:
    program: SizeProgram
    number: int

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

    def __or__(self, other: Register | int) -> Register:
        """The first that is not 0."""
        return self.apply(abi.EITHER, other)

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
        return self.program.instruction(operation, self.number, right.number)


class SizeProgram:
    """`symbols` gives each symbol's register. What is written after `begin_blocks` runs again for each block."""

    def __init__(self, n_registers: int) -> None:
        self._spare, self.n_registers = n_registers, n_registers + 1
        self.symbols, self.guards = dict[str, Register](), list[str]()
        self.once, self.each_block = list[int](), list[int]()
        self._changing = set[int]()
        self._made: dict[tuple[int, int, int], Register] = {}
        self._sizes: dict[Size, Register] = {}

    @property
    def threads(self) -> Register:
        return self.instruction(abi.GIVEN, 0, 0)

    def register(self, number: int) -> Register:
        return Register(self, number)

    def number(self, value: int) -> Register:
        if not -(2**63) < value < 2**63:
            raise TooComplexError("a size is too large")
        return self.instruction(abi.NUMBER, value, 0) if value else self.register(abi.ZERO)

    def instruction(self, operation: int, first: int, second: int) -> Register:
        if (key := (operation, first, second)) not in self._made:
            result, self.n_registers = self.n_registers, self.n_registers + 1
            changes = operation not in (abi.NUMBER, abi.GIVEN) and not self._changing.isdisjoint((first, second))
            self._changing.update([result] * changes)
            (self.each_block if changes else self.once).extend((operation, result, first, second))
            self._made[key] = self.register(result)
        return self._made[key]

    def assign(self, number: int, value: Register | int) -> None:
        source = value if isinstance(value, Register) else self.number(value)
        self.once += [abi.ADD, number, source.number, abi.ZERO]

    def assign_after_blocks(self, number: int, value: Register) -> None:
        self.each_block += [abi.ADD, number, value.number, abi.ZERO]

    def begin_blocks(self, symbols: Mapping[str, Register]) -> None:
        """From here on these symbols stand for other registers."""
        self._changing |= {abi.FIRST_ROW, abi.ROWS}
        self.symbols |= symbols
        self._sizes = {}

    def require(self, holds: Register, text: str) -> None:
        if (key := (abi.REQUIRE, holds.number, 0)) not in self._made:
            self._made[key] = holds
            words = self.each_block if holds.number in self._changing else self.once
            words += [abi.REQUIRE, self._spare, holds.number, len(self.guards)]
            self.guards.append(text)

    def of(self, size: Size) -> Register:
        if isinstance(size, int):
            return self.number(size)
        if size not in self._sizes:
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
            return reduce(lambda a, b: (a - 1 | b - 1) + 1, others, first)
        operation = {"//": abi.QUOTIENT, "or": abi.EITHER, "min": abi.LEAST, "max": abi.MOST}[atom.op]
        return reduce(lambda a, b: a.apply(operation, b), others, first)

    def holds(self, guard: ShapeConstraint) -> Register:
        first, second, *rest = map(self.of, guard.sizes)
        if guard.kind == "at_most":
            return first <= second
        if guard.kind == "divisible":
            return (first // (second | 1) * second).equals(first)
        if guard.kind == "broadcast":
            return first.equals(second) | first.equals(1) | second.equals(1)
        return reduce(Register.__or__, map(first.equals, rest), first.equals(second))
