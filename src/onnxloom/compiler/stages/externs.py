"""Schedules an extern call. Where its region cannot run in blocks of rows, the call does so by itself."""

from collections.abc import Collection

from onnxloom.compiler.formulas import Buffer, product, typical
from onnxloom.compiler.kernels import Kernel, KernelCall, Pointer
from onnxloom.compiler.routines.strips import (
    StripArgument,
    StripCall,
    StripGrid,
    for_each_thread,
    run_strips,
    strip_words,
)
from onnxloom.compiler.statements import ExternCall
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Size, symbols_of

# In cycles. A block should take much longer than a call does.
_LEAST_BLOCK_WORK = 20_000


def extern_kernel(extern: ExternCall, target: Target, row_symbol: str | None, needed: Collection[Buffer]) -> Kernel:
    """`needed` has the buffers that any statement, or the host, reads."""
    rows = extern.arguments[0]
    assert not isinstance(rows, Buffer)
    if row_symbol is None and _can_divide(extern, rows, needed):
        call = _in_blocks(extern, rows, target)
    else:
        arguments = tuple(Pointer(given) if isinstance(given, Buffer) else given for given in extern.arguments)
        call = KernelCall(extern.kernel, arguments, extern.targets, rows * extern.work, extern.divisible)
    result = extern.targets[0]
    return Kernel(extern.nodes, extern.label, result, (call,), best_rows=extern.best_rows, after=extern.after)


def _row_bytes(buffer: Buffer, rows: Size) -> Size | None:
    """If its first axes count the rows, and the others do not depend on them."""
    for rank in range(1, len(buffer.shape) + 1):
        rest = buffer.shape[rank:]
        if product(buffer.shape[:rank]) == rows and symbols_of(rows).isdisjoint(symbols_of(*rest)):
            return product(rest) * buffer.dtype.itemsize
    return None


def _can_divide(extern: ExternCall, rows: Size, needed: Collection[Buffer]) -> bool:
    """Each argument must have a part for each row, be the same for all, or be scratch memory."""

    def fits(given: Buffer | Size) -> bool:
        if not isinstance(given, Buffer):
            return symbols_of(rows).isdisjoint(symbols_of(given))
        is_shared_result = given in extern.targets and given in needed
        return _row_bytes(given, rows) is not None or (all(map(fits, given.shape)) and not is_shared_result)

    if isinstance(rows, int) or extern.divisible or extern.in_place:
        return False
    return _row_bytes(extern.targets[0], rows) is not None and all(map(fits, extern.arguments[1:]))


def _in_blocks(extern: ExternCall, rows: Size, target: Target) -> KernelCall:
    """The blocks are the strips of a group that has this one call. Each thread gets its own scratch memory."""
    best_work = max(extern.best_rows * typical(extern.work), 1)
    height = extern.best_rows * max(_LEAST_BLOCK_WORK // best_work, 1)
    scratch = {own: for_each_thread(own.nbytes) for own in extern.targets if _row_bytes(own, rows) is None}
    arguments = [StripArgument(height, in_last_strip=(rows - 1) % height + 1 - height)]
    for given in extern.arguments[1:]:
        if not isinstance(given, Buffer):
            arguments.append(StripArgument(given))
        elif given in scratch:
            arguments.append(StripArgument(Pointer(scratch[given]), with_thread=scratch[given].shape[1]))
        else:
            arguments.append(StripArgument(Pointer(given), with_row=_row_bytes(given, rows) or 0))
    words = tuple(strip_words(StripGrid(rows, height), [StripCall(extern.kernel, arguments)]))
    written = tuple(scratch.get(buffer, buffer) for buffer in extern.targets)
    return KernelCall(run_strips(target), words, written, rows * extern.work, divisible=True)
