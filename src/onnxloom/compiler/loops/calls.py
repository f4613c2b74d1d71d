"""Turns a fused write into kernel calls: lays out its target, packs its operands and compiles its loops."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.formulas import Buffer, dense_strides, product, typical
from onnxloom.compiler.kernels import KernelCall, Pointer
from onnxloom.compiler.loops.blocking import block_for_cache, for_one_row, waiting_cycles, with_fed_weights
from onnxloom.compiler.loops.cost_model import choose_tiling, choose_untiled
from onnxloom.compiler.loops.emit import compile_nest
from onnxloom.compiler.loops.nest import NO_BUFFER, Address, Nest, Op, axis_groups, make_nest
from onnxloom.compiler.loops.packing import copy_along_terms, copy_in_panels, packed_constant
from onnxloom.compiler.loops.splitting import least_factor
from onnxloom.compiler.loops.streamed import streamed_tiling
from onnxloom.compiler.loops.tiling import (
    Tiling,
    can_repack,
    is_worth_compacting,
    is_worth_copying,
    is_worth_transposing,
    reuse_axes,
)
from onnxloom.compiler.statements import Write
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Dim, Size, minimum, symbol, symbols_of
from onnxloom.executable.abi import LEAST_DIVIDED_WORK

# On integers these are many times quicker if the second operand is known.
_BY_CONSTANTS = ("div", "rem", "shl", "shr")
_FEW_ROWS = 2


class _Packed(NamedTuple):
    """A nest whose operands lie in the order that it reads them, once the `copies` have run."""

    copies: list[KernelCall]
    nest: Nest
    buffers: list[Buffer]

    def calls(self, tiling: Tiling) -> list[KernelCall]:
        return [*self.copies, _call(self.nest, self.buffers, tiling)]


def calls_of(
    kernel: Write, target: Target, row_symbol: str | None, whole: Write | None = None, *, is_cold: bool = False
) -> Iterator[KernelCall]:
    """Threads may cut the size `row_symbol` into blocks, which must change no bit of a result.

    `kernel` may be a strip of a `whole` one. One that `is_cold` gets short code.
    """
    written = kernel.target
    if any(axis.size == 0 for axis in kernel.axes):
        return iter(())
    if not written.dense and written.strides is None:
        _lay_out(kernel, target)
    # An image has three sizes that vary, and is never a single row.
    is_image = len(symbols_of(*(axis.size for axis in (whole or kernel).axes))) >= 3
    nest, buffers = make_nest(kernel, target)
    return _calls(nest, buffers, row_symbol, is_image=is_image, is_cold=is_cold)


def calls_for_one_query(kernel: Write, target: Target) -> list[KernelCall]:
    """A second form of the product of attention's weights and values, whose target `calls_of` has laid out."""
    nest, buffers = make_nest(kernel, target)
    collapsed = nest.collapsed(axis_groups(nest, buffers))
    if streamed := streamed_tiling(collapsed, buffers, choose_tiling(collapsed, buffers)):
        return [_call(collapsed, buffers, streamed)]
    return list(_calls(nest, buffers, is_cold=True))


def _lay_out(kernel: Write, target: Target) -> None:
    """Lays the target out in the loop order that its first writer prefers, with the vectorized axis innermost."""
    nest, buffers = make_nest(kernel, target)
    groups = axis_groups(nest, buffers)
    vector_axis = choose_tiling(nest.collapsed(groups), buffers).vector_axis
    if vector_axis is not None:
        groups.append(groups.pop(vector_axis))
    looped = [axis for axis in kernel.axes if axis.size != 1]
    loop_order = [looped[number] for group in groups for number in group if number < len(looped)]
    depths = [max(map(loop_order.index, index.axes), default=-1) for index in kernel.indices]
    written = kernel.target
    order = sorted(range(len(depths)), key=lambda axis: (axis == written.innermost, depths[axis]))
    strides = dict(zip(order, dense_strides([written.shape[axis] for axis in order]), strict=True))
    written.strides = tuple(strides[axis] for axis in range(len(order)))


