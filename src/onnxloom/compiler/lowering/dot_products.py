"""Sums of products of bytes with constant weights, by the instruction that multiplies several parts of a word."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from onnxloom.compiler.formulas import Expr, Position
from onnxloom.compiler.lowering.builder import Builder, Operand
from onnxloom.compiler.lowering.padding import padded_in_order
from onnxloom.compiler.lowering.registry import along, pointwise, replaced
from onnxloom.compiler.targets.instructions import dot_product_dtype
from onnxloom.dims import Size
from onnxloom.values import Tensor

INT16, INT32 = np.dtype(np.int16), np.dtype(np.int32)
# Fewer weights are stored as wide as the instruction takes them.
_MOST_WIDE_WEIGHTS = 1 << 16
# From the words of some weights to their sums of products with the data.
Products: TypeAlias = Callable[[Operand], Operand]


def dot(first: Expr, second: Expr) -> Expr:
    return first.apply("dot", second)


def word_at(x: Operand, position: Position) -> Expr:
    """The four bytes that start there. `x` must lie in a dense stage whose rows are whole words."""
    return Expr("word", INT32, (x.at(position),))


class Words:
    """Data as the instruction takes it: `parts`, in which the zero point has become `origin`."""

    def __init__(self, x: Operand, zero: Operand | None) -> None:
        self.builder: Builder = x.builder
        self.part = dot_product_dtype(self.builder.target)
        self.count = 4 // self.part.itemsize
        zero = zero or self.builder.constant(np.zeros((), x.dtype))
        if self.part == INT16:
            self.parts = pointwise(lambda value, origin: value.cast(INT16) - origin.cast(INT16), x, zero)
            self.origin = self.builder.constant(np.zeros((), INT16))
        else:
            self.parts, self.origin = (given.map(self._shifted) for given in (x, zero))

    def _shifted(self, value: Expr) -> Expr:
        return value if value.dtype == self.part else value.cast(self.part).apply("xor", -128)

    def along(self, axis: int, pads: Sequence[tuple[Size, Size]]) -> Operand:
        """Padded with the zero point, and with the parts of a word taken along `axis`."""
        parts, order = self.parts, [*(other for other in range(self.parts.rank) if other != axis), axis]
        pads = [(0, -parts.shape[axis] % self.count) if other == axis else pair for other, pair in enumerate(pads)]
        fill = self.origin if self.origin.rank == 0 else self.builder.constant(np.zeros((), self.part))
        source = padded_in_order(parts, pads, fill, order)

        def word(at: Position) -> Expr:
            return word_at(source, replaced(at, axis, at[axis] * self.count))

        return self.builder.formula([s // self.count if a == axis else s for a, s in enumerate(source.shape)], word)

    def _of_weights(self, weights: Tensor) -> Operand:
        """The parts of a word are taken along the second axis."""
        last = np.moveaxis(weights, 1, -1)
        is_wide = self.part == INT16 and weights.size <= _MOST_WIDE_WEIGHTS
        stored = np.zeros(
            (*last.shape[:-1], -(-last.shape[-1] // self.count) * self.count), INT16 if is_wide else np.int8
        )
        stored[..., : last.shape[-1]] = last
        words = self.builder.constant(np.moveaxis(stored.view(f"i{self.count * stored.itemsize}"), -1, 1))
        return (
            words
            if words.dtype == INT32
            else self.builder.formula(words.shape, lambda at: Expr("spread", INT32, (words.at(at),)))
        )

    def sums(self, products: Products, weights: Tensor, zeros: Tensor, axis: int, *, grouped: bool = False) -> Operand:
        """Exactly, for `weights` of [outputs, depth, ...]. The outputs are along `axis` of the result.

        The weights are multiplied as they are, and their zero points come off afterwards.
        """
        shift = 128 * (weights.dtype == np.uint8)
        signed, zeros = (weights ^ shift).view(np.int8), zeros.astype(INT32).reshape(-1) - shift
        y = products(self._of_weights(signed))

        def by_output(numbers: Tensor) -> Operand:
            return along(self.builder.constant(numbers.astype(INT32)), axis % y.rank, y.rank)

        if zeros.any():
            totals = products(self._of_weights(np.ones_like(signed if grouped else signed[:1])))
            y = pointwise(lambda value, total, zero: value - total * zero, y, totals, by_output(zeros))
        if self.part == INT16:
            return y
        columns = signed.reshape(len(signed), -1).sum(axis=1, dtype=np.int64) - math.prod(signed.shape[1:]) * zeros
        return pointwise(
            lambda value, origin, own: value - origin.cast(INT32) * own, y, self.origin, by_output(columns)
        )
