"""Checks what every stage must keep true of a program. Kernels check no bounds, so a slip here reads wild memory."""

from dataclasses import dataclass, field, replace

from onnxloom.compiler.formulas import Axis, Buffer, Expr, indices_of
from onnxloom.compiler.kernels import THREADS, all_strips
from onnxloom.compiler.program import HostCall, Program, Region
from onnxloom.compiler.statements import (
    Block,
    Guard,
    If,
    Move,
    Statement,
    Tiled,
    While,
    Write,
    all_writes,
    final_move,
    symbols_used,
)


class InvalidProgramError(Exception):
    """A fault of the compiler's."""


@dataclass
class _Known:
    """What holds on every path to a statement. `written` is shared, since a loop may fill a buffer or make no turn."""

    symbols: set[str]
    guards: set[Guard] = field(default_factory=set)
    written: set[Buffer] = field(default_factory=set)

    def inner(self) -> "_Known":
        return replace(self, symbols=set(self.symbols), guards=set(self.guards))


def validate(program: Program, stage: str = "") -> None:
    """`stage` names the last that has run."""
    try:
        _Validator(program).check()
    except InvalidProgramError as error:
        raise InvalidProgramError(f"after {stage}, {error}" if stage else str(error)) from None


class _Validator:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.arrays = {"", *program.inputs, *program.constants}

    def check(self) -> None:
        # Until there are regions, the host's arrays and their sizes are at hand everywhere.
        body, ports = self.program.body, self.program.ports
        given = set(ports).difference(*map(all_writes, body))
        self._block(body, _Known(set(self.program.witnesses), written=given))

    def _block(self, block: Block, known: _Known) -> None:
        for statement in block:
            if isinstance(statement, HostCall):
                self.arrays.update(statement.node.outputs)
            elif isinstance(statement, Region):
                self._region(statement, known)
            else:
                self._statement(statement, known)

    def _region(self, region: Region, known: _Known) -> None:
        arrays = [*(port.name for port in region.inputs.values()), *(own.array for own in region.witnesses.values())]
        _expect(region, self.arrays.issuperset(arrays), "takes an array that does not exist yet")
        heights = [name for strips in all_strips(region).values() for name in (strips.name, strips.last_name)]
        self._block(region.body, _Known({THREADS, *heights, *region.witnesses}, known.guards, set(region.inputs)))
        self.arrays.update(port.name for port in region.outputs.values())

    def _statement(self, statement: Statement, known: _Known) -> None:
        _expect(statement, statement.after is None or statement.after in known.guards, "comes before its guard")
        missing = symbols_used(statement) - known.symbols - set(statement.defines())
        _expect(statement, not missing, f"needs the sizes {sorted(missing)}, which have no value there")
        _expect(statement, all(self._is_filled(own, known) for own in statement.reads()), "reads what nothing wrote")
        for nest in statement.nests if isinstance(statement, Tiled) else [statement]:
            if isinstance(nest, Write):
                _check_nest(nest)
        known.written.update(statement.writes())
        if isinstance(statement, Guard):
            known.guards.add(statement)
        elif isinstance(statement, If):
            moves = [final_move(branch) for branch in statement.blocks]
            _expect(statement, _set_the_same(*moves), "has branches that set different results")
            for branch in statement.blocks:
                self._block(branch, known.inner())
        elif isinstance(statement, While):
            _expect(statement, known.symbols.issuperset(statement.defines()), "has a variable with no first value")
            self._block(statement.preheader + statement.body, known.inner())
        known.symbols.update(statement.defines())

    def _is_filled(self, buffer: Buffer, known: _Known) -> bool:
        return buffer in known.written or buffer.array is not None or 0 in buffer.shape


def _set_the_same(first: Move, second: Move) -> bool:
    return first.values.keys() == second.values.keys() and first.buffers.keys() == second.buffers.keys()


def _check_nest(write: Write) -> None:
    _expect(write, write.value.dtype == write.target.dtype, "stores another type than its target has")
    _expect(write, len(write.indices) == len(write.target.shape), "lacks an index for each axis of its target")
    reductions = {part.detail for part in write.parts if part.op == "reduce"}
    _expect(write, len(reductions) <= 1, "holds several reductions")
    indices = (*write.indices, *(index for part in write.parts for index in indices_of(part)))
    axes: set[Axis | Expr] = {axis for index in indices for axis in index.axes}
    _expect(write, axes <= {*write.axes, *write.reduced_axes}, "has an index that no loop runs over")
    for load in write.loads:
        _expect(write, len(load.indices) == (1 if load.flat else len(load.buffer.shape)), "reads with a wrong rank")


def _expect(statement: Statement, condition: bool, fault: str) -> None:
    if not condition:
        source = f" for the {statement.nodes[-1]}" if statement.nodes else ""
        raise InvalidProgramError(f"the {type(statement).__name__}{source} {fault}")