def _calls(
    nest: Nest, buffers: list[Buffer], row_symbol: str | None = None, *, is_image: bool = False, is_cold: bool = False
) -> Iterator[KernelCall]:
    """A product whose rows may be few, as a decoder's are, gets a second kernel for that."""
    nest = nest.collapsed(axis_groups(nest, buffers))
    tiling = with_fed_weights(nest, buffers, choose_tiling(nest, buffers))
    packed = _pack_operands(nest, buffers, tiling)
    tiling = block_for_cache(packed.nest, packed.buffers, tiling)
    packs_in_run = bool(packed.copies) or tiling.fed_load is not None
    if is_cold and tiling.rows > 1 and not packs_in_run:
        yield from packed.calls(for_one_row(nest, tiling))
        return
    for_many = packed.calls(tiling)
    rows = product(nest.sizes[axis] for axis in tiling.row_axes)
    all_rows = rows * product(nest.sizes[axis] for axis in reuse_axes(nest, tiling))
    may_be_few = tiling.row_axis is not None and not is_image and least_factor(all_rows) <= _FEW_ROWS
    if tiling.prefetched_load is not None and may_be_few:
        for_few = _call(packed.nest, packed.buffers, for_one_row(nest, tiling))
        yield from _chosen_by_rows(all_rows, for_many, [for_few])
    elif nest.fallback is not None:
        yield from for_many
    elif packs_in_run and _is_transposed(nest, tiling) and isinstance(rows, Dim) and row_symbol not in rows.symbols:
        if packed.copies and (streamed := streamed_tiling(nest, buffers, tiling)):
            # The heads that share a key count as one row, whether or not their loop has joined that of the queries.
            queries = rows // streamed.row_block if streamed.row_axis in tiling.row_axes else rows
            yield from _chosen_by_rows(queries, for_many, [_call(nest, buffers, streamed)])
        else:
            untiled = choose_untiled(nest, buffers)
            yield from _chosen_by_rows(rows, for_many, _pack_operands(nest, buffers, untiled).calls(untiled))
    else:
        yield from for_many


