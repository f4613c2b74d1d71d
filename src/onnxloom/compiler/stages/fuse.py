"""Decides which buffers get memory. The others are computed inside the one loop that reads them.

The statements are taken last to first, so that when a buffer's turn comes all its readers have their places.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnxloom.compiler.formulas import Axis, Buffer, Expr, Index, Read, Substitution, product, typical
from onnxloom.compiler.program import Program
from onnxloom.compiler.statements import Block, Statement, While, Write
from onnxloom.graph.model import Node

# Bounds the time to compile one kernel, and the depth of its expression.
_MOST_OPERATIONS = 96


def fuse(program: Program) -> Program:
    return program.map_regions(lambda region: region.map_blocks(_Fuser(region.outputs).block))


@dataclass(eq=False)
class _Growing:
    """A write of `block` that takes others in. `inlined` gives the value that stands for a read.

    The first of its `nodes` is the last to be computed.
    """

    write: Write
    block: Block
    nodes: list[Node]
    inlined: dict[Expr, Expr] = field(default_factory=dict)
    reads: dict[tuple[Read, bool], Expr] = field(default_factory=dict)
    reduced_axes: tuple[Axis, ...] = ()
    operations: int = 0

    def finished(self) -> Write:
        write = self.write.rewritten(_Inlining(self.inlined)) if self.inlined else self.write
        return replace(write, nodes=tuple(dict.fromkeys(reversed(self.nodes))))


class _Use(NamedTuple):
    kernel: _Growing
    read: Expr
    in_reduction: bool


class _Fuser:
    def __init__(self, outputs: Iterable[Buffer]) -> None:
        self.kept = set(outputs)
        self.uses: defaultdict[Buffer, list[_Use]] = defaultdict(list)

    def block(self, block: Block) -> Block:
        made: list[_Growing | Statement] = []
        for statement in reversed(block):
            if isinstance(statement, Write):
                if kernel := self._place(statement, block):
                    made.append(kernel)
                continue
            self.kept.update(statement.reads())
            if isinstance(statement, While):
                body = self.block(statement.body)
                made.append(replace(statement, body=body, preheader=self.block(statement.preheader)))
            else:
                made.append(statement.map_blocks(self.block))
        return tuple(item.finished() if isinstance(item, _Growing) else item for item in reversed(made))

    def _place(self, write: Write, block: Block) -> _Growing | None:
        uses = self.uses[write.target]
        if write.whole and write.target not in self.kept:
            if not uses and not write.checks_indices:
                return None
            if len(uses) == 1 and uses[0].kernel.block is block and _fits(write, uses[0]):
                kernel, read, in_reduction = uses[0]
                kernel.nodes += write.nodes
                positions = dict(zip(write.axes, read.detail.indices, strict=True))
                kernel.inlined[read] = _Placing(positions, self, kernel, in_reduction).expr(write.value)
                return None
        kernel = _Growing(write, block, list(write.nodes))
        kernel.write = write.rewritten(_Placing({}, self, kernel, in_reduction=False))
        return kernel


def _fits(write: Write, use: _Use) -> bool:
    """Whether computing `write` at its one use does no element twice, and leaves the kernel one reduction at most."""
    kernel, read = use.kernel, use.read.detail
    if write.target.dense or kernel.operations + len(write.parts) > _MOST_OPERATIONS:
        return False
    if kernel.reduced_axes and write.reduced_axes:
        return False
    summed = kernel.reduced_axes if use.in_reduction else ()
    around = {axis for axis in (*kernel.write.axes, *summed) if axis.size != 1}
    moved_by = {term for index in read.indices for term in index.terms}
    visits, elements = product(axis.size for axis in around), product(write.target.shape)
    if write.checks_indices and not covers(read, around):
        return False
    return moved_by == around and typical(visits) <= typical(elements)


def covers(read: Read, around: set[Axis]) -> bool:
    """Whether it is sure to visit every element, since each index is a whole axis of its own."""
    pairs = [(index, size) for index, size in zip(read.indices, read.buffer.shape, strict=True) if size != 1]
    return all(index.spans(size) for index, size in pairs) and len(pairs) == len(around)


class _Placing(Substitution):
    """Moves an expression into a kernel, and notes what it reads there."""

    def __init__(self, positions: Mapping[Axis, Index], fuser: _Fuser, kernel: _Growing, in_reduction: bool) -> None:
        super().__init__(positions)
        self._fuser, self._kernel, self._in_reduction = fuser, kernel, in_reduction

    def rebuilt(self, expr: Expr) -> Expr:
        kernel = self._kernel
        kernel.operations += 1
        if expr.op == "reduce":
            kernel.reduced_axes = expr.detail.axes
            inside = _Placing(self._positions, self._fuser, kernel, in_reduction=True)
            return Expr("reduce", expr.dtype, (inside.expr(expr.args[0]),), expr.detail)
        result = super().rebuilt(expr)
        if result.op != "read":
            return result
        shared = kernel.reads.setdefault((result.detail, self._in_reduction), result)
        if shared is result:
            self._fuser.uses[result.detail.buffer].append(_Use(kernel, result, self._in_reduction))
        return shared


class _Inlining(Substitution):
    def __init__(self, inlined: Mapping[Expr, Expr]) -> None:
        super().__init__({})
        self._inlined = inlined

    def rebuilt(self, expr: Expr) -> Expr:
        if expr in self._inlined:
            return self.expr(self._inlined[expr])
        return expr if expr.op == "read" and all(i.is_affine for i in expr.detail.indices) else super().rebuilt(expr)
