"""Attention's Softmax over the keys that a query may see. The mask is two bounds for each query, and never a square."""

import math
from dataclasses import replace

import numpy as np

from onnxloom.compiler.formulas import INT64, Expr, Position, index_value
from onnxloom.compiler.llvm.values import INT32
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.reduce import fold
from onnxloom.compiler.lowering.registry import expect, expect_float, expect_shape, lowering, pointwise
from onnxloom.dims import Size, maximum
from onnxloom.graph.model import PRIVATE


@lowering("MaskedSoftmax", domain=PRIVATE)
def masked_softmax(
    x: Operand,
    offsets: Operand,
    bias: Operand | None = None,
    ends: Operand | None = None,
    sinks: Operand | None = None,
    *,
    left: int,
    right: int,
) -> tuple[Operand, Operand, Operand]:
    expect_float(x)
    expect(x.rank >= 2 and offsets.dtype == INT64, "it gets no scores, or no offsets")
    builder = x.builder
    keys = [x.rank - 1]
    n_keys = x.shape[-1]
    builder.at_most(n_keys, 2**31 - 1)
    first, last = bounds = _visible_range(x, offsets, ends, left, right)

    def hidden_or(value: Expr, at: Position) -> Expr:
        key = index_value(at[-1]).cast(INT32)
        is_hidden = key > last.at(at)
        return (is_hidden.apply("or", key < first.at(at)) if left >= 0 else is_hidden).select(-math.inf, value)

    if bias is not None:
        shape = builder.broadcast(bias.shape, last.shape, [n_keys])
        best = fold("max", builder.compute(shape, lambda at: hidden_or(bias.at(at), at)), [len(shape) - 1])
        last = pointwise(lambda own, bound: own.apply("eq", -math.inf).select(-1, bound), best, last)
        biased = pointwise(Expr.__add__, x, bias)
        expect_shape(biased, x.shape, "mask")
        x = biased
    diagonal = _diagonal(offsets, right, n_keys)
    logits = builder.compute(x.shape, lambda at: hidden_or(x.at(at), at))
    # A query that sees no key has weights of 0, and must not get NaN from its peak.
    peak = pointwise(lambda top, a, b: (b < a).select(0, top), fold("max_of_numbers", logits, keys), first, last)
    if sinks is not None:
        peak = pointwise(lambda top, sink: top.apply("max", sink), peak, sinks)
    powers = pointwise(lambda value, top: (value - top).apply("exp_nonpositive"), logits, peak)
    for triangular in (logits, powers):
        triangular.value.detail.buffer.diagonal = diagonal
    totals = fold("add", powers, keys)
    if sinks is not None:
        totals = pointwise(lambda total, sink, top: total + (sink - top).apply("exp_nonpositive"), totals, sinks, peak)
    inverse = totals.map(lambda total: 1 / total.apply("eq", 0).select(1, total))
    return replace(pointwise(Expr.__mul__, powers, inverse), factors=(powers, inverse)), *bounds


def _visible_range(
    x: Operand, offsets: Operand, ends: Operand | None, left: int, right: int
) -> tuple[Operand, Operand]:
    """The first and the last key that each query sees, as int32s."""
    builder = x.builder
    (n_queries, n_keys) = x.shape[-2:]
    shape = builder.broadcast((n_queries, 1), *(given.shape for given in (offsets, ends) if given is not None))
    highest = index_value(n_keys - 1)

    def place(at: Position) -> Expr:
        return index_value(at[-2]) + offsets.at(at)

    def first(at: Position) -> Expr:
        return (place(at) - left).apply("max", 0).apply("min", highest + 1).cast(INT32)

    def last(at: Position) -> Expr:
        bound = highest if right < 0 else (place(at) + right).apply("min", highest)
        bound = bound if ends is None else bound.apply("min", ends.at(at).cast(INT64) - 1)
        return bound.apply("max", -1).cast(INT32)

    from_start = builder.constant(np.zeros((), INT32))
    return builder.compute(shape, first) if left >= 0 else from_start, builder.compute(shape, last)


def _diagonal(offsets: Operand, right: int, n_keys: Size) -> Size | None:
    """How far past its own number any query sees."""
    builder = offsets.builder
    if right < 0 or builder.batch_axes:
        return None
    if (offset := offsets.known.scalar) is not None:
        return maximum(offset + right, 0)
    highest = fold("max", offsets, range(offsets.rank))
    return builder.measure(highest.map(lambda v: v.apply("min", index_value(n_keys)).apply("max", 0))) + right
