"""Looks up what depends on one byte alone, as a quantized activation does, in a table that each run fills first."""

from collections.abc import Iterator
from dataclasses import replace

from onnxloom.compiler.formulas import (
    Axis,
    Buffer,
    Expr,
    Index,
    Replacing,
    Substitution,
    index_value,
    parts_of,
    product,
    read,
    typical,
)
from onnxloom.compiler.llvm.values import INT32, INT64, UINT8
from onnxloom.compiler.loops.cost_model import cycles_of
from onnxloom.compiler.program import Program
from onnxloom.compiler.statements import Block, Statement, Write

_ENTRIES = 256
# A vector's look-ups take about half as long.
_LEAST_CYCLES, _FEWEST_ELEMENTS = 20, 16 * _ENTRIES


def tabulate_bytes(program: Program) -> Program:
    return program.map_blocks(lambda block, _: _with_tables(block))


def _with_tables(block: Block) -> Iterator[Statement]:
    for write in block:
        if not isinstance(write, Write) or not _may_gain(write):
            yield write
            continue
        tabling = _Tabling()
        value = tabling.expr(write.value)
        for table, entry, axis in tabling.tables:
            yield Write(write.nodes, table, (Index.of(axis),), (axis,), entry, after=write.after)
        yield replace(write, value=value)


def _may_gain(write: Write) -> bool:
    has_bytes = any(part.dtype.char in "bB" for part in parts_of(write.value, into_reductions=False))
    return has_bytes and typical(product(axis.size for axis in write.axes)) >= _FEWEST_ELEMENTS


class _Tabling(Substitution):
    def __init__(self) -> None:
        super().__init__({})
        self.tables: list[tuple[Buffer, Expr, Axis]] = []
        self._sources: dict[Expr, frozenset[Expr]] = {}

    def _sources_of(self, expr: Expr) -> frozenset[Expr]:
        """What differs between the elements, as far back as one byte stands for it all."""
        if expr not in self._sources:
            is_scalar = expr.op == "literal" or (expr.op == "read" and not any(i.terms for i in expr.detail.indices))
            is_opaque = not expr.args or expr.op in ("reduce", "checked")
            found = frozenset({expr} if is_opaque else frozenset().union(*map(self._sources_of, expr.args)))
            is_first = expr.dtype.char in "bB" and bool(found) and _lone_byte(found) is None
            self._sources[expr] = frozenset(() if is_scalar else {expr} if is_first else found)
        return self._sources[expr]

    def rebuilt(self, expr: Expr) -> Expr:
        if expr.op in ("reduce", "read"):
            return expr
        if (byte := _lone_byte(self._sources_of(expr))) is None or expr.dtype.kind == "b":
            return super().rebuilt(expr)
        axis = Axis(_ENTRIES)
        entry = Replacing(byte, index_value(Index.of(axis)).cast(byte.dtype)).expr(expr)
        if sum(cycles_of(part.op) for part in parts_of(entry)) < _LEAST_CYCLES:
            return super().rebuilt(expr)
        # Processors gather nothing narrower.
        entry = entry.cast(INT32) if expr.dtype.kind in "iu" and expr.dtype.itemsize < 4 else entry
        self.tables.append((table := Buffer(entry.dtype, (_ENTRIES,), dense=True), entry, axis))
        return read(table, [Index.of(self.expr(byte).cast(UINT8).cast(INT32).cast(INT64))]).cast(expr.dtype)


def _lone_byte(sources: frozenset[Expr]) -> Expr | None:
    return next((source for source in sources if len(sources) == 1 and source.dtype.char in "bB"), None)
