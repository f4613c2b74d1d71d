"""Encodes a region as the words of a tape: its ports, its size program, its calls and their arguments."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import accumulate, takewhile

from onnxloom.compiler.encoding.blocks import RowCosts, block_rows, strip_symbols
from onnxloom.compiler.encoding.calls import CallEncoder
from onnxloom.compiler.encoding.constants import Constants
from onnxloom.compiler.encoding.memory import Memory
from onnxloom.compiler.encoding.sizes import Register, SizeProgram
from onnxloom.compiler.encoding.tape import TapeAssembler
from onnxloom.compiler.formulas import Buffer, Shape, product, typical
from onnxloom.compiler.kernels import THREADS, Kernel
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.program import Program, Region
from onnxloom.compiler.stages.allocate import early_outputs, entry_strips, entry_symbols
from onnxloom.compiler.statements import Guard, guesses_inside
from onnxloom.dims import ShapeConstraint, Size, is_nonnegative, symbols_of
from onnxloom.executable import abi, format
from onnxloom.executable.format import HostStep
from onnxloom.values import DType


def region_step(region: Region, program: Program, constants: Constants, number_of: Callable[[Code], int]) -> HostStep:
    """It takes the arrays that it reads, then those that only show it a size. Its early outputs come first."""
    encoder = _RegionEncoder(region, program, constants, number_of)
    names = tuple(region.outputs[buffer].name for buffer in encoder.outputs)
    return HostStep(encoder.encoded(), tuple(encoder.inputs), names)


class _RegionEncoder:
    def __init__(
        self, region: Region, program: Program, constants: Constants, number_of: Callable[[Code], int]
    ) -> None:
        self.region = region
        self.inputs: list[str] = [port.name for port in region.inputs.values()]
        shown = sorted({witness.array for witness in region.witnesses.values()}.difference(self.inputs))
        self.inputs += shown
        self.early = early_outputs(region)
        self.late = [buffer for buffer in region.outputs if buffer not in self.early]
        self.outputs = [*self.early, *self.late]
        self.ports: list[tuple[DType | None, Shape]] = [
            *((buffer.dtype, port.shape) for buffer, port in region.inputs.items()),
            *((None, program.shapes[name]) for name in shown),
            *((buffer.dtype, region.outputs[buffer].shape) for buffer in self.outputs),
        ]
        # Each port has a register for its address, and one for each of its sizes.
        *firsts, n_registers = accumulate((1 + len(shape) for _, shape in self.ports), initial=abi.FIRST_PORT)
        self.input_firsts, self.output_firsts = firsts[: len(self.inputs)], firsts[len(self.inputs) :]
        self.sizes = SizeProgram(n_registers, has_late_guess=any(map(guesses_inside, region.body)))
        bound = dict(zip(region.inputs, self.input_firsts, strict=False))
        bound |= zip(self.early, self.output_firsts, strict=False)
        bound |= {alias: bound[given] for alias, given in region.aliases.items()}
        self.memory = Memory(region, self.sizes, constants, bound)
        self.tape = TapeAssembler(self.sizes, program.target, number_of)
        self.calls = CallEncoder(self.tape, self.memory, region)

    def encoded(self) -> format.NativeCall:
        sizes, region = self.sizes, self.region
        self._check_inputs()
        guards = list(takewhile(lambda statement: isinstance(statement, Guard), region.body))
        self.calls.block(tuple(guards))
        for buffer, first in zip(self.early, self.output_firsts, strict=False):
            self._give_shape(buffer, first)
        sizes.symbols[THREADS] = sizes.threads
        for strips in entry_strips(region):
            sizes.symbols |= strip_symbols(sizes, strips)
        self._cut_into_blocks()
        self.memory.lay_out_slots()
        self.calls.top_block(region.body[len(guards) :], self.outputs, region.aliases)
        late = tuple(map(self._late_output, self.late, self.output_firsts[len(self.early) :]))
        kinds = [(0, 0) if dtype is None else (ord(dtype.kind), dtype.itemsize) for dtype, _ in self.ports]
        ports = [word for kind, (_, shape) in zip(kinds, self.ports, strict=True) for word in (*kind, len(shape))]
        words = self.tape.words(len(self.inputs), len(self.early), ports, self.memory.frame_bytes)
        dtypes = tuple(buffer.dtype for buffer in self.outputs)
        return format.NativeCall(
            words, len(region.inputs), dtypes, late, tuple(sizes.guards), tuple(self.calls.sections)
        )

    def _check_inputs(self) -> None:
        sizes, firsts = self.sizes, dict(zip(self.inputs, self.input_firsts, strict=True))
        for name, (array, axis) in self.region.witnesses.items():
            sizes.symbols[name] = sizes.register(firsts[array] + 1 + axis)
        for port, first in zip(self.region.inputs.values(), self.input_firsts, strict=False):
            for axis, size in enumerate(port.shape):
                if (expected := sizes.of(size)).number != first + 1 + axis:
                    actual = sizes.register(first + 1 + axis)
                    sizes.require(expected.equals(actual), f"{port.name!r}[{axis}] = {size}", is_guess=True)

    def _give_shape(self, buffer: Buffer, first: int) -> None:
        sizes, shape = self.sizes, self.region.outputs[buffer].shape
        for axis, size in enumerate(shape):
            sizes.assign(first + 1 + axis, sizes.of(size))
            if not is_nonnegative(size):
                sizes.require(sizes.holds(ShapeConstraint("at_most", (0, size))), f"{size} >= 0")
        sizes.require_fits(sizes.of(product(shape)), buffer.dtype.itemsize)

    def _late_output(self, buffer: Buffer, first: int) -> format.LateOutput:
        """The registers from which the host copies it, once the run is done."""
        port, sizes = self.region.outputs[buffer], self.sizes
        self._give_shape(buffer, first)
        base, offset = self.memory.address(buffer) if buffer in self.region.slots else (sizes.number(0),) * 2
        rank = sizes.of(len(port.shape) if port.rank is None else port.rank)
        return format.LateOutput(base.number, offset.number, rank.number, first + 1 + len(port.shape))

    def _cut_into_blocks(self) -> None:
        """A region that is not cut has one row."""
        sizes, region = self.sizes, self.region
        kernels = [statement for statement in region.body if isinstance(statement, Kernel)]
        calls, known = [call for kernel in kernels for call in kernel.calls], entry_symbols(region)
        work = self._sum(call.work for call in calls if symbols_of(call.work) <= known)
        is_open_ended = any(statement.blocks or any(statement.defines()) for statement in region.body)
        sizes.assign(
            abi.WORK, work + abi.CYCLES_PER_CALL * len(calls) + (abi.LEAST_UNLOCKED_WORK if is_open_ended else 0)
        )
        sizes.assign(abi.FIRST_ROW, 0)
        if region.row_symbol is None:
            for register in (abi.ALL_ROWS, abi.BLOCK_ROWS):
                sizes.assign(register, 1)
            sizes.begin_blocks({})
            return
        rows = sizes.symbols[region.row_symbol]
        slots = self.memory.slot_sizes().values()
        row_bytes = self._sum(max(map(self.memory.per_row, own), key=typical, default=0) for own in slots)
        constants = {buffer: buffer.array for call in calls for buffer in call.buffers}
        serial = sum(typical(call.work) for call in calls if not call.divisible)
        costs = RowCosts(
            rows=rows.at_least(1),
            row_bytes=row_bytes.at_least(1),
            row_work=(sizes.register(abi.WORK) // rows.at_least(1)).at_least(1),
            constant_bytes=sum(array.nbytes for array in constants.values() if array is not None),
            best_rows=max((kernel.best_rows for kernel in kernels), default=1),
            divisible_calls=len(calls) if 20 * serial < sum(typical(call.work) for call in calls) else None,
        )
        block = block_rows(costs)
        for register, value in ((abi.ALL_ROWS, rows), (abi.BLOCK_ROWS, block), (abi.ROWS, block.at_most(rows))):
            sizes.assign(register, value)
        sizes.begin_blocks({region.row_symbol: abi.ROWS})

    def _sum(self, sizes: Iterable[Size]) -> Register:
        counts = Counter(sizes)
        fixed = sum(size * count for size, count in counts.items() if isinstance(size, int))
        terms = (self.sizes.of(size) * count for size, count in counts.items() if not isinstance(size, int))
        return reduce(Register.__add__, terms, self.sizes.number(fixed))
