"""Cuts a lowered graph into regions of native code, with the calls that stay in Python between them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from onnxloom.compiler.formulas import Buffer
from onnxloom.compiler.lowered import HostCall, Lowered, Port
from onnxloom.compiler.lowering.builder import Guard
from onnxloom.compiler.statements import Repeat, Statement, buffers_read, buffers_written, checks_indices, sizes_in
from onnxloom.dims import symbols_of


@dataclass
class Part:
    """What one native call does. `witnesses` gives the array and axis of each symbol that it uses."""

    statements: list[Statement] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    inputs: dict[Buffer, Port] = field(default_factory=dict)
    outputs: dict[Buffer, Port] = field(default_factory=dict)
    witnesses: dict[str, tuple[str, int]] = field(default_factory=dict)


def partition(lowered: Lowered) -> Iterator[HostCall | Part]:
    """Calls in Python run as early as they can, and statements as late, which makes few and large parts."""
    return _Cutter(lowered).steps()


class _Cutter:
    """Phase p runs the calls that need nothing of part p or later, and then part p."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered
        self.statements = lowered.builder.blocks[0]
        self.numbers = {statement: number for number, statement in enumerate(self.statements)}
        self.reads = {statement: buffers_read(statement) for statement in self.statements}
        self.symbols = {statement: symbols_of(*sizes_in(statement)) for statement in self.statements}
        self.writers: defaultdict[Buffer, list[Statement]] = defaultdict(list)
        for statement in self.statements:
            for buffer in dict.fromkeys(buffers_written(statement)):
                self.writers[buffer].append(statement)
        self.given_out = {port.name: buffer for buffer, port in lowered.ports.items() if buffer in self.writers}
        self.array_phase: dict[str, int] = {}
        self.earliest: dict[Statement, int] = {}
        self.phase: dict[Statement, int] = {}

    def steps(self) -> Iterator[HostCall | Part]:
        calls: defaultdict[int, list[HostCall]] = defaultdict(list)
        for call in self.lowered.host_calls:
            phase = max(map(self._ready_in_python, call.inputs), default=0)
            calls[phase].append(call)
            self.array_phase.update(dict.fromkeys(filter(None, call.node.outputs), phase))
        checked = [buffer for s in self.statements if checks_indices(s) for buffer in buffers_written(s)]
        last = max((*calls, *map(self._ready_in_python, self.lowered.outputs), *map(self._ready, checked)), default=0)
        for phase in sorted(calls):
            self._demand((name for call in calls[phase] for name in call.inputs), phase - 1)
        self._demand(self.lowered.outputs, last - 1)
        self.phase.update(dict.fromkeys(self._unplaced(checked, self.phase), last - 1))
        parts = self._parts()
        for phase in range(max((last, *parts)) + 1):
            yield from calls[phase]
            if phase in parts:
                yield parts[phase]

    def _ready_in_python(self, name: str) -> int:
        return self._ready(self.given_out[name]) if name in self.given_out else self.array_phase.get(name, 0)

    def _ready(self, buffer: Buffer) -> int:
        for statement in sorted(self._unplaced([buffer], self.earliest), key=self.numbers.__getitem__):
            buffers = self.reads[statement]
            arrays = [self.lowered.ports[s].name for s in buffers if s in self.lowered.ports]
            # A loop runs with the write that starts each of its states, even one that it never reads.
            shared = (*buffers, *buffers_written(statement)) if isinstance(statement, Repeat) else buffers
            before = (self.earliest.get(writer, 0) for s in shared for writer in self.writers.get(s, ()))
            own = (self.array_phase.get(array, 0) for array in arrays)
            self.earliest[statement] = max((*before, *own, self._shown(self.symbols[statement])))
        shown = self._shown(symbols_of(*(self.lowered.ports.get(buffer) or buffer).shape))
        return 1 + max(shown, *(self.earliest[writer] for writer in self.writers[buffer]))

    def _shown(self, symbols: Iterable[str]) -> int:
        return max((self.array_phase.get(self.lowered.witnesses[name][0], 0) for name in symbols), default=0)

    def _unplaced(self, buffers: Iterable[Buffer], placed: Mapping[Statement, int]) -> set[Statement]:
        """The statements that `buffers` need, as far back as those in `placed`."""
        found, visited, pending = set[Statement](), set[Buffer](), list(buffers)
        while pending:
            if (buffer := pending.pop()) in visited:
                continue
            visited.add(buffer)
            for statement in self.writers.get(buffer, ()):
                if statement not in placed and statement not in found:
                    found.add(statement)
                    pending += (*self.reads[statement], *buffers_written(statement))
        return found

    def _demand(self, names: Iterable[str], phase: int) -> None:
        buffers = [self.given_out[name] for name in names if name in self.given_out]
        self.phase.update(dict.fromkeys(self._unplaced(buffers, self.phase), phase))

    def _parts(self) -> dict[int, Part]:
        lowered, ports = self.lowered, self.lowered.ports
        parts: defaultdict[int, Part] = defaultdict(Part)
        symbols: defaultdict[int, set[str]] = defaultdict(set)
        for statement in filter(self.phase.__contains__, self.statements):
            phase = self.phase[statement]
            parts[phase].statements.append(statement)
            symbols[phase] |= self.symbols[statement]
            parts[phase].outputs.update((s, ports[s]) for s in buffers_written(statement) if s in ports)
            for buffer in self.reads[statement]:
                source = self.phase[self.writers[buffer][0]] if buffer in self.writers else None
                if source not in (None, phase):
                    buffer.dense = True
                    parts[source].outputs[buffer] = ports.setdefault(buffer, Port(f"#{len(ports)}", buffer.shape))
                if source != phase and buffer.array is None:
                    parts[phase].inputs[buffer] = ports[buffer]
        working = sorted(parts)
        for guard in lowered.builder.guards:
            shown = self._shown(own := guard.condition.symbols | symbols_of(guard.elements))
            phase = next((phase for phase in working if phase >= shown), shown)
            parts[phase].guards.append(guard)
            symbols[phase] |= own
        for phase, part in parts.items():
            shapes = (size for port in (*part.inputs.values(), *part.outputs.values()) for size in port.shape)
            needed = sorted(symbols[phase] | symbols_of(*shapes))
            part.witnesses = {name: lowered.witnesses[name] for name in needed}
        return parts
