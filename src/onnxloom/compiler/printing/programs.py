"""A whole program as text. A buffer is declared before its first use, and a comment names the nodes of each kernel."""

from collections.abc import Iterator, Mapping

from onnxloom.compiler.formulas import Buffer
from onnxloom.compiler.kernels import Kernel
from onnxloom.compiler.printing.names import ProgramNames, name_text
from onnxloom.compiler.printing.nests import indented, nest_lines
from onnxloom.compiler.printing.schedules import kernel_lines
from onnxloom.compiler.program import HostCall, Kind, Program, Region
from onnxloom.compiler.statements import (
    Allocate,
    Block,
    ExternCall,
    Guard,
    If,
    Measure,
    Move,
    Statement,
    Tiled,
    While,
    Write,
)
from onnxloom.errors import printable
from onnxloom.graph.model import Node
from onnxloom.values import dtype_name

_HOST_FUNCTIONS = {Kind.CODES: "text_codes", Kind.LABELS: "labels", Kind.ZIPMAP: "zip_map", Kind.SEED: "random_seed"}


def program_text(program: Program) -> str:
    inputs = (
        name_text(name) + ("" if given is None else f": {dtype_name(given[0])}[{', '.join(map(str, given[1]))}]")
        for name, given in zip(program.inputs, program.variant, strict=True)
    )
    head = f"program({', '.join(inputs)}) -> ({', '.join(map(name_text, program.outputs))}):"
    return "\n".join((head, *indented(_Printer(program).block(program.body))))


def nodes_text(nodes: tuple[Node, ...]) -> str:
    labels = (f"{node.op_type} {name_text(node.name or next(filter(None, node.outputs), ''))}" for node in nodes)
    return printable(", ".join(labels))


class _Printer:
    def __init__(self, program: Program) -> None:
        self.names = ProgramNames(program)
        self.declared = {buffer for buffer, port in program.ports.items() if port.name in program.inputs}
        self.slots: Mapping[Buffer, int] = {}
        self.aliases: Mapping[Buffer, Buffer] = {}

    def block(self, block: Block) -> list[str]:
        lines: list[str] = []
        last_nodes: tuple[Node, ...] = ()
        for statement in block:
            if statement.nodes and statement.nodes != last_nodes:
                lines.append(f"# {nodes_text(statement.nodes)}")
            last_nodes = statement.nodes
            declarations = list(self._declarations(statement))
            head = self._head(statement)
            lines += (*self.names.pending, *declarations, *head)
            self.names.pending.clear()
            lines += self._blocks(statement)
        return lines or ["pass"]

    def _declarations(self, statement: Statement) -> Iterator[str]:
        buffers = [*statement.reads(), *statement.writes()]
        if isinstance(statement, Tiled):
            buffers += statement.passed
        elif isinstance(statement, Kernel) and statement.strips is not None:
            buffers += (buffer for call in statement.strips.calls for buffer in call.buffers)
        for buffer in dict.fromkeys(buffers):
            if buffer not in self.declared:
                self.declared.add(buffer)
                strides = "" if buffer.dense or not buffer.strides else f", strides {self.names.sizes(buffer.strides)}"
                slot = f", in slot {self.slots[buffer]}" if buffer in self.slots else ""
                if buffer in self.aliases:
                    slot = f", in the memory of {self.names.buffer(self.aliases[buffer])}"
                if buffer.diagonal is not None:
                    slot += f", needed up to {self.names.size(buffer.diagonal)} past its diagonal"
                yield f"{'buffer' if buffer.array is None else 'constant'} {self.names.typed(buffer)}{strides}{slot}"

    def _head(self, statement: Statement) -> list[str]:
        names = self.names
        match statement:
            case Write():
                return nest_lines(statement, names)
            case Kernel():
                return kernel_lines(statement, names)
            case Tiled(nests=nests, rows=rows):
                inner = [line for nest in nests for line in (f"# {nodes_text(nest.nodes)}", *nest_lines(nest, names))]
                return [f"for each strip of {names.size(rows[nests[-1]].axis.size)} rows:", *indented(inner)]
            case Move():
                sizes = (f"{name} = {names.size(size)}" for name, size in statement.values.items())
                swaps = (f"{names.buffer(a)} = {names.buffer(b)}" for a, b in statement.buffers.items() if a is not b)
                return [f"move {', '.join((*sizes, *swaps))}"]
        return [self._line(statement)]

    def _line(self, statement: Statement) -> str:
        names = self.names
        match statement:
            case ExternCall(label=label, arguments=arguments, targets=targets):
                given = (names.buffer(item) if isinstance(item, Buffer) else names.size(item) for item in arguments)
                return f"{', '.join(map(names.buffer, targets))} = extern {label!r}({', '.join(given)})"
            case Guard(condition=condition, elements=elements):
                word = "guess" if statement.is_guess else "guard"
                text = f"{word} {names.with_lets(condition.condition, *condition.sizes)}"
                return text if elements == 1 else f"{text} or {names.size(elements)} = 0"
            case Measure(name=name, source=source):
                return f"measure {name} = {names.buffer(source)}[]"
            case Allocate(buffer=buffer, extends=extends):
                extending = "" if extends is None else f", extending {names.buffer(extends)}"
                return f"allocate {names.buffer(buffer)}{extending}"
            case If(condition=condition):
                return f"if {names.buffer(condition)}[]:"
            case While(turn=turn, count=count, going=going):
                return f"for {names.buffer(turn)}[] < {names.buffer(count)}[] while {names.buffer(going)}[]:"
            case Region(row_symbol=rows):
                self.slots, self.aliases = statement.slots, statement.aliases
                return "native:" if rows is None else f"native, on blocks of the {rows} rows:"
        assert isinstance(statement, HostCall)
        function = _HOST_FUNCTIONS.get(statement.kind) or printable(statement.node.op_type)
        outputs, inputs = (", ".join(map(name_text, own)) for own in (statement.node.outputs, statement.inputs))
        return (
            f"{outputs} = host {function}({inputs}){printable(f'  # {statement.reason}') if statement.reason else ''}"
        )

    def _blocks(self, statement: Statement) -> list[str]:
        match statement:
            case If(then=then, otherwise=otherwise):
                return [*indented(self.block(then)), "else:", *indented(self.block(otherwise))]
            case While(preheader=preheader, body=body):
                once = ["before the first turn:", *indented(self.block(preheader))] if preheader else []
                return indented([*once, *self.block(body)])
            case Region(body=body):
                return indented(self.block(body))
        return []
