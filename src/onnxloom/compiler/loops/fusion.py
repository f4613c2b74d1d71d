"""Decides which buffers get memory. The others are computed inside the one loop that reads them.

The statements are taken last to first, so that when a buffer's turn comes all its readers have their places.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from onnxloom.compiler.formulas import Axis, Buffer, Expr, Index, Read, Substitution, parts_of, product, typical
from onnxloom.compiler.statements import ExternCall, Repeat, Statement, Write, buffers_read, checks_indices
from onnxloom.graph.model import Node

# Bounds the time to compile one kernel, and the depth of its expression.
_MOST_OPERATIONS = 96


@dataclass(eq=False)
class Fused:
    """A write with others computed inside it. The first of its `nodes` is the last to be computed."""

    write: Write
    nodes: tuple[Node, ...]
    reduced_axes: tuple[Axis, ...]

    @cached_property
    def reads(self) -> list[Read]:
        indirect = (term for index in self.write.indices for term in index.terms if isinstance(term, Expr))
        return [part.detail for part in parts_of(self.write.value, *indirect) if part.op == "read"]


class FusedLoop(NamedTuple):
    repeat: Repeat
    body: list[Item]


Item: TypeAlias = Fused | ExternCall | FusedLoop


@dataclass(eq=False)
class _Growing:
    """`inlined` gives the value that stands for a read."""

    write: Write
    nodes: list[Node]
    inlined: dict[Expr, Expr] = field(default_factory=dict)
    reads: dict[tuple[Read, bool], Expr] = field(default_factory=dict)
    reduced_axes: tuple[Axis, ...] = ()
    operations: int = 0

    def finished(self) -> Fused:
        write = self.write.rewritten(_Inlining(self.inlined)) if self.inlined else self.write
        return Fused(write, tuple(self.nodes), self.reduced_axes)


class _Use(NamedTuple):
    kernel: _Growing
    read: Expr
    in_reduction: bool
    depth: int


def fuse(statements: Sequence[Statement], outputs: Sequence[Buffer]) -> list[Item]:
    return _Fuser(set(outputs)).items(statements, 0)


class _Fuser:
    def __init__(self, kept: set[Buffer]) -> None:
        self.kept = kept
        self.uses: defaultdict[Buffer, list[_Use]] = defaultdict(list)

    def items(self, statements: Sequence[Statement], depth: int) -> list[Item]:
        items: list[_Growing | ExternCall | FusedLoop] = []
        for statement in reversed(statements):
            if isinstance(statement, Repeat):
                self.kept.update((statement.count, statement.going))
                items.append(FusedLoop(statement, self.items(statement.body, depth + 1)))
            elif isinstance(statement, ExternCall):
                self.kept.update(buffers_read(statement))
                items.append(statement)
            elif kernel := self._place(statement, depth):
                items.append(kernel)
        return [item.finished() if isinstance(item, _Growing) else item for item in reversed(items)]

    def _place(self, write: Write, depth: int) -> _Growing | None:
        uses = self.uses[write.target]
        if write.whole and write.target not in self.kept:
            if not uses and not checks_indices(write):
                return None
            if len(uses) == 1 and uses[0].depth == depth and _fits(write, uses[0]):
                kernel, read, in_reduction, _ = uses[0]
                kernel.nodes.append(write.node)
                positions = dict(zip(write.axes, read.detail.indices, strict=True))
                kernel.inlined[read] = _Placing(positions, self, kernel, in_reduction, depth).expr(write.value)
                return None
        kernel = _Growing(write, [write.node])
        kernel.write = write.rewritten(_Placing({}, self, kernel, False, depth))
        return kernel


def _fits(write: Write, use: _Use) -> bool:
    """Whether computing `write` at its one use does no element twice, and leaves the kernel one reduction at most."""
    kernel, read = use.kernel, use.read.detail
    parts = list(parts_of(write.value))
    if write.target.dense or kernel.operations + len(parts) > _MOST_OPERATIONS:
        return False
    if kernel.reduced_axes and any(part.op == "reduce" for part in parts):
        return False
    around = {axis for axis in (*kernel.write.axes, *kernel.reduced_axes * use.in_reduction) if axis.size != 1}
    moved_by = {term for index in read.indices for term in index.terms}
    visits, elements = product(axis.size for axis in around), product(write.target.shape)
    if any(part.op == "checked" for part in parts) and not covers(read, around):
        return False
    return moved_by == around and typical(visits) <= typical(elements)


def covers(read: Read, around: set[Axis]) -> bool:
    """Whether it is sure to visit every element, since each index is a whole axis of its own."""
    pairs = [(index, size) for index, size in zip(read.indices, read.buffer.shape, strict=True) if size != 1]
    return all(index.spans(size) for index, size in pairs) and len(pairs) == len(around)


class _Placing(Substitution):
    """Moves an expression into a kernel, and notes what it reads there."""

    def __init__(
        self, positions: Mapping[Axis, Index], fuser: _Fuser, kernel: _Growing, in_reduction: bool, depth: int
    ) -> None:
        super().__init__(positions)
        self._fuser, self._kernel, self._in_reduction, self._depth = fuser, kernel, in_reduction, depth

    def rebuilt(self, expr: Expr) -> Expr:
        kernel = self._kernel
        kernel.operations += 1
        if expr.op == "reduce":
            kernel.reduced_axes = expr.detail.axes
            inside = _Placing(self._positions, self._fuser, kernel, True, self._depth)
            return Expr("reduce", expr.dtype, (inside.expr(expr.args[0]),), expr.detail)
        result = super().rebuilt(expr)
        if result.op != "read":
            return result
        shared = kernel.reads.setdefault((result.detail, self._in_reduction), result)
        if shared is result:
            self._fuser.uses[result.detail.buffer].append(_Use(kernel, result, self._in_reduction, self._depth))
        return shared


class _Inlining(Substitution):
    def __init__(self, inlined: Mapping[Expr, Expr]) -> None:
        super().__init__({})
        self._inlined = inlined

    def rebuilt(self, expr: Expr) -> Expr:
        if expr in self._inlined:
            return self.expr(self._inlined[expr])
        return expr if expr.op == "read" and all(i.is_affine for i in expr.detail.indices) else super().rebuilt(expr)
