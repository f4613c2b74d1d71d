"""Where each buffer of a region is at run time, in terms of the size program's registers."""

from collections.abc import Mapping
from functools import reduce

from onnxloom.compiler.encoding.constants import Constants
from onnxloom.compiler.encoding.sizes import Register, SizeProgram
from onnxloom.compiler.encoding.tape import Argument
from onnxloom.compiler.formulas import Buffer
from onnxloom.compiler.kernels import Pointer
from onnxloom.compiler.program import Region
from onnxloom.compiler.statements import Allocate, Measure, Move, walk
from onnxloom.dims import Size, substitute
from onnxloom.executable import abi
from onnxloom.executable.arenas import CACHE_LINE


class Memory:
    """`bound` has the register that holds the address of each array of the host's."""

    def __init__(self, region: Region, sizes: SizeProgram, constants: Constants, bound: Mapping[Buffer, int]) -> None:
        self._region, self._sizes, self._constants, self._bound = region, sizes, constants, bound
        statements = list(walk(region))
        moves = [pair for own in statements if isinstance(own, Move) for pair in own.buffers.items()]
        self._moved = {buffer for pair in moves for buffer in pair}
        # Those whose address changes during a run.
        self._late = {own.buffer for own in statements if isinstance(own, Allocate)} | {pair[0] for pair in moves}
        self._addresses: dict[Buffer, Register] = {}
        self._offsets: dict[int, Register] = {}
        # For a slot that may move: the register of its offset from the arena. The next one has its capacity.
        self._cells: dict[int, int] = {}
        # A measured size is written straight into its register.
        self.measured = {own.source: sizes.new_variable() for own in statements if isinstance(own, Measure)}
        self.frame_bytes = sizes.placeholder()

    def slot_sizes(self) -> dict[int, set[Size]]:
        """What each slot must hold from the start."""
        found: dict[int, set[Size]] = {slot: set() for slot in sorted(self._region.slots.values())}
        for buffer, slot in self._region.slots.items():
            if buffer not in self._late:
                found[slot].add(buffer.nbytes)
        return found

    def per_row(self, size: Size) -> Size:
        rows = self._region.row_symbol
        return 0 if rows is None else substitute(size, {rows: 1}) - substitute(size, {rows: 0})

    def lay_out_slots(self) -> None:
        sizes, end = self._sizes, self.frame_bytes
        moving = {self._region.slots[buffer] for buffer in self._late | self._moved}
        for slot, own in self.slot_sizes().items():
            registers = [sizes.of(size) for size in sorted(own, key=str)] or [sizes.number(0)]
            capacity = _in_lines(reduce(Register.at_least, registers))
            if slot in moving:
                self._cells[slot] = sizes.new_variable(2)
                sizes.assign(self._cells[slot], end)
                sizes.assign(self._cells[slot] + 1, capacity)
            self._offsets[slot], end = end, end + capacity
        sizes.require_fits(end, 1)
        sizes.assign(abi.ARENA_BYTES, end)

    def allocate(self, statement: Allocate, *, is_in_loop: bool) -> None:
        """In a loop it takes spare room, or a growing buffer would move on every turn."""
        sizes, buffer = self._sizes, statement.buffer
        needed = sizes.of(buffer.nbytes)
        sizes.require_fits(needed, 1)
        room = _in_lines(needed + needed // 2 if is_in_loop else needed)
        kept = sizes.of(0 if statement.extends is None else statement.extends.nbytes)
        cell = self._cells[self._region.slots[buffer]]
        self._addresses[buffer] = sizes.reserve(cell, needed, room, kept, each_time=buffer in self._moved)

    def swap(self, buffers: Mapping[Buffer, Buffer]) -> dict[int, Register]:
        """The assignments by which these swap their memory."""
        cells = [[self._cells[self._region.slots[buffer]] for buffer in pair] for pair in buffers.items()]
        pairs = [(a + word, b + word) for a, b in cells if a != b for word in range(2)]
        return {target: self._sizes.register(source) for a, b in pairs for target, source in ((a, b), (b, a))}

    def find_again(self, variable: Buffer) -> None:
        """After a Move has given it other memory."""
        cell = self._cells[self._region.slots[variable]]
        self._addresses[variable] = self._sizes.read(cell) + self._sizes.register(abi.ARENA)

    def address(self, buffer: Buffer) -> tuple[Register, Register]:
        """Two registers that add up to the address of one that has a slot."""
        if buffer in self._late:
            return self._addresses[buffer], self._sizes.number(0)
        return self._sizes.register(abi.ARENA), self._offsets[self._region.slots[buffer]]

    def argument(self, pointer: Pointer) -> Argument:
        sizes, buffer = self._sizes, pointer.buffer
        varying, number = sizes.split(pointer.offset * buffer.dtype.itemsize)
        if buffer.array is not None:
            pool, start = self._constants.of_buffer(buffer)
            return Argument(sizes.given(1 + pool), varying, start + number)
        if buffer in self.measured:
            return Argument(sizes.register(abi.ARENA), varying, 8 * (abi.FRAME + self.measured[buffer]))
        if buffer not in self._bound:
            base, offset = self.address(buffer)
            return Argument(base, offset + varying, number)
        if (row_bytes := self.per_row(buffer.nbytes)) != 0:
            varying += sizes.register(abi.FIRST_ROW) * sizes.of(row_bytes)
        return Argument(sizes.register(self._bound[buffer]), varying, number)


def _in_lines(size: Register) -> Register:
    return size.pieces(CACHE_LINE) * CACHE_LINE
