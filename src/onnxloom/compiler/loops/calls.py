"""Turns a fused write into kernel calls: lays out its target, packs its operands and compiles its loops."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxloom.compiler.formulas import Buffer, dense_strides, product, typical
from onnxloom.compiler.kernels import KernelCall, Pointer
from onnxloom.compiler.loops.caching import fitted, for_one_row
from onnxloom.compiler.loops.emit import compile_nest
from onnxloom.compiler.loops.nest import NO_BUFFER, Address, Nest, Op, axis_groups, make_nest
from onnxloom.compiler.loops.packing import copy_in_panels, packed_constant
from onnxloom.compiler.loops.tiling import (
    Tiling,
    can_repack,
    choose_tiling,
    choose_untiled,
    is_worth_compacting,
    is_worth_copying,
    sharing_axes,
)
from onnxloom.compiler.statements import Write
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Dim, Size, minimum, symbol, symbols_of
from onnxloom.dims.dim import terms_of
from onnxloom.executable.abi import LEAST_DIVIDED_WORK

# On integers these are many times quicker if the second operand is known.
_BY_CONSTANTS = ("div", "rem", "shl", "shr")
_FEW_ROWS = 2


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
    return _calls(*make_nest(kernel, target), row_symbol, is_image, is_cold)


def _lay_out(kernel: Write, target: Target) -> None:
    """Gives the target the order in which its first writer would like to go."""
    nest, buffers = make_nest(kernel, target)
    groups = axis_groups(nest, buffers)
    vector_axis = choose_tiling(nest.regrouped(groups), buffers).vector_axis
    if vector_axis is not None:
        groups.append(groups.pop(vector_axis))
    looped = [axis for axis in kernel.axes if axis.size != 1]
    rank = {looped[axis]: place for place, axis in enumerate(a for group in groups for a in group if a < len(looped))}
    written = kernel.target
    places = [max((rank[axis] for axis in index.axes), default=-1) for index in kernel.indices]
    order = sorted(range(len(places)), key=lambda axis: (axis == written.innermost, places[axis]))
    strides = dict(zip(order, dense_strides([written.shape[axis] for axis in order]), strict=True))
    written.strides = tuple(strides[axis] for axis in range(len(order)))


def _calls(
    nest: Nest, buffers: list[Buffer], row_symbol: str | None = None, is_image: bool = False, is_cold: bool = False
) -> Iterator[KernelCall]:
    """A product whose rows may be few, as a decoder's are, gets a second kernel for that."""
    nest = nest.regrouped(axis_groups(nest, buffers))
    tiling = choose_tiling(nest, buffers)
    copies, packed, packed_buffers = _with_operands_in_order(nest, buffers, tiling)
    tiling = fitted(packed, packed_buffers, tiling)
    if is_cold and tiling.rows > 1 and not copies:
        yield _call(packed, packed_buffers, for_one_row(tiling))
        return
    main, row_axes = [*copies, _call(packed, packed_buffers, tiling)], [*tiling.row_axes, *sharing_axes(nest, tiling)]
    rows, all_rows = (product(nest.sizes[axis] for axis in axes) for axes in (tiling.row_axes, row_axes))
    if tiling.streamed is not None and row_axes and not is_image and _least_factor(all_rows) <= _FEW_ROWS:
        rows = all_rows
        other = [_call(packed, packed_buffers, for_one_row(tiling))]
    elif copies and _is_transposed(nest, tiling) and isinstance(rows, Dim) and row_symbol not in rows.symbols:
        copies, packed, packed_buffers = _with_operands_in_order(nest, buffers, tiling := choose_untiled(nest, buffers))
        other = [*copies, _call(packed, packed_buffers, tiling)]
    else:
        yield from main
        return
    are_many = minimum(rows // (_FEW_ROWS + 1), 1)
    for calls, skipped in ((main, 1 - are_many), (other, are_many)):
        yield from (call._replace(skipped=skipped) for call in calls if skipped != 1)


def _least_factor(size: Size) -> int:
    return math.gcd(*(factor for _, factor in terms_of(size)))


def _is_transposed(nest: Nest, tiling: Tiling) -> bool:
    return any(is_worth_copying(op.address, tiling) for op in nest.body if op.address)


def _with_operands_in_order(
    nest: Nest, buffers: list[Buffer], tiling: Tiling
) -> tuple[list[KernelCall], Nest, list[Buffer]]:
    """Packs the constants, and gives the calls that copy other operands."""
    copies: list[KernelCall] = []
    ops = list(nest.ops)
    for number, op in enumerate(ops):
        if op.name != "load" or op.address is None:
            continue
        buffer, in_body = buffers[op.address.buffer], op in nest.body
        axis = tiling.along if in_body and tiling.along is not None else tiling.vector_axis
        if axis is None or op.address.strides[axis] == 0 or op.dtype.itemsize != buffer.dtype.itemsize:
            continue
        in_panels = in_body and tiling.along is None and op not in nest.epilogue
        if can_repack(op.address, nest, buffers):
            if not in_panels and op.address.strides[axis] == 1:
                continue
            buffer, address = packed_constant(buffer, op.address, nest, axis, tiling.lanes, tiling.vectors * in_panels)
        elif in_panels and (is_worth_copying(op.address, tiling) or is_worth_compacting(op.address, nest, tiling)):
            copy, address, nests = copy_in_panels(buffer, op.address, nest, axis, tiling.panel_width)
            copies += (call for copying in nests for call in _calls(copying, [copy, buffer]))
            buffer = copy
        else:
            continue
        ops[number] = op._replace(address=address._replace(buffer=len(buffers)))
        buffers = [*buffers, buffer]
    return copies, replace(nest, ops=tuple(ops)), buffers


def _call(nest: Nest, buffers: list[Buffer], tiling: Tiling) -> KernelCall:
    """Offsets go into the pointers and scalars into arguments, so that kernels alike in all else are one."""
    pointers: dict[Pointer, int] = {}

    def renumbered(address: Address) -> Address:
        if address.buffer == NO_BUFFER:
            return address
        pointer = Pointer(buffers[address.buffer], address.offset)
        return address._replace(buffer=pointers.setdefault(pointer, len(pointers)), offset=0)

    points, scalars = product(nest.sizes), list[int]()
    divisors = {op.args[1] for op in nest.ops if op.name in _BY_CONSTANTS and op.dtype.kind != "f"}
    ops = list(nest.with_addresses(renumbered).ops)
    for number, op in enumerate(ops):
        if op.name == "literal" and number not in divisors and not _is_plain(op):
            ops[number] = Op("scalar", op.dtype, detail=len(scalars))
            scalars.append(int.from_bytes(op.detail, "little", signed=True))
    divisible = tiling.cycles >= LEAST_DIVIDED_WORK or bool(symbols_of(points))
    described = nest, tiling
    nest, hidden = _for_any_size(replace(nest, ops=tuple(ops)))
    code, own_sizes = compile_nest(nest, tiling, divisible)
    sizes = (hidden.get(size, size) for size in own_sizes)
    sixty_fourths = max(round(64 * tiling.cycles / max(typical(points), 1)), 1)
    return KernelCall(
        code, (*pointers, *sizes, *scalars), (buffers[0],), points * sixty_fourths // 64, divisible, loops=described
    )


def _for_any_size(nest: Nest) -> tuple[Nest, dict[Dim, Size]]:
    """Fills, such as the borders of each padded image, gain nothing from knowing their sizes, and so share code."""
    *values, store = nest.ops
    hidden: dict[Dim, Size] = {}
    if store.address is None or any(op.name not in ("literal", "scalar") for op in values):
        return nest, hidden

    def hide(size: Size) -> Size:
        if size in (0, 1):
            return size
        hidden[name := symbol(f"#size{len(hidden)}")] = size
        return name

    address = store.address._replace(strides=tuple(map(hide, store.address.strides)))
    return replace(nest, sizes=tuple(map(hide, nest.sizes)), ops=(*values, store._replace(address=address))), hidden


def _is_plain(literal: Op) -> bool:
    """Zero, powers of two and their like are few, and LLVM makes good use of knowing them."""
    number = np.frombuffer(literal.detail, literal.dtype)[0].item()
    return not math.isfinite(number) or abs(math.frexp(number)[0]) in (0, 0.5)
