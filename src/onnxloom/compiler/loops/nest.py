"""A kernel as plain, hashable data: loop sizes, and operations on memory at known strides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from onnxloom.compiler.formulas import Buffer, Expr, Index, Shape, dense_strides, flat_index, product, typical
from onnxloom.compiler.llvm.values import INT32
from onnxloom.compiler.statements import Write
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Size
from onnxloom.graph.element_types import HALVES
from onnxloom.values import DType

NO_BUFFER = -1


class Address(NamedTuple):
    """`offset`, plus a stride for each axis, plus multiples of the integers that `indirect` operations give.

    In a packed operand, each tile of the vector axis has a panel of its own, `panel` elements for each column.
    If it is `in_nibbles`, two neighbours share a byte.
    """

    buffer: int
    strides: Shape
    offset: Size = 0
    indirect: tuple[tuple[int, Size], ...] = ()
    panel: Size = 0
    in_nibbles: bool = False


class Op(NamedTuple):
    """`args` are the numbers of earlier operations. A "load", "store" or "index" has an address."""

    name: str
    dtype: DType
    args: tuple[int, ...] = ()
    detail: Any = None
    address: Address | None = None

    @property
    def needs(self) -> tuple[int, ...]:
        return (*self.args, *(number for number, _ in self.address.indirect)) if self.address else self.args


@dataclass(frozen=True)
class Nest:
    """The first `n_outer` axes place the result, and the rest are reduced. The last operation is the store."""

    target: Target
    sizes: Shape
    n_outer: int
    ops: tuple[Op, ...]

    @property
    def outer_axes(self) -> range:
        return range(self.n_outer)

    @property
    def reduced_axes(self) -> range:
        return range(self.n_outer, len(self.sizes))

    @property
    def reduced_sizes(self) -> Shape:
        return self.sizes[self.n_outer :]

    @property
    def has_static_reduction(self) -> bool:
        return all(isinstance(size, int) for size in self.reduced_sizes)

    @cached_property
    def reduction(self) -> int | None:
        return next((number for number, op in enumerate(self.ops) if op.name == "reduce"), None)

    @cached_property
    def body(self) -> list[Op]:
        """The operations inside the reduction, but for its fallback."""
        return [] if self.reduction is None else self.needed_by(self.term)

    @cached_property
    def fallback(self) -> Op | None:
        return next((op for op in self.ops if op.name == "with_fallback"), None)

    @cached_property
    def sum_within(self) -> Op | None:
        return next((op for op in self.ops if op.name == "sum_within"), None)

    @cached_property
    def term(self) -> int:
        """The operation whose values are reduced."""
        assert self.reduction is not None
        return (self.fallback or self.ops[self.reduction]).args[0]

    @cached_property
    def block_sum(self) -> Op | None:
        return next((op for op in self.ops if op.name == "block_sum"), None)

    @cached_property
    def innermost_term(self) -> int:
        """The operation that is computed at every position of the reduced axes."""
        return self.term if self.block_sum is None else self.block_sum.args[0]

    @cached_property
    def block_axes(self) -> list[int]:
        """Those that the `block_sum` runs over."""
        assert self.block_sum is not None
        _, shift, factor = self.block_sum.args
        return [axis for axis in self.reduced_axes if axis not in self.varying_axes[shift] | self.varying_axes[factor]]

    @cached_property
    def has_looped_blocks(self) -> bool:
        """Whether each block of the `block_sum` is a plain loop over words of int16s. Other blocks are unrolled."""
        is_int16 = self.block_sum is not None and self.ops[self.innermost_term].name == "int16_dot"
        return is_int16 and len(self.block_axes) == 1

    @cached_property
    def saturation_flag(self) -> int | None:
        """The operation that is not 0 for the results whose byte products may saturate."""
        return next((op.args[2] for op in self.ops if op.name == "byte_dot" and len(op.args) > 2), None)

    @cached_property
    def condition(self) -> int | None:
        """The operation that says whether a term counts."""
        return next((op.args[0] for op in self.ops if op.name == "only_if"), None)

    @cached_property
    def epilogue(self) -> list[Op]:
        return self.needed_by(len(self.ops) - 1)

    @cached_property
    def varying_axes(self) -> list[frozenset[int]]:
        """For each operation, the axes along which its value changes."""
        axes: list[frozenset[int]] = []
        for op in self.ops:
            own = (axis for axis, stride in enumerate(op.address.strides) if stride != 0) if op.address else ()
            axes.append(frozenset(own).union(*(axes[number] for number in op.needs)))
        return axes

    def varies_along(self, op: Op, axis: int | None) -> bool:
        return axis in self.varying_axes[self.ops.index(op)]

    def can_collapse(self, address: Address, outer: int, inner: int) -> bool:
        """Whether the two loops can be one for this address: a step along `outer` leads to where `inner` ends."""
        return address.strides[outer] == address.strides[inner] * self.sizes[inner]

    @property
    def addresses(self) -> Iterator[Address]:
        return (op.address for op in self.ops if op.address)

    def needed_by(self, root: int) -> list[Op]:
        needed = {root}
        for number in range(root, -1, -1):
            if number in needed and self.ops[number].name != "reduce":
                needed.update(self.ops[number].needs)
        return [self.ops[number] for number in sorted(needed)]

    def with_addresses(self, change: Callable[[Address], Address]) -> Nest:
        ops = tuple(op._replace(address=change(op.address)) if op.address else op for op in self.ops)
        return replace(self, ops=ops)

    def collapsed(self, groups: Sequence[Sequence[int]]) -> Nest:
        """With one loop for each group of axes. A group lists its outermost axis first."""

        def collapse(address: Address) -> Address:
            return address._replace(strides=tuple(address.strides[group[-1]] for group in groups))

        sizes = tuple(product(self.sizes[axis] for axis in group) for group in groups)
        n_outer = sum(group[0] < self.n_outer for group in groups)
        return Nest(self.target, sizes, n_outer, self.with_addresses(collapse).ops)


def axis_groups(nest: Nest, buffers: Sequence[Buffer]) -> list[list[int]]:
    """The axes whose loops can be collapsed. The reduced ones follow the memory of the non-constant operands."""
    data = [address for address in nest.addresses if address.buffer != NO_BUFFER]
    data = [address for address in data if buffers[address.buffer].array is None]
    # An operand with one element for many terms, such as a block's scale, has no say.
    data = [address for address in data if all(address.strides[axis] != 0 for axis in nest.reduced_axes)] or data

    def least_stride(axis: int) -> tuple[int, int]:
        """Where two operands are contiguous along different axes, the longer one is the inner."""
        strides = [abs(typical(address.strides[axis])) for address in data if address.strides[axis] != 0]
        return min(strides, default=0), -typical(nest.sizes[axis]) if len(strides) > 1 else 0

    reduced = sorted(nest.reduced_axes, key=least_stride, reverse=True)
    return [*_collapsible_groups(nest, nest.outer_axes), *_collapsible_groups(nest, reduced)]


def _collapsible_groups(nest: Nest, axes: Sequence[int]) -> list[list[int]]:
    groups = [[axis] for axis in axes]
    while True:
        for outer, inner in permutations(groups, 2):
            if all(nest.can_collapse(address, outer[-1], inner[0]) for address in nest.addresses):
                groups.remove(inner)
                outer.extend(inner)
                break
        else:
            return groups


def held_as(dtype: DType) -> DType:
    """Kernels know a 16-bit float only by its bits."""
    return np.dtype(np.int16) if dtype in HALVES else dtype


def _simplified(expr: Expr, *, is_rounded: bool) -> Expr:
    """Peephole rewrites of what fusion brings together. A nest that `is_rounded` has a product on int16."""
    if expr.op == "cast" and expr.dtype == INT32 and expr.args[0].op == "narrow":
        return expr.args[0].args[0]
    if expr.op == "cast" and expr.args[0].op == "whole" and expr.dtype == expr.args[0].args[0].dtype:
        return expr.args[0].args[0]
    if expr.op == "add":
        for first, second in permutations(expr.args):
            if first.op == "erf" and second.number == 1:
                return Expr("rough_erf_plus_one" if is_rounded else "erf_plus_one", expr.dtype, first.args)
    return expr


def make_nest(kernel: Write, target: Target) -> tuple[Nest, list[Buffer]]:
    """The nest and its buffers, of which the first is written. One with no layout yet has strides of 0."""
    outer = [axis for axis in kernel.axes if axis.size != 1]
    axes = [*outer, *kernel.reduced_axes]
    buffers = {kernel.target: 0}
    ops: dict[Op, int] = {}
    numbers: dict[Expr, int] = {}
    is_rounded = target.matmul_precision == "high" and any(part.op == "int16_dot" for part in kernel.parts)

    def address(buffer: int, index: Index) -> Address:
        indirect = tuple((number(term), factor) for term, factor in index.terms.items() if isinstance(term, Expr))
        return Address(buffer, tuple(index.terms.get(axis, 0) for axis in axes), index.offset, indirect)

    def element(buffer: Buffer, indices: Sequence[Index], flat: bool = False) -> Address:
        strides = dense_strides(buffer.shape) if buffer.dense else buffer.strides
        index = indices[0] if flat else flat_index(indices, strides or (0,) * len(indices))
        return address(buffers.setdefault(buffer, len(buffers)), index)

    def operation(expr: Expr) -> Op:
        if expr.op == "read":
            return Op("load", held_as(expr.dtype), address=element(*expr.detail))
        if expr.op == "word":
            # The offset goes into the buffer's pointer, and so stays in its own elements.
            narrow = element(*expr.args[0].detail)
            per_word = expr.dtype.itemsize // expr.args[0].dtype.itemsize
            strides = tuple(stride // per_word for stride in narrow.strides)
            return Op("load", expr.dtype, address=narrow._replace(strides=strides))
        if expr.op == "index":
            return Op("index", expr.dtype, address=address(NO_BUFFER, expr.detail))
        detail = expr.detail.kind if expr.op == "reduce" else expr.detail
        return Op(expr.op, held_as(expr.dtype), tuple(map(number, expr.args)), detail)

    def number(expr: Expr) -> int:
        expr = _simplified(expr, is_rounded=is_rounded)
        if expr not in numbers:
            op = operation(expr)
            numbers[expr] = ops.setdefault(op, len(ops))
        return numbers[expr]

    value = number(kernel.value)
    store = Op("store", held_as(kernel.value.dtype), (value,), address=element(kernel.target, kernel.indices))
    return Nest(target, tuple(axis.size for axis in axes), len(outer), (*ops, store)), list(buffers)
