"""A part's kernel calls in order, and which of its outputs need each."""

from typing import NamedTuple

from onnxloom.compiler.formulas import Buffer
from onnxloom.compiler.loops.bands import Height, banded_call
from onnxloom.compiler.loops.byte_tables import with_byte_tables
from onnxloom.compiler.loops.chains import Chain, with_chains
from onnxloom.compiler.loops.copies import without_copies
from onnxloom.compiler.loops.fusion import Fused, Item, fuse
from onnxloom.compiler.loops.minor import minor_kernels
from onnxloom.compiler.loops.orders import pass_on_orders
from onnxloom.compiler.loops.schedule import KernelCall, Pointer, schedule
from onnxloom.compiler.partition import Part
from onnxloom.compiler.routines.loops import enter_loop, next_turn
from onnxloom.compiler.rows import row_symbol
from onnxloom.compiler.statements import ExternCall
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import TooComplexError
from onnxloom.executable.abi import OUTPUT_BITS
from onnxloom.graph.model import Node


class Stretch(NamedTuple):
    """The `calls` that compute `result` for these nodes."""

    nodes: tuple[Node, ...]
    label: str
    result: Buffer
    calls: range


class Tape:
    def __init__(self, part: Part, target: Target) -> None:
        self._target, self._outputs, self.row_symbol = target, list(part.outputs), row_symbol(part)
        self.calls: list[KernelCall] = []
        self.stretches: list[Stretch] = []
        self.jumps: dict[int, int] = {}
        self.loops: list[range] = []
        self.heights: dict[Height, str] = {}
        pass_on_orders(items := fuse(part.statements, self._outputs))
        items = list(with_byte_tables(without_copies(items, self._outputs)))
        self._minor = minor_kernels(items)
        for item in with_chains(items, self._outputs, self.row_symbol):
            first = len(self.calls)
            self._add(item)
            if len(self.calls) > first:
                self.stretches.append(Stretch(*_described(item), range(first, len(self.calls))))
        self.used = [call.buffers for call in self.calls]

    def _add(self, item: Item | Chain) -> None:
        if isinstance(item, Chain):
            try:
                self.calls.append(banded_call(item, self._target, self.row_symbol, self.heights))
            except TooComplexError:
                for kernel in item.kernels:
                    self._add(kernel)
        elif isinstance(item, Fused):
            self.calls += schedule(item, self._target, self.row_symbol, is_minor=item in self._minor)
        elif isinstance(item, ExternCall):
            arguments = tuple(Pointer(given) if isinstance(given, Buffer) else given for given in item.arguments)
            rows = arguments[0]
            assert not isinstance(rows, Pointer)
            self.calls.append(KernelCall(item.kernel, arguments, item.targets, rows * item.work, item.divisible))
        else:
            repeat, head = item.repeat, len(self.calls)
            pointers = tuple(map(Pointer, (repeat.turn, repeat.count, repeat.going)))
            self.calls.append(KernelCall(enter_loop(self._target), pointers[:1], (repeat.turn,)))
            for inner in item.body:
                self._add(inner)
            foot = len(self.calls)
            self.calls.append(KernelCall(next_turn(self._target), pointers, (repeat.turn,)))
            self.jumps |= {head: foot, foot: head + 1}
            self.loops.append(range(head, foot + 1))

    def output_bits(self) -> list[int]:
        """For each stretch, the outputs that need it. One that none needs only checks indices, so it always runs."""
        needed_by = {buffer: 1 << min(bit, OUTPUT_BITS - 1) for bit, buffer in enumerate(self._outputs)}
        found = []
        for stretch in reversed(self.stretches):
            bits = 0
            for buffer in (buffer for call in stretch.calls for buffer in self.calls[call].written):
                bits |= needed_by.get(buffer, 0)
            found.append(bits or -1)
            for buffer in (buffer for call in stretch.calls for buffer in self.used[call]):
                needed_by[buffer] = needed_by.get(buffer, 0) | found[-1]
        return found[::-1]


def _described(item: Item | Chain) -> tuple[tuple[Node, ...], str, Buffer]:
    if isinstance(item, Chain):
        nodes = (node for kernel in item.kernels for node in reversed(kernel.nodes))
        return tuple(dict.fromkeys(nodes)), "native:bands", item.kernels[-1].write.target
    if isinstance(item, Fused):
        label = "native:reduction" if item.reduced_axes else "native:elementwise"
        return tuple(dict.fromkeys(reversed(item.nodes))), label, item.write.target
    if isinstance(item, ExternCall):
        return (item.node,), f"native:{item.label}", item.targets[0]
    return (item.repeat.node,), "native:loop", item.repeat.turn
