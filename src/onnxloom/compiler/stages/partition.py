"""Cuts a program into regions of native code, with the host's calls between them, and drops what nothing needs.

Phase p runs the host's calls that need nothing of region p or later, and then region p. Those calls run as early as
they can, and statements as late, which makes few and large regions. No statement passes a guard that came before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from onnxloom.compiler.formulas import INT64, Buffer
from onnxloom.compiler.program import HostCall, Port, Program, Region, Witness
from onnxloom.compiler.statements import (
    Block,
    Guard,
    Statement,
    Write,
    all_reads,
    all_writes,
    defines_symbols,
    free_symbols,
    guesses_inside,
    walk,
)
from onnxloom.dims import symbol, symbols_of


def partition(program: Program) -> Program:
    program = replace(program, ports=dict(program.ports), shapes=dict(program.shapes))
    program.body = tuple(_Partitioner(program).steps())
    return program.map_blocks(lambda block, _: _with_guards_first(block))


def _with_guards_first(block: Block) -> Iterator[Statement]:
    """Guards go before all the work that no new size divides them from, so later stages may reorder that work."""
    work: list[Statement] = []
    for statement in block:
        if isinstance(statement, Guard):
            yield statement
            continue
        work.append(statement)
        if defines_symbols(statement):
            yield from work
            work = []
    yield from work


def _is_barrier(statement: Statement) -> bool:
    """It always runs, and all that follows it may rely on it."""
    return isinstance(statement, Guard) or defines_symbols(statement) or guesses_inside(statement)


class _Partitioner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.statements = [statement for statement in program.body if not isinstance(statement, HostCall)]
        self.reads = {statement: all_reads(statement) for statement in self.statements}
        self.writes = {statement: all_writes(statement) for statement in self.statements}
        self.symbols = {statement: free_symbols(statement) for statement in self.statements}
        written = {buffer for buffers in self.writes.values() for buffer in buffers}
        self.given_out = {port.name: buffer for buffer, port in program.ports.items() if buffer in written}
        self.calls: defaultdict[int, list[HostCall]] = defaultdict(list)
        # The first phase in which each can be had.
        self.earliest: dict[Statement, int] = {}
        self.buffer_phase: dict[Buffer, int] = {}
        self.array_phase: dict[str, int] = {}

    def steps(self) -> Iterator[HostCall | Region]:
        self._find_earliest()
        regions = self._regions(self._latest())
        for phase in sorted({*self.calls, *regions}):
            yield from self.calls[phase]
            if phase in regions:
                yield regions[phase]

    def _find_earliest(self) -> None:
        barrier = 0
        for statement in self.program.body:
            if isinstance(statement, HostCall):
                phase = max(map(self._ready_on_host, statement.inputs), default=0)
                self.calls[phase].append(statement)
                self.array_phase.update(dict.fromkeys(statement.node.outputs, phase))
                continue
            buffers = map(self._ready, (*self.reads[statement], *self.writes[statement]))
            phase = self.earliest[statement] = max((barrier, self._shown(self.symbols[statement]), *buffers))
            self.buffer_phase.update(dict.fromkeys(self.writes[statement], phase))
            if _is_barrier(statement):
                barrier = phase

    def _ready(self, buffer: Buffer) -> int:
        port = self.program.ports.get(buffer)
        if port is None:
            return self.buffer_phase.get(buffer, 0)
        own = self.buffer_phase.get(buffer, self.array_phase.get(port.name, 0))
        return max(own, self._shown(_symbols_of(port)))

    def _ready_on_host(self, name: str) -> int:
        if name in self.given_out:
            return self._ready(self.given_out[name]) + 1
        return self.array_phase.get(name, 0) if name else 0

    def _shown(self, symbols: Iterable[str]) -> int:
        witnesses = self.program.witnesses
        shown = (self.array_phase.get(witnesses[name].array, 0) for name in symbols if name in witnesses)
        # A symbol of native code's is behind a barrier anyway.
        return max(shown, default=0)

    def _latest(self) -> dict[Statement, int]:
        """The phase of each statement that is needed, last to first."""
        demands = [(name, phase - 1) for phase, calls in self.calls.items() for call in calls for name in call.inputs]
        outputs = [self._ready_on_host(name) - 1 for name in self.program.outputs if name in self.given_out]
        last = max((*self.earliest.values(), *outputs, *(phase - 1 for phase in self.calls)), default=0)
        needed: dict[Buffer, int] = {}
        for name, phase in (*demands, *((name, last) for name in self.program.outputs)):
            if name in self.given_out:
                needed[self.given_out[name]] = min(phase, needed.get(self.given_out[name], last))
        phases: dict[Statement, int] = {}
        first_after = last
        for statement in reversed(self.statements):
            wanted = [needed[buffer] for buffer in self.writes[statement] if buffer in needed]
            if _is_barrier(statement):
                wanted.append(first_after)
            elif any(isinstance(inner, Write) and inner.checks_indices for inner in walk(statement)):
                wanted.append(last)
            if wanted:
                phase = phases[statement] = min(wanted)
                first_after = min(first_after, phase)
                for buffer in (*self.reads[statement], *self.writes[statement]):
                    needed[buffer] = min(phase, needed.get(buffer, last))
        return phases

    def _regions(self, phases: dict[Statement, int]) -> dict[int, Region]:
        ports = self.program.ports
        bodies = defaultdict[int, list[Statement]](list)
        inputs = defaultdict[int, dict[Buffer, Port]](dict)
        outputs = defaultdict[int, dict[Buffer, Port]](dict)
        made_in: dict[Buffer | str, int] = {}
        for statement, phase in reversed(phases.items()):
            bodies[phase].append(statement)
            made_in.update(dict.fromkeys((*self.writes[statement], *statement.defines()), phase))
            outputs[phase].update((buffer, ports[buffer]) for buffer in self.writes[statement] if buffer in ports)
            for buffer in self.reads[statement]:
                source = made_in.get(buffer)
                if source is not None and source != phase:
                    buffer.dense = True
                    outputs[source][buffer] = ports.setdefault(buffer, Port(f"#{len(ports)}", buffer.shape))
                if source != phase and buffer.array is None:
                    inputs[phase][buffer] = ports[buffer]
        witnesses = defaultdict[int, dict[str, Witness]](dict)
        for phase, body in bodies.items():
            shown = (_symbols_of(port) for port in (*inputs[phase].values(), *outputs[phase].values()))
            for name in sorted(frozenset[str]().union(*map(self.symbols.__getitem__, body), *shown)):
                if name not in made_in:
                    witnesses[phase][name] = self.program.witnesses[name]
                elif made_in[name] != phase:
                    witnesses[phase][name] = self._carry(name, outputs[made_in[name]])
        return {
            phase: Region((), tuple(body), inputs[phase], outputs[phase], witnesses[phase])
            for phase, body in bodies.items()
        }

    def _carry(self, name: str, outputs: dict[Buffer, Port]) -> Witness:
        """An empty array takes a size from the region that works it out to later ones."""
        port = Port(f"#{name}", (symbol(name), 0))
        if port.name not in self.program.shapes:
            self.program.shapes[port.name] = port.shape
            outputs[Buffer(INT64, port.shape, dense=True)] = port
        return Witness(port.name, 0)


def _symbols_of(port: Port) -> frozenset[str]:
    return symbols_of(*port.shape, port.rank or 0)
