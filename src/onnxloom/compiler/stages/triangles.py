"""Loop bounds from indices: a strip of a triangular buffer's rows ends before its last columns, and so do its loops.

That is how causal attention skips the keys that lie ahead of all the queries in a strip.
"""

from dataclasses import replace

from onnxloom.compiler.formulas import SKIPPED, Axis, Buffer, Expr, Index, Reduction, Substitution
from onnxloom.compiler.statements import Tiled, Write
from onnxloom.dims import Size, symbol

# With fewer, a kernel gains more from knowing their number.
_FEWEST_COLUMNS = 256


def triangle_of(group: Tiled) -> Buffer | None:
    """One of the buffers that the group passes on, if all its nests can stop at that one's diagonal."""
    writers = [nest for nest in group.nests[:-1] if nest.target.diagonal is not None]
    if len({(nest.target.diagonal, nest.target.shape[-1]) for nest in writers}) != 1:
        return None
    columns = writers[0].target.shape[-1]
    if isinstance(columns, int) and columns < _FEWEST_COLUMNS:
        return None
    cuts_rows = all(group.rows[nest] == (nest.axes[-2], 1) for nest in writers)
    keeps_columns = all(cut[nest].axis is not nest.axes[-1] for nest in writers for cut in group.outer)
    can_stop = all(_column_axes(nest, group) is not None for nest in group.nests)
    return writers[0].target if cuts_rows and keeps_columns and can_stop else None


def stopping_early(strip: Write, nest: Write, group: Tiled) -> Write:
    """`strip` is the part of `nest` for one strip. Its loops over columns leave out the last that are SKIPPED."""
    shorter = {axis: Axis(_less_skipped(axis.size)) for axis in _column_axes(nest, group) or ()}
    write = strip.rewritten(_Shortening(shorter))
    return replace(write, axes=tuple(shorter.get(axis, axis) for axis in write.axes))


def _less_skipped(size: Size) -> Size:
    return size - symbol(SKIPPED)


def _column_axes(nest: Write, group: Tiled) -> set[Axis] | None:
    """Those that run along a triangle's columns, or None if the nest needs what lies past the diagonal."""
    triangles = [buffer for buffer in group.passed if buffer.diagonal is not None]
    found = {nest.axes[-1]} if nest.target in triangles else set()
    allowed = {*found, *nest.reduced_axes}
    for load in nest.loads:
        if load.buffer in triangles:
            index = load.indices[-1]
            if load.flat or not index.spans(load.buffer.shape[-1]) or index.axes[0] not in allowed:
                return None
            found.add(index.axes[0])
    return found


class _Shortening(Substitution):
    def __init__(self, shorter: dict[Axis, Axis]) -> None:
        super().__init__({old: Index.of(new) for old, new in shorter.items()})
        self._shorter = shorter

    def rebuilt(self, expr: Expr) -> Expr:
        result = super().rebuilt(expr)
        if expr.op != "reduce":
            return result
        axes = tuple(self._shorter.get(axis, axis) for axis in expr.detail.axes)
        return replace(result, detail=Reduction(expr.detail.kind, axes))
