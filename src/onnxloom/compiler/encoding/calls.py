"""Writes a region's statements on its tape. Branches and loops become jumps."""

from collections.abc import Iterable, Sequence

from onnxloom.compiler.encoding.blocks import strip_symbols
from onnxloom.compiler.encoding.memory import Memory
from onnxloom.compiler.encoding.tape import Argument, Label, TapeAssembler
from onnxloom.compiler.formulas import Buffer
from onnxloom.compiler.kernels import Kernel, Pointer, all_strips
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.program import Region
from onnxloom.compiler.routines.jumps import jump, jump_if_zero, loop_test
from onnxloom.compiler.stages.allocate import entry_strips
from onnxloom.compiler.statements import (
    Allocate,
    Block,
    Guard,
    If,
    Measure,
    Move,
    Statement,
    While,
    all_reads,
    all_writes,
    defines_symbols,
    final_move,
    guesses_inside,
    walk,
)
from onnxloom.dims import Size, symbols_of
from onnxloom.executable import abi
from onnxloom.executable.format import Origin, Section
from onnxloom.graph.model import Node


def origin_of(node: Node, *, inputs: bool = False) -> Origin:
    return Origin(node.op_type, node.name, node.inputs if inputs else (), node.outputs)


class CallEncoder:
    def __init__(self, tape: TapeAssembler, memory: Memory, region: Region) -> None:
        self.tape, self.sizes, self.memory = tape, tape.sizes, memory
        self.sections: list[Section] = []
        self._late_strips = all_strips(region)
        for strips in entry_strips(region):
            self._late_strips.pop(strips.name, None)
        # The register of each symbol that a Move sets.
        self._variables: dict[str, int] = {}
        self._loop_depth = 0
        # The section of the branch or loop around, and the attribute that its block stands for.
        self._parent: tuple[int, str] | None = None

    def top_block(self, block: Block, outputs: Sequence[Buffer], aliases: Iterable[Buffer]) -> None:
        needed_by = {buffer: abi.output_bit(number) for number, buffer in enumerate(outputs)}
        for statement, bits in zip(block, _output_bits(block, needed_by | dict.fromkeys(aliases, -1)), strict=True):
            self.tape.outputs = bits
            self._statement(statement)

    def block(self, block: Block) -> None:
        for statement in block:
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Kernel():
                self._kernel(statement)
            case Guard(condition=condition, elements=elements):
                holds = self.sizes.holds(condition)
                holds = holds if elements == 1 else holds.otherwise(self.sizes.of(elements).equals(0))
                self.sizes.require(holds, _guard_text(statement), is_guess=statement.is_guess)
            case Measure(name=name, source=source):
                self.tape.begin_segment()
                self.sizes.symbols[name] = self.sizes.read(self.memory.measured[source])
            case Allocate():
                self._find_heights(symbols_of(*statement.buffer.shape))
                self.memory.allocate(statement, is_in_loop=self._loop_depth > 0)
            case Move():
                self._move(statement)
            case If():
                self._if(statement)
            case While():
                self._while(statement)

    def _begin_section(self, statement: Statement, label: str, written: Size = 0) -> int:
        nodes = tuple(map(origin_of, statement.nodes))
        self.sections.append(Section(nodes, f"native:{label}", self.sizes.of(written).number, self._parent))
        self.tape.section = len(self.sections) - 1
        return self.tape.section

    def _find_heights(self, symbols: Iterable[str]) -> None:
        for name in filter(self._late_strips.__contains__, symbols):
            self.sizes.symbols |= strip_symbols(self.sizes, self._late_strips[name])

    def _kernel(self, kernel: Kernel) -> None:
        sizes = self.sizes
        self._find_heights([] if kernel.strips is None else [kernel.strips.name])
        if kernel.calls:
            self._begin_section(kernel, kernel.label, kernel.result.nbytes)
        for call in kernel.calls:
            cycles, skipped = sizes.of(call.work), sizes.of(call.skipped)
            sizes.count_work(cycles)
            arguments = [self._argument(item) for item in call.arguments]
            self.tape.call(
                call.kernel, arguments, cycles=cycles.number, skipped=skipped.number, divisible=call.divisible
            )

    def _argument(self, item: Pointer | Size | Code) -> Argument:
        if isinstance(item, Pointer):
            return self.memory.argument(item)
        size = self.tape.number_of(item) if isinstance(item, Code) else item
        return Argument(self.sizes.number(0), *self.sizes.split(size))

    def _jump(self, kernel: Code, buffers: Sequence[Buffer], goal: Label, section: int) -> None:
        self.tape.section = section
        self.tape.call(kernel, [self._argument(Pointer(buffer)) for buffer in buffers], goal=goal)

    def _move(self, move: Move) -> None:
        for name in move.values:
            if name not in self._variables:
                self._variables[name] = self.sizes.new_variable()
        assignments = {self._variables[name]: self.sizes.of(size) for name, size in move.values.items()}
        self.sizes.assign_together(assignments | self.memory.swap(move.buffers), self.tape.begin_segment())
        # What comes later must not go into a segment that cannot be run twice.
        self.sizes.end_segment()

    def _take_variables(self, move: Move) -> None:
        """Where control flow joins."""
        self.tape.begin_segment()
        for name in move.values:
            self.sizes.symbols[name] = self.sizes.read(self._variables[name])
        for variable in move.buffers:
            self.memory.find_again(variable)

    def _if(self, branch: If) -> None:
        tape, parent, otherwise, end = self.tape, self._parent, Label(), Label()
        section = self._begin_section(branch, "if")
        self._jump(jump_if_zero(tape.target), [branch.condition], otherwise, section)
        with self.sizes.nested(tape.begin_segment()):
            self._parent = section, "then_branch"
            self.block(branch.then)
            self._jump(jump(tape.target), [], end, section)
        tape.place(otherwise)
        with self.sizes.nested(tape.begin_segment()):
            self._parent = section, "else_branch"
            self.block(branch.otherwise)
        tape.place(end)
        self._parent = parent
        self._take_variables(final_move(branch.then))

    def _while(self, loop: While) -> None:
        tape, parent, top, end = self.tape, self._parent, Label(), Label()
        counters = loop.turn, loop.count, loop.going
        is_plain = not any(inner.blocks or defines_symbols(inner) for inner in walk(*loop.body))
        section = self._begin_section(loop, "loop")
        self._jump(loop_test(tape.target, is_entry=True), counters, end, section)
        with self.sizes.nested(tape.begin_segment()):
            # The turns of a plain recurrence are too short to be timed one by one.
            self._parent = section, "" if is_plain else "body"
            self.block(loop.preheader)
            tape.place(top)
            self._loop_depth += 1
            self._take_variables(final_move(loop.body))
            self.sizes.begin_turn()
            self.block(loop.body)
            self._loop_depth -= 1
            self._jump(loop_test(tape.target, is_entry=False), counters, top, section)
        tape.place(end)
        self._parent = parent
        self._take_variables(final_move(loop.body))


def _guard_text(guard: Guard) -> str:
    if guard.condition.symbols:
        return f"{guard.condition.condition}, for the {guard.nodes[0]}"
    return f"other sizes for this branch of the {guard.nodes[0]}"


def _output_bits(block: Block, needed_by: dict[Buffer, int]) -> list[int]:
    """For each statement, a bit for each output that needs it. One that gives sizes or only checks indices has all."""
    found = []
    for statement in reversed(block):
        bits, written = 0, all_writes(statement)
        for buffer in written:
            bits |= needed_by.get(buffer, 0)
        found.append(-1 if bits == 0 or defines_symbols(statement) or guesses_inside(statement) else bits)
        if not isinstance(statement, Allocate):
            for buffer in (*all_reads(statement), *written):
                needed_by[buffer] = needed_by.get(buffer, 0) | found[-1]
    return found[::-1]