def _chosen_by_rows(rows: Size, for_many: list[KernelCall], for_few: list[KernelCall]) -> Iterator[KernelCall]:
    """Each run skips one of the two lists."""
    are_many = minimum(rows // (_FEW_ROWS + 1), 1)
    for calls, skipped in ((for_many, 1 - are_many), (for_few, are_many)):
        if skipped != 1:
            yield from (call._replace(skipped=skipped) for call in calls)


def _is_transposed(nest: Nest, tiling: Tiling) -> bool:
    return any(is_worth_copying(op.address, tiling) for op in nest.body if op.address)


def _pack_operands(nest: Nest, buffers: list[Buffer], tiling: Tiling) -> _Packed:
    """Constants are packed now, and other operands by calls in each run."""
    copies: list[KernelCall] = []
    ops = list(nest.ops)
    gathered = [] if tiling.precomputed_op is None else nest.needed_by(tiling.precomputed_op)
    for number, op in enumerate(ops):
        if op.name != "load" or op.address is None or op in gathered:
            continue
        buffer = buffers[op.address.buffer]
        in_body = op in nest.body
        axis = tiling.reduction_axis if in_body and tiling.reduction_axis is not None else tiling.vector_axis
        if axis is None or op.dtype.itemsize != buffer.dtype.itemsize:
            continue
        in_panels = in_body and tiling.reduction_axis is None and op not in nest.epilogue
        copying_nests: list[Nest] = []
        if in_panels and buffer.array is None and is_worth_transposing(op.address, nest, tiling):
            packed, address, copying_nests = copy_along_terms(buffer, op.address, nest)
        elif op.address.strides[axis] == 0:
            continue
        elif can_repack(op.address, nest, buffers):
            if not in_panels and op.address.strides[axis] == 1:
                continue
            vectors = tiling.vectors if in_panels else 0
            packed, address = packed_constant(buffer, op.address, nest, axis, tiling.lanes, vectors)
        elif in_panels and (is_worth_copying(op.address, tiling) or is_worth_compacting(op.address, nest, tiling)):
            packed, address, copying_nests = copy_in_panels(buffer, op.address, nest, axis, tiling.panel_width)
        else:
            continue
        for copying in copying_nests:
            copies += _calls(copying, [packed, buffer])
        ops[number] = op._replace(address=address._replace(buffer=len(buffers)))
        buffers = [*buffers, packed]
    return _Packed(copies, replace(nest, ops=tuple(ops)), buffers)


def _call(nest: Nest, buffers: list[Buffer], tiling: Tiling) -> KernelCall:
    """Offsets, scalars and some sizes become arguments, so that nests which differ in nothing else share a kernel."""
    points = product(nest.sizes)
    waiting = waiting_cycles(nest, buffers, tiling)
    divisible = tiling.cycles + waiting >= LEAST_DIVIDED_WORK or bool(symbols_of(points))
    generic, pointers = _extract_pointers(nest, buffers)
    generic, scalars = _extract_scalars(generic)
    generic, hidden = _extract_fill_sizes(generic)
    code, formulas = compile_nest(generic, tiling, divisible)
    sizes = (hidden.get(formula, formula) for formula in formulas)
    # A formula has whole coefficients, so the cycles are counted for 64 points.
    cycles_per_64 = max(round(64 * tiling.cycles / max(typical(points), 1)), 1)
    work = points * cycles_per_64 // 64 + waiting
    return KernelCall(code, (*pointers, *sizes, *scalars), (buffers[0],), work, divisible, loops=(nest, tiling))


def _extract_pointers(nest: Nest, buffers: list[Buffer]) -> tuple[Nest, list[Pointer]]:
    pointers: dict[Pointer, int] = {}

    def renumbered(address: Address) -> Address:
        if address.buffer == NO_BUFFER:
            return address
        pointer = Pointer(buffers[address.buffer], address.offset)
        return address._replace(buffer=pointers.setdefault(pointer, len(pointers)), offset=0)

    return nest.with_addresses(renumbered), list(pointers)


def _extract_scalars(nest: Nest) -> tuple[Nest, list[int]]:
    """Gives the bits of each."""
    divisors = {op.args[1] for op in nest.ops if op.name in _BY_CONSTANTS and op.dtype.kind != "f"}
    scalars: list[int] = []
    ops = list(nest.ops)
    for number, op in enumerate(ops):
        if op.name == "literal" and number not in divisors and not _is_plain(op):
            ops[number] = Op("scalar", op.dtype, detail=len(scalars))
            scalars.append(int.from_bytes(op.detail, "little", signed=True))
    return replace(nest, ops=tuple(ops)), scalars


def _extract_fill_sizes(nest: Nest) -> tuple[Nest, dict[Dim, Size]]:
    """Fills, such as the borders of each padded image, gain nothing from knowing their sizes, and so share code."""
    *values, store = nest.ops
    hidden: dict[Dim, Size] = {}
    if store.address is None or any(op.name not in ("literal", "scalar") for op in values):
        return nest, hidden

    def hide(size: Size) -> Size:
        if size in (0, 1):
            return size
        name = symbol(f"#size{len(hidden)}")
        hidden[name] = size
        return name

    address = store.address._replace(strides=tuple(map(hide, store.address.strides)))
    return replace(nest, sizes=tuple(map(hide, nest.sizes)), ops=(*values, store._replace(address=address))), hidden


def _is_plain(literal: Op) -> bool:
    """Zero, powers of two and their like are few, and LLVM makes good use of knowing them."""
    number = np.frombuffer(literal.detail, literal.dtype)[0].item()
    return not math.isfinite(number) or abs(math.frexp(number)[0]) in (0, 0.5)
