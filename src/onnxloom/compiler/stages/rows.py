"""Finds out whether a region treats its rows one by one, so that it may run on any block of them at a time."""

from collections.abc import Iterable
from dataclasses import replace

from onnxloom.compiler.formulas import Axis, Buffer, Expr, Index, parts_of, product, read
from onnxloom.compiler.program import Program, Region
from onnxloom.compiler.statements import ExternCall, Guard, Statement, Write
from onnxloom.dims import Size, exact_quotient, symbol, symbols_of


def find_rows(program: Program) -> Program:
    return program.map_regions(lambda region: replace(region, row_symbol=_row_symbol(region)))


def _row_symbol(region: Region) -> str | None:
    """The symbol that counts the rows."""
    # Such an output is copied out of the arena, which holds one block alone.
    if any(port.rank is not None for port in region.outputs.values()):
        return None
    leading = next((size for buffer in region.outputs for size in buffer.shape if size != 1), 1)
    return next((name for name in sorted(symbols_of(leading)) if _Rows(name).holds_for(region)), None)


class _Rows:
    def __init__(self, name: str) -> None:
        self.name, self.symbol = name, symbol(name)

    def holds_for(self, region: Region) -> bool:
        inputs = (buffer for buffer in region.inputs if self._involves(buffer.shape))
        return all(map(self._leads, (*inputs, *region.outputs))) and all(map(self._is_row_wise, region.body))

    def _involves(self, sizes: Iterable[Size]) -> bool:
        return any(not isinstance(size, int) and self.name in size.symbols for size in sizes)

    def _per_row(self, size: Size) -> Size | None:
        quotient = 1 if size == self.symbol else exact_quotient(size, self.symbol)
        return None if quotient is None or self._involves([quotient]) else quotient

    def _leads(self, buffer: Buffer) -> bool:
        """Whether each row is one range of the buffer's dense memory."""
        first, *rest = [size for size in buffer.shape if size != 1] or [1]
        return self._per_row(first) is not None and not self._involves(rest)

    def _is_row_wise(self, statement: Statement) -> bool:
        if isinstance(statement, Write):
            return self._write_is_row_wise(statement)
        if not isinstance(statement, ExternCall):
            return isinstance(statement, Guard)
        buffers = [item for item in statement.arguments if isinstance(item, Buffer) and self._involves(item.shape)]
        sizes = [item for item in statement.arguments[1:] if not isinstance(item, Buffer)]
        return all(map(self._leads, buffers)) and not self._involves(sizes)

    def _write_is_row_wise(self, write: Write) -> bool:
        axes = [axis for axis in write.axes if self._involves([axis.size])]
        if len(axes) > 1 or (axes and self._per_row(axes[0].size) is None):
            return False
        row = axes[0] if axes else None
        return all(self._stays_in_row(part, row) for part in parts_of(write.value, read(write.target, write.indices)))

    def _stays_in_row(self, expr: Expr, row: Axis | None) -> bool:
        if expr.op == "reduce":
            return not self._involves(axis.size for axis in expr.detail.axes)
        if expr.op == "checked":
            return not self._involves([expr.detail])
        if expr.op == "index":
            return self._is_same_in_all_rows(expr.detail, row)
        if expr.op != "read":
            return True
        buffer, indices, flat = expr.detail
        if flat and self._involves(buffer.shape) and not self._leads(buffer):
            return False
        pairs = zip(indices, [product(buffer.shape)] if flat else buffer.shape, strict=True)
        return all(
            self._follows(index, size, row) if self._involves([size]) else self._is_same_in_all_rows(index, row)
            for index, size in pairs
        )

    def _is_same_in_all_rows(self, index: Index, row: Axis | None) -> bool:
        return row not in index.terms and not self._involves([index.offset, *index.terms.values()])

    def _follows(self, index: Index, size: Size, row: Axis | None) -> bool:
        """The row axis spans all of `size`. The index is within bounds, so the rest of it stays inside one row."""
        if row is None or not index.is_affine or self._involves([index.offset, *index.terms.values()]):
            return False
        return index.terms.get(row, 0) * row.size == size
