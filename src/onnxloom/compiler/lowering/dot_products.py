"""Sums of products of bytes with constant weights, by the instruction that multiplies several parts of a word."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from onnxloom.compiler.formulas import Expr, Position, literal
from onnxloom.compiler.llvm.values import INT16, INT32, UINT8
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.padding import padded_in_order
from onnxloom.compiler.lowering.registry import along, pointwise, replaced
from onnxloom.compiler.targets.instructions import dot_product_dtype, has_pair_sums
from onnxloom.dims import Size
from onnxloom.values import DType, Tensor

# Fewer weights are stored as wide as the instruction takes them.
_MOST_WIDE_WEIGHTS = 1 << 16
# Two weights that add up to no more than this stay within an int16, times any bytes.
_SAFE_PAIR = 128
# The pixels of an image fill their whole range, while a layer's values mostly stay this near their zero point.
_FEWEST_GUARDED_CHANNELS = 16
_USUAL_STEPS = 24
Multiply: TypeAlias = Callable[..., Expr]


class Products(Protocol):
    def __call__(self, words: Operand, multiply: Multiply, /, *beside: Operand) -> Operand:
        """Sums the data's words times those of some weights. `multiply` also gets the elements of what lies `beside`
        the result, with one output for each group."""


def dot(first: Expr, second: Expr) -> Expr:
    return first.apply("dot", second)


def _byte_dot(data: Expr, *others: Expr) -> Expr:
    return data.apply("byte_dot", *others)


def _may_saturate(data: Expr, bounds: Expr) -> Expr:
    return data.apply("may_saturate", bounds)


def word_at(x: Operand, position: Position) -> Expr:
    """The four bytes that start there. `x` must lie in a dense buffer whose rows are whole words."""
    return Expr("word", INT32, (x.at(position),))


def centred(x: Operand, zero: Operand | None, dtype: DType, *, stored: bool) -> Operand:
    """Less its zero point. Unless it is `stored`, each reader widens the bytes for itself."""

    def element(at: Position) -> Expr:
        return x.at(at).cast(dtype) if zero is None else x.at(at).cast(dtype) - zero.at(at).cast(dtype)

    return (x.builder.compute if stored else x.builder.formula)(x.shape, element)


def _signed(weights: Tensor) -> Tensor:
    """Unsigned ones less 128."""
    return (weights ^ 128).view(np.int8) if weights.dtype == UINT8 else weights


def _pair_bounds(signed: Tensor, group: int) -> Tensor | None:
    """For each two neighbours along the depth, two weights as bad as any of a group's. None if all are safe.

    With the larger of two bytes first, a x + b y = a (x - y) + (a + b) y. So the worst has the largest weight and the
    largest sum. They are negated, since a byte holds -128 and not 128.
    """
    first = signed[:, ::2]
    second = np.zeros_like(signed[:, ::2], INT16)
    second[:, : signed.shape[1] // 2] = signed[:, 1::2]

    def largest(numbers: Tensor) -> Tensor:
        numbers = numbers.reshape(group, -1, *numbers.shape[1:])
        return np.maximum(numbers.max(axis=1).astype(INT16), -numbers.min(axis=1).astype(INT16))

    single = np.maximum(largest(first), largest(second))
    both = largest(first + second)
    if both.max() <= _SAFE_PAIR:
        return None
    pairs = np.stack([-single, np.minimum(single - both, 0)], axis=2)
    return pairs.reshape(group, -1, *signed.shape[2:]).astype(np.int8)


def _is_mostly_safe(bounds: Tensor, dtype: DType, zero: Operand | None) -> bool:
    """Otherwise it is quicker to widen all the data. A zero point that a run computes is taken to be in the middle."""
    origin = 0 if zero is None else zero.value.number
    usual = _USUAL_STEPS + (128 if origin is None else origin - np.iinfo(dtype).min)
    worst = -int((bounds[:, ::2].astype(INT16) + bounds[:, 1::2]).min())
    return bounds.shape[1] >= _FEWEST_GUARDED_CHANNELS and usual * worst < 2**15


class Words:
    """Data as the instruction takes it for `weights` of [outputs, depth, ...]: `parts`, whose zero point is `origin`.

    Where only an instruction that saturates multiplies bytes, it is used for the results that are proved not to.
    """

    def __init__(self, x: Operand, zero: Operand | None, weights: Tensor, group: int = 1) -> None:
        self.builder: Builder = x.builder
        self._signed = _signed(weights)
        self._shift = 128 if weights.dtype == UINT8 else 0
        self._grouped = group > 1
        self._in_pairs = has_pair_sums(self.builder.target)
        self._bounds = _pair_bounds(self._signed, group) if self._in_pairs else None
        if self._bounds is not None and not _is_mostly_safe(self._bounds, x.dtype, zero):
            self._in_pairs = False
            self._bounds = None
        self.part = UINT8 if self._in_pairs else dot_product_dtype(self.builder.target)
        self.count = 4 // self.part.itemsize
        zero = zero or self.builder.constant(np.zeros((), x.dtype))
        if self.part == INT16:
            self.parts = centred(x, zero, INT16, stored=True)
            self.origin = self.builder.constant(np.zeros((), INT16))
        else:
            self.parts, self.origin = map(self._shifted, (x, zero))

    def _shifted(self, x: Operand) -> Operand:
        if x.dtype == self.part:
            return x
        if x.value.op == "literal":
            return self.builder.formula(x.shape, lambda _: literal(x.value.number ^ -128, self.part))
        return x.map(lambda value: value.cast(self.part).apply("xor", -128))

    def along(self, axis: int, pads: Sequence[tuple[Size, Size]]) -> Operand:
        """Padded with the zero point, and with the parts of a word taken along `axis`."""
        parts = self.parts
        order = [*(other for other in range(self.parts.rank) if other != axis), axis]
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
        padded_depth = -(-last.shape[-1] // self.count) * self.count
        stored = np.zeros((*last.shape[:-1], padded_depth), INT16 if is_wide else np.int8)
        stored[..., : last.shape[-1]] = last
        words = self.builder.constant(np.moveaxis(stored.view(f"i{self.count * stored.itemsize}"), -1, 1))
        if words.dtype == INT32:
            return words
        return self.builder.formula(words.shape, lambda at: Expr("widen_byte_pair", INT32, (words.at(at),)))

    def sums(self, products: Products, zeros: Tensor, axis: int) -> Operand:
        """Exactly, with the outputs along `axis`. The weights' `zeros` come off after they are multiplied."""
        signed = self._signed
        zeros = zeros.astype(INT32).reshape(-1) - self._shift
        multiply = _byte_dot if self._in_pairs else dot
        risks = [] if self._bounds is None else [products(self._of_weights(self._bounds), _may_saturate)]
        y = products(self._of_weights(signed), multiply, *risks)

        def by_output(numbers: Tensor) -> Operand:
            return along(self.builder.constant(numbers.astype(INT32)), axis % y.rank, y.rank)

        if zeros.any():
            totals = products(self._of_weights(np.ones_like(signed if self._grouped else signed[:1])), multiply)
            y = pointwise(lambda value, total, zero: value - total * zero, y, totals, by_output(zeros))
        if (origin := self.origin.value.number) == 0:
            return y
        columns = signed.reshape(len(signed), -1).sum(axis=1, dtype=np.int64) - math.prod(signed.shape[1:]) * zeros
        if origin is not None:
            return pointwise(Expr.__sub__, y, by_output(origin * columns))
        return pointwise(Expr.__sub__, y, pointwise(lambda a, b: a.cast(INT32) * b, self.origin, by_output(columns)))
