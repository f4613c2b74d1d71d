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
_LEAST_CYCLES = 20
_FEWEST_ELEMENTS = 16 * _ENTRIES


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
    has_bytes = any(map(_is_byte, parts_of(write.value, into_reductions=False)))
    return has_bytes and typical(product(axis.size for axis in write.axes)) >= _FEWEST_ELEMENTS


class _Tabling(Substitution):
    """Replaces each costly function of one byte by a load from a new table. `tables` says how to fill those."""

    def __init__(self) -> None:
        super().__init__({})
        self.tables: list[tuple[Buffer, Expr, Axis]] = []
        self._sources: dict[Expr, frozenset[Expr]] = {}

    def _sources_of(self, expr: Expr) -> frozenset[Expr]:
        """The varying inputs of an expression. A byte counts as one, unless it depends on a single byte itself."""
        if expr not in self._sources:
            self._sources[expr] = self._find_sources(expr)
        return self._sources[expr]

    def _find_sources(self, expr: Expr) -> frozenset[Expr]:
        if expr.op == "literal" or (expr.op == "read" and not any(index.terms for index in expr.detail.indices)):
            return frozenset()
        if not expr.args or expr.op in ("reduce", "checked"):
            return frozenset({expr})
        sources = frozenset[Expr]().union(*map(self._sources_of, expr.args))
        if _is_byte(expr) and sources and _lone_byte(sources) is None:
            return frozenset({expr})
        return sources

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
        if expr.dtype.kind in "iu" and expr.dtype.itemsize < 4:
            entry = entry.cast(INT32)
        table = Buffer(entry.dtype, (_ENTRIES,), dense=True)
        self.tables.append((table, entry, axis))
        position = self.expr(byte).cast(UINT8).cast(INT32).cast(INT64)
        return read(table, [Index.of(position)]).cast(expr.dtype)


def _lone_byte(sources: frozenset[Expr]) -> Expr | None:
    if len(sources) != 1:
        return None
    (source,) = sources
    return source if _is_byte(source) else None


def _is_byte(expr: Expr) -> bool:
    return expr.dtype.char in "bB"
